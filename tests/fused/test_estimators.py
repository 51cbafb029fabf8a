"""The estimators' kernel. The slow suite also runs the tests of `tests/returns` on it."""

import math
import warnings
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch.fx.experimental.proxy_tensor import make_fx

import rlstore
from rlstore.kernels import fused, scan_card, scan_check
from tests.fused.support import TARGETS, card, compile_all, cost, kernels, traced
from tests.returns.reference import (
    NAMES,
    NUMBERS,
    assert_close,
    call,
    expected,
    mapped,
    random_steps,
)

GAE, VTRACE = "generalized_advantage_estimate", "vtrace_advantage_estimate"
LOOPS = [GAE, "td0_advantage_estimate", "td_lambda_advantage_estimate", VTRACE]
RATES = ("gamma", "lmbda", "rho_thresh", "c_thresh")
CPU = torch.device("cpu")


@pytest.fixture
def seen():
    with card() as variants:
        yield variants


def in_one_launch(function, *arguments):
    results = []
    assert traced(lambda: results.append(function(*arguments))) == (["estimate"], 0)
    return results[0]


def of_type(dtype, *names):
    return lambda steps: steps | {name: steps[name].to(dtype) for name in names}


FORMS = {
    "plain": lambda steps: steps,
    "numeric flags": of_type(torch.float32, "done", "terminated"),
    "whole rewards": of_type(torch.int64, "reward", "done"),
    "mixed types": of_type(torch.bfloat16, "state_value", "log_pi", "terminated"),
    "a rate for each step": lambda steps: steps | {name: torch.rand(3, 6, 2) for name in RATES},
    "rates to broadcast": lambda steps: (
        steps | {"gamma": torch.rand(3, 1, 1).double(), "lmbda": torch.rand(()), "c_thresh": 1}
    ),
    "transposed": partial(mapped, lambda x: x.transpose(0, 2).contiguous().transpose(0, 2)),
    "sliced": partial(mapped, lambda x: x.repeat(1, 2, 2)[:, 1:7, ::2]),
    "expanded": partial(mapped, lambda x: x[:1].expand(x.shape)),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in NAMES for form in (FORMS if name in LOOPS else ["plain"])],
)
def test_each_estimator_is_one_launch_and_no_wait(seen, name, form):
    steps = FORMS[form](random_steps(3, 6, 2))
    assert_close(in_one_launch(call, name, steps, 1), expected(name, steps, 1))


@pytest.mark.parametrize("name", [GAE, VTRACE])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 6e-4), (torch.bfloat16, 4e-3), (torch.float64, 1e-12)]
)
def test_float_types_are_kept_and_rounded_once(seen, name, dtype, tolerance):
    steps = random_steps(2, 100, dtype=dtype, ends=0.01) | {"gamma": 0.999, "lmbda": 0.999}
    results = in_one_launch(call, name, steps, 1)
    assert {result.dtype for result in results} == {dtype}
    for result, wanted in zip(results, expected(name, steps, 1), strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=tolerance, atol=tolerance / 50)


@pytest.mark.parametrize(
    "name", [GAE, pytest.param("td_lambda_return_estimate", marks=pytest.mark.slow), VTRACE]
)
@pytest.mark.parametrize("ends", [0, 0.1])
@pytest.mark.parametrize(
    ("columns", "shape"),
    [(1, (2, 70)), (8, (9, 7)), pytest.param(32, (33, 17), marks=pytest.mark.slow)],
)
def test_tiles_and_spans_leave_no_seam(seen, monkeypatch, name, ends, columns, shape):
    monkeypatch.setattr(scan_card, "TILE", max(16, 2 * columns))
    monkeypatch.setattr(scan_card, "_SHORTEST_SPAN", 2)
    monkeypatch.setattr(scan_card, "_columns", lambda *_: columns)
    monkeypatch.setattr(scan_card, "plan_for", scan_card.plan_for.__wrapped__)
    assert min(scan_card.plan_for(shape, 1, ()).grid[:2]) > 1
    steps = random_steps(*shape, ends=ends) | {"gamma": 0.99, "lmbda": 0.99}
    assert_close(in_one_launch(call, name, steps, 1), expected(name, steps, 1), 1e-4)


@pytest.mark.parametrize("shape", [(1, 512, 1), (300, 500, 1), (4096, 24, 1), (1, 10**7, 1)])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_a_plan_covers_every_step_within_a_cards_grid(shape, dim):
    plan = scan_card.plan_for(shape, dim, ())
    steps, rows, width, span = plan.sizes
    assert steps * rows * width == math.prod(shape) and span % (scan_card.TILE // plan.columns) == 0
    assert plan.grid == (math.ceil(rows * width / plan.columns), math.ceil(steps / span), 1)
    assert plan.grid[1] <= 256


def test_strides_that_need_more_axes_are_copied_first(seen):
    steps = mapped(lambda x: x[:, :, :2, :2], random_steps(2, 3, 3, 3))
    assert_close(call(GAE, steps, 0), expected(GAE, steps, 0))


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_unused_values_never_spread(seen, name, poison):
    steps = random_steps(12, 3)
    steps["done"][5] = True
    wanted = [result[:6] for result in expected(name, steps, 0)]
    steps["next_state_value"][steps["terminated"]] = poison
    for key in NUMBERS:
        steps[key][6:] = poison
    results = call(name, steps, 0)
    assert_close([result[:6] for result in results], wanted)
    assert not results[0][6:].isfinite().any()


@pytest.mark.parametrize(
    ("name", "key", "bad", "message"),
    [
        (GAE, "gamma", 1.5, "from 0 to 1"),
        (GAE, "lmbda", math.nan, "from 0 to 1"),
        (GAE, "done", 0.5, "only 0 and 1"),
        ("td0_return_estimate", "terminated", 2, "only 0 and 1"),
        (VTRACE, "rho_thresh", -1, "at least 0"),
        (VTRACE, "c_thresh", math.nan, "at least 0"),
    ],
)
def test_the_kernel_checks_the_values(seen, name, key, bad, message):
    with pytest.raises(RuntimeError, match=f"{key} must .*{message}"):
        call(name, random_steps(3) | {key: torch.tensor([0, bad, 1])}, 0)


def test_the_kernel_refuses_an_overflow_of_float16(seen):
    reward, done = torch.tensor([math.inf, 40_000]).half(), torch.zeros(2)
    assert rlstore.returns.reward2go(reward, done, 1).tolist() == [math.inf, 40_000]
    with pytest.raises(RuntimeError, match="overflow float16"):
        rlstore.returns.reward2go(reward.clamp_max(40_000), done, 1)


def rollout(*flags):
    """Steps of two agents, who share the `flags`."""
    data = TensorDict(batch_size=[9, 4], names=["time", None])
    for key in ("state_value", ("next", "state_value"), ("next", "reward")):
        data[key] = torch.randn(9, 4, 2)
    for flag in flags:
        data["next", flag] = torch.rand(9, 4, 1) < 0.2
    data["step_mask"] = torch.arange(9)[:, None] < torch.tensor([9, 5, 1, 0])
    data["stream"] = torch.arange(4).expand(9, 4).where(data["step_mask"], -1)
    data["state_value"][~data["step_mask"]] = math.nan
    return data


ESTIMATE = rlstore.GAE(gamma=0.9, lmbda=0.8, value_network=None)


@pytest.mark.parametrize(
    "flags",
    ["done", "terminated", "done truncated", "terminated truncated", "done terminated truncated"],
)
def test_the_gae_module_is_one_launch_with_any_flags_a_mask_and_streams(flags):
    data = rollout(*flags.split())
    wanted = ESTIMATE(data.copy())
    with card():
        found = in_one_launch(ESTIMATE, data.copy())
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(found[key], wanted[key])


def test_the_kernel_refuses_to_join_two_streams(seen):
    data = rollout("done")
    data["next", "done"][3, 0], data["stream"][4:, 0] = True, 7
    ESTIMATE(data.copy())
    data["next", "done"][3, 0] = False
    with pytest.raises(RuntimeError, match="would join two environments"):
        ESTIMATE(data)
    assert "advantage" not in data


def test_episodes_of_unequal_length(seen):
    rewards = torch.nested.nested_tensor([torch.ones(3), torch.ones(1)], layout=torch.jagged)
    to_go = rlstore.returns.reward2go(rewards, torch.zeros_like(rewards), 0.5)
    assert to_go.values().tolist() == [1.75, 1.5, 1, 1] and len(seen) == 1


def test_with_gradients_each_pass_scans_in_one_launch(seen):
    steps = random_steps(3, 40, dtype=torch.float64) | {"gamma": torch.rand(3, 40).double()}
    leaves = [steps[key].requires_grad_() for key in ("gamma", "reward", "state_value")]
    found = []

    def differentiate(estimator):
        found.append(torch.autograd.grad(estimator(GAE, steps, 1)[0].square().sum(), leaves))

    assert traced(lambda: differentiate(call))[0].count("estimate") == 2
    differentiate(expected)
    assert_close(*found, 1e-9)
    with torch.no_grad():
        assert cost(lambda: call(GAE, steps, 1)) == (1, 0)


def test_what_traces_or_transforms_gets_torch_operations(seen):
    def discounted(reward):
        return rlstore.returns.reward2go(reward, torch.zeros(3, dtype=torch.bool), 0.5)

    ones = torch.ones(3)
    for changed in (make_fx(discounted)(ones), torch.compile(discounted, backend="eager")):
        assert changed(2 * ones).tolist() == [3.5, 3, 2]
    assert torch.vmap(discounted)(ones[None]).tolist() == [[1.75, 1.5, 1]]
    assert not seen
    jacobian = torch.autograd.functional.jacobian(discounted, ones, vectorize=True)
    assert jacobian.tolist() == [[1, 0.5, 0.25], [0, 1, 0.5], [0, 0, 1]]


@pytest.fixture
def checked(monkeypatch):
    """Treat the CPU as a card is treated: each variant is first held against its twin."""
    pytest.importorskip("triton")
    verdicts = {}

    def usable(check, device):
        if (check, device) not in verdicts:
            fused._judge(check, device)
        return verdicts[check, device]

    monkeypatch.setattr(fused, "_verdicts", verdicts)
    monkeypatch.setattr(fused, "usable", usable)
    monkeypatch.setattr(scan_card, "_failed", set())
    with kernels("interpret"):
        yield verdicts


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=[] if form == "mixed types" else pytest.mark.slow)
        for name in [*LOOPS, "reward2go"]
        for form in list(FORMS)[:6]
    ],
)
def test_a_variant_passes_its_check_which_runs_once_and_draws_nothing(checked, name, form):
    steps, state = FORMS[form](random_steps(3, 6, 2)), torch.get_rng_state()
    with torch.inference_mode():
        call(name, steps, 1)
    assert list(checked.values()) == [True] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("columns", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_the_check_passes_for_the_module_and_the_bare_scan(seen, dtype, columns):
    flags = [(name, torch.bool) for name in ("done", "truncated", "step_mask")]
    numbers = [(name, dtype) for name in NUMBERS[:3]]
    inputs = (("gamma", None), ("lmbda", None), *flags, ("stream", torch.int64), *numbers)
    assert scan_check.agrees(scan_card.Variant("gae", columns, dtype, inputs), CPU)
    if dtype is torch.float64:
        inputs = (("gamma", dtype), ("reward", dtype))
        assert scan_check.agrees(scan_card.Variant("scan", columns, dtype, inputs), CPU)


@pytest.mark.parametrize("fault", ["differ", "no compiler"])
def test_a_faulty_kernel_warns_once_and_the_twin_takes_over(checked, monkeypatch, fault):
    def faulty(*arguments, run=scan_card.run):
        if fault == "no compiler":
            raise OSError(fault)
        results = run(*arguments)
        results[-1][-1, -1, -1] += 0.01
        return results

    monkeypatch.setattr(scan_card, "run", faulty)
    steps = random_steps(3, 6, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name in NAMES:
            assert_close(call(name, steps, 1), expected(name, steps, 1))
    assert [fault in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernel_compiles_with_its_assertions(seen, target):
    names = LOOPS[TARGETS.index(target) :: 2]  # the slow suite has each for both
    for name in names:
        call(name, FORMS["numeric flags"](random_steps(40, 2)), 0)
    assert ["__assertfail" in ptx for _, ptx in compile_all(seen, target)] == [True] * len(names)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_loop_tile_and_type_compiles(seen, target):
    for name in LOOPS:
        for shape in [(3, 2), (40, 2), (200, 2)]:
            call(name, random_steps(*shape), 0)
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            rates = {rate: torch.rand(3, 2, dtype=dtype) for rate in RATES}
            call(name, FORMS["whole rewards"](random_steps(3, 2, dtype=dtype) | rates), 0)
    ESTIMATE(rollout("done", "truncated"))
    call(GAE, random_steps(3, 2) | {"reward": torch.ones(3, 2, requires_grad=True)}, 0)
    assert len(compile_all(seen, target)) == 24

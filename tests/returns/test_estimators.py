"""The values that the estimators give."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlstore import returns
from rlstore.kernels import scan_launch, scan_torch
from tests.returns.reference import (
    NAMES,
    NUMBERS,
    SCANS,
    assert_close,
    call,
    expected,
    mapped,
    random_steps,
)

GAE, VTRACE = "generalized_advantage_estimate", "vtrace_advantage_estimate"
each_estimator = pytest.mark.parametrize("name", NAMES)


def column(*values):
    return torch.tensor(values).unsqueeze(1)


@each_estimator
@settings(max_examples=20)
@given(shape=st.lists(st.integers(1, 9), min_size=1, max_size=4), data=st.data())
def test_any_shape_and_time_dim(backend, name, shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    steps = random_steps(*shape)
    assert_close(call(name, steps, dim), expected(name, steps, dim))


@each_estimator
@pytest.mark.parametrize(("shape", "dim"), [((5, 300, 1), 1), ((300, 19, 1), 0)])
def test_long_episodes(backend, name, shape, dim):
    steps = random_steps(*shape, ends=0.003) | {"gamma": 0.999, "lmbda": 0.999, "c_thresh": 1.0}
    assert_close(call(name, steps, dim), expected(name, steps, dim), 2e-4)


@each_estimator
@pytest.mark.parametrize("threads", [1, 3])
def test_blocks_and_threads_leave_no_seam(monkeypatch, name, threads):
    steps = random_steps(43, 7, 2) | {"gamma": torch.rand(43, 7, 2)}
    monkeypatch.setattr(scan_launch, "_BLOCK", 100)
    monkeypatch.setattr(scan_launch, "_PER_THREAD", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(call(name, steps, 1), expected(name, steps, 1))
    steps["gamma"][-1, -1, -1] = 1.5
    with pytest.raises(ValueError, match="gamma must be"):
        call(name, steps, 1)


@each_estimator
@pytest.mark.parametrize("shape", [(), (1,), (3, 6, 2), (3, 1, 1), (1, 6, 1)])
def test_rates_as_tensors(backend, name, shape):
    steps = random_steps(3, 6, 2)
    steps |= {key: torch.rand(shape) for key in ("gamma", "lmbda", "rho_thresh", "c_thresh")}
    assert_close(call(name, steps, 1), expected(name, steps, 1))


@pytest.mark.parametrize("rate", [0, 1, np.float32(0.5), np.float64(0.5), torch.tensor(1)])
def test_rates_as_other_numbers(backend, rate):
    steps = random_steps(6, 1) | {"gamma": rate, "lmbda": rate}
    assert_close(call(GAE, steps, np.int64(0)), expected(GAE, steps, 0))


@each_estimator
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3), (torch.float64, 1e-12)]
)
def test_float_types_are_kept_and_rounded_once(backend, name, dtype, tolerance):
    steps = random_steps(2, 100, 1, dtype=dtype, ends=0.01) | {"gamma": 0.999, "lmbda": 0.999}
    results = call(name, steps, 1)
    assert {result.dtype for result in results} == {dtype}
    assert_close(results, expected(name, steps, 1), tolerance)


@each_estimator
def test_an_overflow_of_float16_is_refused_and_the_advice_works(backend, name):
    steps = random_steps(4, 1, dtype=torch.float16, ends=0)
    steps["log_pi"] = steps["log_mu"]
    steps["reward"][0] = torch.inf  # no overflow: it was infinite already
    assert call(name, steps)[0][0].isinf()
    steps["reward"][:] = steps["next_state_value"][:] = 40_000
    with pytest.raises((TypeError, RuntimeError), match=r"overflow float16.*\.float\(\)"):
        call(name, steps)
    steps["reward"] = steps["reward"].float()
    assert_close(call(name, steps), expected(name, steps, 0))


def test_mixed_types_promote(backend):
    steps = random_steps(6, 1)
    steps |= {"reward": torch.randint(5, (6, 1)), "state_value": steps["state_value"].bfloat16()}
    assert call(GAE, steps)[0].dtype == torch.float32
    assert_close(call(GAE, steps), expected(GAE, steps, 0))
    assert_close(call("reward2go", steps), expected("reward2go", steps, 0))
    assert call(GAE, steps | {"reward": steps["reward"].double()})[0].dtype == torch.float64


@each_estimator
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32, torch.bfloat16])
def test_flags_as_numbers(backend, name, dtype):
    steps = random_steps(3, 9, 1)
    numeric = {key: steps[key].to(dtype) for key in ("done", "terminated")}
    assert_close(call(name, steps | numeric, 1), expected(name, steps, 1))


VIEWS = {
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "expanded": lambda x: x[:1].expand(x.shape),
    "negated": lambda x: torch._neg_view(x) if x.is_floating_point() else x,
}


@each_estimator
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_and_never_modified(backend, name, view):
    steps = mapped(VIEWS[view], random_steps(3, 6, 2))
    before = mapped(torch.clone, steps)
    results = call(name, steps, 1)
    assert_close(results, expected(name, before, 1))
    for result in results:
        result.add_(1)
    torch.testing.assert_close(steps, before, rtol=0, atol=0)


def test_a_single_step_is_fresh_memory_and_inputs_stay_resizable(backend):
    reward = torch.ones(1, 1)
    returns.reward2go(reward, torch.zeros(1, 1, dtype=torch.bool), 0.9).zero_()
    assert reward.item() == 1
    assert reward.resize_(100, 1).shape == (100, 1)


@each_estimator
@pytest.mark.parametrize("shape", [(0, 5, 1), (3, 0, 1), (3, 5, 0)])
def test_empty_inputs(name, shape):
    assert {result.shape for result in call(name, random_steps(*shape), 1)} == {shape}


def test_truncation_bootstraps_and_termination_does_not(backend):
    flags = column(False, True, True), column(False, False, True)
    values = column(0.0, 0, 0), column(0.0, 10, 10)
    advantage, _ = returns.generalized_advantage_estimate(
        0.9, 1, *values, column(1.0, 1, 1), *flags
    )
    assert advantage.flatten().tolist() == pytest.approx([10, 10, 1])


def test_a_nan_after_termination_stays_there(backend):
    values = torch.zeros(4, 1), column(0, 0, 0, math.nan)
    done = column(False, True, False, True)
    advantage, _ = returns.generalized_advantage_estimate(0.9, 0.9, *values, torch.ones(4, 1), done)
    assert advantage.flatten().tolist() == pytest.approx([1.81, 1, 1.81, 1])


@pytest.mark.parametrize(("length", "rates"), [(9, {"lmbda": 0.0}), (9, {"gamma": 0.0}), (1, {})])
def test_gae_reduces_to_the_one_step_result(backend, length, rates):
    steps = random_steps(4, length, 1) | rates
    assert_close(call(GAE, steps, 1)[:1], call("td0_advantage_estimate", steps))


def test_vtrace_does_not_look_past_a_truncation(backend):
    value, zeros = column(1.0, 1, 100, 100), torch.zeros(4, 1)
    flags = column(False, True, False, False), zeros.bool()
    advantage, target = returns.vtrace_advantage_estimate(
        1, zeros, zeros, value, value, zeros, *flags
    )
    assert advantage.flatten().tolist() == [0, 0, 0, 0]
    assert target.flatten().tolist() == [1, 1, 100, 100]


def test_on_policy_vtrace_is_gae_with_lambda_one(backend):
    steps = random_steps(3, 9, 1) | {"lmbda": 1.0}
    steps["log_mu"] = steps["log_pi"]
    assert_close(call(VTRACE, steps, 1)[1:], call(GAE, steps, 1)[1:])


@pytest.mark.parametrize("limit", [0, math.inf])
def test_vtrace_thresholds_at_their_ends(backend, limit):
    steps = random_steps(9, 1) | {"rho_thresh": limit, "c_thresh": limit}
    assert_close(call(VTRACE, steps), expected(VTRACE, steps, 0))


@each_estimator
def test_termination_alone_ends_the_episode(backend, name):
    steps = random_steps(3, 9, 1) | {"terminated": torch.rand(3, 9, 1) < 0.3}
    assert_close(call(name, steps, 1), expected(name, steps, 1))


@each_estimator
def test_terminated_defaults_to_done(name):
    steps = random_steps(3, 9, 1)
    wanted = expected(name, steps | {"terminated": steps["done"]}, 1)
    assert_close(call(name, steps | {"terminated": None}, 1), wanted)


@each_estimator
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("width", [1, 8])
def test_unused_values_never_spread(backend, name, poison, width):
    steps = random_steps(12, width)
    steps["done"][5] = True
    wanted = [result[:6] for result in expected(name, steps, 0)]
    unused = steps["terminated"].clone()
    if name.startswith("td1"):
        unused |= ~steps["done"]
    steps["next_state_value"][unused] = poison
    for key in NUMBERS:
        steps[key][6:] = poison  # all of the next episode
    assert_close([result[:6] for result in call(name, steps)], wanted)


@each_estimator
@pytest.mark.parametrize("zero", [0.0, torch.zeros(5, 1)], ids=["number", "tensor"])
def test_gamma_zero_uses_no_next_value(backend, name, zero):
    steps = random_steps(5, 1) | {"gamma": zero}
    poisoned = steps | {"next_state_value": torch.full((5, 1), math.nan)}
    assert_close(call(name, poisoned), expected(name, steps, 0))


@pytest.mark.parametrize("name", SCANS)
def test_a_nan_that_is_used_shows(backend, name):
    steps = random_steps(6, 1, ends=0)
    steps["reward"][3] = math.nan
    assert call(name, steps)[0].isnan().flatten().tolist() == [True] * 4 + [False] * 2


@each_estimator
@pytest.mark.parametrize("as_tensor", [False, True])
def test_matches_torchrl(backend, name, as_tensor):
    functional = pytest.importorskip("torchrl.objectives.value.functional")
    steps = random_steps(4, 30, 1)
    if as_tensor and name != "reward2go":  # TorchRL's takes only a number
        steps |= {"gamma": torch.rand(4, 30, 1), "lmbda": torch.rand(4, 30, 1)}
    for each in sorted({name, f"vec_{name}"} & set(returns.__all__)):
        if each.startswith("vec_td_lambda"):  # TorchRL's takes lambda only as a number
            steps["lmbda"] = 0.8
        assert_close(call(each, steps, -2), call(each, steps, -2, functional), 1e-4)


def test_has_torchrls_names_and_argument_order():
    functional = pytest.importorskip("torchrl.objectives.value.functional")
    names = {n for n in functional.__all__ if n.endswith("_estimate")} | {"reward2go"}
    assert names == set(returns.__all__) - {"GAE", "step_mdp"}
    for name in names:
        ours, theirs = (inspect.signature(getattr(m, name)) for m in (returns, functional))
        assert list(ours.parameters) == list(theirs.parameters), name


@each_estimator
@pytest.mark.parametrize("shape", [(3, 9, 1), (3, 9, 8)])
def test_ordinary_cpu_inputs_take_the_compiled_loop(monkeypatch, name, shape):
    for twin in ("td0", "td_lambda", "gae", "vtrace"):
        monkeypatch.delattr(scan_torch, twin)
    steps = random_steps(*shape)
    wanted = expected(name, steps, 1)
    assert_close(call(name, steps, 1), wanted)
    assert_close(call(name, mapped(VIEWS["transposed"], steps), 1), wanted)
    steps["reward"] = torch.nn.Parameter(steps["reward"])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(call(name, steps, 1), wanted)


@pytest.mark.cuda
@each_estimator
def test_cuda_matches_and_never_synchronises(name):
    steps = random_steps(5, 100, 2) | {"gamma": torch.rand(5, 100, 2)}
    on_device = mapped(torch.Tensor.cuda, steps | {"done": steps["done"].float()})
    call(name, on_device, 1)  # the kernel's check against its twin waits
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call(name, on_device, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, expected(name, steps, 1))


def test_nothing_is_imported_before_it_is_used():
    script = """
import sys, torch
from rlstore import returns
assert not {"numba", "tensordict"} & set(sys.modules)
returns.td0_return_estimate(0.5, torch.ones(1), torch.ones(1), torch.tensor([False]))
assert "numba" in sys.modules and "tensordict" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("radix", [2, 3, 7, 40])
@pytest.mark.parametrize("steps", [1, 2, 9, 10, 50])
def test_wide_rounds_give_what_doubling_does(steps, radix):
    a, c = torch.randn(2, 40, steps, 2, dtype=torch.float64)
    c[torch.rand(c.shape) < 0.3] = 0
    for x in (a, c):
        x[torch.rand(x.shape) < 0.05] = torch.nan
    c[:, -1] = 0
    wide, narrow = scan_torch.scan_by_windows(a, c, 1, radix), scan_torch.scan_by_doubling(a, c, 1)
    torch.testing.assert_close(wide, narrow, equal_nan=True)

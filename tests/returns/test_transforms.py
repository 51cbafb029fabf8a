"""Gradients, `torch.compile`, `torch.func`, and what a device other than the CPU would run."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from rlstore import returns
from tests.returns.reference import (
    NAMES,
    NUMBERS,
    SCANS,
    assert_close,
    bound,
    call,
    expected,
    mapped,
    random_steps,
)

GAE = "generalized_advantage_estimate"
each_estimator = pytest.mark.parametrize("name", NAMES)


def tracked(*shape, dtype=torch.float64):
    steps = random_steps(*shape, dtype=dtype)
    steps |= {key: torch.rand(shape, dtype=dtype) for key in ("gamma", "lmbda")}
    return steps, [steps[key].requires_grad_() for key in (*NUMBERS, "gamma", "lmbda")]


def gradients(results, leaves, **options):
    loss = sum((result * (i + 1)).square().sum() for i, result in enumerate(results))
    return torch.autograd.grad(loss, leaves, materialize_grads=True, **options)


@each_estimator
@pytest.mark.parametrize(("shape", "dim"), [((3, 7, 2), 1), ((5, 8), 0), ((1, 1), 0)])
def test_first_and_second_gradients(backend, name, shape, dim):
    steps, leaves = tracked(*shape)
    with torch.no_grad():  # a rate of zero still has a gradient
        steps["gamma"].view(-1)[0] = steps["lmbda"].view(-1)[-3:] = 0
    ours = gradients(call(name, steps, dim), leaves, create_graph=True)
    wanted = gradients(expected(name, steps, dim), leaves, create_graph=True)
    assert_close(ours, wanted, 1e-9)
    assert_close(gradients(ours, leaves), gradients(wanted, leaves), 1e-8)


def test_a_learned_scalar_gamma(backend):
    gamma = torch.nn.Parameter(torch.tensor(0.5))
    returns.reward2go(torch.ones(3), torch.zeros(3), gamma)[0].backward()
    assert gamma.grad.item() == pytest.approx(2)  # of 1 + γ + γ²


@each_estimator
def test_unused_nans_stay_out_of_gradients(backend, name):
    steps, leaves = tracked(3, 9, 1)
    wanted = gradients(expected(name, steps, 1), leaves)
    with torch.no_grad():
        steps["next_state_value"][steps["terminated"]] = math.nan
    assert_close(gradients(call(name, steps, 1), leaves), wanted, 1e-9)


def test_a_ratio_that_overflows_has_a_finite_gradient():
    steps, leaves = tracked(4, 1, dtype=torch.float32)
    with torch.no_grad():
        steps["log_pi"][2] = 500
    found = gradients(call("vtrace_advantage_estimate", steps), leaves)
    assert all(gradient.isfinite().all() for gradient in found)


def test_the_graph_keeps_no_more_for_longer_sequences(backend):
    def kept_per_element(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            call(GAE, tracked(length, 1)[0])
        return sum(size for size in sizes if size > 1) / length

    assert kept_per_element(1024) == kept_per_element(4)


@pytest.mark.parametrize("name", SCANS)
def test_other_devices_take_log_t_launches_and_never_read_a_value(name):
    class Count(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.launches += 1
            return function(*args, **(kwargs or {}))

    def launches(length):
        steps = random_steps(2, length, 1) | {"gamma": torch.rand(2, length, 1)}
        # Reading a value of a meta tensor raises, where another device would wait.
        steps = mapped(lambda x: x.float().to("meta"), steps)
        assert call(name, steps, 1)[0].shape == (2, length, 1)
        with Count() as count:
            call(name, steps, 1)
        return count.launches

    few, more, most = launches(16), launches(256), launches(4096)
    assert 0 < more - few == most - more <= 4 * 12


@pytest.mark.parametrize(
    "name", [GAE, "td0_return_estimate", "td_lambda_return_estimate", "vtrace_advantage_estimate"]
)
def test_compiles_into_one_graph_with_gradients(name):
    torch.compiler.reset()
    compiled = torch.compile(bound(name), backend="aot_eager", fullgraph=True)
    steps, leaves = tracked(2, 3, 1)
    results, wanted = compiled(steps, 1), expected(name, steps, 1)
    assert_close(results, wanted, 1e-9)
    assert_close(gradients(results, leaves), gradients(wanted, leaves), 1e-9)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_follows_new_lengths_and_rates_and_still_checks(compiler):
    torch.compiler.reset()
    compiled = torch.compile(bound(GAE), backend=compiler, fullgraph=True)
    for length, gamma in [(3, 0.9), (6, 0.5), (7, 0.7), (7, torch.rand(2, 7, 1))]:
        steps = random_steps(2, length, 1) | {"gamma": gamma}
        assert_close(compiled(steps, 1), expected(GAE, steps, 1))
    with pytest.raises(RuntimeError, match="gamma must be a number from 0 to 1"):
        compiled(steps | {"gamma": gamma + 1}, 1)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("td_lambda_return_estimate", ("gamma", "lmbda")),
        ("vtrace_advantage_estimate", ("gamma", "rho_thresh", "c_thresh")),
    ],
)
def test_a_rate_that_changes_is_never_baked_into_a_graph(name, keys):
    # Torch's cache of Inductor graphs loses the guard on a baked float, and gives stale results.
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, steps = torch.compile(bound(name), backend=counter), random_steps(2, 3, 1)
    for rate in (0.9, 0.7, 0.5, 0.3):
        steps |= {key: rate - i / 10 for i, key in enumerate(keys)}
        assert_close(compiled(steps, 1), expected(name, steps, 1))
    assert counter.frame_count <= 2


@each_estimator
def test_vmap(name):
    steps = random_steps(4, 6, 1) | {"gamma": torch.rand(4, 6, 1)}
    tensors = {key: x.float() for key, x in steps.items() if isinstance(x, torch.Tensor)}
    results = torch.vmap(lambda row: call(name, steps | row, 0))(tensors)
    assert_close(results, expected(name, steps, 1))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_func_grad_forward_mode_and_tracing_see_the_scan():
    def discounted(reward):
        return returns.reward2go(reward, torch.tensor([False, False, False]), 0.5, time_dim=0)

    ones = torch.ones(3)
    assert torch.func.grad(lambda r: discounted(r)[0])(ones).tolist() == [1, 0.5, 0.25]
    jacobian = torch.autograd.functional.jacobian(discounted, ones, vectorize=True)
    assert jacobian.tolist() == [[1, 0.5, 0.25], [0, 1, 0.5], [0, 0, 1]]
    with forward_ad.dual_level():
        dual = discounted(forward_ad.make_dual(ones, ones))
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [1.75, 1.5, 1]
    assert make_fx(discounted)(ones)(2 * ones).tolist() == [3.5, 3, 2]


@pytest.mark.parametrize("steps", [1, 2, 40])
def test_a_vectorised_jacobian_of_any_length(steps):
    def discounted(reward):
        return returns.reward2go(reward, torch.zeros(steps, dtype=torch.bool), 0.5, time_dim=0)

    lags = torch.arange(steps) - torch.arange(steps)[:, None]
    jacobian = torch.autograd.functional.jacobian(discounted, torch.ones(steps), vectorize=True)
    torch.testing.assert_close(jacobian, (0.5**lags).triu())

"""Every loss compiles into one graph, which gives the eager terms, gradients and errors."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

from rlstore.losses import HardUpdate, SoftUpdate
from tests.losses.support import ALL, OBS, OFF_POLICY, ON_POLICY, build, networks, outcome, steps

SMALL = {"redq": {"num_qvalue_nets": 3}, "cql": {"num_random": 2}}
FURTHER = {
    "dqn": {"double_dqn": True},
    "ddpg": {"delay_actor": True},
    "sac": {"min_alpha": 0.5},
    "cql": {"with_lagrange": True, "max_q_backup": True},
    "ppo": {"normalize_advantage": True, "clip_value": 0.3},
}


def check(loss, data, backend, seeds=(0, 1, 2)):
    torch.compiler.reset()
    eager = copy.deepcopy(loss)
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for seed in seeds:
        ours, theirs = data.copy(), data.copy()
        close = {"rtol": 1e-4, "atol": 1e-4}
        assert_close(outcome(compiled, ours, seed), outcome(eager, theirs, seed), **close)
        assert_close(ours.get("td_error", None), theirs.get("td_error", None), **close)
        assert_close(loss.state_dict(), eager.state_dict(), **close)
        assert [m.training for m in loss.modules()] == [m.training for m in eager.modules()]


@pytest.fixture(autouse=True)
def _graphs_can_be_retained():
    with torch._functorch.config.patch(donated_buffer=False):  # `outcome` retains the graph
        yield


def each_loss(*quick):
    """Every loss, with all but `quick` in the slow suite: each takes seconds to trace."""
    cases = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in ALL]
    return pytest.mark.parametrize("name", cases)


@each_loss("td3", "redq", "cql", "iql", "ppo")
def test_one_graph(name):
    check(build(name, **SMALL.get(name, {})), steps(name), "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_one_graph_by_inductor(name):
    with torch._inductor.config.patch(fallback_random=True):
        check(build(name, **SMALL.get(name, {})), steps(name), "inductor")


@each_loss("dqn")
def test_one_graph_with_statistics_and_every_optional_entry(name):
    nets = networks(name, Categorical) if name in ON_POLICY else networks(name)
    for net in nets:
        (net[0] if hasattr(net, "get_dist") else net).module.pool = nn.BatchNorm1d(OBS)
    data = steps(name).set("step_mask", torch.arange(12) < 9)
    data["priority_weight"], data["steps_to_next_obs"] = torch.rand(12), torch.full((12,), 2)
    if name in ON_POLICY:
        data["action"] = torch.randint(3, (12,))
    check(build(name, nets, **SMALL.get(name, {}) | FURTHER.get(name, {})), data, "aot_eager")


def test_a_compiled_temperature_stays_within_its_limits():
    loss = build("redq", num_qvalue_nets=2)
    loss.log_alpha.data.fill_(9)
    torch.compiler.reset()
    assert torch.compile(
        lambda: loss.alpha, backend="aot_eager", fullgraph=True
    )() == pytest.approx(10)
    assert loss.log_alpha.exp().item() == pytest.approx(10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_soft_update_compiles(dtype):
    loss = build("dqn").to(dtype)
    eager = copy.deepcopy(loss)
    torch.compiler.reset()
    compiled = torch.compile(SoftUpdate(loss, tau=0.01).step, backend="aot_eager", fullgraph=True)
    reference = SoftUpdate(eager, tau=0.01)
    for _ in range(5):
        compiled()
        reference.step()
    assert_close(loss.state_dict(), eager.state_dict())


def test_what_the_host_decides_isnt_frozen_into_a_cuda_graph(monkeypatch):
    loss, data = build("redq", num_qvalue_nets=4), steps("redq")
    wanted = outcome(loss, data)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    assert_close(outcome(loss, data), wanted)
    with pytest.raises(RuntimeError, match="outside the graph"):
        HardUpdate(loss).step()
    with pytest.raises(RuntimeError, match="once before the capture"):
        SoftUpdate(loss.bfloat16(), tau=0.1).step()


@pytest.mark.cuda
@pytest.mark.parametrize("name", OFF_POLICY)
def test_one_graph_on_cuda(name):
    loss, data = build(name, **SMALL.get(name, {})).cuda(), steps(name).cuda()
    torch.compiler.reset()
    terms, gradients = outcome(torch.compile(loss, fullgraph=True), data)
    assert all(x.isfinite().all() for x in (*terms.values(), *gradients))


@pytest.mark.slow
def test_one_graph_with_the_estimate_of_advantages():
    data = steps("a2c", 3, 2).exclude("advantage", "value_target").refine_names("time", None)
    check(build("reinforce", gamma=0.9), data, "aot_eager", seeds=[0])

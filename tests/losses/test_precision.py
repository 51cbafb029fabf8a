"""Half precision neither stalls nor overflows, and float64 appears only where the user put it."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.distributions import Independent, Normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlstore import errors
from rlstore.losses import SoftUpdate, TanhNormal
from tests.fused.support import cost
from tests.losses.support import (
    ACT,
    ALL,
    OFF_POLICY,
    ON_POLICY,
    WITH_SPACE,
    build,
    networks,
    outcome,
    silence,
    steps,
    terms_of,
)
from tests.returns.reference import NAMES, call, mapped, random_steps

each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def converted(data, dtype):
    return data.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)


@each_half
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ALL)
def test_large_numbers_give_what_float32_gives(name, reduction, half, monkeypatch):
    options = {"loss_function" if name in OFF_POLICY else "loss_critic_type": "l2"}
    options |= {"cql": {"temperature": 0.01}, "ppo": {"normalize_advantage": True}}.get(name, {})
    loss, data = build(name, reduction=reduction, **options), steps(name, 64)
    silence(monkeypatch)
    for key, parameter in loss.named_parameters():
        if key.endswith("2.bias") and "actor" not in key:
            parameter.data += 30_000 if "qvalue" in key else 10_000
    for key in (("next", "reward"), "advantage", "value_target"):
        if key in data:
            data[key] = 40_000 + 2000 * data[key]
    data["priority_weight"], data["step_mask"] = torch.rand(64) * 100, torch.arange(64) < 60
    loss, data = loss.to(half), converted(data, half)
    exact = converted(data, torch.float32)
    got, wanted = outcome(loss, data)[0], outcome(copy.deepcopy(loss).float(), exact)[0]
    assert_close(got, wanted, rtol=0.03, atol=0.01 if name != "cql" else 200 * 60)
    if name in OFF_POLICY:
        assert_close(data["td_error"], exact["td_error"], rtol=0.03, atol=300)


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_loss_estimates_returns_beyond_float16(name):
    loss = build(name, gamma=1.0, lmbda=1.0).half()
    data = steps(name, 8).exclude("advantage", "value_target").refine_names("time")
    data["next"] = data["next"].apply(torch.zeros_like).set("reward", torch.full((8, 1), 40_000.0))
    terms = terms_of(loss(converted(data, torch.float16)))
    critic = terms["loss_value" if name == "reinforce" else "loss_critic"]
    assert critic.item() == pytest.approx(4.5 * 40_000, rel=1e-3)


def test_log_probabilities_that_overflow_float16_are_refused():
    def narrow(loc, scale):
        return Independent(Normal(loc, torch.full_like(scale, 1e-3)), 1)

    loss = build("a2c", networks("a2c", narrow)).half()
    data = converted(steps("a2c"), torch.float16)
    with pytest.raises(errors.DtypeError, match=r"overflow float16. Call \.float\(\)"):
        loss(data)
    loss.actor_network[1].distribution_class = lambda loc, scale: narrow(loc.float(), scale.float())
    assert loss(data)["loss_objective"].isfinite()


@each_half
def test_tanh_normal_computes_in_float32(half):
    loc, scale = torch.zeros(4, 2, dtype=half), torch.full((4, 2), 1e-3, dtype=half)
    normal, action = TanhNormal(loc, scale, -2, 2), torch.full((4, 2), 1.5, dtype=half)
    wanted = TanhNormal(loc.float(), scale.float(), -2, 2).log_prob(action.float())
    assert_close(normal.log_prob(action), wanted)
    assert normal.sample().dtype == normal.deterministic_sample.dtype == half
    assert normal.log_prob(torch.full_like(action, 2)).isfinite().all()


@each_half
def test_the_temperatures_learn_in_a_half_precision_loss(half):
    loss = build("cql", alpha_init=0.01, with_lagrange=True, num_random=2).to(half)
    temperatures = [loss.log_alpha, loss.log_alpha_prime]
    loss.log_alpha_prime.data.fill_(3)
    before = torch.stack(temperatures).detach()
    sum(terms_of(loss(converted(steps("cql"), half))).values()).backward()
    torch.optim.Adam(temperatures, 3e-4).step()
    assert_close((torch.stack(temperatures) - before).abs(), torch.full((2,), 3e-4))


def parameters(loss, prefix):
    return torch.cat([p.flatten() for k, p in loss.named_parameters() if k.startswith(prefix)])


@each_half
def test_a_soft_update_takes_the_path_of_float32_also_across_checkpoints(half):
    loss = build("dqn").to(half)
    exact = copy.deepcopy(loss).float()
    update, reference = SoftUpdate(loss, tau=0.005), SoftUpdate(exact, tau=0.005)
    for step in range(400):
        if step % 10 == 0:
            file = io.BytesIO()
            torch.save((loss.state_dict(), update.state_dict()), file)
            file.seek(0)
            loss = build("dqn").to(half)
            update = SoftUpdate(loss, tau=0.005)
            for each, state in zip((loss, update), torch.load(file), strict=True):
                each.load_state_dict(state)
        update.step()
        reference.step()
    assert torch.equal(parameters(loss, "target"), parameters(exact, "target").to(half))
    update.tau = 0.05
    for _ in range(400):
        update.step()
    assert torch.equal(parameters(loss, "target"), parameters(loss, "value"))


def test_a_soft_update_starts_from_a_target_that_was_set_since():
    loss = build("dqn").bfloat16()
    update = SoftUpdate(loss, tau=0.005)
    update.step()
    loss.target_value_network.load_state_dict(loss.value_network.state_dict())
    update.step()
    assert torch.equal(parameters(loss, "target"), parameters(loss, "value"))
    for wrong in ({}, {"unrounded": {0: torch.ones(99)}}):
        with pytest.raises(errors.ArgumentError, match="state_dict"):
            update.load_state_dict(wrong)
    again = pickle.loads(pickle.dumps(update))
    assert_close(again.state_dict(), update.state_dict())


def test_a_soft_update_of_mixed_types_also_from_inference_mode():
    loss = build("dqn")
    for network in (loss.value_network, loss.target_value_network):
        network.module.layers[0].half()
        network.module.layers[2].bias.data = network.module.layers[2].bias.data.bfloat16()
    exact = copy.deepcopy(loss).float()
    update, reference = SoftUpdate(loss, tau=0.005), SoftUpdate(exact, tau=0.005)
    for step in range(50):
        with torch.inference_mode(step == 0):
            update.step()
        reference.step()
    for ours, theirs in zip(loss.parameters(), exact.parameters(), strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype))


def test_a_soft_update_launches_no_more_for_more_layers():
    updates = [SoftUpdate(build(name).bfloat16(), tau=0.1) for name in ("dqn", "redq")]
    assert cost(updates[0].step) == cost(updates[1].step)


class NoDoubles(TorchDispatchMode):
    """Makes the meta device one without float64, as an Apple GPU is."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_meta and x.dtype is torch.float64:
                raise TypeError(f"{function} put float64 on the device")
        return result


@pytest.mark.parametrize("moved", ["networks", "loss"])
@pytest.mark.parametrize("name", ALL)
def test_a_loss_puts_no_float64_on_the_device(name, moved):
    space = Box(-1, 1, (ACT,), np.float64)
    options = {"action_space": space} if name in WITH_SPACE else {}
    nets = networks(name, lambda loc, scale: TanhNormal(loc, scale, space.low, space.high))
    data = steps(name).set("steps_to_next_obs", torch.full((12,), 3))
    data["priority_weight"], data["step_mask"] = torch.rand(12), torch.arange(12) < 9
    with NoDoubles():
        with pytest.raises(TypeError, match="float64"):
            torch.ones(1).double().to("meta")
        nets = [net.to("meta") for net in nets] if moved == "networks" else nets
        loss = build(name, nets, **options).to("meta")
        assert all(term.is_meta for term in terms_of(loss(data.to("meta"))).values())
        if name in OFF_POLICY:
            SoftUpdate(loss, tau=0.1).step()


@pytest.mark.parametrize("name", NAMES)
def test_an_estimator_puts_no_float64_on_the_device(name):
    given = mapped(lambda x: x.to("meta"), random_steps(6, 2))
    given |= {"gamma": torch.rand(6, 2, dtype=torch.float64), "lmbda": np.float64(0.5)}
    with NoDoubles():
        assert call(name, given, 0)[0].dtype is torch.float32


def test_bounds_are_exact_for_networks_in_float64():
    nets = [net.double() for net in networks("td3")]
    loss = build("td3", nets, action_space=Box(-0.1, 0.1, (ACT,), np.float64))
    assert loss.high.tolist() == [0.1] * ACT


def test_a_soft_update_from_a_pickle_of_0_1_keeps_float32_too():
    loss = build("dqn").bfloat16()
    update = SoftUpdate(loss, tau=0.01)
    del update._unrounded
    loss, update = pickle.loads(pickle.dumps((loss, update)))
    for _ in range(1000):
        update.step()
    assert_close(parameters(loss, "target"), parameters(loss, "value"), rtol=0, atol=1e-3)

"""Following an error's advice gives the result of the batch that had no fault."""

import math
import re

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

import rlstore
from rlstore import errors, losses
from tests.losses.support import SPACE, build, networks, outcome, steps


def as_workspace(data):
    workspace = rlstore.Workspace()
    for key, value in data.items(True, True):
        workspace.set_full(key, value)
    return workspace


def unnamed(data):
    return data.clone().rename(None)


def one_batch_dim(data):
    data = unnamed(data)
    data.batch_size = data.batch_size[:1]
    return data


def with_batch_size(data):
    data.batch_size = [4, 3]
    return data


@pytest.mark.parametrize(
    ("spoil", "advice", "follow"),
    [
        (as_workspace, "ws.to_tensordict()", lambda ws: ws.to_tensordict()),
        (lambda data: data.lock_(), "data.copy()", lambda data: data.copy()),
        (
            lambda data: data.set("action", data["action"].float()),
            "Store it as int64",
            lambda data: data.set("action", data["action"].long()),
        ),
        (
            lambda data: data.rename_key_(("next", "terminated"), "x").exclude(("next", "done")),
            '("next", "done") would do too',
            lambda data: data.set(("next", "done"), data["x"]).exclude(("next", "truncated")),
        ),
    ],
)
def test_batches(spoil, advice, follow):
    loss, data = build("dqn"), steps("dqn", 4, 3)
    spoilt = spoil(data.clone())
    with pytest.raises(errors.Error, match=re.escape(advice)):
        loss(spoilt)
    assert_close(outcome(loss, follow(spoilt)), outcome(loss, data))


def test_a_batch_size_that_is_too_short():
    loss, data = build("a2c"), steps("a2c", 4, 3)
    with pytest.raises(errors.ShapeError, match="make them the TensorDict's batch_size"):
        loss(spoilt := one_batch_dim(data))
    assert_close(outcome(loss, with_batch_size(spoilt)), outcome(loss, data))


@pytest.mark.parametrize("name", ["dqn", "ddpg", "iql", "a2c"])
def test_wrapping_a_bare_network(name):
    nets, data = networks(name), steps(name)
    with pytest.raises(errors.ArgumentError, match="Wrap it") as caught:
        build(name, [*nets[:-1], nets[-1].module])
    call = str(caught.value).partition("Wrap it: ")[2].removesuffix(".")
    wrapped = eval(call, {"TensorDictModule": TensorDictModule, "network": nets[-1].module})
    found = []
    for last in (wrapped, nets[-1]):
        torch.manual_seed(0)
        found.append(outcome(build(name, [*nets[:-1], last]), data))
    assert_close(*found)


def test_the_ways_to_advantages_agree():
    nets = networks("ppo")
    data = steps("ppo", 4, 3).exclude("advantage", "value_target").refine_names("time", None)
    with pytest.raises(errors.EntryError, match="rlstore.GAE, or give the loss a gamma"):
        build("ppo", nets)(data)
    loss = build("ppo", nets, gamma=0.9)
    with pytest.raises(errors.EntryError, match="GAE before flattening"):
        loss(data.reshape(-1))
    gae = rlstore.GAE(gamma=0.9, lmbda=0.95, value_network=nets[1])
    with pytest.raises(errors.ArgumentError, match=re.escape("data.names = [...], or pass GAE")):
        gae(unnamed(data))
    by_dim = rlstore.GAE(gamma=0.9, lmbda=0.95, value_network=nets[1], time_dim=0)
    for filled in (gae(data.clone()), by_dim(unnamed(data))):
        assert_close(loss(filled.reshape(-1))["loss_critic"], loss(data)["loss_critic"])


def test_ppo_after_random_frames_and_with_clipped_values():
    actor, critic = networks("ppo")
    loss, data = build("ppo", [actor, critic], clip_value=0.1, entropy_bonus=False), steps("ppo")
    with pytest.raises(errors.EntryError, match="return_log_prob=True"):
        loss(data.exclude("action_log_prob"))
    with pytest.raises(errors.EntryError, match="call the critic too"):
        loss(data.exclude("state_value"))
    with torch.no_grad():
        critic(actor(data))
    assert loss(data)["kl_approx"].abs() < 1e-5
    data["action_log_prob"][:4] = math.nan
    with pytest.raises(errors.ArgumentError, match='mark them False in "step_mask"'):
        loss(data)
    wanted = outcome(loss, data[4:])
    assert_close(outcome(loss, data.set("step_mask", torch.arange(12) >= 4)), wanted)


def test_the_bounds_of_a_tanh_normal_and_the_target_entropy():
    nets, data = networks("iql"), steps("iql")
    loss = build("iql", nets)
    wanted = loss(data)["entropy"] + SPACE.shape[0] * math.log(2)
    data["action"] = 2 * data["action"]
    with pytest.raises(errors.ArgumentError, match="the action space's low and high"):
        loss(data)
    nets[0][-1].distribution_kwargs = {"low": 2 * SPACE.low, "high": 2 * SPACE.high}
    assert_close(loss(data)["entropy"], wanted)
    with pytest.raises(errors.ArgumentError, match="or a number for target_entropy"):
        losses.SACLoss(*nets[:2])
    assert (
        losses.SACLoss(*nets[:2], target_entropy=-3).target_entropy == build("sac").target_entropy
    )

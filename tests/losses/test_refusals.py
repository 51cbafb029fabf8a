"""Bad input gets an error that names it, and nothing is written."""

import re

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical

import rlstore
from rlstore import errors, losses
from rlstore.schema.keys import show
from tests.losses.support import (
    ACT,
    ALL,
    OBS,
    OFF_POLICY,
    ON_POLICY,
    build,
    critic,
    networks,
    observing,
    policy,
    steps,
)

NEXT = [("next", "observation"), ("next", "reward")]
NEEDED = [(name, (key,)) for name in ALL for key in ("observation", "action")]
NEEDED += [(name, key) for name in OFF_POLICY for key in NEXT]
NEEDED += [(name, (key,)) for name in ON_POLICY for key in ("advantage", "value_target")]
NEEDED += [("ppo", ("action_log_prob",))]
OPTIONAL = [("step_mask",), ("priority_weight",), ("steps_to_next_obs",), ("next", "terminated")]


def refused(loss, data, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        loss(data)
    assert "td_error" not in data


@pytest.mark.parametrize(("name", "key"), NEEDED, ids=str)
def test_a_missing_or_misshapen_entry_is_named(name, key):
    loss, data = build(name), steps(name, 6)
    refused(loss, data.exclude(key), errors.EntryError, f"needs {show(key)}")
    # A square is what broadcasting would accept.
    data[key] = torch.zeros(6, 6, dtype=data[key].dtype)
    refused(loss, data, errors.ShapeError, show(key))


@pytest.mark.parametrize("key", OPTIONAL, ids=str)
def test_a_misshapen_optional_entry_is_named(key):
    refused(build("sac"), steps("sac", 6).set(key, torch.ones(6, 6)), errors.ShapeError, show(key))


@pytest.mark.parametrize(
    ("name", "key", "value", "kind", "message"),
    [
        ("dqn", "action", torch.tensor([0, 3]), errors.RangeError, "is 3 at a step with 3 actions"),
        ("dqn", "action", torch.tensor([0, -1]), errors.RangeError, "is -1"),
        ("dqn", "action", torch.tensor([0, 0.7]), errors.DtypeError, "integer indices"),
        ("dqn", "action", torch.ones(2, ACT), errors.ArgumentError, "a single 1"),
        ("dqn", "action", torch.zeros(2, ACT), errors.ArgumentError, "a single 1"),
        ("dqn", "priority_weight", torch.tensor([1, -1.0]), errors.ArgumentError, "at least 0"),
        ("dqn", "priority_weight", torch.ones(2) / 0, errors.ArgumentError, "finite"),
        ("dqn", "step_mask", torch.tensor([1, 2]), errors.ArgumentError, '"step_mask" must hold'),
        ("dqn", ("next", "reward"), "one", errors.DtypeError, '("next", "reward") must be'),
        ("iql", "action", torch.full((2, ACT), 2.0), errors.ArgumentError, '"action"'),
        ("ppo", "action_log_prob", torch.zeros(2) / 0, errors.ArgumentError, "init_random_frames"),
    ],
)
def test_bad_values(name, key, value, kind, message):
    data = steps(name, 2)
    data[key] = value
    refused(build(name), data, kind, message)


def test_bad_batches():
    loss, data = build("dqn"), steps("dqn")
    refused(loss, data.to_dict(), errors.DtypeError, "takes a TensorDict")
    refused(loss, rlstore.Workspace(), errors.DtypeError, "to_tensordict()")
    refused(loss, data[:0], errors.ShapeError, "no steps")
    refused(loss, data.clone().lock_(), errors.StateError, "locked")
    refused(loss, data.exclude("next"), errors.EntryError, '("next", "observation")')
    no_ends = data.exclude(("next", "done"), ("next", "terminated"))
    refused(loss, no_ends, errors.EntryError, '("next", "terminated")')
    refused(build("dqn", action_space="one_hot"), data, errors.ShapeError, "one-hot of shape")
    refused(build("dqn", action_space=Discrete(7)), data, errors.ShapeError, "a row of 7")
    shuffled = steps("ppo").exclude("advantage")
    refused(build("ppo", gamma=0.9), shuffled, errors.EntryError, 'named "time"')
    data.batch_size = []
    refused(loss, data, errors.ShapeError, "batch size ()")


def test_networks_that_dont_fit_the_loss():
    wide = build("a2c", [policy(), observing(2, ["state_value"])])
    refused(wide, steps("a2c"), errors.ShapeError, 'critic_network\'s "state_value"')
    discrete = build("sac", networks("sac", Categorical))
    refused(discrete, steps("sac"), errors.ArgumentError, "rsample")
    for name in ("td3", "cql"):
        other = build(name, action_space=Box(-1, 1, (2,)))
        refused(other, steps(name), errors.ShapeError, "action space's (2,)")
    data = steps("a2c").set("action", torch.full((12,), ACT))
    refused(build("a2c", networks("a2c", Categorical)), data, errors.ArgumentError, '"action"')


def lazy():
    return TensorDictModule(nn.LazyLinear(1), ["observation"], ["action_value"])


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: losses.DQNLoss(nn.Linear(OBS, ACT)), "Wrap it"),
        (lambda: losses.DQNLoss(observing(ACT, ["a", "b"])), 'must write "action_value"'),
        (lambda: losses.DQNLoss(lazy()), "lazy layers"),
        (lambda: build("dqn", gamma=1.5), "gamma"),
        (lambda: build("dqn", loss_function="huber"), "loss_function"),
        (lambda: build("dqn", reduction="max"), "reduction"),
        (lambda: build("dqn", action_space=Box(0, 1)), "Discrete"),
        (lambda: build("dqn", double_dqn=True, delay_value=False), "target network"),
        (lambda: build("td3", action_space=None), "one of action_space and bounds"),
        (lambda: build("td3", action_space=None, bounds=(1, -1)), "bounds"),
        (lambda: build("td3", action_space=Discrete(2)), "Box"),
        (lambda: build("sac", action_space=None), "action_space=env.action_space"),
        (lambda: build("sac", alpha_init=0.0), "alpha_init"),
        (lambda: build("sac", min_alpha=2.0), "alpha_init"),
        (lambda: build("sac", networks("td3")), "get_dist"),
        (lambda: build("sac", [policy(), observing(1, ["q"])]), 'must read "action"'),
        (lambda: build("sac", [policy(), [critic()] * 2]), "twice"),
        (lambda: build("sac", [policy(), [critic()]], num_qvalue_nets=2), "must be 2"),
        (lambda: build("redq", num_qvalue_nets=2, sub_sample_len=3), "sub_sample_len"),
        (lambda: build("cql", action_space=Box(-torch.inf, 1, (ACT,))), "unbounded"),
        (lambda: build("iql", expectile=2), "expectile"),
        (lambda: build("ppo", clip_epsilon=-0.1), "clip_epsilon"),
        (lambda: losses.A2CLoss(policy(), gamma=0.9), "critic_network"),
        (lambda: losses.SoftUpdate(build("dqn")), "one of tau and eps"),
        (lambda: losses.SoftUpdate(build("dqn"), tau=2), "tau"),
        (lambda: losses.SoftUpdate(build("ppo"), tau=0.1), "has none"),
        (lambda: losses.HardUpdate(build("dqn"), value_network_update_interval=0), "interval"),
    ],
)
def test_bad_arguments(construct, message):
    with pytest.raises(errors.Error, match=re.escape(message)):
        construct()

"""An object of each class of 0.1 that is pickled attribute by attribute, and what it goes on to do.

Old pickles name the classes of this module, so it must stay where it is. They are plain torch
modules, so that no pickle depends on the inside of tensordict. It runs with rlstore 0.1 too.
"""

import json
import pickle
from functools import partial

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch import nn

import rlstore
from rlstore import losses, ragged

GENERATION = "index_generation"


class Network(nn.Module):
    def __init__(self, out_key, outputs=1, in_keys=("observation",)):
        super().__init__()
        self.in_keys, self.out_keys = list(in_keys), [out_key]
        self.weight = nn.Parameter(wave(2 * len(in_keys), outputs))

    def output(self, data):
        return (torch.cat([data[key] for key in self.in_keys], -1) @ self.weight).tanh()

    def forward(self, data):
        return data.set(self.out_keys[0], self.output(data))


class Policy(Network):
    def get_dist(self, data):
        loc = self.output(data)
        return losses.TanhNormal(loc, torch.full_like(loc, 0.5))


class Box:
    shape, low, high = (2,), -np.ones(2, np.float32), np.ones(2, np.float32)


def wave(*shape):
    """Numbers between -0.9 and 0.9 that depend on no generator."""
    return 0.9 * (torch.arange(1.0, torch.Size(shape).numel() + 1) * 2.3).sin().view(shape)


def steps(discrete=False):
    ends = torch.arange(12).view(2, 6, 1) % 5 == 4
    following = {"observation": wave(2, 6, 2) ** 2, "reward": wave(2, 6, 1), "done": ends}
    entries = {
        "observation": wave(2, 6, 2),
        "action": torch.arange(12).view(2, 6) % 2 if discrete else wave(2, 6, 2).flip(1),
        "action_log_prob": wave(2, 6) / 4 - 1,
        "next": following | {"terminated": ends},
    }
    return TensorDict(entries, [2, 6], names=[None, "time"])


def plain(value):
    """`value` as JSON has it, without generations, whose values in a new buffer are arbitrary."""
    if isinstance(value, rlstore.Ragged):
        return plain(value.rows())
    if isinstance(value, torch.Tensor):
        return plain(value.unbind()) if value.is_nested else value.tolist()
    if isinstance(value, (list, tuple)):
        return [plain(member) for member in value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, LazyStackedTensorDict):
        return plain(value.tensordicts)
    if isinstance(value, TensorDict):
        return plain({"batch size": value.shape} | {key: value[key] for key in value.sorted_keys})
    if isinstance(value, dict):
        return {str(key): plain(member) for key, member in value.items() if key != GENERATION}
    return value


def training(loss, updater=None):
    """Some steps of training: the terms of each, and the weights that they end with."""
    found = []
    for _ in range(3):
        terms = loss(steps(isinstance(loss, losses.DQNLoss)))
        loss.zero_grad()
        sum(term for key, term in terms.items() if key.startswith("loss")).backward()
        for parameter in loss.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.02 * parameter.grad
        if updater:
            updater.step()
        found.append(terms)
    return found, loss.state_dict()


def learner(name, updater, *networks, **options):
    """A loss and its updater, which have been trained a little."""
    made = {
        "q": partial(Network, "action_value", 2),
        "actor": partial(Network, "action", 2),
        "policy": partial(Policy, "action", 2),
        "critic": partial(Network, "state_action_value", 1, ["observation", "action"]),
        "value": partial(Network, "state_value"),
    }

    def make():
        loss = getattr(losses, name)(*(made[network]() for network in networks), **options)
        parts = (loss, updater(loss)) if updater else (loss,)
        training(*parts)
        return parts

    return make, lambda parts: training(*parts)


def draws(sampler):
    """The batches of a new buffer that is given `sampler`."""
    storage = rlstore.LazyTensorStorage(12)
    rb = rlstore.ReplayBuffer(storage=storage, sampler=sampler, batch_size=2)
    for n in range(12):
        rb.update_priority(rb.add({"id": n, "next": {"done": [n % 5 == 4]}}), n)
    return [rb.sample().select("id", "priority_weight", strict=False) for _ in range(3)]


def choices():
    return ragged.RaggedCategorical(rlstore.Ragged.from_list([wave(n) for n in (3, 1, 2)]))


SOFT = partial(losses.SoftUpdate, tau=0.3)
HARD = partial(losses.HardUpdate, value_network_update_interval=2)
OBJECTS = {
    "DQNLoss": learner("DQNLoss", HARD, "q", double_dqn=True),
    "DDPGLoss": learner("DDPGLoss", SOFT, "actor", "critic", delay_actor=True),
    "TD3Loss": learner("TD3Loss", SOFT, "actor", "critic", bounds=(-1, 1)),
    "SACLoss": learner("SACLoss", SOFT, "policy", "critic", target_entropy=-2),
    "REDQLoss": learner("REDQLoss", HARD, "policy", "critic", target_entropy=-2),
    "CQLLoss": learner("CQLLoss", SOFT, "policy", "critic", action_space=Box(), with_lagrange=True),
    "IQLLoss": learner("IQLLoss", SOFT, "policy", "critic", "value"),
    "A2CLoss": learner("A2CLoss", None, "policy", "value", gamma=0.9),
    "ClipPPOLoss": learner("ClipPPOLoss", None, "policy", "value", gamma=0.9),
    "ReinforceLoss": learner("ReinforceLoss", None, "policy", "value", gamma=0.9),
    "GAE": (
        lambda: rlstore.GAE(gamma=0.9, lmbda=0.8, value_network=Network("state_value")),
        lambda gae: gae(steps())["advantage"],
    ),
    "TanhNormal": (
        lambda: losses.TanhNormal(wave(3, 2), wave(3, 2).exp(), -2.0, 3.0),
        lambda normal: (normal.deterministic_sample, normal.log_prob(wave(3, 2))),
    ),
    "RaggedCategorical": (choices, lambda made: (made.probs, made.entropy(), made.mode)),
    "RandomSampler": (rlstore.RandomSampler, draws),
    "SamplerWithoutReplacement": (partial(rlstore.SamplerWithoutReplacement, True), draws),
    "PrioritizedSampler": (partial(rlstore.PrioritizedSampler, alpha=0.9, beta=0.7), draws),
    "SliceSampler": (partial(rlstore.SliceSampler, slice_len=3, strict_length=False), draws),
    "PrioritizedSliceSampler": (partial(rlstore.PrioritizedSliceSampler, slice_len=2), draws),
    "EpisodeSampler": (rlstore.EpisodeSampler, draws),
}
"""By name: what makes the object, and what gives its future."""


def future_of(made, future):
    torch.manual_seed(0)
    return plain(future(made))


def write(folder, objects):
    """Save each object's pickle, the state dicts of its parts if it is a tuple, and its future."""
    futures = {}
    for name, (make, future) in objects.items():
        torch.manual_seed(1)
        made = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        if isinstance(made, tuple):
            states = [getattr(part, "state_dict", dict)() for part in made]
            torch.save(states, folder / f"{name}.pt")
        futures[name] = future_of(made, future)
    (folder / "futures.json").write_text(json.dumps(futures))


def assert_goes_on(folder, name, make, future):
    """What `write` saved under `name` has the future that it had then."""
    expected = json.loads((folder / "futures.json").read_text())[name]
    made = pickle.loads((folder / f"{name}.pickle").read_bytes())
    assert_close(future_of(made, future), expected)
    if isinstance(made, tuple):
        made = make()
        future(made)  # so that it is in another state
        for part, state in zip(made, torch.load(folder / f"{name}.pt"), strict=True):
            if state:
                part.load_state_dict(state)
        assert_close(future_of(made, future), expected)


def assert_close(found, expected):
    """`found` has all that `expected` has. A later release may give further keys."""
    if isinstance(expected, dict):
        for key in expected:
            assert_close(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, float):
        assert abs(found - expected) <= 1e-4 * max(1, abs(expected)), (found, expected)
    else:
        assert found == expected

"""A small buffer for each thing that needs format version 2, and the objects that are new in 0.2.

Old pickles name the classes and functions of this module, so it must stay where it is.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import rlstore
from rlstore import losses, torchrl
from tests.disk.objects import Network, plain, wave

SIZE, WRITTEN = 8, 12
NEWEST = [4, 5, 6, 7, 8, 9, 10, 11]
NOT_REMOVED = [0, 5, 6, 7, 9, 10, 11]


class Counting(rlstore.Sampler):
    turn = 0

    def draw(self, items, n, rng):
        self.turn += 1
        return (self.turn + rng.integers(2, size=n)) % len(items)

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


def distance(achieved, goal):
    return (goal - achieved).sum(-1)


# Items, by arithmetic alone.


def scored(n):
    return {"id": n, "score": n * 5 % 12 + 0.5, "tokens": torch.arange(n % 3) + n}


def rollout(n):
    """Every third has neither late key, and the next one only its reward."""
    late = [{}, {"reward": n / 2}, {"reward": n / 2, "log_prob": -torch.arange(n % 4 + 0.0)}]
    return {"id": n, **late[n % 3]}


def member(n):
    return {"id": n, "prompt": "é" * (n // 4 * 2 + n % 2), "reward": n / 2}


def message(n):
    chat = [{"role": "user", "content": "é漢" * n, "calls": [n, None, 0.5, b"\xff"]}]
    return {"id": n, "chat": chat, "raw": bytes(range(n)), "tool": [None, "add", {"n": n}][n % 3]}


def step(n, observe=lambda t: torch.tensor([t + 0.0])):
    """Episodes have three steps."""
    ending = {"reward": [n + 0.0], "done": [n % 3 == 2], "truncated": [False]}
    t = n + n // 3
    return {"id": n, "observation": observe(t), "next": {"observation": observe(t + 1), **ending}}


def frame(t):
    """The even ones are flat, and LZ4 can't shrink the odd ones."""
    return (torch.arange(64) ** 2 * (t % 2) // 3 + t).to(torch.uint8).view(8, 8)


def screens(n):
    """The last mask takes two blocks of LZ4."""
    stacked = step(n, lambda t: torch.stack([frame(t), frame(t + 1)], -1))
    size = 8_000 if n == WRITTEN - 1 else n % 3 * 50
    return {**stacked, "mask": torch.full((size,), n)}


def channels(n):
    return step(n, lambda t: torch.arange(4 * t, 4 * t + 8).view(4, 2).T)


def goals(n):
    return step(n, lambda t: {"achieved_goal": [t + 0.0], "desired_goal": [99.0]})


def team(n):
    agents = TensorDict(observation=torch.arange(6).view(3, 2) + n, batch_size=[3])
    unlike = [TensorDict(a=torch.full((size,), n)) for size in (1, 2)]
    return TensorDict(id=n, agents=agents, unlike=LazyStackedTensorDict(*unlike))


# Buffers.


def write(rb, item):
    for n in range(WRITTEN):
        rb.update_priority(rb.add(item(n)), n % 5 + 1)


def write_and_remove(rb, item):
    rb.remove(rb.extend([item(n) for n in range(6)])[1:5])
    rb.remove(rb.extend([item(n) for n in range(6, WRITTEN)])[2])


def write_and_anneal(rb, item):
    write_and_remove(rb, item)
    rb.update_priority(rb.slots(), rb.slots() + 1)
    rb.sampler.alpha = 0.25


def write_two_environments(rb, item):
    rows = [[TensorDict(item(n)) for n in range(first, WRITTEN, 2)] for first in (0, 1)]
    for t in range(0, WRITTEN // 2, 2):
        rb.extend(torch.stack([torch.stack(row[t : t + 2]) for row in rows]))


class Feature(NamedTuple):
    """A buffer that `fill` gives `WRITTEN` items. It then holds `ids`, oldest first."""

    item: Callable
    ids: list[int]
    storage: dict
    options: Callable[[], dict] = dict
    fill: Callable = write
    kinds: tuple[type, type] = rlstore.ReplayBuffer, rlstore.LazyTensorStorage

    def new(self, **place):
        """An empty one. Given a `scratch_dir`, it has a memmap storage."""
        if "compress" in self.storage:
            pytest.importorskip("lz4")
        kind = rlstore.LazyMemmapStorage if place else self.kinds[1]
        options = {"batch_size": 2} | self.options()
        return self.kinds[0](storage=kind(SIZE, **self.storage, **place), **options)

    def future(self, rb):
        """What `rb` goes on to draw and to keep."""
        found = []
        for n in range(WRITTEN, WRITTEN + 4):
            found += [rb.can_sample() and rb.sample(return_info=True)]
            if "ndim" not in self.storage:
                found += [rb.add(self.item(n))]
        return plain(found)


def leaving(ids, kind=rlstore.LazyTensorStorage, sampler=None, fill=write_and_remove, **options):
    def given():
        return {"sampler": sampler and sampler(), **options}

    return Feature(scored, ids, {"ragged": ["tokens"]}, given, fill, (rlstore.ReplayBuffer, kind))


def reading(item=step, sampler=None, **options):
    return Feature(item, NEWEST, {}, lambda: {"sampler": sampler and sampler(), **options})


def moved(sampler, kind=torchrl.TensorDictReplayBuffer, storage=torchrl.LazyTensorStorage):
    def given():
        return {"sampler": sampler(), "batch_size": 4}

    return Feature(step, NEWEST, {}, given, write, (kind, storage))


HINDSIGHT = rlstore.Hindsight(distance, "future", 1.0)
SCREENS = {"dedupe": ["observation"], "frame_stack": {"observation": (2, -1)}}
FEATURES = {
    "removed": leaving(NOT_REMOVED, rlstore.ListStorage, rlstore.SamplerWithoutReplacement),
    "annealed": leaving(NOT_REMOVED, sampler=rlstore.PrioritizedSampler, fill=write_and_anneal),
    "lowest": leaving(
        [1, 2, 4, 6, 7, 8, 9, 11], fill=write, eviction="lowest", priority_key="score"
    ),
    "reservoir": leaving([0, 1, 2, 5, 6, 7, 10, 11], fill=write, eviction="reservoir"),
    "queue": leaving(NOT_REMOVED, sampler=rlstore.FifoSampler, eviction="wait", max_uses=2),
    "own": leaving(NEWEST, sampler=Counting, fill=write),
    "late": Feature(rollout, NEWEST, {"late": ["reward", "log_prob"], "ragged": ["log_prob"]}),
    "groups": Feature(
        member,
        NEWEST,
        {"late": ["reward"]},
        lambda: {"sampler": rlstore.GroupSampler("prompt", size=2), "max_uses": 2},
    ),
    "objects": Feature(message, NEWEST, {"dtypes": {"tool": object}}),
    "kept": Feature(team, NEWEST, {"keep_batch_dims": True}),
    "stacked": Feature(channels, NEWEST, SCREENS),
    "compressed": Feature(
        screens, NEWEST, SCREENS | {"compress": ["observation", "mask"], "ragged": ["mask"]}
    ),
    "offsets": reading(time_offsets={"observation": [-1, 0], ("next", "reward"): range(3)}),
    "hindsight": reading(goals, hindsight=HINDSIGHT),
    "burn-in": reading(sampler=partial(rlstore.PrioritizedSliceSampler, slice_len=3, burn_in=1)),
    "across": reading(sampler=partial(rlstore.SliceSampler, slice_len=4, cross_episodes=True)),
    "torchrl passes": moved(torchrl.SamplerWithoutReplacement, torchrl.ReplayBuffer),
    "torchrl slice passes": moved(
        partial(torchrl.SliceSamplerWithoutReplacement, slice_len=2), storage=torchrl.ListStorage
    ),
    "torchrl priorities": moved(
        partial(torchrl.PrioritizedSliceSampler, SIZE, 0.5, 0.5, num_slices=2),
        storage=torchrl.LazyMemmapStorage,
    ),
    "torchrl slices": moved(partial(torchrl.SliceSampler, slice_len=2))._replace(
        storage={"ndim": 2}, fill=write_two_environments
    ),
}
LIVE = ["queue", "late", "groups", "objects", "kept", "stacked", "compressed"]


# Other objects.


def filled(kind=rlstore.ReplayBuffer, storage=rlstore.LazyTensorStorage, item=scored, **options):
    ragged = {"ragged": ["tokens"]} if item is scored else {}
    rb = kind(storage=storage(SIZE, **ragged), batch_size=2, **options)
    write(rb, item)
    return rb


def samples(rb):
    return [rb.sample(return_info=True) for _ in range(3)]


def mixture():
    buffers = {"new": filled(sampler=rlstore.PrioritizedSampler()), "old": filled()}
    made = rlstore.Mixture(buffers, [2, 1], batch_size=4)
    made.sample()
    return made, *buffers.values()


def mixed(parts):
    batches = [parts[0].sample() for _ in range(3)]
    return [batch.select("id", "source", "priority_weight") for batch in batches]


def half_precision():
    loss = losses.DQNLoss(Network("action_value", 2).bfloat16())
    loss.value_network.weight.data += 1
    parts = loss, losses.SoftUpdate(loss, tau=0.001)
    moved_targets(parts)
    return parts


def moved_targets(parts):
    for _ in range(5):
        parts[1].step()
    return parts[0].target_value_network.weight, list(parts[1].state_dict()["unrounded"].values())


def grpo_terms(loss):
    def rows(shift):
        return rlstore.Ragged.from_list([wave(n) * shift - 1 for n in (3, 2)])

    entries = {"old": rows(0.5), "ref_log_prob": rows(0), "advantage": torch.tensor([1.0, -1.0])}
    return loss(rows(1), TensorDict(entries, [2]))


def sb3_add(rb, n):
    observation, following = (
        {"screen": torch.stack([frame(t), frame(t + 1)]).numpy()[None], "t": np.array([[t]])}
        for t in (n, n + 1)
    )
    rb.add(observation, following, np.array([n % 2]), np.array([n]), np.array([n % 3 == 2]), [{}])


def sb3_buffer():
    pytest.importorskip("stable_baselines3")
    from gymnasium import spaces

    from rlstore.sb3 import ReplayBuffer

    space = spaces.Dict(screen=spaces.Box(0, 255, (2, 8, 8), np.uint8), t=spaces.Box(0, 99, (1,)))
    rb = ReplayBuffer(SIZE, space, spaces.Discrete(2), "cpu", n_steps=2, gamma=0.5)
    for n in range(WRITTEN):
        sb3_add(rb, n)
    return rb


def sb3_sample(rb):
    sb3_add(rb, WRITTEN)
    np.random.seed(0)
    return rb.sample(3)._asdict()


def given_as(argument, make, item=step, kind=rlstore.ReplayBuffer, **options):
    """An object that has no buffer yet, and the samples of one that gets it."""
    return make, lambda made: samples(filled(kind, item=item, **{argument: made}, **options))


def pair(n):
    return torch.tensor(n), {"index": torch.tensor([n, -n])}


def ranked(n):
    return TensorDict(id=n, score=n * 5 % 12)


THEIRS = {"storage": torchrl.LazyTensorStorage, "alpha": 0.5, "beta": 0.5}
IN_THEIRS = {"kind": torchrl.TensorDictReplayBuffer, "storage": torchrl.LazyTensorStorage}
OBJECTS = {
    "Mixture": (mixture, mixed),
    "FifoSampler": given_as("sampler", rlstore.FifoSampler, max_uses=1),
    "GroupSampler": given_as(
        "sampler", partial(rlstore.GroupSampler, "prompt", size=2, oldest_first=False), member
    ),
    "Hindsight": given_as("hindsight", lambda: HINDSIGHT, goals),
    "GRPOLoss": (
        partial(losses.GRPOLoss, kl_coeff=0.1, mean="sequence", mask_key=None, log_prob_key="old"),
        grpo_terms,
    ),
    "SoftUpdate": (half_precision, moved_targets),
    "sb3.ReplayBuffer": (sb3_buffer, sb3_sample),
    "torchrl.PrioritizedReplayBuffer": (
        partial(filled, torchrl.PrioritizedReplayBuffer, item=pair, **THEIRS),
        samples,
    ),
    "torchrl.TensorDictPrioritizedReplayBuffer": (
        partial(filled, torchrl.TensorDictPrioritizedReplayBuffer, item=ranked, **THEIRS),
        samples,
    ),
    "torchrl.RoundRobinWriter": given_as("writer", torchrl.RoundRobinWriter, ranked, **IN_THEIRS),
    "torchrl.TensorDictMaxValueWriter": given_as(
        "writer", partial(torchrl.TensorDictMaxValueWriter, "score"), ranked, **IN_THEIRS
    ),
    **{
        f"torchrl.{name}": given_as("sampler", partial(getattr(torchrl, name), **own), **IN_THEIRS)
        for name, own in {
            "PrioritizedSampler": {"alpha": 0.9},
            "SamplerWithoutReplacement": {},
            "SliceSampler": {"slice_len": 2},
            "SliceSamplerWithoutReplacement": {"slice_len": 2},
            "PrioritizedSliceSampler": {"slice_len": 2},
        }.items()
    },
}
"""As `objects.OBJECTS`."""

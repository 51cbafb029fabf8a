"""The features of a buffer, and steps whose every value follows from their number."""

from dataclasses import dataclass, field
from functools import cache, partial

import torch
from tensordict import TensorDict

import rlstore
from rlstore import torchrl

OFFSETS = (-1, 0, 2)
FRAMES, TRAIL = ("observation", "frames"), ("observation", "trail")


@dataclass(frozen=True, eq=False)
class Feature:
    """One choice that a user makes. `names` are all that it goes by in the table of the docs.

    A buffer has at most one feature of each of these `kinds`.
    """

    names: tuple
    kinds: set
    storage: dict = field(default_factory=dict)
    buffer: dict = field(default_factory=dict)
    ray: dict = field(default_factory=dict)
    sampler: object = None


class Newest(rlstore.Sampler):
    def draw(self, items, n, rng):
        return items.get("id").argsort()[-n:] if len(items) >= n else None


def distance(achieved, goal):
    return (goal - achieved).sum(-1)


def arrived(achieved, goal):
    return (goal == achieved).all(-1)


def stamped(batch):
    return batch.set("stamp", batch["id"] + 1)


def feature(names, kinds="", **parts):
    names = tuple(names.split())
    return Feature(names, {names[0], *kinds.split()}, **parts)


def sampler(names, make, buffer=None, **arguments):
    kinds = "sampler max_uses" if buffer else "sampler"
    return feature(names, kinds, sampler=partial(make, **arguments), buffer=buffer or {})


HINDSIGHT = partial(rlstore.Hindsight, distance, "final", 1.0)
SLICES = partial(rlstore.SliceSampler, slice_len=3)
GROUPS = partial(rlstore.GroupSampler, size=2)
FEATURES = [
    *(feature(name, "storage") for name in ("ListStorage", "LazyMemmapStorage", "scratch_dir")),
    feature('device="cuda"', "storage"),
    feature("shared", buffer={"shared": True}),
    # Entries.
    feature("ragged", storage={"ragged": {TRAIL: 0, "map": (0, 1)}}),
    feature("sparse"),
    feature("text"),
    feature("dtypes", storage={"dtypes": {("observation", "half"): torch.float16, "tool": object}}),
    feature("keep_batch_dims", storage={"keep_batch_dims": True}),
    feature("dedupe", storage={"dedupe": ["observation"]}),
    feature("frame_stack", storage={"frame_stack": {FRAMES: (2, -1)}}),
    feature("compress", storage={"compress": ["observation"]}),
    feature("compress=[()] compress", "compress", storage={"compress": [()]}),
    feature("late", storage={"late": ["score"]}),
    feature('late=["td_error"] late', "late", storage={"late": ["td_error"]}),
    feature('late=["group"] late', "late", storage={"late": ["group"]}),
    # Samplers.
    sampler("RandomSampler", rlstore.RandomSampler),
    sampler("SamplerWithoutReplacement", rlstore.SamplerWithoutReplacement),
    sampler("PrioritizedSampler", rlstore.PrioritizedSampler, alpha=1, beta=1),
    sampler("SliceSampler", SLICES),
    sampler("burn_in SliceSampler", SLICES, slice_len=5, burn_in=2, strict_length=False),
    sampler("cross_episodes SliceSampler", SLICES, slice_len=7, cross_episodes=True),
    sampler("PrioritizedSliceSampler", rlstore.PrioritizedSliceSampler, slice_len=3),
    sampler("EpisodeSampler", rlstore.EpisodeSampler),
    sampler("FifoSampler max_uses", rlstore.FifoSampler, {"max_uses": 1}),
    sampler("GroupSampler", GROUPS, oldest_first=False),
    sampler("oldest_first GroupSampler max_uses", GROUPS, {"max_uses": 1}),
    sampler("Sampler", Newest),
    sampler("torchrl.SamplerWithoutReplacement", torchrl.SamplerWithoutReplacement),
    sampler("torchrl.SliceSampler", torchrl.SliceSampler, slice_len=2),
    *(
        sampler(f"torchrl.{make.__name__} torchrl.SliceSampler", make, slice_len=2)
        for make in (torchrl.SliceSamplerWithoutReplacement, torchrl.PrioritizedSliceSampler)
    ),
    # Ways of reading.
    feature("n_step gamma", "gamma", buffer={"n_step": 2, "gamma": 0.5}),
    feature("gamma", buffer={"gamma": 0.5}),
    feature("time_offsets", buffer={"time_offsets": {"observation": OFFSETS}}),
    feature(
        'time_offsets={"next":...} time_offsets',
        "time_offsets",
        buffer={"time_offsets": {"next": OFFSETS}},
    ),
    feature("hindsight", buffer={"hindsight": HINDSIGHT()}),
    feature(
        "terminated_fn hindsight",
        "hindsight",
        buffer={"hindsight": HINDSIGHT(terminated_fn=arrived)},
    ),
    feature("keys"),
    feature("prefetch", buffer={"prefetch": 2}),
    feature("transform", buffer={"transform": stamped}),
    feature("samples_per_insert", buffer={"samples_per_insert": 0.2}),
    feature("Mixture"),
    # Items that change or leave.
    *(
        feature(f'eviction="{rule}"', "eviction", buffer={"eviction": rule})
        for rule in ("lowest", "reservoir", "wait")
    ),
    feature("max_uses", buffer={"max_uses": 2}),
    feature("remove"),
    feature("update"),
    # Other fronts.
    feature("torchrl.TensorDictReplayBuffer"),
    feature("RayReplayBuffer", "ray", ray={"num_shards": 1}),
    feature("num_shards=2 RayReplayBuffer", "ray", ray={"num_shards": 2}),
    feature(
        "RayReplayBuffer(prefetch=...) RayReplayBuffer",
        "ray",
        ray={"prefetch": 2, "transform": stamped},
    ),
    # Copies. Without one of these, a new buffer `loads` a checkpoint.
    *(feature(name, "copy") for name in ("rlstore.load", "state_dict", "pickle")),
    feature("max_size rlstore.load", "copy"),
    feature("resume", "copy storage"),
]


# Two streams take turns at writing four steps, and their episodes have six and five.


def stream(n):
    return n // 4 % 2


def time(n):
    return n // 8 * 4 + n % 4


def after(n):
    return n + (5 if n % 4 == 3 else 1)


def before(n):
    return n - (1 if n % 4 else 5)


def ends(n):
    return (time(n) + 1) % (6 - stream(n)) == 0


def rank(n):
    return float(n * 7 % 41 + 1)


def goal(n):
    return torch.tensor([n, -2.0 * n])


ENTRIES = frozenset({"ragged", "sparse", "text", "dtypes", "keep_batch_dims"})


@cache
def seen(n, entries):
    """The observation of step n, with the kinds of entry that these features bring."""
    frames = torch.tensor([time(n), time(n) + 1], dtype=torch.uint8) + 100 * stream(n)
    found = {"frames": frames.repeat(64, 1), "achieved_goal": goal(n), "desired_goal": goal(-1)}
    if "ragged" in entries:
        found["trail"] = torch.full((n % 3, 2), n)
    if "sparse" in entries:
        found["sparse"] = (torch.arange(4) == n % 5).mul(n + 1.0).to_sparse()
    if "text" in entries:
        found["text"] = "é" * (n % 3) + str(n)
    if "dtypes" in entries:
        found["half"] = torch.tensor([n], dtype=torch.float16)
    if "keep_batch_dims" in entries:
        found["agents"] = TensorDict(place=torch.full((3, 2), n), batch_size=[3])
    return found


@cache
def step(n, entries, updated=False):
    """Step n, as it comes back."""
    m = n + 100 * updated
    done = torch.tensor([ends(n)])
    following = {"reward": torch.tensor([n + 0.0]), "done": done, "terminated": done}
    found = {
        "id": torch.tensor(n),
        "stream": torch.tensor(stream(n)),
        "group": torch.tensor(n // 2),
        "td_error": torch.tensor(rank(n)),
        "score": torch.tensor(n / 2),
        "action": torch.tensor([m]),
        "observation": seen(n, entries),
        "next": {"observation": seen(after(n), entries), **following},
    }
    if "ragged" in entries:
        found["map"] = torch.full((m % 3, m % 4), m)
    if "dtypes" in entries:
        found["tool"] = {"calls": [m] * (m % 3)}
    return found

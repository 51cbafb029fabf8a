"""The buffers of TorchRL scripts, with 200,000 steps of 24 observations in episodes of 500.

The same calls are made on `rlstore.torchrl`, or with `peer` on TorchRL.
"""

import importlib
from itertools import count
from typing import Any

import torch
from tensordict import TensorDict

from asv_bench.workloads import Operation

SIZE, EPISODE, BATCH = 200_000, 500, 256
SAMPLERS = ["random", "passes", "slices", "prioritized slices"]


def episode(number: int, steps: int = EPISODE) -> TensorDict:
    following = {"obs": torch.zeros(steps, 24), "reward": torch.zeros(steps, 1)}
    following["done"] = torch.zeros(steps, 1, dtype=torch.bool)
    data = {"obs": torch.zeros(steps, 24), "action": torch.zeros(steps, 6), "next": following}
    return TensorDict({**data, "episode": torch.full((steps,), number)}, [steps])


def full(sampler: str, peer: bool) -> Any:
    try:
        lib = importlib.import_module("torchrl.data.replay_buffers" if peer else "rlstore.torchrl")
    except ImportError as error:
        raise NotImplementedError(str(error)) from None
    slices = {"slice_len": 4, "traj_key": "episode", "cache_values": True}
    drawer = {
        "random": lib.RandomSampler,
        "passes": lib.SamplerWithoutReplacement,
        "slices": lambda: lib.SliceSampler(**slices),
        "prioritized slices": lambda: lib.PrioritizedSliceSampler(SIZE, 0.7, 0.5, **slices),
    }[sampler]()
    storage = lib.LazyTensorStorage(SIZE)
    buffer = lib.TensorDictReplayBuffer(storage=storage, sampler=drawer, batch_size=BATCH)
    buffer.extend(episode(0, SIZE).set("episode", torch.arange(SIZE) // EPISODE))
    return buffer


def sample(sampler: str, peer: bool = False) -> Operation:
    return full(sampler, peer).sample


def step(sampler: str, peer: bool = False) -> Operation:
    """Write 10 steps, and sample 256."""
    buffer, steps, written = full(sampler, peer), episode(0, 10), count(SIZE, 10)
    ids = steps["episode"]

    def run() -> None:
        ids.fill_(next(written) // EPISODE)
        buffer.extend(steps)
        buffer.sample()

    return run

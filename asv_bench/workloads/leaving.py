"""Control steps that leave by each eviction rule, and one small key beside large ones."""

from collections.abc import Sized
from itertools import cycle

import numpy as np
import torch

import rlstore
from asv_bench.workloads import Operation, buffers, control

RULES = ["oldest", "removed", "lowest", "reservoir", "queue"]
SCORE = ("next", "reward")


def write_and_sample(rule: str, size: int, device: str = "cpu") -> Operation:
    """Write 256 steps into a full buffer, then draw 256. "removed" is "oldest" after a `remove`."""
    options = {
        "lowest": {"eviction": "lowest", "priority_key": SCORE},
        "reservoir": {"eviction": "reservoir"},
        "queue": {"eviction": "wait", "max_uses": 1, "sampler": rlstore.FifoSampler()},
    }.get(rule, {})
    storage = rlstore.LazyTensorStorage(size, device=device)
    buffer = rlstore.ReplayBuffer(storage=storage, batch_size=buffers.BATCH, **options)
    steps = control.steps(device)
    for _ in range(size // control.CHUNK):
        buffer.extend(steps)
    if rule == "removed":
        buffer.remove([0])
    writes = cycle(steps[: 64 * buffers.BATCH].clone().split(buffers.BATCH))

    def run() -> object:
        batch, write = buffer.sample(), next(writes)
        write[SCORE].add_(0.01)  # so that new steps go on beating stored ones
        return batch, buffer.extend(write)

    return run


def small_key(call: str, pixels: int) -> Operation:
    """`get` or `update` the reward of 256 of 10,000 items, which have so many bytes besides."""
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(10_000))
    chunk = {"pixels": torch.ones(500, pixels, dtype=torch.uint8), "reward": torch.rand(500)}
    for _ in range(20):
        buffer.extend(chunk)
    index, new = torch.randperm(10_000)[: buffers.BATCH], {"reward": torch.rand(buffers.BATCH)}
    if call == "get":
        return lambda: buffer.get(["reward"], index)
    return lambda: buffer.update(index, new)


def own_sampler() -> Operation:
    class Recent(rlstore.Sampler):  # here, since older trees lack its base
        def draw(self, items: Sized, n: int, rng: np.random.Generator) -> np.ndarray:
            return rng.integers(len(items) - 1000, len(items), n)

    storage = rlstore.LazyTensorStorage(control.CHUNK)
    buffer = rlstore.ReplayBuffer(storage=storage, sampler=Recent(), batch_size=buffers.BATCH)
    buffer.extend(control.steps())
    return buffer.sample

"""A million steps of continuous control: 17 observations, 6 actions, a reward and a flag."""

from functools import cache
from itertools import cycle
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers

SIZE = 1_000_000
CHUNK = 50_000
SMALL_SIZE = 100_000
ALPHA, BETA = 0.6, 0.4


@cache
def arrays(count: int = CHUNK) -> dict[str, Any]:
    """`count` steps as nested NumPy arrays. A full buffer holds this chunk many times over."""
    rng = np.random.default_rng(0)
    return {
        "observation": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "next": {
            "observation": rng.random((count, 17), np.float32),
            "reward": rng.random((count, 1), np.float32),
            "done": rng.random((count, 1)) < 0.001,
        },
    }


def steps(device: str = "cpu") -> TensorDict:
    return TensorDict(arrays(), [CHUNK]).to(device)


def step() -> dict[str, Any]:
    """One step as NumPy values, the way an environment loop has it."""
    data = arrays()
    following = {key: value[0] for key, value in data["next"].items()}
    return {"observation": data["observation"][0], "action": data["action"][0], "next": following}


def priorities(device: str = "cpu") -> list[torch.Tensor]:
    """Batches of new priorities, to be used in turn."""
    generator = torch.Generator().manual_seed(0)
    return list((torch.rand(64, buffers.BATCH, generator=generator) + 0.01).to(device))


def full(
    sampler: str,
    device: str = "cpu",
    library: ModuleType = rlstore,
    front: str = "ReplayBuffer",
) -> Any:
    buffer = getattr(library, front)(
        storage=buffers.storage(library, "tensor", SIZE, device),
        sampler=buffers.sampler(library, sampler, SIZE, ALPHA, BETA),
        batch_size=buffers.BATCH,
    )
    chunk = steps(device)
    for _ in range(SIZE // CHUNK):
        buffer.extend(chunk)
    return buffer


def sample(device: str = "cpu", **peer: Any) -> Operation:
    return full("random", device, **peer).sample


def sample_and_update(device: str = "cpu") -> Operation:
    buffer, new = full("prioritized", device), cycle(priorities(device))
    return lambda: buffer.update_priority(buffer.sample()["index"], next(new))


def add(sampler: str, device: str = "cpu") -> Operation:
    buffer, item = full(sampler, device), step()
    return lambda: buffer.add(item)


def few_rows() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {key: rng.random((128, 17), np.float32) for key in ("state", "action", "next_state")}


def small_extend() -> Operation:
    buffer, rows = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(SMALL_SIZE)), few_rows()
    while len(buffer) < SMALL_SIZE:
        buffer.extend(rows)
    return lambda: buffer.extend(rows)

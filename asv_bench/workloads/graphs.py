"""Graphs of 5 to 60 nodes: `nodes` float32 [n, 16] and `edge_index` int64 [2, 3n]."""

from functools import cache
from typing import Any

import numpy as np
import torch

import rlstore
from asv_bench.workloads import Operation, buffers

SIZE = 20_000
CHUNK = 2_000
RAGGED = {"nodes": 0, "edge_index": 1}


@cache
def items(count: int = CHUNK, seed: int = 0, device: str = "cpu") -> list[dict[str, torch.Tensor]]:
    """`count` graphs. A full buffer holds this chunk many times over."""
    rng = np.random.default_rng(seed)
    return [
        {
            "nodes": torch.from_numpy(rng.random((n, 16), np.float32)).to(device),
            "edge_index": torch.from_numpy(rng.integers(n, size=(2, 3 * n))).to(device),
        }
        for n in rng.integers(5, 61, count).tolist()
    ]


def empty(storage: str = "tensor", device: str = "cpu", size: int = SIZE) -> Any:
    return rlstore.ReplayBuffer(
        storage=buffers.storage(rlstore, storage, size, device, ragged=RAGGED),
        batch_size=buffers.BATCH,
    )


def full(storage: str = "tensor", device: str = "cpu") -> Any:
    buffer = empty(storage, device)
    for _ in range(SIZE // CHUNK):
        buffer.extend(items(device=device))
    return buffer


def sample(storage: str = "tensor", device: str = "cpu") -> Operation:
    return full(storage, device).sample


def extend(storage: str = "tensor", device: str = "cpu") -> Operation:
    """Write a list of 100 graphs into a ring of 1,000 that has wrapped."""
    buffer, graphs = empty(storage, device, size=1_000), items(device=device)[:100]
    for _ in range(30):
        buffer.extend(graphs)
    return lambda: buffer.extend(graphs)

"""Small images: `a` float32 [5] and `("b", "c")` uint8 [3, 32, 32]."""

from functools import cache
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers

SIZES = {"list": 4_000, "tensor": 10_000, "memmap": 10_000}
POPULATE = 400
ALPHA, BETA = 1.0, 0.9


@cache
def items(count: int, device: str = "cpu") -> TensorDict:
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(count, 5, generator=generator)
    words = torch.randint(-(2**63), 2**63 - 1, (count, 3, 32, 4), generator=generator)
    return TensorDict({"a": a, "b": {"c": words.view(torch.uint8)}}, [count]).to(device)


def empty(
    storage: str,
    sampler: str,
    device: str = "cpu",
    library: ModuleType = rlstore,
    front: str = "ReplayBuffer",
) -> Any:
    size = SIZES[storage]
    return getattr(library, front)(
        storage=buffers.storage(library, storage, size, device),
        sampler=buffers.sampler(library, sampler, size, ALPHA, BETA),
        batch_size=buffers.BATCH,
    )


def full(storage: str, sampler: str, device: str = "cpu", **peer: Any) -> Any:
    buffer = empty(storage, sampler, device, **peer)
    buffer.extend(items(SIZES[storage], device))
    return buffer


def sample(storage: str, sampler: str, device: str = "cpu", **peer: Any) -> Operation:
    return full(storage, sampler, device, **peer).sample


def iterate(storage: str, sampler: str, device: str = "cpu", **peer: Any) -> Operation:
    return buffers.endless(full(storage, sampler, device, **peer)).__next__


def populate(storage: str, sampler: str, device: str = "cpu", **peer: Any) -> Operation:
    """Make a buffer, write 400 items into it and drop it."""
    data = items(POPULATE, device)
    return lambda: empty(storage, sampler, device, **peer).extend(data)

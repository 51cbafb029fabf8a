"""The pixels workload in a buffer that processes could share, with one user."""

from functools import partial
from typing import Any

import rlstore
from asv_bench.workloads import Operation, buffers, pixels

STORAGES = ["tensor", "memmap"]


def full(storage: str, sampler: str, shared: bool) -> Any:
    size = pixels.SIZES[storage]
    buffer = rlstore.ReplayBuffer(
        storage=buffers.storage(rlstore, storage, size),
        sampler=buffers.sampler(rlstore, sampler, size, pixels.ALPHA, pixels.BETA),
        batch_size=buffers.BATCH,
        shared=shared,
    )
    buffer.extend(pixels.items(size))
    return buffer


def sample(storage: str, sampler: str, shared: bool = True) -> Operation:
    return full(storage, sampler, shared).sample


def extend(storage: str, sampler: str, shared: bool = True) -> Operation:
    """Write 400 items into a full ring."""
    return partial(full(storage, sampler, shared).extend, pixels.items(pixels.POPULATE))

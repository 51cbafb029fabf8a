"""Small images through the nine pairs of storage and sampler."""

import mmap
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import Operation, buffers, pixels


def columns(count: int) -> list[np.ndarray]:
    return [leaf.numpy() for leaf in pixels.items(count).values(True, True)]


def bare_sample(storage: str) -> Operation:
    """A uniform draw and one gather a column."""
    size, rng = pixels.SIZES[storage], np.random.default_rng(0)
    stored = [column.copy() for column in columns(size)]

    def run() -> list[torch.Tensor]:
        index = rng.integers(size, size=buffers.BATCH)
        return [torch.from_numpy(column.take(index, 0)) for column in stored]

    return run


def bare_populate(storage: str) -> Operation:
    data, size = columns(pixels.POPULATE), pixels.SIZES[storage]

    def allocate(column: np.ndarray) -> np.ndarray:
        shape = (size, *column.shape[1:])
        if storage == "tensor":
            return np.empty(shape, column.dtype)
        with tempfile.TemporaryFile() as file:
            file.truncate(size * column[0].nbytes)
            return np.ndarray(shape, column.dtype, mmap.mmap(file.fileno(), 0))

    def to_columns() -> None:
        for column in data:
            allocate(column)[: len(column)] = column

    def to_list() -> list[tuple[bytes, bytes]]:
        return [(a.tobytes(), c.tobytes()) for a, c in zip(*data, strict=True)]

    return to_list if storage == "list" else to_columns


def rows(device: str) -> Iterator[Row]:
    for workload in (pixels.sample, pixels.iterate):
        for storage, sampler in product(buffers.STORAGES, buffers.SAMPLERS):
            contenders = {
                "rlstore": partial(workload, storage, sampler),
                "TorchRL": _torchrl.fronts(workload, storage, sampler),
                "bare": partial(bare_sample, storage),
            }
            name = f"{workload.__name__} {storage}, {sampler}"
            yield Race(name, contenders, [Faster(5, "TorchRL")])
    for storage, times in {"list": 4, "tensor": 4, "memmap": 1.5}.items():
        contenders = {
            "rlstore": partial(pixels.populate, storage, "random"),
            "TorchRL": _torchrl.fronts(pixels.populate, storage, "random"),
            "bare": partial(bare_populate, storage),
        }
        yield Race(f"populate {storage}", contenders, [Faster(times, "TorchRL")])

"""Checkpoints of small images or of graphs, in the temporary folder."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

import rlstore
from asv_bench.workloads import Operation, buffers, graphs, pixels

CHUNK = 2_500
SMALL, GIGABYTE = CHUNK, 130 * CHUNK  # items of 3,092 bytes


class Scratch:
    """A path that doesn't exist yet, in a folder that is removed with this object."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rlstore-bench-")

    def __fspath__(self) -> str:
        return str(Path(self._folder.name, "saved"))


def full(size: int, storage: str = "tensor") -> Any:
    buffer = rlstore.ReplayBuffer(storage=buffers.storage(rlstore, storage, size))
    for _ in range(size // CHUNK):
        buffer.extend(pixels.items(CHUNK))
    return buffer


def _buffer(data: str, size: int) -> Any:
    if data == "pixels":
        return full(size)
    buffer = graphs.empty(size=graphs.CHUNK)
    buffer.extend(graphs.items())
    return buffer


def save(data: str) -> Operation:
    return partial(_buffer(data, SMALL).save, Scratch())


def load(data: str = "pixels", size: int = SMALL) -> Operation:
    _buffer(data, size).save(path := Scratch())
    return partial(rlstore.load, path)


def round_trip(size: int) -> Operation:
    buffer, path = full(size), Scratch()
    return lambda: (buffer.save(path), rlstore.load(path))


def peak_heap(size: int) -> int:
    """The most bytes allocated at once while a memmap buffer is saved and loaded."""
    buffer, path = full(size, "memmap"), Scratch()
    tracemalloc.start()
    try:
        buffer.save(path)
        rlstore.load(path).close()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

"""The most memory that a buffer takes while it fills, grows and is saved."""

import ctypes
import gc
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import rlstore

T = TypeVar("T")
FRAME = 84 * 84
EPISODE = 25


def resident(function: Callable[[], T]) -> tuple[T, int]:
    """What `function` returns, and how far it raised the process's resident memory, on Linux."""
    status = Path("/proc/self/status")
    if not status.exists():
        raise NotImplementedError("the peak of resident memory is read from Linux's /proc")

    def peak() -> int:
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024

    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", id)(0)  # or freed memory would be reused unseen
    status.with_name("clear_refs").write_text("5")  # the peak starts again from now
    before = peak()
    return function(), peak() - before


def frames(streams: int, stack: int = 1, size: int = 50_000, shared: bool = False) -> float:
    """The peak while a ring of deduplicated frames fills and laps, over its `nbytes`."""
    steps = max(256 // streams, 1)  # of each stream in one write
    pixels = np.zeros((2, steps, streams, stack, FRAME), np.uint8)
    pixels.fill(1)  # so that these are resident beforehand
    stream = np.arange(streams)

    def fill(size: int, count: int) -> int:
        stacked = {"observation": stack} if stack > 1 else None
        storage = rlstore.LazyTensorStorage(size, dedupe=["observation"], frame_stack=stacked)
        with rlstore.ReplayBuffer(storage=storage, shared=shared) as buffer:
            for start in range(0, count, steps):
                episode, t = np.divmod(np.arange(start, start + steps)[:, None] + stream, EPISODE)
                ages = t[..., None] + np.arange(2)[:, None, None, None] + np.arange(1 - stack, 1)
                marks = pixels.view(np.int32)
                marks[..., 0], marks[..., 1] = ages.clip(0), episode[..., None]
                now, following = pixels.reshape(2, -1, stack, FRAME)
                after = {"observation": following, "done": t.ravel() == EPISODE - 1}
                buffer.extend({"observation": now, "stream": np.tile(stream, steps), "next": after})
            return buffer.nbytes

    fill(8, 2 * steps)  # loads the compiled loops
    nbytes, peak = resident(lambda: fill(size, 5 * size // (2 * streams)))
    return peak / nbytes


def _rows(count: int, length: int, width: int) -> dict[str, Any]:
    """`count` rows of about `length` units, each of `width` floats."""
    lengths = torch.arange(count) % length + length // 2
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    values = torch.ones(int(offsets[-1]), width)
    return {"rows": torch.nested.nested_tensor_from_jagged(values, offsets)}


def pool(nbytes: int, shared: bool = False) -> float:
    """The peak while ragged rows fill a ring, and longer ones then lap it, over their bytes."""
    short, long = _rows(64, 32, 256), _rows(64, 64, 256)
    writes = nbytes // long["rows"].values().nbytes

    def fill(writes: int) -> None:
        storage = rlstore.LazyTensorStorage(64 * writes)
        with rlstore.ReplayBuffer(storage=storage, shared=shared) as buffer:
            for rows in [short] * (3 * writes // 2) + [long] * (2 * writes):
                buffer.extend(rows)
            buffer.sample(1)

    fill(1)
    return resident(lambda: fill(writes))[1] / (writes * long["rows"].values().nbytes)


def short_rows(count: int) -> dict[str, float]:
    """The most megabytes of heap to fill, save, resume and load a memmap of short ragged rows."""
    rows, found = _rows(50_000, 4, 1), {}

    def measured(name: str, function: Callable[[], T]) -> T:
        tracemalloc.start()
        try:
            result = function()
            found[name] = tracemalloc.get_traced_memory()[1] / 1e6
            return result
        finally:
            tracemalloc.stop()

    def run(size: int, live: Path, saved: Path) -> None:
        def opened() -> Any:
            storage = rlstore.LazyMemmapStorage(size, scratch_dir=live, resume=True)
            return rlstore.ReplayBuffer(storage=storage)

        with opened() as buffer:
            measured("fill", lambda: sum(len(buffer.extend(rows)) for _ in range(0, size, 33_000)))
            measured("save", lambda: buffer.save(saved))
        with measured("resume", opened) as buffer:
            measured("load", lambda: buffer.loads(saved))

    for size in (8, count):  # the first loads the compiled loops
        with tempfile.TemporaryDirectory() as folder:
            run(size, Path(folder, "live"), Path(folder, "saved"))
    return found

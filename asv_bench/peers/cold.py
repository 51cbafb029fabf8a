"""A memmap that isn't in the page cache, beside the system's own calls on the same files."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from asv_bench.rows import Limit, Row
from asv_bench.workloads.buffers import BATCH
from asv_bench.workloads.cold import Cold

Call = Callable[[Cold], object]


def pread(cold: Cold) -> None:
    """Read the rows of random slots, one call for each row of each column."""
    slots = np.random.default_rng().integers(cold.size, size=BATCH).tolist()
    for path in cold.files():
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            np.lib.format.read_magic(file)
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
            start = file.tell()
            if shape[0] == cold.size:
                width = (path.stat().st_size - start) // cold.size
                for slot in slots:
                    os.pread(file.fileno(), width, start + slot * width)


def copy(cold: Cold) -> None:
    """Copy the files over their last copies, and sync them as a save does."""
    Path(cold.saved).with_name("copy").mkdir(exist_ok=True)
    for path in cold.files():
        target = shutil.copyfile(path, Path(cold.saved).with_name("copy") / path.name)
        with target.open("rb") as file:
            os.fsync(file.fileno())


def ratio(ours: Call, theirs: Call, size: int, turns: int, layout: str = "plain") -> float:
    """The median time of `ours` over that of `theirs`. They take turns, each from a cold start."""
    cold = Cold(layout, size)
    seconds: dict[Call, list[float]] = {ours: [], theirs: []}
    for _ in range(turns):
        for call, times in seconds.items():
            cold.evict()
            start = time.perf_counter()
            call(cold)
            times.append(time.perf_counter() - start)
    return statistics.median(seconds[ours]) / statistics.median(seconds[theirs])


def rows(device: str) -> Iterator[Row]:
    sample = partial(ratio, partial(Cold.sample, batch=BATCH), pread, 20_000, 11)
    yield Limit("sample 256 of 20,000 Atari steps", sample, 2, "times pread")
    narrow = partial(ratio, partial(Cold.sample, batch=BATCH), pread, 1_000_000, 11, "control")
    yield Limit("sample 256 of 1,000,000 control steps", narrow, 2, "times pread")
    save = partial(ratio, Cold.save, copy, 5_000, 5)
    yield Limit("save 5,000 Atari steps", save, 2, "times a copy")

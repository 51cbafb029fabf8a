"""A checkpoint of 1 GB beside plain NumPy, which syncs too but computes no checksum.

Loads read from the page cache, which is the hardest case for a checksum to keep up with.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from asv_bench.rows import Limit, Race, Row, Within
from asv_bench.workloads import Operation, disk, pixels


def columns() -> list[np.ndarray]:
    leaves = pixels.items(disk.CHUNK).values(True, True)
    return [np.concatenate([leaf.numpy()] * (disk.GIGABYTE // disk.CHUNK)) for leaf in leaves]


def write(arrays: list[np.ndarray], folder: disk.Scratch) -> None:
    Path(folder).mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        with Path(folder, f"{number}.npy").open("wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())


def read(folder: disk.Scratch) -> list[np.ndarray]:
    return [np.load(file) for file in Path(folder).iterdir()]


def numpy_round_trip() -> Operation:
    arrays, folder = columns(), disk.Scratch()
    return lambda: (write(arrays, folder), read(folder))


def numpy_load() -> Operation:
    write(columns(), folder := disk.Scratch())
    return partial(read, folder)


def heap_growth() -> float:
    disk.peak_heap(disk.SMALL)  # imports
    return (disk.peak_heap(100 * disk.CHUNK) - disk.peak_heap(10 * disk.CHUNK)) / 1e6


def info_seconds() -> float:
    disk.full(disk.SMALL).save(path := disk.Scratch())
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        command = [sys.executable, "-m", "rlstore", "info", os.fspath(path)]
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def rows(device: str) -> Iterator[Row]:
    contenders = {"rlstore": partial(disk.round_trip, disk.GIGABYTE), "NumPy": numpy_round_trip}
    yield Race("save and load 1 GB", contenders, [Within(1.5, "NumPy")])
    contenders = {"rlstore": partial(disk.load, size=disk.GIGABYTE), "NumPy": numpy_load}
    yield Race("load 1 GB alone, from the page cache", contenders)
    yield Limit("more heap to save and load a memmap of 770 MB than of 77 MB", heap_growth, 1, "MB")
    yield Limit("rlstore info", info_seconds, 0.5, "s")

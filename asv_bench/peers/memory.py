"""Bytes held, slack included, beside the bytes of the data."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Limit, Row
from asv_bench.workloads import control, memory, peaks


def dense(sampler: str) -> float:
    held, payload = memory.dense(sampler)
    return held / (1.05 * payload + 64 * control.SIZE)


def ragged(storage: str) -> float:
    held, payload = memory.ragged(storage)
    return held / payload


def heap(count: int) -> float:
    return max(peaks.short_rows(count).values())


def rows(device: str) -> Iterator[Row]:
    for sampler in ("random", "prioritized"):
        unit = "× (1.05 × payload + 64 B an item)"
        yield Limit(f"dense columns, {sampler}", partial(dense, sampler), 1, unit)
    for storage in ("tensor", "memmap"):
        name = f"ragged columns after ten laps, {storage}"
        yield Limit(name, partial(ragged, storage), 1.5, "× the largest live payload")
    for streams, stack in product((1, 4096), (1, 4)):
        name = f"peak while frames fill and lap, stacks of {stack}, {streams:,} stream"
        name += "s" * (streams > 1)
        yield Limit(name, partial(peaks.frames, streams, stack), 1.25, "× nbytes")
    for shared in (False, True):
        name = "peak while a pool grows to 1.6 GB" + ", shared" * shared
        yield Limit(name, partial(peaks.pool, 1_600_000_000, shared), 1.6, "× the payload")
    name = "heap to fill, save, resume and load a memmap of 5,000,000 short rows"
    yield Limit(name, partial(heap, 5_000_000), 64, "MB")

"""Bytes held, slack included, beside the bytes of the data."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Limit, Row
from asv_bench.workloads import control, memory


def dense(sampler: str) -> float:
    held, payload = memory.dense(sampler)
    return held / (1.05 * payload + 64 * control.SIZE)


def ragged(storage: str) -> float:
    held, payload = memory.ragged(storage)
    return held / payload


def rows(device: str) -> Iterator[Row]:
    for sampler in ("random", "prioritized"):
        unit = "× (1.05 × payload + 64 B an item)"
        yield Limit(f"dense columns, {sampler}", partial(dense, sampler), 1, unit)
    for storage in ("tensor", "memmap"):
        name = f"ragged columns after ten laps, {storage}"
        yield Limit(name, partial(ragged, storage), 1.5, "× the largest live payload")

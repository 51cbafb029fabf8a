"""Rows of varying size, packed in a circular pool that grows and reuses evicted space.

Rows are appended at `head`, an address that only rises; unit a lies at `values[a % size]`.
Each slot has a span: the address of its row, then the row's extents. Space is free once no
stored span reaches back to it, so nothing is moved while items leave in the order they came.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlstore.atomic import always
from rlstore.columns.column import Column, Located, fill_from, rows_per_chunk
from rlstore.columns.memory import Memory
from rlstore.columns.ring import Ring
from rlstore.columns.table import write_around
from rlstore.disk.streams import Source, Stream
from rlstore.kernels.rows import take_spans
from rlstore.schema.arrays import Array, numpy_dtype, to_numpy
from rlstore.schema.parts import Part, Rows, sizes_of, starts_of
from rlstore.system.pages import Stretches

HEAD, TAIL = 0, 1

Staged = tuple[int, Array, np.ndarray]
"""The address at which new units go, those units, and the spans of the slots that get them."""


class Pool(Column):
    """The arrays `name.values`, `name.spans` and `name.ends` (the head, and a bound on the tail).

    A slot has `refs` spans. Spans may share a row.
    """

    grows = stages = True
    growth = 1.4  # of a new pool, over the units that it must hold
    slack = 0.1  # the share that must be free, so that the search for the tail stays rare

    def __init__(self, memory: Memory, name: str, capacity: int, part: Part, refs: int = 1) -> None:
        self.memory, self.name, self.part = memory, name, part
        self._shape = (capacity, refs, 1 + part.rank)
        self.rebind()

    def rebind(self) -> None:
        memory, part, values = self.memory, self.part, f"{self.name}.values"
        size = len(memory.blocks[values]) if values in memory.blocks else 1
        self.values = memory.block(values, (max(size, 1), *part.shape), part.dtype, part.on_host)
        self.spans = memory.block(f"{self.name}.spans", self._shape, torch.int64)
        self.ends = memoryview(memory.block(f"{self.name}.ends", (2,), torch.int64))

    def stage(self, rows: Any) -> Staged:
        head = self.ends[HEAD]
        starts = starts_of(sizes_of(rows.extents)) + head
        return head, rows.values, np.concatenate([starts[:, None], rows.extents], 1)[:, None]

    def stage_one(self, row: Rows) -> tuple[int, Array, np.ndarray]:
        return self.ends[HEAD], row.values, row.extents[0]

    def put(self, slot: int, row: tuple[int, Array, np.ndarray]) -> None:
        address, values, extents = row
        self._append(address, values)
        span = self.spans[slot, 0]
        span[0], span[1:] = address, extents

    def write(self, start: int, rows: Staged) -> None:
        self._append(*rows[:2])
        write_around(self.memory, self.spans, start, rows[2])

    def scatter(self, slots: np.ndarray, rows: Staged) -> None:
        self._append(*rows[:2])
        self.spans[slots] = rows[2]

    def _append(self, address: int, values: Array) -> None:
        write_around(self.memory, self.values, address % len(self.values), values)
        self.ends[HEAD] = address + len(values)

    def take(self, slots: np.ndarray) -> Any:
        return self.read(self.spans.take(slots, 0)[:, 0])

    def locate(self, slots: np.ndarray) -> Located | None:
        return None if self.part.on_host else Located(self.values, self.spans.take(slots, 0), None)

    def footprint(self, slots: np.ndarray, refs: slice = slice(None)) -> Iterator[Stretches]:
        yield Stretches(self.spans, slots, 1)
        spans = self.spans.take(slots, 0)[:, refs].reshape(-1, self.spans.shape[-1])
        yield Stretches(self.values, spans[:, 0], sizes_of(spans[:, 1:]))

    def upcoming(self, start: int, count: int) -> Iterator[Stretches]:
        yield Stretches(self.spans, np.array([start]), count)
        units = count * len(self.values) // len(self.spans)
        yield Stretches(self.values, np.array([self.ends[HEAD]]), units)

    def read(self, spans: np.ndarray) -> Rows:
        """A copy of the rows with these spans."""
        extents = np.ascontiguousarray(spans[:, 1:])
        return Rows(take_spans(self.values, spans[:, 0], sizes_of(extents)), extents)

    def extents(self, slots: np.ndarray) -> np.ndarray:
        return self.spans[slots, 0, 1:]

    def fits(self, rows: Any) -> bool:
        return self.ends[HEAD] - self.ends[TAIL] + len(rows.values) <= len(self.values)

    def make_room(self, rows: Any, kept: np.ndarray, leaving: np.ndarray) -> None:
        head, size, incoming = self.ends[HEAD], len(self.values), len(rows.values)
        tail = self._tail(kept)
        if head - tail + incoming <= size * (1 - self.slack):
            # The write may yet be refused, so the rows that are leaving still count.
            self.ends[TAIL] = min(tail, self._tail(leaving))
            return
        packing = _Packing(self.spans, kept, leaving)
        needed = max(packing.total, packing.kept + incoming)
        self.memory.claim((packing.total + incoming) * self.values[:1].nbytes + self.spans.nbytes)

        def repack() -> None:
            values = self._renew(self._size_for(needed, len(kept) + self._items_in(rows)))
            position = 0
            for chunk in packing.chunks(self.values):
                self.memory.write(values, position, chunk)
                position += len(chunk)
            spans = self.memory.create(f"{self.name}.spans", self._shape, torch.int64)
            spans[packing.slots] = packing.spans
            self.memory.create(f"{self.name}.ends", (2,), torch.int64)[HEAD] = packing.total

        always(lambda: self.memory.change(repack), self.rebind)

    def _items_in(self, rows: Any) -> int:
        return len(rows.extents)

    def _size_for(self, units: int, items: int) -> int:
        """The size of a new pool, when `items` items take `units` units."""
        # Finding the tail reads every span, so a pool of nearly empty rows gets extra room.
        least = min(items, self._shape[0]) // max(self.values[:1].nbytes, 1)
        return max(math.ceil(units * self.growth), least, 1)

    def _renew(self, size: int) -> Any:
        shape = (size, *self.part.shape)
        return self.memory.create(f"{self.name}.values", shape, self.part.dtype, self.part.on_host)

    def _tail(self, slots: np.ndarray) -> int:
        """The lowest address that these slots use."""
        spans = self.spans.take(slots, 0)
        used = sizes_of(spans[..., 1:]) > 0
        return int(spans[..., 0].min(where=used, initial=self.ends[HEAD]))

    def export(self, ring: Ring) -> dict[str, Stream]:
        packing = _Packing(self.spans, ring.slots(), ring.slots(stop=0))
        spans = np.zeros((ring.filled, *self._shape[1:]), np.int64)
        spans[packing.slots] = packing.spans
        chunks = (
            chunk if isinstance(chunk, np.ndarray) else to_numpy(chunk)
            for chunk in packing.chunks(self.values)
        )
        values = Stream((packing.total, *self.part.shape), numpy_dtype(self.part.dtype), chunks)
        return pool_streams(self.name, values, spans)

    def restore(self, source: Source, ring: Ring) -> None:
        fill_from(source, f"{self.name}.spans", self.spans, ring.filled)
        fill_from(source, f"{self.name}.ends", np.asarray(self.ends), 2)
        size = source.shape(f"{self.name}.values")[0]
        # A checkpoint's rows fill their array, and their addresses mean the same in a larger one.
        packed = self.ends[HEAD] == size
        values = self._renew(self._size_for(size, len(ring)) if packed else size)
        fill_from(source, f"{self.name}.values", values, 0)
        self.rebind()

    def check(self, ring: Ring) -> None:
        spans, head = self.spans.take(ring.slots(), 0), self.ends[HEAD]
        sizes = spans[..., 1:].prod(-1, np.float64)
        starts = spans[..., 0]
        inside = (starts >= head - len(self.values)) & (starts + sizes <= head)
        if not (0 <= head < 2**62 and (spans >= 0).all() and (inside | (sizes == 0)).all()):
            raise ValueError(f"the array '{self.name}.spans' points outside its values")
        self.ends[TAIL] = self._tail(ring.slots())

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.spans.nbytes


def pool_streams(name: str, values: Stream, spans: np.ndarray) -> dict[str, Stream]:
    """The arrays of a pool whose rows lie end to end from address 0."""
    ends = np.array([values.shape[0], 0], np.int64)
    return {
        f"{name}.values": values,
        f"{name}.spans": Stream.of(spans),
        f"{name}.ends": Stream.of(ends),
    }


class _Packing:
    """A plan to lay rows end to end: first those that only `leaving` uses, then the others."""

    def __init__(self, spans: np.ndarray, kept: np.ndarray, leaving: np.ndarray) -> None:
        self.slots = np.concatenate([leaving, kept])
        self.spans = spans.take(self.slots, 0)
        flat = self.spans.reshape(-1, spans.shape[-1])
        sizes = sizes_of(flat[:, 1:])
        used = np.flatnonzero(sizes)
        # Rows in use don't overlap, so an address names one. Find the last span of each.
        used = used[::-1]
        starts, last, row = np.unique(flat[used, 0], return_index=True, return_inverse=True)
        order = np.argsort(-last)
        self._starts, self._sizes = starts[order], sizes[used[last[order]]]
        addresses = np.empty_like(starts)
        addresses[order] = starts_of(self._sizes)
        flat[:, 0] = 0
        flat[used, 0] = addresses[row]
        self.total = int(self._sizes.sum())
        self.kept = int(self._sizes[used[last[order]] >= len(leaving) * spans.shape[1]].sum())

    def chunks(self, values: Any) -> Iterator[Any]:
        """The units in their new order, a few megabytes at a time."""
        step = rows_per_chunk(values)
        stops = self._sizes.cumsum()
        for start in range(0, self.total, step):
            stop = min(start + step, self.total)
            rows = slice(stops.searchsorted(start, "right"), stops.searchsorted(stop) + 1)
            begins = stops[rows] - self._sizes[rows]
            skipped = np.maximum(start - begins, 0)
            sizes = np.minimum(stops[rows], stop) - begins - skipped
            yield take_spans(values, self._starts[rows] + skipped, sizes)

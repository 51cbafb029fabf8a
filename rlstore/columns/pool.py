"""Rows of varying size, packed in a circular pool that grows and reuses evicted space.

Rows are appended at `head`, an address that only rises; unit a lies at `values[a % size]`.
Each slot has a span: the address of its row, then the row's extents. Space is free once no
stored span reaches back to it, so nothing is moved while items leave in the order they came.
A pool that grows keeps its addresses. Only one with many gaps, as assignment leaves, is packed.
"""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch

from rlstore.atomic import always
from rlstore.columns.column import Column, Located, fill_from, rows_per_chunk
from rlstore.columns.packing import OwnRows, Packing
from rlstore.columns.table import write_around
from rlstore.disk.streams import Chunked, Source
from rlstore.errors import DiskError
from rlstore.kernels.rows import take_spans
from rlstore.memory.base import Memory
from rlstore.schema.arrays import Array, numpy_dtype, to_numpy
from rlstore.schema.parts import Part, Rows, sizes_of, starts_of
from rlstore.slots.base import Both, Runs, Slots, Stored
from rlstore.system.pages import Stretches, release

HEAD, TAIL = 0, 1
_GAPS = 0.1  # the share of unused units between rows above which the rows are packed
_LEAST_GROWTH, _LEAST_SLACK = 1.008, 0.003  # for compressed frames that haven't shrunk

Staged = tuple[int, Array, np.ndarray]
"""The address at which new units go, those units, and the spans of the slots that get them."""


class Pool(Column[Rows[Array], Staged, tuple[int, Rows[Array]]]):
    """A column whose rows vary in size, packed in one circular array.

    It keeps the arrays `name.values`, `name.spans` and `name.ends` (the head, and a bound on the
    tail). A slot has `refs` spans, and spans may share a row.
    """

    grows = stages = True
    growth = 1.4  # of a new pool, over the units that it must hold
    slack = 0.1  # the share that must be free, so that the search for the tail stays rare

    def __init__(self, memory: Memory, name: str, capacity: int, part: Part, refs: int = 1) -> None:
        self.memory, self.name, self.part = memory, name, part
        self._shape = (capacity, refs, 1 + part.rank)
        if part.most:
            self.slack = _LEAST_SLACK
        self.rebind()

    def rebind(self) -> None:
        memory, part, values = self.memory, self.part, f"{self.name}.values"
        size = len(memory.blocks[values]) if values in memory.blocks else 1
        self.values = memory.block(values, (max(size, 1), *part.shape), part.dtype, part.on_host)
        self.spans = memory.block(f"{self.name}.spans", self._shape, torch.int64)
        self._span_numbers = self.spans.data  # sets one number faster than NumPy does
        self.ends = memory.block(f"{self.name}.ends", (2,), torch.int64).data

    def stage(self, rows: Rows[Array]) -> Staged:
        head = self.ends[HEAD]
        starts = starts_of(sizes_of(rows.extents)) + head
        return head, rows.values, np.concatenate([starts[:, None], rows.extents], 1)[:, None]

    def stage_one(self, row: Rows[Array]) -> tuple[int, Rows[Array]]:
        return self.ends[HEAD], row

    def put(self, slot: int, row: tuple[int, Rows[Array]]) -> None:
        address, (values, extents) = row
        self._append(address, values)
        span = self._span_numbers
        span[slot, 0, 0] = address
        for position, extent in enumerate(extents.tolist()[0], 1):
            span[slot, 0, position] = extent

    def write(self, start: int, rows: Staged) -> None:
        self._append(*rows[:2])
        write_around(self.memory, self.spans, start, rows[2])

    def scatter(self, slots: np.ndarray, rows: Staged) -> None:
        self._append(*rows[:2])
        self.spans[slots] = rows[2]

    def _append(self, address: int, values: Array) -> None:
        write_around(self.memory, self.values, address % len(self.values), values)
        self.ends[HEAD] = address + len(values)

    def take(self, slots: np.ndarray) -> Rows[Array]:
        return self.read(self.spans.take(slots, 0)[:, 0])

    def locate(self, slots: np.ndarray) -> Located | None:
        return None if self.part.on_host else Located(self.values, self.spans.take(slots, 0), None)

    def footprint(self, slots: np.ndarray, refs: slice = slice(None)) -> Iterator[Stretches]:
        yield Stretches(self.spans, slots, 1)
        spans = self.spans.take(slots, 0)[:, refs].reshape(-1, self.spans.shape[-1])
        yield Stretches(self.values, spans[:, 0], sizes_of(spans[:, 1:]))  # type: ignore[arg-type]

    def upcoming(self, start: int, count: int) -> Iterator[Stretches]:
        yield Stretches(self.spans, np.array([start]), count)
        units = count * len(self.values) // len(self.spans)
        yield Stretches(self.values, np.array([self.ends[HEAD]]), units)  # type: ignore[arg-type]

    def read(self, spans: np.ndarray) -> Rows[Array]:
        """A copy of the rows with these spans."""
        extents = np.ascontiguousarray(spans[:, 1:])
        if self.part.most and not extents.all():  # it would pass for padding, and read as zeros
            raise DiskError(
                f"The array '{self.name}.spans' is damaged: a compressed frame has no bytes.\n"
                "Restore the buffer from a checkpoint."
            )
        return Rows(take_spans(self.values, spans[:, 0], sizes_of(extents)), extents)

    def extents(self, slots: np.ndarray) -> np.ndarray:
        return self.spans[slots, 0, 1:]

    def fits(self, rows: Rows[Array]) -> bool:
        return self.ends[HEAD] - self.ends[TAIL] + len(rows.values) <= len(self.values)

    def make_room(self, rows: Rows[Array], kept: Stored, leaving: Runs) -> None:
        head, incoming = self.ends[HEAD], len(rows.values)
        needing = self._needing(rows, kept)
        tail = self._tail(needing)
        # The write may yet be refused, so the rows that are leaving still count.
        start = self.ends[TAIL] = min(tail, self._tail(leaving))
        if head - tail + incoming <= len(self.values) * (1 - self.slack):
            return
        packing = self._packing(leaving, kept, needing)
        base, memory = start, self.memory
        if packs := self._pays(packing, tail):
            start, tail, base = packing.start, packing.tail, packing.base
        needed = max(head - start, head - tail + incoming)
        size = self._size_for(needed, kept.count + self._items_in(rows))
        fresh = head - start + incoming  # the units that are written, less those that are freed
        if memory.in_ram:
            fresh = min(fresh, max(size - len(self.values), incoming) + base - start)
        memory.claim(fresh * self.values[:1].nbytes + self.spans.nbytes * packs)

        def prepare() -> None:
            values = self._renew(size)
            if packs:
                self._pack(packing, values, leaving, needing)
            if memory.in_ram:  # `_move_in` looks for the second, so it must come last
                memory.create_copy(f"{self.name}.unmoved", np.array([base, head]))
                memory.blocks[f"{self.name}.old"] = self.values  # type: ignore[assignment]
            else:
                for address, units in pieces(self.values, base, head):
                    write_around(memory, values, address % size, units)

        always(lambda: memory.change(prepare), self._move_in)
        self.ends[TAIL] = start

    def _pack(self, packing: Packing, values: Array, leaving: Runs, kept: Runs) -> None:
        """Copy the rows that `packing` moves to `values`, and make the spans anew."""
        address = packing.start
        for units in packing.units(self.values):
            write_around(self.memory, values, address % len(values), units)
            address += len(units)
        spans = self.memory.create(f"{self.name}.spans", self._shape, torch.int64)
        for runs, earlier in ((leaving, ()), (kept, leaving)):
            for slots, moved in zip(runs, packing.spans(runs, earlier), strict=True):
                spans[slots] = moved

    def _move_in(self) -> None:
        """Take up the pool's newest arrays, and finish moving units into them.

        In RAM, the old array is given back as it is copied, so that no unit is held twice. That
        can't be undone. But `name.unmoved` has the addresses left, so any process can go on.
        """
        self.rebind()
        memory, names = self.memory, (f"{self.name}.old", f"{self.name}.unmoved")
        if names[0] not in memory.blocks:
            return
        old, unmoved = (memory.blocks[name] for name in names)
        for address, units in pieces(old, *unmoved.tolist()):
            write_around(memory, self.values, address % len(self.values), units)
            unmoved[0] = address + len(units)
            release(old, address % len(old), len(units), memory.is_shared)
        memory.change(lambda: [memory.blocks.pop(name) for name in names])

    def _needing(self, rows: Rows[Array], kept: Runs) -> Runs:
        """The slots whose rows must outlast the write of `rows`."""
        return kept

    def _packing(self, leaving: Runs, kept: Runs, needing: Runs) -> Packing:
        return OwnRows(self.spans, self.ends[HEAD], leaving, kept)

    def _pays(self, packing: Packing, tail: int) -> bool:
        """Whether packing is worth its cost, if the rows that are still needed begin at `tail`."""
        return packing.tail - tail > _GAPS * (self.ends[HEAD] - tail)

    def _items_in(self, rows: Rows[Array]) -> int:
        return len(rows.extents)

    def _size_for(self, units: int, items: int) -> int:
        """The size of a new pool, when `items` items take `units` units."""
        # Finding the tail reads every span, so a pool of nearly empty rows gets extra room.
        least = min(items, self._shape[0]) // max(self.values[:1].nbytes, 1)
        growth = self.growth
        if self.part.most and items:
            # A full pool gets no more spare room than compression has saved.
            sizes = self.spans[:: len(self.spans) // 1024 + 1, :, 1]
            gain = self.part.most * np.count_nonzero(sizes) / max(sizes.sum(), 1)
            growth = min(growth, max(gain, _LEAST_GROWTH) * max(self._shape[0] / items, 1))
        return max(math.ceil(units * growth), least, 1)

    def _renew(self, size: int) -> Array:
        shape = (size, *self.part.shape)
        return self.memory.create(f"{self.name}.values", shape, self.part.dtype, self.part.on_host)

    def _tail(self, runs: Runs) -> int:
        """The lowest address that these slots use."""
        tail = self.ends[HEAD]
        for slots in runs:
            spans = self.spans.take(slots, 0)
            tail = int(spans[..., 0].min(where=sizes_of(spans[..., 1:]) > 0, initial=tail))
        return tail

    def export(self, slots: Slots) -> dict[str, Chunked]:
        head, (higher, lower) = self.ends[HEAD], slots.in_rising_runs()
        packing = self._packing((), Both(higher, lower), Both(higher, lower))

        def values() -> Iterator[np.ndarray]:
            rest = (units for _, units in pieces(self.values, packing.base, head))
            for units in chain(packing.units(self.values), rest):
                yield units if isinstance(units, np.ndarray) else to_numpy(units)

        def spans() -> Iterator[np.ndarray]:
            done = 0  # slots so far, with zeros for those that are free
            for runs, earlier in ((lower, higher), (higher, ())):
                for run, moved in zip(runs, packing.spans(runs, earlier), strict=True):
                    moved[..., 0] -= packing.start
                    rows = np.zeros((run[-1] + 1 - done, *self._shape[1:]), np.int64)
                    rows[run - done], done = moved, run[-1] + 1
                    yield rows

        shape, dtype = (head - packing.start, *self.part.shape), numpy_dtype(self.part.dtype)
        all_spans = Chunked((slots.filled, *self._shape[1:]), self.spans.dtype, spans())
        return pool_arrays(self.name, Chunked(shape, dtype, values()), all_spans)

    def restore(self, source: Source, slots: Slots) -> None:
        fill_from(source, f"{self.name}.spans", self.spans, slots.filled)
        fill_from(source, f"{self.name}.ends", np.asarray(self.ends), 2)
        size = source.shape(f"{self.name}.values")[0]
        # A checkpoint's rows fill their array, and their addresses mean the same in a larger one.
        packed = self.ends[HEAD] == size
        values = self._renew(self._size_for(size, len(slots)) if packed else size)
        fill_from(source, f"{self.name}.values", values, 0)
        self.rebind()

    def check(self, slots: Slots) -> None:
        self._move_in()
        head = self.ends[HEAD]
        if not (0 <= head < 2**62 and all(map(self._inside, Stored(slots)))):
            raise ValueError(f"the array '{self.name}.spans' points outside its values")
        self.ends[TAIL] = self._tail(Stored(slots))

    def _inside(self, slots: np.ndarray) -> bool:
        spans, head = self.spans.take(slots, 0), self.ends[HEAD]
        starts, sizes = spans[..., 0], spans[..., 1:].prod(-1, np.float64)
        inside = (starts >= head - len(self.values)) & (starts + sizes <= head)
        return bool((spans >= 0).all() and (inside | (sizes == 0)).all())

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.spans.nbytes


def pool_arrays(name: str, values: Chunked, spans: Chunked) -> dict[str, Chunked]:
    """The arrays of a pool whose rows lie end to end from address 0."""
    ends = np.array([values.shape[0], 0], np.int64)
    return {
        f"{name}.values": values,
        f"{name}.spans": spans,
        f"{name}.ends": Chunked.of(ends),
    }


def pieces(values: Array, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """Views of the units with these addresses, a few megabytes each, and the address of each."""
    step = rows_per_chunk(values)
    while start < stop:
        units = values[start % len(values) :][: min(step, stop - start)]
        yield start, units
        start += len(units)

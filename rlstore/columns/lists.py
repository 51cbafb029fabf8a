"""Rows as one bytes object each, in a list that grows with the items."""

import math
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from rlstore.columns.column import Column, Given, Many, One
from rlstore.columns.pool import Pool, pool_arrays
from rlstore.disk.streams import CHUNK_BYTES, Chunked, Source
from rlstore.memory.base import Memory
from rlstore.schema.arrays import numpy_dtype
from rlstore.schema.parts import Part, Rows, sizes_of, starts_of
from rlstore.slots.base import Slots

_OVERHEAD = sys.getsizeof(b"")


class _Listed(Column[Given, Many, One]):
    """A `ListStorage`'s column: a list with a bytes object for each row."""

    stages = True

    def __init__(self, memory: Memory, name: str, capacity: int, part: Part) -> None:
        self.name, self.capacity, self.part = name, capacity, part
        self.dtype = numpy_dtype(part.dtype)
        self.unit_bytes = math.prod(part.shape) * self.dtype.itemsize
        self.rows: list[bytes] = []

    @cached_property
    def _nothing(self) -> bytes:
        """The one object in all free slots."""
        return bytes(0 if self.part.rank else self.unit_bytes)

    def _store(self, slot: int, row: bytes) -> None:
        if slot < len(self.rows):
            self.rows[slot] = row
        elif slot == len(self.rows):
            self.rows.append(row)
        else:
            self._set(slot, [row])

    def _store_each(self, slots: np.ndarray, rows: list[bytes]) -> None:
        for slot, row in zip(slots.tolist(), rows, strict=True):
            self._store(slot, row)

    def _set(self, start: int, objects: list[bytes]) -> None:
        if start > len(self.rows):  # slots that a loaded ring doesn't use
            self.rows += [self._nothing] * (start - len(self.rows))
        self.rows[start : start + len(objects)] = objects

    def release(self, slots: np.ndarray) -> None:
        self._store_each(slots, [self._nothing] * len(slots))

    def _joined(self, slots: np.ndarray, units: int) -> np.ndarray:
        data = bytearray().join(map(self.rows.__getitem__, slots.tolist()))
        return np.ndarray((units, *self.part.shape), self.dtype, data)

    def _chunked(self, rows: list[bytes], units: int) -> Chunked:
        """These rows end to end, without a copy of them all."""

        def chunks() -> Iterator[np.ndarray]:
            ends = np.fromiter(map(len, rows), np.int64, len(rows)).cumsum()
            cuts = np.flatnonzero(np.diff(ends // CHUNK_BYTES)) + 1
            for start, stop in pairwise([0, *cuts.tolist(), len(rows)]):
                if data := b"".join(rows[start:stop]):
                    yield np.frombuffer(data, self.dtype).reshape(-1, *self.part.shape)

        return Chunked((units, *self.part.shape), self.dtype, chunks())

    @property
    def nbytes(self) -> int:
        sizes = (len(row) + _OVERHEAD for row in self.rows if row is not self._nothing)
        return sum(sizes) + sys.getsizeof(self.rows)


class ListTable(_Listed[np.ndarray, list[bytes], bytes]):
    """A `ListStorage`'s column for rows of one shape."""

    put, scatter = _Listed._store, _Listed._store_each

    def stage(self, rows: np.ndarray) -> list[bytes]:
        if not self.unit_bytes:
            return [b""] * len(rows)
        return np.ascontiguousarray(rows).reshape(-1).view(f"V{self.unit_bytes}").tolist()

    def stage_one(self, row: np.ndarray) -> bytes:
        return np.asarray(row, self.dtype).tobytes()

    def write(self, start: int, rows: list[bytes]) -> None:
        room = self.capacity - start
        self._set(start, rows[:room])
        self._set(0, rows[room:])

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self._joined(slots, len(slots))

    def export(self, slots: Slots) -> dict[str, Chunked]:
        return {self.name: self._chunked(self.rows[: slots.filled], slots.filled)}

    def restore(self, source: Source, slots: Slots) -> None:
        rows = source.read(self.name, (None, *self.part.shape), self.dtype)
        if not slots.filled <= len(rows) <= self.capacity:
            raise ValueError(f"the array {self.name!r} has the wrong number of rows")
        self.write(0, self.stage(rows))


class ListPool(_Listed[Rows[np.ndarray], tuple[list[bytes], np.ndarray], tuple[bytes, np.ndarray]]):
    """A `ListStorage`'s column for rows of varying size. Their extents are in a separate array."""

    def __init__(self, memory: Memory, name: str, capacity: int, part: Part) -> None:
        super().__init__(memory, name, capacity, part)
        self._extents = np.zeros((0, part.rank), np.int64)

    def stage(self, rows: Rows[np.ndarray]) -> tuple[list[bytes], np.ndarray]:
        data, sizes = rows.values.tobytes(), sizes_of(rows.extents) * self.unit_bytes
        spans = zip(starts_of(sizes).tolist(), sizes.tolist(), strict=True)
        return [data[start : start + size] for start, size in spans], rows.extents

    def stage_one(self, row: Rows[np.ndarray]) -> tuple[bytes, np.ndarray]:
        return row.values.tobytes(), row.extents[0]

    def put(self, slot: int, row: tuple[bytes, np.ndarray]) -> None:
        self._store(slot, row[0])
        self._extents_to(slot + 1)[slot] = row[1]

    def write(self, start: int, rows: tuple[list[bytes], np.ndarray]) -> None:
        self.scatter(np.arange(start, start + len(rows[0])) % self.capacity, rows)

    def scatter(self, slots: np.ndarray, rows: tuple[list[bytes], np.ndarray]) -> None:
        self._store_each(slots, rows[0])
        self._extents_to(len(self.rows))[slots] = rows[1]

    def _extents_to(self, count: int) -> np.ndarray:
        if count > len(self._extents):
            grown = np.zeros((min(2 * count, self.capacity), self.part.rank), np.int64)
            grown[: len(self._extents)] = self._extents
            self._extents = grown
        return self._extents

    def take(self, slots: np.ndarray) -> Rows[np.ndarray]:
        extents = self.extents(slots)
        return Rows(self._joined(slots, int(sizes_of(extents).sum())), extents)

    def extents(self, slots: np.ndarray) -> np.ndarray:
        return self._extents.take(slots, 0)

    def export(self, slots: Slots) -> dict[str, Chunked]:
        held = slots.by_age()
        extents, rows = self.extents(held), [self.rows[slot] for slot in held.tolist()]
        values = self._chunked(rows, int(sizes_of(extents).sum()))
        spans = np.zeros((slots.filled, 1, 1 + self.part.rank), np.int64)
        spans[held, 0, 0], spans[held, 0, 1:] = starts_of(sizes_of(extents)), extents
        return pool_arrays(self.name, values, Chunked.of(spans))

    def restore(self, source: Source, slots: Slots) -> None:
        memory = Memory()
        capacity = source.shape(f"{self.name}.spans")[0]
        pool = memory.change(lambda: Pool(memory, self.name, capacity, self.part))
        pool.restore(source, slots)
        pool.check(slots)
        self.scatter(held := slots.by_age(), self.stage(pool.take(held)))  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._extents.nbytes

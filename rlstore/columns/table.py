"""Rows of one shape, in one array."""

from collections.abc import Iterator
from functools import partial
from operator import setitem

import numpy as np

from rlstore.columns.column import Column, chunked, fill_from
from rlstore.disk.streams import Chunked, Source
from rlstore.kernels.rows import put_rows, take_rows
from rlstore.memory.base import Memory
from rlstore.schema.arrays import Array
from rlstore.schema.parts import Part, beside
from rlstore.slots.base import Slots
from rlstore.system.pages import Stretches


class Table(Column[Array, Array, Array]):
    """A column whose rows have one shape: the array `name`, of shape `[capacity, *part.shape]`."""

    def __init__(self, memory: Memory, name: str, capacity: int, part: Part) -> None:
        self.memory, self.name = memory, name
        shape = (capacity, *part.shape)
        self.array = memory.block(name, shape, part.dtype, part.on_host, zeros=False)
        self.found_on_host = isinstance(self.array, np.ndarray)
        self.put = partial(setitem, self.array)  # type: ignore[method-assign,assignment]  # saves a call per key

    def put(self, slot: int, row: Array) -> None:
        self.array[slot] = row  # type: ignore[assignment]

    def write(self, start: int, rows: Array) -> None:
        write_around(self.memory, self.array, start, rows)

    def scatter(self, slots: np.ndarray, rows: Array) -> None:
        put_rows(self.array, beside(slots, self.array), rows)

    def take(self, slots: Array) -> Array:
        array = self.array
        if isinstance(array, np.ndarray):
            return array.take(slots, 0)
        return take_rows(array, beside(slots, array))

    def footprint(self, slots: np.ndarray) -> Iterator[Stretches]:
        yield Stretches(self.array, slots, 1)  # type: ignore[arg-type]

    def upcoming(self, start: int, count: int) -> Iterator[Stretches]:
        yield Stretches(self.array, np.array([start]), count)  # type: ignore[arg-type]

    def export(self, slots: Slots) -> dict[str, Chunked]:
        return {self.name: chunked(self.array, slots.filled)}

    def restore(self, source: Source, slots: Slots) -> None:
        fill_from(source, self.name, self.array, slots.filled)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


def write_around(memory: Memory, array: Array, start: int, rows: Array) -> None:
    """Write `rows` from `start` on, going on at 0 after the end of `array`."""
    room = len(array) - start
    if len(rows) <= room:
        memory.write(array, start, rows)
    else:
        memory.write(array, start, rows[:room])
        memory.write(array, 0, rows[room:])


def as_table(column: object) -> Table | None:
    """`column` if it is a plain table, whose array a transfer may use directly."""
    return column if type(column) is Table else None

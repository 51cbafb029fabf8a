"""The transfer for NumPy arrays: on the caller's thread, or on several if it is large."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rlstore import kernels
from rlstore.columns.column import Column
from rlstore.columns.table import as_table
from rlstore.jobs import Job, spread
from rlstore.kernels.rows import as_bytes
from rlstore.memory.base import Memory
from rlstore.schema.parts import PartData, Payload, on_host
from rlstore.slots.base import NO_SLOTS
from rlstore.transfer.base import NO_NOTE, C, Note, StagedRows, Transfer

LARGE = 2 << 20  # bytes from which waking a thread pays
HUGE = 8 << 20  # bytes from which a batch is written past the cache
_LONG_ROW = 2048  # bytes from which that pays
JOB = 1 << 20  # bytes that a thread copies at a time
_SMALL = 1 << 17  # bytes below which no kind of memory has a better way to write
_FEW = 32  # rows below which NumPy scatters as fast as the compiled loop
_LEAST_WIDTH = 64  # a narrower row still costs a cache line to find
# The compiled gather fetches rows ahead, which `take` doesn't. It is used once a transfer has
# gathered so many rows: a few if Numba is loaded, and else enough to pay for loading it.
# A few huge batches count as that many.
_SOON, _LATER = 1 << 12, 1 << 24


class HostTransfer(Transfer[C]):
    """A transfer for NumPy arrays.

    Tables are copied by NumPy or by a compiled loop. Other columns copy their own rows.
    """

    def __init__(self, memory: Memory, columns: Sequence[C]) -> None:
        super().__init__(memory, columns)
        self._tables = [
            _HostTable(on_host(table.array)) if (table := as_table(c)) else None for c in columns
        ]
        self._width = sum(table.width for table in self._tables if table)
        self._takes: list[Callable[[np.ndarray], PartData]] = [
            table.take if table else column.take
            for column, table in zip(columns, self._tables, strict=True)
        ]
        self._puts = [column.put for column in columns if isinstance(column, Column)]
        self._gathered, self._due, self._compiled = 0, _SOON, False
        self._in_runs = False
        self._direct = math.inf if memory.in_ram else _SMALL  # bytes that are simply assigned

    def expect_runs(self) -> None:
        self._in_runs = True  # the compiled gather copies each run at once

    def _gather(self, slots: Any) -> Payload:
        shared = type(slots) is not list
        count = len(slots if shared or not slots else slots[0])
        nbytes = count * self._width
        self._gathered += _LATER // 3 if nbytes >= HUGE else count
        if self._gathered > self._due:
            self._consider_compiling()
        if nbytes >= LARGE:
            return self._gather_in_jobs(self._each(slots), nbytes >= HUGE)
        if shared:
            return [take(slots) for take in self._takes]
        return [take(some) for take, some in zip(self._takes, slots)]  # noqa: B905

    def _consider_compiling(self) -> None:
        if self._gathered > _LATER or kernels.started():
            pairs = zip(self._tables, self._takes, strict=True)
            self._takes = [
                table.taker() if table and (table.is_far or self._in_runs) else take
                for table, take in pairs
            ]
            self._compiled, self._due = True, sys.maxsize
        else:
            self._due = self._gathered + _SOON

    def _gather_in_jobs(self, slots: list[np.ndarray], huge: bool) -> Payload:
        payload: Payload = [NO_SLOTS] * len(slots)  # until each job has run

        def take(position: int) -> None:
            payload[position] = self._takes[position](slots[position])

        jobs: list[Job] = [partial(take, i) for i, table in enumerate(self._tables) if not table]
        for position, table in enumerate(self._tables):
            if table:
                some = slots[position]
                payload[position] = out = np.empty((len(some), *table.shape), table.array.dtype)
                copy = table.copier(huge) if self._compiled else table.copy_in_numpy
                jobs += [partial(copy, some[run], out[run]) for run in table.runs(len(some))]
        spread(jobs)
        return payload

    def put(self, slot: int, item: StagedRows) -> None:
        for put, row in zip(self._puts, item):  # noqa: B905
            put(slot, row)

    def write(
        self: "HostTransfer[Column]",
        start: int,
        payload: StagedRows,
        count: int,
        note: Note = NO_NOTE,
    ) -> None:
        if count * self._width < LARGE or torch.get_num_threads() == 1:
            stop = start + count
            for column, table, rows in zip(self.columns, self._tables, payload):  # noqa: B905
                if table and stop <= table.length and count * table.width < self._direct:
                    table.array[start:stop] = rows
                else:
                    column.write(start, rows)
            return
        jobs: list[Job] = []
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table:
                for run in table.runs(count):
                    first = (start + run.start) % len(table.array)
                    jobs.append(partial(column.write, first, rows[run]))
            else:
                column.write(start, rows)
        spread(jobs)

    def scatter(self: "HostTransfer[Column]", slots: np.ndarray, payload: StagedRows) -> None:
        if len(slots) < _FEW or not kernels.started():
            return Transfer.scatter(self, slots, payload)
        slots = np.array(slots)  # Numba would compile again for one that is strided or read-only
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table and rows.flags.carray and rows.dtype == table.array.dtype:
                table.scatter(slots, rows)
            else:
                column.scatter(slots, rows)


class _HostTable:
    """The array of a table, seen as rows of `width` bytes."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self._bytes = array, array.shape[1:], as_bytes(array)
        self.length, self.width = len(array), math.prod(self.shape) * array.itemsize
        # Fetching ahead gains nothing for a table in the cache, or for rows of a word or two.
        self.is_far = array.nbytes >= LARGE and self.width > 16

    def runs(self, count: int) -> Iterator[slice]:
        """`count` rows, cut into jobs."""
        step = max(JOB // max(self.width, _LEAST_WIDTH), 1)
        return (slice(start, start + step) for start in range(0, count, step))

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self.array.take(slots, 0)

    def copy_in_numpy(self, slots: np.ndarray, out: np.ndarray) -> None:
        self.array.take(slots, 0, out, "clip")  # any other mode goes through a second buffer

    def copier(self, huge: bool) -> Callable[[np.ndarray, np.ndarray], None]:
        """A compiled `copy_in_numpy`."""
        loops = kernels.gather
        streams = huge and self.width >= _LONG_ROW and loops.STREAMING_PAYS
        loop = loops.stream_rows if streams else loops.copy_rows
        return lambda slots, out: loop(self._bytes, slots, self.width, as_bytes(out))

    def scatter(self, slots: np.ndarray, rows: np.ndarray) -> None:
        kernels.gather.scatter_rows(self._bytes, slots, self.width, as_bytes(rows))

    def taker(self) -> Callable[[np.ndarray], np.ndarray]:
        """A compiled `take`."""
        table, width, shape, dtype = self._bytes, self.width, self.shape, self.array.dtype
        copy, empty, ndarray, byte = kernels.gather.copy_rows, np.empty, np.ndarray, table.dtype

        def take(slots: np.ndarray) -> np.ndarray:
            out = empty(len(slots) * width, byte)
            copy(table, slots, width, out)
            return ndarray((len(slots), *shape), dtype, out)

        return take

"""The transfer for mapped files, whose pages may be on a disk rather than in the page cache."""

import math
from collections.abc import Sequence
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from rlstore.columns.column import Column
from rlstore.memory.base import Memory
from rlstore.schema.parts import Payload
from rlstore.system import pages
from rlstore.transfer.base import NO_NOTE, C, Note, StagedRows
from rlstore.transfer.host import HostTransfer

TRUST = 0.05  # seconds for which rows that were found in memory are taken to stay there
AHEAD = 4 << 20  # bytes that are written between two looks at whether the disk is being read
_REQUESTS_PER_WAIT = 32  # asking for so many rows that are in memory costs one wait for the disk


class PagedTransfer(HostTransfer[C]):
    """A transfer for mapped files, which asks the disk for all the rows of a gather at once.

    A plain copy would wait for each page in turn.

    Asking costs a system call for each row, which is wasted on a row in memory. So it is done only
    if the last gather that was watched read from the disk, or one row of this gather does.

    Writing to a page that is on disk reads it first. So while the process reads from the disk, the
    rows that will be written next are asked for too.
    """

    def __init__(self, memory: Memory, columns: Sequence[C]) -> None:
        super().__init__(memory, columns)
        self._trusted_until, self._is_cold = -math.inf, False
        self._writes_left, self._read_at_last_look = 0, pages.read_so_far()

    def _gather(self, slots: Any) -> Payload:
        if monotonic() < self._trusted_until or not self.columns:
            return HostTransfer._gather(self, slots)
        each, before = self._each(slots), pages.missed_so_far()
        if self._is_cold or self._waits(each[self._largest][-1:], before):
            for column, some in zip(self.columns, each, strict=True):
                for stretches in column.footprint(some):
                    pages.request(*stretches)
        payload = HostTransfer._gather(self, slots)
        missed = pages.missed_so_far() - before
        self._is_cold = missed * _REQUESTS_PER_WAIT > len(each) * len(each[0])
        if not self._is_cold:
            self._trusted_until = monotonic() + TRUST
        return payload

    @cached_property
    def _largest(self) -> int:
        """The position of the column that is the likeliest to be on disk."""
        no_slots = np.zeros(0, np.int64)
        sizes = [sum(s.array.nbytes for s in column.footprint(no_slots)) for column in self.columns]
        return sizes.index(max(sizes))

    def _waits(self, slots: np.ndarray, missed_before: int) -> bool:
        """Whether the largest column's row at the one slot in `slots` has to come from the disk."""
        for stretches in self.columns[self._largest].footprint(slots):
            pages.touch(*stretches)
        return pages.missed_so_far() > missed_before

    def put(self: "PagedTransfer[Column]", slot: int, item: StagedRows) -> None:
        self._writes_left -= 1
        if self._writes_left < 0:
            self._look_ahead(slot, 1)
        for put, row in zip(self._puts, item):  # noqa: B905  # as in the base, without its call
            put(slot, row)

    def write(
        self: "PagedTransfer[Column]",
        start: int,
        payload: StagedRows,
        count: int,
        note: Note = NO_NOTE,
    ) -> None:
        self._writes_left -= count
        if self._writes_left < 0:
            self._look_ahead(start, count)
        HostTransfer.write(self, start, payload, count)

    def _look_ahead(self: "PagedTransfer[Column]", start: int, count: int) -> None:
        before, self._read_at_last_look = self._read_at_last_look, pages.read_so_far()
        self._writes_left = window = AHEAD // max(self._item_bytes(), 1)
        if self._read_at_last_look > before and count <= window:  # memories see to larger writes
            for column in self.columns:
                for stretches in column.upcoming(start, count + 2 * window):
                    pages.request(*stretches)

    def _item_bytes(self: "PagedTransfer[Column]") -> int:
        """About how many bytes an item takes. Pools grow, so it changes."""
        if all(self._tables):
            return self._width
        others = (c for c, table in zip(self.columns, self._tables, strict=True) if not table)
        found = (stretches for column in others for stretches in column.upcoming(0, 1))
        return self._width + sum(array.nbytes // len(array) * rows for array, _, rows in found)

"""Links steps on a card, in one launch before their write and one after, with no wait."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rlstore.columns.board import TRIED, Board
from rlstore.columns.table import Table
from rlstore.kernels.fused import capturing, linking
from rlstore.kernels.fused.launch import launch
from rlstore.kernels.fused.moves import strided_rows
from rlstore.kernels.rows import upload
from rlstore.memory.base import Memory
from rlstore.schema.parts import Payload, on_host
from rlstore.slots.ring import DONE, STREAM, Ring
from rlstore.storage.links import MIN_COUNTED, MIN_TRIED, Ask, Basis, Linked, Linker

_CELLS = linking.CELLS.value
_NO_MARK, _NO_GUARD = (0, 1, 0, 0), (0,) * 6


class CardLinker(Linker):
    """A `Linker` whose work is done by the Triton kernels of `kernels.fused.linking`.

    `links` is the column of links, and `tables` are the columns of the parts.
    """

    def __init__(
        self,
        basis: Basis,
        ring: Ring,
        links: Tensor,
        memory: Memory,
        tables: Sequence[Table],
        board: Board,
    ) -> None:
        super().__init__(basis, ring)
        self.links, self._board, self._device = links, board, links.device
        self.after = memory.tensor("after", (2 * ring.capacity,), torch.int64)
        self._tails = memory.tensor("tails", (_CELLS, 2), torch.int64)
        self.nbytes = self.after.nbytes + self._tails.nbytes
        self._counts = board.tensor[TRIED:]
        self._guards = [(a, b, cast("Tensor", tables[b].array)) for a, b in basis.guards]
        self._mirror, self._mirrored = np.zeros((0, 3), np.int64), 0

    def link(self, payload: Payload, number: int, streams: np.ndarray, ask: Ask) -> Linked:
        basis, count, kept = self.basis, len(streams), []
        if basis.stream is not None:
            marks = _mark(payload[basis.stream])  # type: ignore[arg-type]
        elif period := _period(streams):
            marks = (0, period, 0, -1)
        else:
            kept.append(upload(streams, self._device))
            marks = _mark(kept[0])
        for position in (basis.is_init, *basis.flags, None, None)[:4]:
            marks += _NO_MARK if position is None else _mark(payload[position])  # type: ignore[arg-type]
        guards: tuple[int, ...] = ()
        for ours, theirs, column in self._guards:
            width = column.nbytes // self.ring.capacity
            for position in (ours, theirs):
                side, stride = strided_rows(payload[position], width)  # type: ignore[arg-type]
                kept.append(side)
                guards += (side.data_ptr(), stride)
            guards += (column.data_ptr(), width)
        rows, grid = self.links.new_empty((count, 4)), (-(-count // linking.STEPS.value), 1, 1)
        ring = (count, number, self.ring.first, self.ring.capacity)
        arguments = rows, self.links, self._tails, ring, marks, guards or _NO_GUARD
        launch(linking.link, grid, self._device, *arguments)
        return Linked(rows[:, :3], number, rows)

    def commit(self, linked: Linked) -> None:
        count, capacity = linked.rows.shape[0], self.ring.capacity
        self._board.unread += count
        ring, most = (count, linked.number, self.ring.first, capacity), max(capacity, MIN_COUNTED)
        arguments = linked.outcome, self.after, self._tails, self._counts, ring, most
        launch(linking.commit, (min(count, 1), 1, 1), self._device, *arguments, warps=8)

    def counts(self) -> tuple[int, int]:
        """Those last fetched, for as long as they prove that there is no fault."""
        (tried, failed), unread = super().counts(), self._board.unread
        # At worst every unread link failed, just after the counts were halved.
        proven = tried + unread < MIN_TRIED or unread <= (tried - 2 * failed) // 2 - 2
        if unread and self._guards and not (proven or capturing()):
            self._board.fetch()
        return super().counts()

    def table(self) -> np.ndarray:
        ring = self.ring
        if not len(self._mirror):
            self._mirror = np.zeros((ring.capacity, 3), np.int64)
        if len(slots := ring.by_age(self._mirrored)):
            self._mirror[slots] = on_host(self.links.index_select(0, upload(slots, self._device)))
        self._mirrored = ring.next
        return self._mirror

    def tails(self) -> np.ndarray:
        ring, (entries, streams) = self.ring, on_host(self._tails).T
        left = (entries > 0) & (entries // 2 <= ring.first)
        rows = self.table()[ring.by_age()]
        entries = np.append(entries[left], 2 * np.arange(ring.first, ring.next) + 2 + rows[:, DONE])
        streams, last = np.unique(np.append(streams[left], rows[:, STREAM])[::-1], True)
        entries = entries[::-1][last]
        tails = np.stack([streams, entries // 2 - 1], 1)[entries % 2 == 0]
        return tails[tails[:, 1].argsort()]

    def resume(self, tails: np.ndarray | None) -> None:
        ring, cells = self.ring, np.zeros((_CELLS, 2), np.int64)
        if tails is not None:
            streams, numbers = tails[tails[:, 1].argsort()].T
            cells[streams.astype(np.uint64) % _CELLS] = np.stack([2 * numbers + 2, streams], 1)
        self._tails.copy_(upload(cells, self._device))
        rows = self.links.new_zeros((len(ring), 4))
        rows[:, :3] = self.links.index_select(0, upload(ring.by_age(), self._device))
        self.commit(Linked(rows, ring.first, rows))


def _mark(part: Tensor) -> tuple[int, ...]:
    """An entry with one value a step, for the kernel. The sign of a float doesn't count."""
    size, dtype = part.itemsize, part.dtype
    if dtype.is_floating_point:
        bits = (1 << 8 * size - 1) - 1
    else:
        bits = -1 if size == 8 or dtype.is_signed else (1 << 8 * size) - 1
    return part.data_ptr(), part.stride(0) * size, size, bits


def _period(streams: np.ndarray) -> int:
    """The number of streams, if `streams` counts through them in turn; otherwise 0."""
    period = streams.item(-1) + 1 if len(streams) else 0
    whole = period > 0 and len(streams) % period == 0
    return period if whole and (streams.reshape(-1, period) == np.arange(period)).all() else 0

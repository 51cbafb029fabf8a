"""Links steps on the host, in compiled loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rlstore import kernels
from rlstore.columns.column import Readable
from rlstore.columns.table import Table
from rlstore.kernels.rows import as_bytes
from rlstore.memory.base import Memory
from rlstore.schema.judges import AT_ONCE, Judge, Rehearsal
from rlstore.schema.parts import PartData, Payload, on_host, select
from rlstore.slots.base import FAILED, TRIED
from rlstore.slots.ring import BACK, DONE, STREAM, Ring
from rlstore.storage.links import BROKEN, MIN_COUNTED, Ask, Basis, Linked, Linker
from rlstore.transfer import transfer_for

IDLE_STREAMS = 10_000  # so many unfinished streams are remembered after their steps have left
_LEAST_CELLS = 1024


class HostLinker(Linker):
    """A `Linker` whose work is done on the host, by the loops of `kernels.links`.

    `links` is the column of links, and `parts` read the stored parts from `memory`.
    """

    def __init__(
        self, basis: Basis, ring: Ring, links: np.ndarray, memory: Memory, parts: Sequence[Readable]
    ) -> None:
        super().__init__(basis, ring)
        self._links, self._away = links, memory.device is not None
        self._cells: Any = None  # see `kernels.links`. Opening a buffer mustn't load Numba
        self._saved = np.zeros((0, 2), np.int64)  # the tails until there are cells
        self._seen = 0  # the steps before this one are in the tails
        self._streams = np.zeros(0, np.int64)  # of the last write to a device
        self._tabled: list[tuple[int, int, np.ndarray]] = []
        self._others: list[tuple[int, int]] = []
        for ours, theirs in basis.guards:
            column = parts[theirs]
            if type(column) is Table and not self._away:
                self._tabled.append((ours, theirs, as_bytes(on_host(column.array))))
            else:
                self._others.append((ours, theirs))
        self._stored = {twin: transfer_for(memory, [parts[twin]]) for _, twin in self._others}

    def link(self, payload: Payload, number: int, streams: np.ndarray, ask: Ask) -> Linked:
        if not self._away:
            return self._link(payload, number, self._marked(payload, streams), AT_ONCE)
        # The marks come in one copy with the comparisons, which are made in the hope that every
        # link holds and that the streams are those of the last write.
        marks, expected = self.basis.marks, streams
        if self.basis.stream is not None and len(self._streams) == len(streams):
            expected = self._streams
        while True:
            hoped, judge = np.zeros((len(streams), 3), np.int64), Rehearsal()
            hoped[:, STREAM] = expected
            ask(self._link(payload, number, hoped, judge))
            found = judge.hear(*[payload[position] for position in marks])  # type: ignore[arg-type]
            rows = self._marked(dict(zip(marks, found, strict=True)), streams)
            if np.array_equal(expected, rows[:, STREAM]):
                return self._link(payload, number, rows, judge)
            self._streams = expected = rows[:, STREAM].copy()

    def _link(self, payload: Payload, number: int, rows: np.ndarray, judge: Judge) -> Linked:
        ring, loops = self.ring, kernels.links
        if self._seen != ring.next or self._cells is None:
            self._catch_up()
        found, size = np.empty((5, len(rows)), np.int64), 0
        while True:
            inside, outside = loops.link(
                self._cells, rows, number, ring.first, ring.capacity, found
            )
            if inside >= 0:
                break
            size = self._rebuild(2 * size)
        failed = 0
        if inside or outside:
            for ours, theirs, stored in self._tabled:
                sides = _flat(payload[ours]), _flat(payload[theirs]), stored  # type: ignore[arg-type]
                failed += loops.break_differing(rows, found, inside, outside, *sides)
            if self._others:
                pairs = found[1:3, :inside], found[3:, :outside]
                failed += self._break_others(payload, rows, *pairs, judge)
        tried, failed = ring.state[TRIED] + inside + outside, ring.state[FAILED] + failed
        # Old counts fade, so that a long good run can't hide links that have started to fail.
        while tried > MIN_COUNTED and tried > ring.capacity:
            tried, failed = tried // 2, failed // 2
        return Linked(rows, number, (found, tried, failed), judge)

    def _marked(self, marks: Any, streams: np.ndarray) -> np.ndarray:
        """The rows of the column, with whether a step begins an episode in place of its link."""
        basis, rows = self.basis, np.empty((len(streams), 3), np.int64)
        done = _truths(marks[basis.flags[0]])
        for position in basis.flags[1:]:
            done = done | _truths(marks[position])
        rows[:, DONE] = done
        rows[:, STREAM] = streams if basis.stream is None else marks[basis.stream].ravel()
        rows[:, BACK] = -1 if basis.is_init is None else _truths(marks[basis.is_init])
        return rows

    def _break_others(
        self,
        payload: Payload,
        rows: np.ndarray,
        inside: np.ndarray,
        outside: np.ndarray,
        judge: Judge,
    ) -> int:
        """`kernels.links.break_differing`, for the guards that aren't arrays on the host."""

        def pair(ours: int, theirs: int, is_new: bool, run: slice) -> tuple[PartData, PartData]:
            steps, before = (inside if is_new else outside)[:, run]
            if is_new:
                return _rows(payload[ours], steps), _rows(payload[theirs], before, True)
            return _rows(payload[ours], steps), self._stored[theirs].gather(before)[0]

        broken = 0
        for is_new, steps in ((True, inside[0]), (False, outside[0])):
            for guard in self._others if len(steps) else ():
                pairs = partial(pair, *guard, is_new)
                same = judge.same((guard, is_new), steps, pairs, True, payload[guard[0]])
                if not same.all():
                    broken += int(np.count_nonzero(rows[steps[~same], BACK] != BROKEN))
                    rows[steps[~same], BACK] = BROKEN
        return broken

    def commit(self, linked: Linked) -> None:
        found, self.ring.state[TRIED], self.ring.state[FAILED] = linked.outcome
        kernels.links.commit(self._cells, found)
        self._seen = linked.number + len(linked.rows)

    def table(self) -> np.ndarray:
        return self._links

    def tails(self) -> np.ndarray:
        if self._seen != self.ring.next:
            self._catch_up()
        if self._cells is None:
            return self._saved
        cells = self._cells[:-1]
        tails = cells[cells[:, kernels.links.TAIL] >= 0, :2]
        return tails[tails[:, 1].argsort()]

    def resume(self, tails: np.ndarray | None) -> None:
        if tails is not None:
            self._saved, self._seen = tails, self.ring.next

    def _catch_up(self) -> None:
        """Learn of steps that this object didn't write: resumed ones, or another process's."""
        ring, loops = self.ring, kernels.links
        if self._cells is None:
            self._cells = _cells(self._saved, 0)
        for start in range(max(self._seen, ring.first), ring.next, 1 << 16):
            rows = self._links[ring.by_age(start, start + (1 << 16))]
            numbers = np.where(rows[:, DONE], loops.CLOSED, np.arange(start, start + len(rows)))
            size, tails = 0, np.stack([rows[:, STREAM], numbers], 1)
            while not loops.set_tails(self._cells, tails):
                size = self._rebuild(2 * size)
        self._seen = ring.next

    def _rebuild(self, least: int) -> int:
        """Make room for more streams, without the closed ones, and return the table's size."""
        cells, most = self._cells[:-1], self.ring.capacity + IDLE_STREAMS
        tails = cells[cells[:, kernels.links.TAIL] >= 0, :2]
        if len(tails) > 2 * most:
            tails = tails[tails[:, 1].argsort()[-most:]]
        self._cells = _cells(tails, least)
        return len(self._cells) - 1


def _cells(tails: np.ndarray, least: int) -> np.ndarray:
    """A hash table that holds these tails, and has at least `least` cells."""
    size = max(least, _LEAST_CELLS, 1 << (3 * len(tails)).bit_length())
    cells = np.full((size + 1, 3), kernels.links.UNUSED)
    cells[-1] = 0
    kernels.links.set_tails(cells, np.array(tails, order="C"))
    return cells


def _truths(part: np.ndarray) -> np.ndarray:
    return part.ravel().astype(bool, copy=False)


def _flat(part: np.ndarray) -> np.ndarray:
    """Writable bytes, since Numba would compile the loop again for those that aren't."""
    return as_bytes(part if part.flags.carray else part.copy())


def _rows(part: PartData, steps: np.ndarray, unordered: bool = False) -> PartData:
    """The rows of `part` at the distinct `steps`: a view, if that is easy to see."""
    start, stop = steps[0], steps[-1] + 1
    run = stop - start == len(steps) and not (unordered and (steps[1:] < steps[:-1]).any())
    return part[start:stop] if run and not isinstance(part, tuple) else select(part, steps)

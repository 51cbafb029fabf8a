"""Plans to lay a pool's rows end to end. They look at a few slots at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain

import numpy as np

from rlstore.columns.column import rows_per_chunk
from rlstore.kernels.rows import take_spans
from rlstore.schema.arrays import Array
from rlstore.schema.parts import sizes_of, starts_of
from rlstore.slots.base import Runs


class Packing(ABC):
    """A plan that closes the gaps between the rows which the slots `leaving` and `kept` use.

    The units from the address `base` on stay where they are. The rows below it are laid end to end
    from `start` up to `base`: first those that only `leaving` uses, then from `tail` on the others.
    """

    base: int
    start: int
    tail: int

    @abstractmethod
    def spans(self, runs: Runs, earlier: Runs) -> Iterator[np.ndarray]:
        """The new spans of each of `runs`. `earlier` are all the slots that come before them."""

    @abstractmethod
    def _rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The old addresses and the sizes of the rows below `base`, in their new order."""

    def units(self, values: Array) -> Iterator[Array]:
        """The units from `start` up to `base`, a few megabytes at a time."""
        step = rows_per_chunk(values)
        for starts, sizes in self._rows():
            stops, total = sizes.cumsum(), int(sizes.sum())
            for start in range(0, total, step):
                stop = min(start + step, total)
                rows = slice(stops.searchsorted(start, "right"), stops.searchsorted(stop) + 1)
                begins = stops[rows] - sizes[rows]
                skipped = np.maximum(start - begins, 0)
                counts = np.minimum(stops[rows], stop) - begins - skipped
                yield take_spans(values, starts[rows] + skipped, counts)


class OwnRows(Packing):
    """A packing for slots that each have their own row. All rows move, into the slots' order."""

    def __init__(self, spans: np.ndarray, head: int, leaving: Runs, kept: Runs) -> None:
        self._spans, self._runs = spans, (leaving, kept)
        self.base, self.tail = head, head - self._size(kept)
        self.start = self.tail - self._size(leaving)

    def _size(self, runs: Runs) -> int:
        return sum(int(sizes_of(self._spans.take(slots, 0)[:, 0, 1:]).sum()) for slots in runs)

    def spans(self, runs: Runs, earlier: Runs) -> Iterator[np.ndarray]:
        address = self.start + self._size(earlier)
        for slots in runs:
            spans = self._spans.take(slots, 0)
            sizes = sizes_of(spans[:, 0, 1:])
            spans[:, 0, 0] = address + starts_of(sizes)
            address += int(sizes.sum())
            yield spans

    def _rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for slots in chain(*self._runs):
            spans = self._spans.take(slots, 0)[:, 0]
            yield spans[:, 0], sizes_of(spans[:, 1:])


class SharedRows(Packing):
    """A packing for spans that may share rows. Only the few rows below the address `base` move."""

    def __init__(self, spans: np.ndarray, base: int, leaving: Runs, kept: Runs) -> None:
        self._spans, self.base = spans, base
        staying = self._below(kept)
        # Rows in use don't overlap, so an address names one.
        rows = np.concatenate([staying, self._below(leaving)])
        self._old, first = np.unique(rows[:, 0], return_index=True)
        sizes, stays = rows[first, 1], first < len(staying)
        self.start, self.tail = base - int(sizes.sum()), base - int(sizes[stays].sum())
        order = stays.argsort(kind="stable")
        self._moving = self._old[order], sizes[order]
        self._new = np.empty_like(self._old)
        self._new[order] = self.start + starts_of(sizes[order])

    def _below(self, runs: Runs) -> np.ndarray:
        """The address and the size of each span of these slots that has units below `base`."""
        found = [np.zeros((0, 2), np.int64)]
        for slots in runs:
            spans = self._spans.take(slots, 0)
            starts, sizes = spans[..., 0], sizes_of(spans[..., 1:])
            below = (starts < self.base) & (sizes > 0)
            found.append(np.stack([starts[below], sizes[below]], 1))
        return np.concatenate(found)

    def spans(self, runs: Runs, earlier: Runs) -> Iterator[np.ndarray]:
        for slots in runs:
            spans = self._spans.take(slots, 0)
            starts = spans[..., 0]
            starts[sizes_of(spans[..., 1:]) == 0] = self.base
            below = starts < self.base
            starts[below] = self._new[self._old.searchsorted(starts[below])]
            yield spans

    def _rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield self._moving

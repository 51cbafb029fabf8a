"""Which slots hold items.

Items are numbered as they arrive. Those from `first` up to `next` are stored, item s in slot
`s % capacity`. A write moves `first` before it touches a row and `next` after the last, each
with one 8-byte store. So whenever a writer stops, the range holds only whole items.
"""

from collections.abc import Iterator

import numpy as np

from rlstore.schema.arrays import Array

FIRST, NEXT, BASE, TRIED, FAILED, LOADS = range(6)
STATE_SIZE = 8
RUN = 1 << 14  # slots that are looked at together, where all of them would take too much memory
BACK, STREAM, DONE = range(3)  # the integers that link a step: see `storage.links`


class Ring:
    """A view of the counters in `state`, which may be shared with other processes.

    `BASE` is the number at which the ring was last emptied. `TRIED` and `FAILED` count links.
    `LOADS` counts the times that the items were replaced with saved ones.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.bind(np.zeros(STATE_SIZE, np.int64))

    def bind(self, state: np.ndarray) -> None:
        self.state = state.data  # reads and writes Python ints, five times faster

    @property
    def first(self) -> int:
        return self.state[FIRST]

    @property
    def next(self) -> int:
        return self.state[NEXT]

    def __len__(self) -> int:
        return self.state[NEXT] - self.state[FIRST]

    @property
    def filled(self) -> int:
        """One more than the highest slot in use."""
        return min(self.first % self.capacity + len(self), self.capacity) if len(self) else 0

    def evict(self, count: int) -> int:
        """Drop the items whose slots the next `count` need, and return the first such slot."""
        state = self.state
        start = state[NEXT]
        if start + count - self.capacity > state[FIRST]:
            state[FIRST] = start + count - self.capacity
        return start % self.capacity

    def commit(self, count: int) -> None:
        self.state[NEXT] += count

    def skip_to(self, number: int) -> None:
        """Drop every item, and give the next one this number."""
        self.state[FIRST] = number
        self.repair()

    def repair(self) -> None:
        """Finish a `skip_to` that was cut short."""
        self.state[NEXT] = max(self.first, self.next)

    def clear(self) -> None:
        """Start again at slot 0, on a new lap, so that old generations match nothing."""
        number = -(-self.next // self.capacity) * self.capacity
        self.skip_to(number)
        self.state[BASE], self.state[TRIED], self.state[FAILED] = number, 0, 0

    def slots(self, first: int | None = None, stop: int | None = None) -> np.ndarray:
        """The slots of the stored items numbered from `first` up to `stop`, oldest first."""
        first = self.first if first is None else max(first, self.first)
        stop = self.next if stop is None else min(stop, self.next)
        return np.arange(first, max(stop, first)) % self.capacity

    def holds(self, slots: Array) -> Array:
        """Whether each of `slots`, all below the capacity, holds an item."""
        return (slots - self.state[FIRST]) % self.capacity < len(self)


class Stored:
    """What `ring.slots(first, stop)` gives, a run at a time, and less the stored slots `but`."""

    def __init__(
        self, ring: Ring, first: int = 0, stop: int | None = None, but: np.ndarray | None = None
    ) -> None:
        self._ring, self._first = ring, max(first, ring.first)
        self._stop = ring.next if stop is None else min(stop, ring.next)
        self._but = np.zeros(0, np.int64)  # as the numbers of their items
        if but is not None:
            self._but = np.sort((but - ring.first) % ring.capacity + ring.first)
        self.count = max(self._stop - self._first, 0) - len(self._but)

    def __iter__(self) -> Iterator[np.ndarray]:
        for first in range(self._first, self._stop, RUN):
            slots = self._ring.slots(first, stop := min(first + RUN, self._stop))
            left_out = self._but[slice(*self._but.searchsorted([first, stop]))]
            yield np.delete(slots, left_out - first) if len(left_out) else slots

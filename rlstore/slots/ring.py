"""Slots that are used in turn, so that two counters say which of them hold items.

The items numbered from `first` up to `next` are stored, item s in slot `s % capacity`. A write
moves `first` before it touches a row and `next` after the last, each with one 8-byte store. So
whenever a writer stops, the range holds only whole items.
"""

import numpy as np

from rlstore.memory.base import Memory
from rlstore.schema.arrays import ArrayT
from rlstore.slots.base import (
    BASE,
    FAILED,
    FIRST,
    NEXT,
    NO_SLOTS,
    TRIED,
    Placement,
    Runs,
    Slots,
    Stored,
)

BACK, STREAM, DONE = range(3)  # the integers that link a step: see `storage.links`


class Ring(Slots):
    """The slots of a storage whose items leave oldest first. Only a ring's steps can be linked."""

    in_turn = True

    def __len__(self) -> int:
        return self.state[NEXT] - self.state[FIRST]

    @property
    def filled(self) -> int:
        first, count = self.state[FIRST], self.state[NEXT] - self.state[FIRST]
        return min(first % self.capacity + count, self.capacity) if count else 0

    def at(self, positions: ArrayT) -> ArrayT:
        return (positions + self.first % self.capacity) % self.capacity

    def any_at(self, integers: ArrayT) -> ArrayT:
        first, capacity = self.state[FIRST], self.capacity
        has_gap = first % capacity and self.state[NEXT] - first < capacity  # left by a kill
        return self.at(integers) if has_gap else integers

    def by_age(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        state = self.state
        first, stop = (
            max(first, state[FIRST]),
            state[NEXT] if stop is None else min(stop, state[NEXT]),
        )
        return self.slots_of(first, stop - first)

    def slots_of(self, number: int, count: int) -> np.ndarray:
        """The slots that `count` items from `number` on have, had or will have."""
        start = number % self.capacity
        slots = np.arange(start, start + count)
        return slots if start + count <= self.capacity else slots % self.capacity

    def vacated(self, first: int, stop: int) -> np.ndarray:
        if len(self) == self.capacity or first >= self.first:
            return NO_SLOTS
        return np.arange(first, min(self.first, stop)) % self.capacity

    def in_rising_runs(self) -> tuple[Runs, Runs]:
        seam = -self.first % self.capacity  # the position of slot 0
        return Stored(self, stop=seam), Stored(self, seam)

    def find(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(self.has(numbers, numbers), numbers % self.capacity, -1)

    def holds(self, slots: np.ndarray) -> np.ndarray:
        return (slots - self.state[FIRST]) % self.capacity < len(self)

    def has(self, slots: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= self.first) & (numbers < self.next)

    def numbers(self, slots: ArrayT) -> ArrayT:
        return self.laps(slots) * self.capacity + slots

    def laps(self, slots: ArrayT) -> ArrayT:
        lap, newest = divmod(self.state[NEXT] - 1, self.capacity)
        return (slots <= newest) + (lap - 1)

    def number_for(self, count: int) -> int:
        # Dropped items get numbers too, on laps of their own, so that links to them are dead.
        return self.state[NEXT] + -max(count - self.capacity, 0) % self.capacity

    def place(self, count: int) -> Placement:
        capacity, number = self.capacity, self.state[NEXT]
        dropped = count - capacity if count > capacity else 0
        start = number % capacity - dropped  # as in `slots_of`, without its call
        offered = np.arange(start, start + count)
        if start + count > capacity:
            offered %= capacity
        if not dropped:
            return Placement(number, offered, offered, True)
        offered[:dropped] = -1
        first = self.number_for(count)
        base = self.state[BASE] + first - number
        return Placement(first, offered, offered[dropped:], True, base=base)

    def displaced(self, placement: Placement) -> tuple[Stored, Runs]:
        leaving = max(len(self) + len(placement.slots) - self.capacity, 0)
        return Stored(self, leaving), Stored(self, stop=leaving)

    def vacate(self, placement: Placement) -> None:
        count = len(placement.slots)
        if count < len(placement.offered):
            self._skip_to(placement.stop - count)
            self.state[BASE] = placement.base
        self.evict(count)

    def evict(self, count: int) -> int:
        """Drop the items whose slots the next `count` need, and return the first such slot."""
        state = self.state
        start = state[NEXT]
        if start + count - self.capacity > state[FIRST]:
            state[FIRST] = start + count - self.capacity
        return start % self.capacity

    def fill(self, placement: Placement) -> None:
        self.state[NEXT] = placement.number + len(placement.offered)

    def _skip_to(self, number: int) -> None:
        """Drop every item, and give the next one this number."""
        self.state[FIRST] = number
        self.state[NEXT] = number

    def clear(self) -> None:
        number = -(-self.next // self.capacity) * self.capacity  # a new lap
        self._skip_to(number)
        self.state[BASE], self.state[TRIED], self.state[FAILED] = number, 0, 0

    def recover(self) -> None:
        self.state[NEXT] = max(self.first, self.next)  # a `_skip_to` was cut short
        if not (0 <= self.state[BASE] <= self.first < 2**62 and len(self) <= self.capacity):
            raise ValueError("the counters in the array 'ring' are impossible")

    def copy_to(self, memory: Memory) -> "Ring":
        return Ring(self.capacity, memory.create_copy("ring", np.array(self.state)))

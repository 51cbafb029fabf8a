"""What the rest of a buffer may ask about its slots.

Three integers describe a stored item. Its *slot* is its row in every column. Its *number* counts
the items that were offered before it, and never changes. Its *position* counts the stored items
that are older, so the oldest has position 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from rlstore.disk.streams import Chunked
from rlstore.memory.base import Memory
from rlstore.schema.arrays import ArrayT

FIRST, NEXT, BASE, TRIED, FAILED, LOADS, LISTED, LEAVING = range(8)
STATE_SIZE = 8
RUN = 1 << 14  # slots that are looked at together, where all of them would take too much memory
NO_SLOTS = np.zeros(0, np.int64)

Runs = Iterable[np.ndarray]
"""Slots, a few at a time. They can be gone through more than once."""


class Placement(NamedTuple):
    """Where the items of one write go."""

    number: int  # of the first item
    offered: np.ndarray  # the slot of each item, or -1 for one that isn't kept
    slots: np.ndarray  # those that aren't -1
    in_a_row: bool  # whether the last items are kept, in consecutive slots
    freed: np.ndarray = NO_SLOTS  # further slots of a roster whose items leave with this write
    base: int = 0  # what `BASE` becomes, if a ring skips numbers for this write

    @property
    def stop(self) -> int:
        """The number of the item that will follow these."""
        return self.number + len(self.offered)


class Slots(ABC):
    """The slots of one storage, over counters in `state` that processes may share.

    | Counter | Is |
    |---|---|
    | `FIRST` | a number below which no item is stored |
    | `NEXT` | the number of the next item. The store that raises it completes a write |
    | `BASE` | what `NEXT` was when the storage was last emptied, plus the numbers skipped since |
    | `TRIED`, `FAILED` | the counts of links |
    | `LOADS` | how often the items were replaced with saved ones |
    | `LISTED` | what `NEXT` was when a ring became a roster |
    | `LEAVING` | 1 once a roster has marked all the items that leave together, until they have |
    """

    in_turn: bool  # whether items can only leave oldest first

    def __init__(self, capacity: int, state: np.ndarray | None = None) -> None:
        self.capacity = capacity
        self.bind(np.zeros(STATE_SIZE, np.int64) if state is None else state)

    def bind(self, state: np.ndarray) -> None:
        self.state = state.data  # reads and writes Python ints, five times faster

    @property
    def first(self) -> int:
        return self.state[FIRST]

    @property
    def next(self) -> int:
        return self.state[NEXT]

    @property
    def written(self) -> int:
        """How many items have been offered since the storage was last emptied."""
        return self.state[NEXT] - self.state[BASE]

    @property
    def departed(self) -> int:
        """A count that rises whenever an item leaves."""
        return self.state[NEXT] - len(self)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def filled(self) -> int:
        """One more than the highest slot in use."""

    # Finding items.

    @abstractmethod
    def at(self, positions: np.ndarray) -> np.ndarray:
        """The slots of the items at these positions."""

    @abstractmethod
    def any_at(self, integers: ArrayT) -> ArrayT:
        """`at`, for a caller that doesn't mind which item each integer stands for."""

    @abstractmethod
    def by_age(self, first: int = 0) -> np.ndarray:
        """The slots of the stored items whose numbers are `first` or more, oldest first."""

    @abstractmethod
    def vacated(self, first: int, stop: int) -> np.ndarray:
        """The slots of the items from `first` up to `stop` that a write has left empty."""

    @abstractmethod
    def in_rising_runs(self) -> tuple[Runs, Runs]:
        """All the slots in use, as two rising sequences. Those of the second are the lower."""

    @abstractmethod
    def find(self, numbers: np.ndarray) -> np.ndarray:
        """The slots of the items with these numbers, or -1 for one that isn't stored."""

    # What a slot holds. These take slots from -1 up to the capacity, and what -1 gives is anything.

    @abstractmethod
    def holds(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot holds an item."""

    @abstractmethod
    def has(self, slots: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Whether each slot still holds the item with that number, which it once did."""

    @abstractmethod
    def numbers(self, slots: ArrayT) -> ArrayT:
        """The number of the item in each slot."""

    @abstractmethod
    def laps(self, slots: ArrayT) -> ArrayT:
        """For the item in each slot, a small integer that no other item in that slot has had."""

    # Writing. `vacate` and `fill` are steps for `publish`, and the rows are written between them.

    @abstractmethod
    def number_for(self, count: int) -> int:
        """The number that the first item of a write of `count` gets."""

    @abstractmethod
    def place(self, count: int) -> Placement:
        """Where so many items go if the oldest make way for them."""

    @abstractmethod
    def displaced(self, placement: Placement) -> tuple["Stored", Runs]:
        """The items that stay after this write, and those that leave."""

    @abstractmethod
    def vacate(self, placement: Placement) -> None:
        """Drop the items whose slots a write needs."""

    @abstractmethod
    def fill(self, placement: Placement) -> None:
        """Take the items whose rows have been written."""

    @abstractmethod
    def clear(self) -> None:
        """Drop every item, and start again at slot 0."""

    # Saving.

    @abstractmethod
    def recover(self) -> None:
        """Repair what a killed writer left. Raise a ValueError for what no writer could leave."""

    @abstractmethod
    def copy_to(self, memory: Memory) -> Self:
        """The same slots, with their arrays in `memory`, which is being changed."""

    def export(self) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds."""
        state = np.array(self.state)
        state[LOADS] = 0
        return {"ring": Chunked.of(state)}

    nbytes = 0


class Stored:
    """The slots of the items from position `start` up to `stop`, a run at a time.

    The slots in `but` are left out.
    """

    def __init__(
        self, slots: Slots, start: int = 0, stop: int | None = None, but: np.ndarray = NO_SLOTS
    ) -> None:
        self._slots, self._but = slots, but
        self._positions = range(len(slots))[start:stop]
        self.count = len(self._positions) - len(but)

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in self._positions[::RUN]:
            slots = self._slots.at(np.arange(start, min(start + RUN, self._positions.stop)))
            yield slots[~np.isin(slots, self._but)] if len(self._but) else slots


class Both:
    """The runs of slots in `first` and then those in `second`. Unlike a chain, it can be reused."""

    def __init__(self, first: Runs, second: Runs) -> None:
        self._runs = first, second

    def __iter__(self) -> Iterator[np.ndarray]:
        return chain(*self._runs)

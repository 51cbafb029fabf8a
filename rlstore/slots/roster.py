"""Slots from which any item can leave, with a list of what each holds.

The array "numbers" has, for each slot, 1 + the number of its item, or 0. A write zeroes the slots
that it needs, writes their rows, gives them their numbers, and then raises `NEXT` past those. So a
number at or above `NEXT` is a write that was never finished. "uses" counts how often each item has
been received. "order" only makes items quick to find, and can be worked out again from "numbers".

Items that leave together, such as a group, do so in one store. Their numbers are first made
negative, and they count as stored until `LEAVING` is set.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np
import torch

from rlstore import kernels
from rlstore.disk.streams import Chunked, Source
from rlstore.memory.base import Memory
from rlstore.slots.base import (
    BASE,
    FIRST,
    LEAVING,
    LISTED,
    NEXT,
    NO_SLOTS,
    RUN,
    Placement,
    Runs,
    Slots,
    Stored,
)

NAME = "numbers"


class Roster(Slots):
    """The slots of a storage whose items can leave in any order. Its arrays are in `memory`.

    New items take the lowest free slots. Each call costs the logarithm of the capacity for each
    item that it names. Unlike a ring, a roster takes only NumPy arrays.
    """

    in_turn = False

    def __init__(self, capacity: int, state: np.ndarray, memory: Memory) -> None:
        super().__init__(capacity, state)
        self._numbers = memory.block(NAME, (capacity,), torch.int64)
        self.uses: np.ndarray = memory.block("uses", (capacity,), torch.int64)
        words = 1 << (capacity // 64).bit_length()
        self._sizes = [2, 2 * capacity, capacity, 4 * words, 2 * words]
        self._order = memory.block("order", (sum(self._sizes),), torch.int64)
        self._size = self._order[:1].data
        self.nbytes = self._numbers.nbytes + self.uses.nbytes + self._order.nbytes

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        """The arguments that the loops of `kernels.roster` begin with."""
        return self._numbers, *np.split(self._order, np.cumsum(self._sizes[:-1]))

    @classmethod
    def of(cls, ring: Slots, memory: Memory) -> "Roster":
        """A roster of the items in `ring`, over the same counters. `memory` is being changed."""
        ring.state[LISTED] = ring.next
        roster = cls(ring.capacity, cast("np.ndarray", ring.state.obj), memory)
        for slots in Stored(ring):
            kernels.roster.enter(*roster._arrays, slots, ring.numbers(slots))
        return roster

    @classmethod
    def read(cls, source: Source, capacity: int, state: np.ndarray) -> "Roster":
        """The roster of a checkpoint or of a live folder, in memory of its own."""
        numbers = source.read(NAME, (None,), np.int64)
        uses = source.read("uses", numbers.shape, np.int64)
        memory = Memory()
        return memory.change(lambda: cls(capacity, state, memory))._holding(numbers, uses)

    def copy_to(self, memory: Memory) -> "Roster":
        state = memory.create_copy("ring", np.array(self.state))
        filled = self.filled
        roster = Roster(self.capacity, state, memory)
        return roster._holding(self._numbers[:filled], self.uses[:filled])

    def _holding(self, numbers: np.ndarray, uses: np.ndarray) -> "Roster":
        self._numbers[: len(numbers)], self.uses[: len(uses)] = numbers, uses
        self.recover()
        return self

    def recover(self) -> None:
        numbers, state = self._numbers, self.state
        marked = np.flatnonzero(numbers < 0)
        numbers[marked] = 0 if state[LEAVING] else -numbers[marked]
        state[LEAVING] = 0
        slots = np.flatnonzero(numbers)
        stale = (numbers[slots] > state[NEXT]) | (numbers[slots] <= state[FIRST])
        numbers[slots[stale]], slots = 0, slots[~stale]
        slots = slots[numbers[slots].argsort()]
        counted = 0 <= state[BASE] <= state[FIRST] <= state[NEXT] < 2**62
        if not (counted and np.diff(numbers[slots]).all() and (self.uses[slots] >= 0).all()):
            raise ValueError(f"the array {NAME!r} is impossible")
        kernels.roster.rebuild(*self._arrays, slots)

    def export(self) -> dict[str, Chunked]:
        arrays = {NAME: self._numbers, "uses": self.uses}
        return super().export() | {n: Chunked.of(a[: self.filled]) for n, a in arrays.items()}

    def __len__(self) -> int:
        return self._size[0]

    @property
    def filled(self) -> int:
        return int(self._by_slot(np.array([len(self) - 1]), True)[0]) + 1 if len(self) else 0

    def _by_slot(self, ranks: np.ndarray, used: bool) -> np.ndarray:
        return kernels.roster.select(self._arrays[-1], ranks, used)

    def free(self, count: int) -> np.ndarray:
        """The lowest free slots: `count` of them, or all that there are."""
        count = min(count, self.capacity - len(self))
        return self._by_slot(np.arange(count), False) if count else NO_SLOTS

    def at(self, positions: np.ndarray) -> np.ndarray:
        _, _, queue, _, queued, _ = self._arrays
        return queue.take(kernels.roster.select(queued, positions, True), mode="clip")

    def any_at(self, integers: np.ndarray) -> np.ndarray:  # type: ignore[override]
        return integers if len(self) == self.capacity else self._by_slot(integers, True)

    def by_age(self, first: int = 0) -> np.ndarray:
        return self.at(np.arange(kernels.roster.older(*self._arrays, first), len(self)))

    def vacated(self, first: int, stop: int) -> np.ndarray:
        return NO_SLOTS

    def in_rising_runs(self) -> tuple[Runs, Runs]:
        return _Rising(self), ()

    def find(self, numbers: np.ndarray) -> np.ndarray:
        slots = self.by_age(int(numbers.min(initial=self.next)))
        if not len(slots):
            return np.full_like(numbers, -1)
        found = slots.take(self.numbers(slots).searchsorted(numbers), mode="clip")
        return np.where(self.has(found, numbers), found, -1)

    def holds(self, slots: np.ndarray) -> np.ndarray:
        return self._numbers[slots] > 0

    def has(self, slots: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self._numbers[slots] == numbers + 1

    def numbers(self, slots: np.ndarray) -> np.ndarray:  # type: ignore[override]
        return self._numbers[slots] - 1

    def laps(self, slots: np.ndarray) -> np.ndarray:  # type: ignore[override]
        numbers = self.numbers(slots)  # an item of the ring keeps the lap that it had there
        return np.where(numbers < self.state[LISTED], numbers // self.capacity, numbers)

    def number_for(self, count: int) -> int:
        return self.next

    def place(self, count: int) -> Placement:
        kept = min(count, self.capacity)
        free = self.free(kept)
        oldest = self.at(np.arange(kept - len(free)))
        return self.placed(np.concatenate([np.full(count - kept, -1), free, oldest]))

    def placed(self, offered: np.ndarray) -> Placement:
        """A write whose items go to these distinct slots, or for -1 to none."""
        return Placement(self.next, offered, offered[offered >= 0], False)

    def displaced(self, placement: Placement) -> tuple[Stored, Runs]:
        slots = np.concatenate([placement.slots, placement.freed])
        leaving = slots[self.holds(slots)]
        return Stored(self, but=leaving), [leaving]

    def vacate(self, placement: Placement) -> None:
        slots, freed = placement.slots, placement.freed
        self.remove(slots if freed is NO_SLOTS else np.concatenate([slots, freed]))

    def remove(self, slots: np.ndarray) -> None:
        """Free these slots, if they aren't free. A kill leaves all of them freed, or none."""
        kernels.roster.leave(*self._arrays, self.state.obj, LEAVING, slots)

    def fill(self, placement: Placement) -> None:
        numbers = (placement.offered >= 0).nonzero()[0] + placement.number
        self.uses[placement.slots] = 0
        kernels.roster.enter(*self._arrays, placement.slots, numbers)
        self.state[NEXT] = placement.stop

    def clear(self) -> None:
        self.state[FIRST] = self.state[BASE] = self.next
        self.recover()


class _Rising:
    """The slots in use, lowest first, in runs."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def __iter__(self) -> Iterator[np.ndarray]:
        size = len(self._roster)
        for start in range(0, size, RUN):
            yield self._roster.any_at(np.arange(start, min(start + RUN, size)))

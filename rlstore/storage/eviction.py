"""The rules for what a write to a full buffer does."""

import math

import numpy as np
import torch

from rlstore import kernels
from rlstore.errors import ArgumentError, EntryError, ShapeError
from rlstore.memory.base import Memory
from rlstore.schema.arrays import NATIVE, Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, show
from rlstore.schema.parts import Payload, on_host
from rlstore.slots.base import BASE, Placement
from rlstore.slots.roster import Roster
from rlstore.storage.contents import Contents


class Eviction:
    """Chooses the slots of a write. A new rule is a subclass, listed in `RULES`.

    `key` is the buffer's `priority_key`.
    """

    name: str
    in_turn = False  # whether a ring does what it would
    waits = False  # whether a writer must wait until its items fit

    def __init__(self, key: Key) -> None:
        self.key = key

    def bind(self, memory: Memory, capacity: int) -> None:
        """Find in `memory` what processes must share, or make it if that is being changed."""

    def check(self, schema: Schema) -> None:
        """Refuse items that lack what this rule goes by."""

    def scores(self, schema: Schema, payload: Payload) -> np.ndarray | None:
        """What this rule reads of new values, which may be only some keys. It may refuse them."""
        return None

    def place(
        self,
        roster: Roster,
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        """Where `count` new items go. `salt` stands for the buffer's seed."""
        return roster.place(count)

    def forget(self) -> bool:
        """Drop what is known of the stored items, and return whether there was any."""
        return False

    def follow(self, contents: Contents, slots: np.ndarray) -> None:
        """Take back what `forget` has just dropped: only these `slots` have changed since."""


class Oldest(Eviction):
    name, in_turn = "oldest", True


class Wait(Eviction):
    """Nothing is evicted. Its writes always fit, since they have waited."""

    name, in_turn, waits = "wait", True, True


class Reservoir(Eviction):
    """Item t takes a random one of t + 1 slots, if there is such a slot (Vitter's algorithm R).

    The draw is a hash of the item's number, so neither a sample nor a refused write changes it.
    """

    name = "reservoir"

    def place(
        self,
        roster: Roster,
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        free, numbers = roster.free(count), (roster.next, roster.state[BASE])
        offered = kernels.roster.lottery(free, count, *numbers, roster.capacity, salt >> 1)
        return roster.placed(offered)


class Lowest(Eviction):
    """The item with the lowest value under `key` leaves, and of equal ones the oldest."""

    name = "lowest"

    def bind(self, memory: Memory, capacity: int) -> None:
        self._heap = memory.block("heap", (capacity, 3), torch.int64)
        self._rows = memory.block("heap.rows", (capacity,), torch.int64)
        # The heap's size, and whether it can be trusted. It is first made when the buffer is full.
        self._state = memory.block("heap.state", (2,), torch.int64).data

    def check(self, schema: Schema) -> None:
        if self.key not in schema.fields:
            raise EntryError(
                f'eviction="lowest" goes by {show(self.key)}, and the item has none. Nothing was '
                "written.\nAdd it, or name the entry to go by in priority_key=."
            )
        spec = schema.fields[self.key].spec
        single = spec.kind == "dense" and math.prod(size or 0 for size in spec.shape) == 1
        if not single or spec.dtype.is_complex:
            raise ShapeError(
                f'eviction="lowest" needs one real number for each item, but {show(self.key)} is '
                f"{spec.kind} {spec.shape_text}. Nothing was written.\nReduce it to one, or name "
                "another entry in priority_key=."
            )

    def scores(self, schema: Schema, payload: Payload) -> np.ndarray | None:
        if self.key not in schema.fields:
            return None
        values = self._values(schema, payload[schema.positions[self.key][0]])
        if (unordered := values != values).any():
            raise ArgumentError(
                f'{show(self.key)} is NaN at position {unordered.argmax()}, and eviction="lowest" '
                "can't rank that. Nothing was written.\nLook for what made it NaN."
            )
        return _ranked(values)

    def _values(self, schema: Schema, part: Array) -> np.ndarray:
        dtype = schema.fields[self.key].dtype
        if dtype not in NATIVE:
            part = to_tensor(part.copy() if isinstance(part, np.ndarray) else part, dtype).float()
        return on_host(part).ravel()

    def place(
        self,
        roster: Roster,
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        free = roster.free(count)
        if not (excess := count - len(free)):
            return roster.placed(free)
        assert scores is not None
        stored = self._heap[:0]
        if contents is not None and len(roster):
            if not self._state[1]:
                self._rows[:], self._state[0] = 0, 0
                self.follow(contents, roster.by_age())
            rows = np.empty(excess, np.int64)
            found = kernels.heap.lowest(self._heap, self._state[0], scores.max(), rows)
            stored = self._heap[rows[:found]]
        losers = np.concatenate([stored[:, 0], scores]).argsort(kind="stable")[:excess]
        evicted, offered = losers < len(stored), np.zeros(count, np.int64)
        offered[losers[~evicted] - len(stored)] = -1
        offered[offered == 0] = np.concatenate([free, stored[losers[evicted], 2]])
        return roster.placed(offered)

    def forget(self) -> bool:
        known, self._state[1] = self._state[1], 0
        return bool(known)

    def follow(self, contents: Contents, slots: np.ndarray) -> None:
        schema, numbers = contents.schema, contents.slots.numbers(slots)
        scores = _ranked(
            self._values(schema, *contents.read_parts(schema.positions[self.key], slots))
        )
        size = kernels.heap.put(self._heap, self._rows, self._state[0], slots, scores, numbers)
        self._state[0], self._state[1] = size, 1


def _ranked(values: np.ndarray) -> np.ndarray:
    """Integers that are in the same order as `values`. A NaN that was loaded comes lowest."""
    if values.dtype.kind != "f":
        return (values ^ np.uint64(1 << 63) if values.dtype == np.uint64 else values).astype("i8")
    bits = (np.fmax(values, -np.inf).astype(np.float64) + 0.0).view(np.int64)  # -0.0 becomes 0.0
    return bits ^ (bits >> 63 & np.iinfo(np.int64).max)


RULES: dict[str, type[Eviction]] = {rule.name: rule for rule in (Oldest, Lowest, Reservoir, Wait)}

"""The rules for what a write to a full buffer does."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from rlstore import kernels
from rlstore.errors import ArgumentError, EntryError, ShapeError
from rlstore.memory.base import Memory
from rlstore.schema.arrays import NATIVE, Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, show
from rlstore.schema.parts import Payload, on_host
from rlstore.slots.base import BASE, Placement, Stored
from rlstore.storage.contents import Contents

if TYPE_CHECKING:
    from rlstore.slots.roster import Roster


class Eviction:
    """A rule that chooses the slots of a write, and so which items leave a full buffer.

    A new rule is a subclass, listed in `RULES`. `key` is the buffer's `priority_key`.
    """

    name: str
    in_turn = False  # whether a ring does what it would
    waits = False  # whether a writer must wait until its items fit
    reads_key = False  # whether every new item must have `key`

    def __init__(self, key: Key) -> None:
        self.key = key

    def bind(self, memory: Memory, capacity: int) -> None:
        """Find in `memory` what processes must share, or make it if that is being changed."""

    def check(self, schema: Schema) -> None:
        """Refuse items that lack what this rule goes by."""

    def scores(self, schema: Schema, payload: Payload) -> np.ndarray | None:
        """What this rule reads of new values, which may be only some keys. It may refuse them."""
        return None

    def check_change(self, slots: np.ndarray, scores: np.ndarray | None) -> None:
        """Refuse to give the items in `slots` values with these scores."""

    def leaving_with(self, slots: np.ndarray) -> np.ndarray:
        """The distinct slots that are freed when those in `slots` are."""
        return slots

    def place(
        self,
        roster: "Roster",
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        """Where `count` new items go. `salt` stands for the buffer's seed."""
        return roster.place(count)

    def commit(self) -> None:
        """Take note that the write which was last placed has been made."""

    def forget(self) -> bool:
        """Drop what is known of the stored items, and return whether there was any."""
        return False

    def follow(self, contents: Contents, slots: np.ndarray) -> None:
        """Undo the last `forget`, given that only the items in `slots` have changed since."""


class Oldest(Eviction):
    """The rule that the oldest items leave."""

    name, in_turn = "oldest", True


class Wait(Eviction):
    """The rule that nothing is evicted: a writer waits until its items fit."""

    name, in_turn, waits = "wait", True, True


class Reservoir(Eviction):
    """The rule that keeps a uniform sample of all that was written (Vitter's algorithm R).

    Item t takes a random one of t + 1 slots, if there is such a slot. The draw is a hash of the
    item's number, so neither a sample nor a refused write changes it.
    """

    name = "reservoir"

    def place(
        self,
        roster: "Roster",
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        free, numbers = roster.free(count), (roster.next, roster.state[BASE])
        offered = kernels.roster.lottery(free, count, *numbers, roster.capacity, salt >> 1)
        return roster.placed(offered)


class Lowest(Eviction):
    """The rule that the item with the lowest value under `key` leaves; of equals, the oldest."""

    name, reads_key = "lowest", True

    def bind(self, memory: Memory, capacity: int) -> None:
        self._heap = memory.block("heap", (2 * capacity, 3), torch.int64)
        self._current = memory.block("heap.current", (capacity, 2), torch.int64)
        # The heap's size, and whether it can be trusted. It is first made when the buffer is full.
        self._state = memory.block("heap.state", (2,), torch.int64).data
        self._is_ahead = False  # whether the heap is right once the write last placed is made

    def check(self, schema: Schema) -> None:
        if self.key not in schema.fields:
            raise EntryError(
                f'eviction="lowest" goes by {show(self.key)}, and the item has none. Nothing was '
                "written.\nAdd it, or name the entry to go by in priority_key=."
            )
        spec = schema.fields[self.key].spec
        if not spec.is_one_number or spec.dtype.is_complex:
            raise ShapeError(
                f'eviction="lowest" needs one real number for each item, but {show(self.key)} is '
                f"{spec.plain.kind} {spec.shape_text}. Nothing was written.\n"
                "Reduce it to one, or name another entry in priority_key=."
            )

    def scores(self, schema: Schema, payload: Payload) -> np.ndarray | None:
        if self.key not in schema.fields:
            return None
        scores, unordered = self._ranked(schema, payload[schema.positions[self.key][0]])  # type: ignore[arg-type]
        if unordered >= 0:
            raise ArgumentError(
                f'{show(self.key)} is NaN at position {unordered}, and eviction="lowest" can\'t '
                "rank that. Nothing was written.\nLook for what made it NaN."
            )
        return scores

    def _ranked(self, schema: Schema, part: Array) -> tuple[np.ndarray, int]:
        """Integers in the same order as the values of `part`, and the position of a NaN or -1."""
        dtype = schema.fields[self.key].dtype
        if dtype not in NATIVE:
            part = to_tensor(part.copy() if isinstance(part, np.ndarray) else part, dtype).float()
        values = on_host(part).ravel()
        if values.dtype.kind == "f":
            scores = np.empty(len(values), np.int64)
            return scores, kernels.heap.rank(values.astype(np.float64), scores)
        return (values ^ np.uint64(1 << 63) if dtype is torch.uint64 else values).astype("i8"), -1

    def place(
        self,
        roster: "Roster",
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        free, self._is_ahead = roster.free(count), False
        if not (self.forget() and self._has_room(len(free))):
            if len(free) == count:
                return roster.placed(free)
            self._state[0] = 0
            if contents:
                for slots in Stored(roster):
                    self._put(contents, slots)
        offered, heap = np.empty(count, np.int64), (self._heap, self._current, self._state[0])
        self._state[0] = kernels.heap.offer(*heap, free, scores, roster.next, offered)
        self._is_ahead = True
        return roster.placed(offered)

    def commit(self) -> None:
        self._state[1] = self._is_ahead

    def forget(self) -> bool:
        known, self._state[1] = self._state[1], 0
        return bool(known)

    def follow(self, contents: Contents, slots: np.ndarray) -> None:
        if self._has_room(len(slots)):  # or else it is made anew, without its stale rows
            self._put(contents, slots)
            self._state[1] = 1

    def _has_room(self, count: int) -> bool:
        return self._state[0] + count <= len(self._heap)

    def _put(self, contents: Contents, slots: np.ndarray) -> None:
        part = contents.read_fixed(contents.schema.positions[self.key][0], slots)
        items = slots, self._ranked(contents.schema, part)[0], contents.slots.numbers(slots)
        self._state[0] = kernels.heap.put(self._heap, self._current, self._state[0], *items)


RULES: dict[str, type[Eviction]] = {rule.name: rule for rule in (Oldest, Lowest, Reservoir, Wait)}

"""Groups of items that have one value of a key, and the rule by which they leave whole."""

import hashlib
from collections import Counter

import numpy as np
import torch

from rlstore import kernels
from rlstore.devices import CPU
from rlstore.errors import DtypeError, EntryError, UnsupportedError
from rlstore.memory.base import Memory
from rlstore.schema.arrays import dtype_name
from rlstore.schema.field import Output
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, listed, show
from rlstore.schema.parts import PartData, Payload, Rows, on_host
from rlstore.slots.base import NO_SLOTS, Placement, Stored
from rlstore.slots.roster import Roster
from rlstore.storage.base import Storage
from rlstore.storage.contents import Contents
from rlstore.storage.eviction import Eviction

_VIEWS = 4  # sets of late keys that can be read in turn without a walk over all the items
_MOST_NAMED = 8
_TRUSTED, _TURN = range(2)


class Groups:
    """An index of the groups in `storage`. Its arrays are in `memory`, which processes may share.

    A group leaves whole, so the stored items alone say which groups they form. The index is thus
    never saved, and it is made anew after a load, or after a change that was cut short.
    `kernels.groups` describes the arrays.
    """

    def __init__(
        self, key: Key, size: int, by_age: bool, storage: Storage, memory: Memory, capacity: int
    ) -> None:
        self._key, self._size, self._by_age, self._storage = key, size, by_age, storage
        width = 1 << (capacity - 1).bit_length()
        self._table = memory.block("groups", (capacity, 8), torch.int64)
        self._buckets = memory.block("groups.open", (capacity,), torch.int64)
        self._trees = memory.block("groups.trees", (_VIEWS, 2 * width), torch.int64)
        self._views = memory.block("groups.views", (_VIEWS,), torch.int64)
        self._state = memory.block("groups.state", (2,), torch.int64).data

    # Keeping up. A change begins with `distrust`, and ends with `follow` or `enter`.

    def distrust(self) -> bool:
        """Have the index made anew unless a change is followed. Return whether it was trusted."""
        trusted, self._state[_TRUSTED] = self._state[_TRUSTED], 0
        return bool(trusted)

    def catch_up(self) -> None:
        if self._state[_TRUSTED]:
            return
        self._buckets[:], self._views[:] = 0, 0
        if contents := self._storage.contents:
            for slots in Stored(contents.slots):
                self._enter(slots, values_of(self._read(contents, slots)))
        self._state[_TRUSTED] = 1

    def enter(self, left: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
        """Take note of a write that freed the slots `left`, and filled `slots` with `values`."""
        if len(left):
            self._follow(left, False)
        self._enter(slots, values)
        self.follow(slots, True)

    def follow(self, slots: np.ndarray, stay: bool) -> None:
        """Take note that the items in `slots` have changed or, unless they `stay`, have left."""
        self._follow(slots, stay)
        self._state[_TRUSTED] = 1

    def _enter(self, slots: np.ndarray, values: np.ndarray) -> None:
        numbers = self._storage.slots.numbers(slots)
        kernels.groups.enter(self._table, self._buckets, self._size, slots, values, numbers)

    def _follow(self, slots: np.ndarray, stay: bool) -> None:
        contents = self._storage.contents
        groups, trees = (self._table, self._buckets, self._size), (self._trees, self._views)
        arrived = contents.arrived if contents else NO_SLOTS
        kernels.groups.follow(*groups, *trees, self._by_age, arrived, slots, stay)

    # Finding groups.

    def heads(self, slots: np.ndarray) -> np.ndarray:
        """For the item in each of `slots`, the slot of its group's first member."""
        self.catch_up()
        return self._table[slots, kernels.groups.HEAD]

    def members(self, heads: np.ndarray) -> np.ndarray:
        """The slots of these groups, one group after another."""
        return kernels.groups.members(self._table, heads, len(self._table))

    def values(self, slots: np.ndarray) -> np.ndarray:
        """What `values_of` gave for the items in `slots`."""
        return self._table[self.heads(slots), kernels.groups.VALUE :]

    def count(self, bits: int) -> int:
        """The number of groups that are ready: they are whole, and have the late keys `bits`."""
        return self._tree(bits).item(0)

    def find(self, bits: int, ranks: np.ndarray) -> np.ndarray:
        """The heads of the ready groups with these ranks, or with `by_age` of as many oldest."""
        return kernels.groups.find(self._tree(bits), self._by_age, ranks)

    def _tree(self, bits: int) -> np.ndarray:
        self.catch_up()
        if bits + 1 in (views := self._views.tolist()):
            return self._trees[views.index(bits + 1)]
        self.distrust()
        view = views.index(0) if 0 in views else self._state[_TURN]
        self._trees[view], self._views[view], self._state[_TURN] = 0, bits + 1, (view + 1) % _VIEWS
        self.follow(self._storage.slots.by_age(), True)
        return self._trees[view]

    def _oldest(self, count: int) -> np.ndarray:
        """The slots of the `count` oldest items, which include the heads of their groups."""
        self.catch_up()
        slots = self._storage.slots
        return slots.at(np.arange(min(count, len(slots))))

    def making_way(self, needed: int) -> np.ndarray:
        """The slots of as few of the oldest groups as free `needed` slots."""
        return kernels.groups.members(self._table, self._oldest(needed), needed)

    def faults(self, bits: int, ready: int) -> list[str]:
        """Say what each of the oldest unready groups lacks, for an error.

        `ready` is the number of groups that are whole and have the late keys `bits`.
        """
        contents, faults = self._storage.contents, []
        oldest = self._oldest((ready + _MOST_NAMED) * self._size)
        for head in oldest[self.heads(oldest) == oldest, None]:
            assert contents is not None
            slots = self.members(head)
            if len(slots) < self._size:
                fault = f"has {len(slots)} of its {self._size} members"
            elif bits and (lacking := bits & ~contents.arrived[slots]).any():
                names = contents.schema.late.listed(int(np.bitwise_or.reduce(lacking)))
                fault = f"lacks {names} for {np.count_nonzero(lacking)} of its members"
            else:
                continue
            field, part = contents.schema.fields[self._key], self._read(contents, head)
            if isinstance(part, Rows):
                name = field.decode(iter([part]), torch.Size(), Output(CPU)).tolist()
            else:
                name = on_host(part).item()
            faults.append(f"group {name!r:.80} {fault}")
            if len(faults) == _MOST_NAMED:
                return [*faults, "and there may be more"]
        return faults

    def _read(self, contents: Contents, slots: np.ndarray) -> PartData:
        return contents.read_parts(contents.schema.positions[self._key], slots)[0]


def values_of(part: PartData) -> np.ndarray:
    """`[n, 2]` integers that stand for the values of a group key: for a string, its digest."""
    if not isinstance(part, Rows):
        values = np.zeros((len(part), 2), np.int64)
        values[:, 0] = on_host(part).ravel()
        return values
    data, stops = on_host(part.values).tobytes(), part.extents[:, 0].cumsum().tolist()
    texts = (data[start:stop] for start, stop in zip([0, *stops], stops, strict=False))
    digests = bytearray().join(hashlib.blake2b(text, digest_size=16).digest() for text in texts)
    return np.frombuffer(digests, np.int64).reshape(-1, 2)


class WholeGroups(Eviction):
    """The rule that the oldest groups leave, each with all its members.

    It takes the place of "oldest", and with `waits` of "wait". `key` is the key of the groups, and
    an item's scores are its `values_of` that key. The sampler sets `groups` when it is bound.
    """

    name, reads_key = "groups", True
    groups: Groups

    def __init__(self, key: Key, size: int) -> None:
        super().__init__(key)
        self._size = size

    def check(self, schema: Schema) -> None:
        if self.key not in schema.fields:
            raise EntryError(
                f"A GroupSampler groups items by {show(self.key)}, and the item has only "
                f"{listed(schema.fields)}. Nothing was written.\nAdd it, or name the entry to "
                "group by in GroupSampler(key=...)."
            )
        spec = schema.fields[self.key].spec
        if spec.is_numeric and not spec.is_one_integer:
            raise DtypeError(
                f"A GroupSampler needs one integer or string for each item, but {show(self.key)} "
                f"is {spec.kind} {dtype_name(spec.dtype)} {spec.shape_text}. Nothing was written."
                "\nGive the items of a group one number, such as that of their prompt. A "
                "batch of size [n, size] is written as batch.reshape(-1)."
            )

    def scores(self, schema: Schema, payload: Payload) -> np.ndarray | None:
        positions = schema.positions.get(self.key)
        return None if positions is None else values_of(payload[positions[0]])

    def check_change(self, slots: np.ndarray, scores: np.ndarray | None) -> None:
        if scores is not None and (moved := (self.groups.values(slots) != scores).any(1)).any():
            raise UnsupportedError(
                f"{show(self.key)} can't be changed, as it would be in slot {slots[moved][0]}: "
                "this buffer's items are grouped by it. Nothing was written.\nKeep its stored "
                "value, or remove the item and write it anew."
            )

    def place(
        self,
        roster: Roster,
        contents: Contents | None,
        count: int,
        scores: np.ndarray | None,
        salt: int,
    ) -> Placement:
        assert scores is not None
        self.groups.catch_up()
        room, left = roster.free(count), NO_SLOTS
        if len(room) < count:
            left = self.groups.making_way(count - len(room))
            room = np.concatenate([room, left])
        offered = slots = room[:count]
        if count > roster.capacity:
            kept = self._kept(scores, count - roster.capacity)
            offered, slots, scores = np.full(count, -1), room[: len(kept)], scores[kept]
            offered[kept] = slots
        freed = room[len(slots) :]
        freed = freed[roster.holds(freed)] if len(freed) else NO_SLOTS
        self._written = left, slots, scores
        self.groups.distrust()
        return Placement(roster.next, offered, slots, False, freed)

    def _kept(self, values: np.ndarray, dropped: int) -> np.ndarray:
        """The positions of a write's items that share no group with its first `dropped`."""
        seen, groups = Counter[bytes](), []
        for value in map(np.ndarray.tobytes, values):
            groups.append((value, seen[value] // self._size))
            seen[value] += 1
        broken = set(groups[:dropped])
        return np.flatnonzero([group not in broken for group in groups])

    def commit(self) -> None:
        self.groups.enter(*self._written)

    def leaving_with(self, slots: np.ndarray) -> np.ndarray:
        return self.groups.members(np.unique(self.groups.heads(slots)))

    def forget(self) -> bool:
        return self.groups.distrust()

    def follow(self, contents: Contents, slots: np.ndarray) -> None:
        self.groups.follow(np.array(slots), bool(contents.slots.holds(slots[:1]).all()))

"""The `late=` argument: keys that a write may leave out, and that an update brings afterwards."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from rlstore.errors import ArgumentError, EntryError
from rlstore.schema.keys import Key, as_key, is_under, key_list, listed, show

MAX_LATE = 62
ARRIVED = "arrived"  # the name of the column that has, for each item, the bits of its late keys


class Late:
    """A storage's late keys. Each has a bit, so an integer stands for any set of them.

    A late key covers the entries beneath it, which arrive together. It has no twin under "next".
    """

    def __init__(self, late: object = None) -> None:
        self.keys = sorted({as_key(key) for key in key_list("late", late)})
        self.all = (1 << len(self.keys)) - 1
        if len(self.keys) > MAX_LATE:
            raise ArgumentError(
                f"late= has {len(self.keys)} keys, and the limit is {MAX_LATE}. Nest those that "
                "arrive together under one key, and name that."
            )
        for key, following in pairwise(self.keys):
            if is_under(following, key):
                raise ArgumentError(
                    f"late= names {show(key)}, and also {show(following)} beneath it. Keep the "
                    "first if its entries arrive together, and otherwise name each of them."
                )

    def __bool__(self) -> bool:
        return bool(self.keys)

    def bit(self, leaf: Key) -> int:
        """The bit of the late key that covers `leaf`, or 0."""
        return next((1 << i for i, key in enumerate(self.keys) if is_under(leaf, key)), 0)

    def needed(self, keys: Iterable[Key] | None) -> int:
        """The late keys that an item must have for a read of `keys`, or with None of all."""
        if keys is None:
            return self.all
        keys = list(keys)
        return sum(
            1 << i
            for i, late in enumerate(self.keys)
            if any(is_under(key, late) or is_under(late, key) for key in keys)
        )

    def named(self, argument: str, keys: Iterable[Key]) -> int:
        """The bits of `keys`, each of which must be late."""
        bits = 0
        for key in keys:
            if key not in self.keys:
                declared = f"Those are {listed(self.keys)}" if self else "This storage has none"
                raise EntryError(
                    f"{argument}= takes late keys, and {show(key)} isn't one. {declared}.\nCorrect "
                    f"the name, or give the storage late=[{show(key)}]."
                )
            bits |= self.bit(key)
        return bits

    def columns(self, leaves: Iterable[Key]) -> list[str]:
        """The name of the column of each part of a schema, given the key of that part's entry."""
        names, counts = [], Counter[int]()
        for bit in map(self.bit, leaves):
            names.append(f"late{bit.bit_length()}-{counts[bit]}" if bit else f"{counts[0]}")
            counts[bit] += 1
        return names

    def listed(self, bits: int) -> str:
        """The keys that `bits` stands for, as a user would type them."""
        return listed(key for i, key in enumerate(self.keys) if bits >> i & 1)

    def check_first(self, leaves: Iterable[Key]) -> None:
        """Refuse a first write whose keys leave no place for the late ones."""
        ordinary = [leaf for leaf in leaves if not self.bit(leaf)]
        if not ordinary:
            raise EntryError(
                f"The item has only late keys: {listed(leaves)}. Nothing was written.\nTake one "
                "that every write has out of late=."
            )
        for leaf in ordinary:
            if bits := self.needed([leaf]):
                raise EntryError(
                    f"late= names {self.listed(bits)}, but the write has {listed([leaf])} where "
                    "that would go. Nothing was written.\nWrite a dict there, or correct late=."
                )

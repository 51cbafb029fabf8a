"""Finds the stored items that have certain late keys, and refuses reads of those that don't."""

from collections.abc import Callable, Iterable

import numpy as np

from rlstore.errors import EntryError
from rlstore.schema.keys import Key
from rlstore.slots.base import NO_SLOTS
from rlstore.storage.contents import Contents

_PROPOSALS = (2, 16)  # for each item of a batch, before all the stored items are looked at


class Among:
    """A view of the stored items that have certain late keys. It holds while the buffer is locked.

    `bits` stands for those keys. With `masses`, which has one for each slot, an item also needs a
    positive mass. Nothing is kept between calls, so a call goes through all the items only if few
    of them qualify.
    """

    def __init__(self, contents: Contents, bits: int, masses: np.ndarray | None = None) -> None:
        self._contents, self.bits, self._masses = contents, bits, masses
        self._slots, self._arrived = contents.slots, contents.arrived
        self._late = contents.schema.late

    def weighted(self, masses: np.ndarray) -> "Among":
        """Those of these items that have a positive mass."""
        return Among(self._contents, self.bits, masses)

    def has(self, slots: np.ndarray) -> np.ndarray:
        """Whether the item in each of `slots` is one of these."""
        found = self._arrived[slots] & self.bits == self.bits
        return found if self._masses is None else found & (self._masses[slots] > 0)

    def by_slot(self) -> np.ndarray:
        """The slots of all of these items, lowest first."""
        slots = np.arange(self._slots.filled)
        return slots[self.has(slots) & self._slots.holds(slots)]

    def oldest(self, count: int) -> np.ndarray:
        """The slots of the `count` oldest of these items, or of all that there are."""
        found, start, size = NO_SLOTS, 0, len(self._slots)
        while len(found) < count and start < size:
            slots = self._slots.at(np.arange(start, start := min(4 * start + 2 * count, size)))
            found = np.concatenate([found, slots[self.has(slots)]])
        return found[:count]

    def shortage(self, count: int) -> Callable[[], str] | None:
        """None if there are `count` of these items, or else a function that explains the lack."""
        if (found := len(self.oldest(count))) == count:
            return None

        def explain() -> str:
            # So many of the oldest can't all qualify, unless they are all that is stored.
            slots = self._slots.at(np.arange(min(count + 64, len(self._slots))))
            lacking = int(np.bitwise_or.reduce(self.bits & ~self._arrived[slots]))
            fault = f"The others lack {self._late.listed(lacking)}: give it to them with update()"
            return (
                f"A batch needs {count} of the items that have {self._late.listed(self.bits)}, and "
                f"{found} of the {len(self._slots)} stored can be drawn.\n"
                + (f"{fault}, or read without it by sample(keys=...)." if lacking else "Add more.")
            )

        return explain

    def draw(
        self,
        propose: Callable[[int], np.ndarray],
        count: int,
        generator: np.random.Generator,
        promised: np.ndarray | None,
    ) -> np.ndarray:
        """Up to `count` of these items, drawn as `propose(n)` draws n of all the stored ones.

        With `promised`, they are distinct, and none is in one of those slots.
        """
        found = NO_SLOTS
        for share in _PROPOSALS:
            slots = propose(share * count)
            found = np.concatenate([found, slots[self.has(slots)]])
            if promised is not None:
                found = found[np.sort(np.unique(found, return_index=True)[1])]
                found = found[~np.isin(found, promised)]
            if len(found) >= count:
                return found[:count]
        slots, rest = self.by_slot(), count - len(found)
        if promised is not None:
            slots = slots[~np.isin(slots, np.concatenate([found, promised]))]
        if len(slots) < (1 if promised is None else rest):
            return found
        chances = None if self._masses is None else self._masses[slots] / self._masses[slots].sum()
        return np.concatenate([found, generator.choice(slots, rest, promised is None, chances)])


def require(
    contents: Contents, slots: np.ndarray, keys: Iterable[Key] | None, offset: int = 0
) -> None:
    """Refuse to read `keys`, or with None all, unless every item in `slots` has them.

    The user knows a slot by a number that is `offset` higher.
    """
    late, slots = contents.schema.late, slots.ravel()
    if not (late and (lacking := late.needed(keys) & ~contents.arrived[slots]).any()):
        return
    first, others = lacking.nonzero()[0][0], np.count_nonzero(lacking) - 1
    names = late.listed(int(lacking[first]))
    more = f", and {others} more of these items lack a late key" if others else ""
    raise EntryError(
        f"The item in slot {slots[first] + offset} has no {names} yet{more}.\nRead the items that "
        f"slots(has=[{names}]) gives, or only other keys, with get()."
    )

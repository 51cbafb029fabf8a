"""Tells apart the items that a slot has held, in this buffer and in any other.

An item's generation is the lap in which it was written, plus the offset of its era. An era is the
run of items that was written between two copies of the buffer: a save, a load or a new process
begins one. So copies agree on the items that they have in common, and on no others.

A seed and the same writes must give the same samples, so an offset can't be random. It is a hash of
the offset before it, or of the buffer's seed, and of some of the era's first items.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from rlstore.disk.streams import Chunked, Source
from rlstore.errors import RangeError
from rlstore.memory.base import Memory
from rlstore.schema.arrays import ArrayT
from rlstore.schema.parts import beside
from rlstore.slots.base import Slots

NAME = "eras"
MOST_ERAS = 256
OFFSETS = 2**30  # so that a generation survives a cast to int32
HASHED_ITEMS = 16

_COUNT, _OPEN, _USED = range(3)
_HEADER = 4

Eras = list[list[int]]  # for each, oldest first: the number of its first item, and its offset


class Generations:
    """Gives each stored item its generation, from a table of the buffer's eras in `memory`.

    `read` gives the bytes of the items in some slots. The newest era is open until `settle` has
    hashed its first items.
    """

    def __init__(
        self, slots: Slots, memory: Memory, seed: int, read: Callable[[np.ndarray], Iterable[bytes]]
    ) -> None:
        self._slots, self._read = slots, read
        self._array = memory.block(NAME, (_HEADER + 2 * MOST_ERAS,), torch.int64)
        self._header, self._table = self._array[:_HEADER].data, self._array[_HEADER:].reshape(-1, 2)
        if not self._header[_COUNT]:
            self._table[0, 1], self._header[_OPEN], self._header[_COUNT] = _hashed(seed), 1, 1

    def of(self, slots: ArrayT) -> ArrayT:
        """The generation of the item in each of `slots`, and -1 for slot -1. It is beside them."""
        eras = self.in_use()
        if len(eras) == 1:
            offsets = eras.item(1)
        else:
            starts, each = beside(np.array(eras.T, order="C"), slots)
            find = torch.searchsorted if isinstance(slots, Tensor) else np.searchsorted
            offsets = each[find(starts[1:], self._slots.numbers(slots), side="right")]  # type: ignore[arg-type]
        return (self._slots.laps(slots) + offsets) | (slots >> 63)

    def present(self, slots: np.ndarray, generations: np.ndarray | None) -> np.ndarray:
        """Which of `slots` to act on: those that aren't -1, and that hold these `generations`.

        A slot that doesn't exist is refused. Without `generations`, so is one that holds no item.
        """
        stored = self._slots
        refused = (slots < -1) | (slots >= stored.capacity)
        if not refused.any():
            held = stored.holds(slots) & (slots >= 0)
            if generations is not None:
                return held & (self.of(slots) == generations)
            if not (refused := ~held & (slots >= 0)).any():
                return held
        raise RangeError(
            f"Slot {slots[refused].flat[0]} holds no item: the buffer has {len(stored)}. Nothing "
            'was changed.\nPass a sample\'s "index", or what a write returned. With its generation '
            "too, an item that has left is skipped."
        )

    def in_use(self) -> np.ndarray:
        """The table of eras. This also notes that generations have been handed out."""
        if self._header[_OPEN]:
            self.settle()
        self._header[_USED] = 1
        return self._table[: self._header[_COUNT]]

    def settle(self) -> None:
        """Fix the offset of the newest era, if it is open and has items."""
        if not self._header[_OPEN]:
            return
        stored, eras = self._slots, self._eras()
        slots = stored.at(np.arange(max(len(stored) - HASHED_ITEMS, 0), len(stored)))
        if len(slots := slots[stored.numbers(slots) >= eras[-1][0]]):
            eras[-1][1] = _hashed(eras[-1][1], *self._read(slots))
            self._storing(eras, False)()

    def branching(self, salt: int | None = None) -> Callable[[], None]:
        """Prepare a new era, and return the step that begins it.

        With a `salt`, its offset differs from that of any copy of the buffer.
        """
        self.settle()
        return self._branching(self._eras(), bool(self._header[_OPEN]), self._slots, salt)

    def _branching(
        self, eras: Eras, is_open: bool, slots: Slots, salt: int | None
    ) -> Callable[[], None]:
        offset = eras[-1][1] if salt is None else _hashed(eras[-1][1], salt)
        eras = [*(eras[:-1] if is_open else eras), [slots.next, offset]]
        oldest = slots.numbers(slots.at(np.arange(1))).item() if len(slots) else slots.next
        while len(eras) > 1 and eras[1][0] <= oldest:
            del eras[0]
        if len(eras) <= MOST_ERAS:
            return self._storing(eras, True)
        # Renaming stored items would drop the updates that are on their way to them.
        return self._storing(eras[:-1] if salt is None else [[0, offset]], False)

    def export(self) -> dict[str, Chunked]:
        self.branching()()
        return {NAME: Chunked.of(np.array(self._eras(), np.int64))}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        """Read and check the saved eras, whose items `slots` hold. The result takes them over."""
        own = self._eras()[-1][1]
        if NAME not in source.names():  # a live folder, or a checkpoint of 0.1
            return self._storing([[0, _hashed(own, slots.next)]], True)
        saved = source.read(NAME, (None, 2), np.int64)
        starts, offsets = saved.T
        ordered = (np.diff(starts, prepend=0, append=slots.next) >= 0).all()
        if not (0 < len(saved) <= MOST_ERAS and ordered and (offsets // OFFSETS == 0).all()):
            raise ValueError(f"the array {NAME!r} is impossible")
        eras, is_open = saved.tolist(), bool(starts[-1] == slots.next)
        if self._header[_USED]:  # this buffer may have given the numbers that follow to other items
            return self._branching(eras, is_open, slots, own)
        return self._storing(eras, is_open)

    def _eras(self) -> Eras:
        return self._table[: self._header[_COUNT]].tolist()

    def _storing(self, eras: Eras, is_open: bool) -> Callable[[], None]:
        """A step that stores these eras with a single assignment."""
        header = [len(eras), is_open, self._header[_USED], 0]
        values = np.array([*header, *(number for era in eras for number in era)], np.int64)
        return lambda: np.copyto(self._array[: len(values)], values)


def _hashed(number: int, *more: int | bytes) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for each in (number, *more):
        digest.update(b"%d," % (zlib.crc32(each) if isinstance(each, bytes) else each))
    return int.from_bytes(digest.digest()) % OFFSETS

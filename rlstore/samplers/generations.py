"""Tells apart the items that a slot has held, in this buffer and in any other.

An item's generation is the lap in which it was written, plus the offset of its era. An era is the
run of items that was written between two copies of the buffer: a save, a load or a new process
begins one. So copies agree on the items that they have in common, and on no others.

A seed and the same writes must give the same samples, so an offset can't be random. It is a hash of
the offset before it, or of the buffer's seed, and of some of the era's first items.
"""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np
import torch

from rlstore import kernels
from rlstore.columns.memory import Memory
from rlstore.columns.ring import Ring
from rlstore.disk.streams import Source, Stream

NAME = "eras"
MOST_ERAS = 256
OFFSETS = 2**30  # so that a generation survives a cast to int32
HASHED_ITEMS = 16

_COUNT, _OPEN, _USED = range(3)
_HEADER = 4

Eras = list[list[int]]  # for each, oldest first: the number of its first item, and its offset


class Generations:
    """The eras of a ring, in `memory`. `read` gives the bytes of the items in some slots.

    The newest era is open until its first items are hashed, which `settle` does.
    """

    def __init__(
        self, ring: Ring, memory: Memory, seed: int, read: Callable[[np.ndarray], Iterable[bytes]]
    ) -> None:
        self._ring, self._read = ring, read
        self._array = memory.block(NAME, (_HEADER + 2 * MOST_ERAS,), torch.int64)
        self._header, self._table = self._array[:_HEADER].data, self._array[_HEADER:].reshape(-1, 2)
        if not self._header[_COUNT]:
            self._storing([[0, _hashed(seed)]], True)()

    def of(self, slots: np.ndarray) -> np.ndarray:
        """The generation of the item in each of the flat `slots`, and -1 for slot -1."""
        out, ring = np.empty_like(slots), self._ring
        kernels.sumtree.generations(slots, *self.table(), ring.next, ring.capacity, out)
        self._header[_USED] = 1
        return out

    def in_use(self) -> np.ndarray:
        """The eras, for a caller that hands out generations itself."""
        table, count = self.table()
        self._header[_USED] = 1
        return table[:count]

    def table(self) -> tuple[np.ndarray, int]:
        """An array whose first rows are the eras, and their number."""
        if self._header[_OPEN]:
            self.settle()
        return self._table, self._header[_COUNT]

    def settle(self) -> None:
        """Fix the offset of the newest era, if it is open and has items."""
        if not self._header[_OPEN]:
            return
        ring, eras = self._ring, self._eras()
        slots = ring.slots(max(eras[-1][0], ring.next - HASHED_ITEMS))
        if len(slots):
            eras[-1][1] = _hashed(eras[-1][1], *self._read(slots))
            self._storing(eras, False)()

    def branching(self, salt: int | None = None) -> Callable[[], None]:
        """A step that begins an era. With a `salt`, it is one that no copy will have."""
        self.settle()
        return self._branching(self._eras(), bool(self._header[_OPEN]), self._ring, salt)

    def _branching(
        self, eras: Eras, is_open: bool, ring: Ring, salt: int | None
    ) -> Callable[[], None]:
        offset = eras[-1][1] if salt is None else _hashed(eras[-1][1], salt)
        eras = [*(eras[:-1] if is_open else eras), [ring.next, offset]]
        while len(eras) > 1 and eras[1][0] <= ring.first:
            del eras[0]
        if len(eras) <= MOST_ERAS:
            return self._storing(eras, True)
        # Renaming stored items would drop the updates that are on their way to them.
        return self._storing(eras[:-1] if salt is None else [[0, offset]], False)

    def export(self) -> dict[str, Stream]:
        self.branching()()
        return {NAME: Stream.of(np.array(self._eras(), np.int64))}

    def read(self, source: Source, ring: Ring) -> Callable[[], None]:
        """Read and check the saved eras, whose items `ring` holds. The result takes them over."""
        own = self._eras()[-1][1]
        if NAME not in source.names():  # a live folder, or a checkpoint of 0.1
            return self._storing([[0, _hashed(own, ring.next)]], True)
        saved = source.read(NAME, (None, 2), np.int64)
        starts, offsets = saved.T
        ordered = (np.diff(starts, prepend=0, append=ring.next) >= 0).all()
        if not (0 < len(saved) <= MOST_ERAS and ordered and (offsets // OFFSETS == 0).all()):
            raise ValueError(f"the array {NAME!r} is impossible")
        eras, is_open = saved.tolist(), bool(starts[-1] == ring.next)
        if self._header[_USED]:  # this buffer may have given the numbers that follow to other items
            return self._branching(eras, is_open, ring, own)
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
        digest.update(each if isinstance(each, bytes) else b"%d," % each)
    return int.from_bytes(digest.digest()) % OFFSETS

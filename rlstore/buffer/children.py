"""What a buffer needs in another process: a seed of its own, and perhaps its parent's files."""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from torch.utils.data import get_worker_info

from rlstore.errors import StateError

T = TypeVar("T")

_SHARE = "To use one buffer from several processes, make it with ReplayBuffer(shared=True)."


def worker_seed() -> int | None:
    """The seed of this process, if it is a DataLoader's worker. Each epoch has new ones."""
    info = get_worker_info()
    return None if info is None else info.seed


class Birth(NamedTuple):
    """What a process needs to derive its own seed for a buffer that it has been handed."""

    seed: int  # of the buffer, there
    ordinal: int  # how many processes had been given it, with this one
    worker: int | None  # `worker_seed()`, there

    def own_seed(self) -> int:
        """The buffer's seed in this process."""
        worker = worker_seed()
        words = [0, self.ordinal] if worker in (None, self.worker) else [1, worker % 2**64]
        return int(np.random.SeedSequence(self.seed, spawn_key=words).generate_state(1, "u8")[0])


class Loan:
    """Lets forked children read the files of a memmap buffer until its owner next writes to them.

    A fork copies the heap but not mapped files, and copying those could take hours. So the owner
    sets a flag, which its children see, before it changes a byte. `reopens` says that the files
    have a name, under which anybody may write them once the owner has let go.
    """

    def __init__(self, reopens: bool) -> None:
        self._ended, self._owner = mmap.mmap(-1, 1), os.getpid()
        self._reopens, self._parent = reopens, self._owner
        if reopens:
            weakref.finalize(self, _end, self._ended, self._owner)

    def is_borrowed(self) -> bool:
        return os.getpid() != self._owner

    def borrow(self) -> None:
        """Call this in the child."""
        self._parent = os.getppid()

    def end(self) -> None:
        _end(self._ended, self._owner)

    def close(self) -> None:
        if self._reopens:
            self.end()

    def read(self, function: Callable[[], T], writes: bool) -> T:
        """`function()` in a child, if it only reads, and the files are as they were at the fork."""
        if writes:
            raise StateError(
                "This memmap buffer belongs to the parent of this process, which can only read it. "
                f"Nothing was changed.\n{_SHARE}"
            )
        self._check()
        try:
            return function()
        finally:
            self._check()

    def _check(self) -> None:
        if self._ended[0] or (self._reopens and os.getppid() != self._parent):
            raise StateError(
                "This memmap buffer belongs to the parent of this process, which has changed or "
                f"closed it since the fork.\n{_SHARE}"
            )


def _end(ended: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:
        ended[0] = 1

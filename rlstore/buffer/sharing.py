"""One caller at a time, among processes, any of which may be killed at any moment.

The lock is the system's, so it dies with its holder. A flag that the holder couldn't clear tells
the next caller to repair what was left.
"""

import fcntl
import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any, TypeVar

import torch

from rlstore.buffer.core import Core
from rlstore.buffer.guard import BUSY, CLOSED, Guard
from rlstore.disk.folder import disk_errors
from rlstore.errors import StateError

T = TypeVar("T")

_INSIDE, _CHANGES, _CLOSED, _PROCESSES = range(4)


class SharedGuard(Guard):
    """`anchor` is the descriptor of the lock, or None to make the buffer's first guard."""

    def __init__(self, core: Core, anchor: int | None = None) -> None:
        super().__init__(core)
        self._state = memoryview(core.memory.block("guard", (4,), torch.int64))
        self._anchor = _nameless_folder() if anchor is None else anchor
        self._close_anchor = weakref.finalize(self, os.close, self._anchor)
        self._open_lock()
        self._creator = self._joined = anchor is None
        self.handed = not self._creator
        self._seen = 0 if self._creator else -1  # the changes to the memory that are known here
        self._epoch = core.epoch[0]

    def _open_lock(self) -> None:
        # A lock belongs to one opening of the folder, so each process needs its own.
        with disk_errors("open", "the lock of a shared buffer"):
            self._descriptor = os.open(".", os.O_RDONLY, dir_fd=self._anchor)
        self._close_lock = weakref.finalize(self, os.close, self._descriptor)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.lock:
            if self.refusal:
                raise StateError(self.refusal)
            try:
                self.refusal = BUSY
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                changes = self._enter()
                try:
                    return function(*arguments)
                finally:
                    self._leave(changes)
            finally:
                self.refusal = None
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _enter(self) -> int:
        state, core = self._state, self.core
        if state[_CLOSED]:
            raise StateError("The buffer was closed by the process that made it.")
        if state[_INSIDE]:
            state[_CHANGES] += 1  # the dead may have made one without telling
            core.recover()
            state[_CHANGES] += 1
        elif state[_CHANGES] != self._seen:
            core.storage.refresh()
        self._seen, state[_INSIDE] = state[_CHANGES], 1
        if not self._joined:
            state[_PROCESSES] += 1
            core.random.split(state[_PROCESSES])
        if not self._joined or self._epoch != core.epoch[0]:
            core.sampler.end_pass()
            self._joined = True
        return core.storage.memory.changes

    def _leave(self, changes: int) -> None:
        state = self._state
        if self.core.storage.memory.changes != changes:
            self._seen = state[_CHANGES] = state[_CHANGES] + 1
        self._epoch, state[_INSIDE] = self.core.epoch[0], 0

    def send(self) -> Any:
        """A handle on which the receiving process calls `detach` to get its `anchor`."""
        if self.refusal is CLOSED:
            raise StateError(CLOSED)
        self.handed = True
        return DupFd(self._anchor)

    def _release(self, refusal: str) -> None:
        if self._creator:
            try:  # a call in another process ends before the folder can go to a new writer
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                self._state[_CLOSED] = 1
                self.core.storage.memory.let_go()
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        super()._release(refusal)
        self._state = memoryview(b"")
        self._close_lock()
        self._close_anchor()

    def before_fork(self) -> None:
        self.handed = True

    def after_fork(self) -> None:
        if self.refusal is not CLOSED:
            self._close_lock()  # or it would keep the lock of a parent that is killed
            self._open_lock()
            self._creator = self._joined = False


def _nameless_folder() -> int:
    """Unlike a nameless file, a removed folder can be opened again through its descriptor."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    with disk_errors("make a lock in", parent), tempfile.TemporaryDirectory(dir=parent) as path:
        return os.open(path, os.O_RDONLY)

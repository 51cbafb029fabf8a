"""One caller at a time, among processes, any of which may be killed at any moment.

The lock is the system's, so it dies with its holder. A flag that the holder couldn't clear tells
the next caller to repair what was left.
"""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from rlstore.atomic import always, publish
from rlstore.buffer.children import Birth
from rlstore.buffer.core import Core
from rlstore.buffer.guard import CLOSED, Guard, Held, patience
from rlstore.disk.folder import disk_errors
from rlstore.errors import StateError
from rlstore.system.files import Handle
from rlstore.system.locks import ProcessLock

T = TypeVar("T")

_INSIDE, _CHANGES, _CLOSED = range(3)


class SharedGuard(Guard):
    """The lock of a shared buffer. `handle` comes from `send`, or is None for a new buffer."""

    def __init__(self, core: Core, handle: Handle | None = None) -> None:
        super().__init__(core)
        self._plain = False
        self._state = core.memory.block("guard", (3,), torch.int64).data
        with disk_errors("open", "the lock of a shared buffer"):
            self._among_processes = ProcessLock(handle)
        self._creator = handle is None
        self.handed = not self._creator
        self._seen = 0 if self._creator else -1  # the changes to the memory that are known here
        self._epoch = core.epoch[0]

    def _begin(
        self, function: Callable[..., T], arguments: tuple[object, ...], deadline: float | None
    ) -> T:
        lock, changes = self._among_processes, None
        try:
            if not lock.acquire(deadline and time.monotonic() + patience(deadline)):
                raise Held
            changes = self._enter()
            result = function(*arguments)
            self._leave(changes)
            changes = None
            lock.release()
        except BaseException:
            always(lambda: changes is None or publish(self._leave, changes), lock.release)
            raise
        return result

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
            core.follow()
        self._seen, state[_INSIDE] = state[_CHANGES], 1
        if self._birth is not None:
            self._settle()
        if self._epoch != core.epoch[0]:
            core.sampler.end_pass()
        return core.storage.memory.changes

    def _leave(self, changes: int) -> None:
        state = self._state
        if self.core.storage.memory.changes != changes:
            self._seen = state[_CHANGES] = state[_CHANGES] + 1
        self._epoch, state[_INSIDE] = self.core.epoch[0], 0

    def send(self) -> tuple[Handle, Birth]:
        """What another process needs to make its own guard."""
        with self.lock:
            if self.closed:
                raise StateError(CLOSED)
            self.handed = True
            return self._among_processes.send(), self.next_birth()

    def _close(self) -> None:
        if self._creator and not self.closed:
            # A call in another process ends before the folder can go to a new writer.
            always(self._close_for_all, self._among_processes.release)
        super()._close()
        self._state = memoryview(b"")
        self._among_processes.close()

    def _close_for_all(self) -> None:
        self._among_processes.acquire()
        publish(self._release_for_all)

    def _release_for_all(self) -> None:
        if not self.closed:
            self._state[_CLOSED] = 1
            self.core.storage.memory.let_go()
        self._release()

    def before_fork(self) -> Birth:
        self.handed = True
        return self.next_birth()

    def after_fork(self, birth: Birth) -> None:
        self.arrive(birth)
        self._creator = False
        self._among_processes.after_fork()

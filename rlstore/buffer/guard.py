"""One caller at a time, among the threads of a process."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from rlstore.atomic import publish
from rlstore.buffer.children import Birth, Loan, worker_seed
from rlstore.buffer.core import Core
from rlstore.errors import StateError

if TYPE_CHECKING:
    from _thread import RLock

T = TypeVar("T")

CLOSED = "The buffer is closed."
BUSY = (
    "The buffer was called in the middle of one of its own calls, as by a signal handler. "
    "Have the handler set a flag, and act on that in the main loop."
)
GRACE = 0.1  # seconds that any wait for a lock may take, so that timeout=0 survives a short call


class Held(Exception):
    """Another caller still had the lock at the deadline."""


def patience(deadline: float) -> float:
    """The seconds to wait for a lock, given a deadline in the terms of `time.monotonic()`."""
    return min(max(deadline - time.monotonic(), GRACE), threading.TIMEOUT_MAX)


class Lock:
    """A lock among threads that no exception can leave held.

    It takes a function rather than offering `with`, because Ctrl-C can get between a Python
    `__enter__` and its block.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_mine: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self._plain = True  # whether a call needs nothing of `_call`

    def run(
        self,
        function: Callable[..., T],
        *arguments: object,
        writes: bool = False,
        deadline: float | None = None,
    ) -> T:
        """Call `function` with the lock held, or raise `Held` if it isn't free by `deadline`.

        `writes` says that the call may change the stored items.
        """
        if self.is_mine():
            raise StateError(BUSY)
        try:
            with self.lock if deadline is None else _Timed(self.lock, deadline):
                if self._plain:
                    return function(*arguments)
                return self._call(function, arguments, writes, deadline)
        except BaseException:
            if self.is_mine():  # the exception came just as `with` began or ended
                self.lock.release()
            raise

    def _call(
        self,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        writes: bool,
        deadline: float | None,
    ) -> T:
        return function(*arguments)


class _Timed:
    """Holds `lock` for a `with` block, or raises `Held` if it isn't free by `deadline`."""

    def __init__(self, lock: "RLock", deadline: float) -> None:
        self._lock, self._deadline = lock, deadline

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=patience(self._deadline)):
            raise Held

    def __exit__(self, *error: object) -> None:
        self._lock.release()


class Guard(Lock):
    """The lock of a buffer. It also knows whether the buffer is closed, or new in this process."""

    handed = False  # whether another process may have the buffer

    def __init__(self, core: Core) -> None:
        super().__init__()
        self.core, self.closed = core, False
        self._birth: Birth | None = None  # until the first call in a new process
        self._children = 0
        self._loan: Loan | None = None

    def _call(
        self,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        writes: bool,
        deadline: float | None,
    ) -> T:
        if function == self._close:
            return function()
        if self.closed:
            raise StateError(CLOSED)
        if self._loan and self._loan.is_borrowed():
            return self._loan.read(lambda: self._begin(function, arguments, deadline), writes)
        if self._loan and writes:
            self._loan.end()
            self._loan = None
        return self._begin(function, arguments, deadline)

    def _begin(
        self, function: Callable[..., T], arguments: tuple[object, ...], deadline: float | None
    ) -> T:
        self._settle()
        self._plain = self._loan is None
        return function(*arguments)

    def close(self) -> None:
        self.run(self._close)

    def _close(self) -> None:
        if not self.closed:
            publish(self._release)

    def _release(self) -> None:
        self.closed, self._plain = True, False
        if self._loan:
            self._loan.close()
        self.core.close()

    # Other processes.

    def next_birth(self) -> Birth:
        """What the next process that gets this buffer is told. Call it with the lock held."""
        self._settle()
        self._children += 1
        return Birth(self.core.random.seed, self._children, worker_seed())

    def arrive(self, birth: Birth) -> None:
        """Note that the buffer has just come into this process.

        It gets its seed at its first call, since a DataLoader's worker doesn't have its own yet.
        """
        self._birth, self._children, self._plain = birth, 0, False

    def _settle(self) -> None:
        if self._birth is not None:
            publish(self._take_seed, self.core.reseeding(self._birth.own_seed()))

    def _take_seed(self, reseed: Callable[[], None]) -> None:
        reseed()
        self._birth = None

    def before_fork(self) -> Birth:
        """Prepare for a fork, and return what the child is told. The caller holds the lock."""
        memory = self.core.storage.memory
        if memory.is_mapped and self._loan is None:
            self._plain = False
            self._loan = Loan(memory.durable)
        self.core.generations.settle()  # both processes must agree on those of the items so far
        return self.next_birth()

    def after_fork(self, birth: Birth) -> None:
        """Called in the child, with what `before_fork` returned."""
        self.arrive(birth)
        if self._loan:
            self._loan.borrow()
            self.core.slots.bind(np.array(self.core.slots.state))  # a live folder has it in a file

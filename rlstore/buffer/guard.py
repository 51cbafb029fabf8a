"""One caller at a time, among the threads of a process."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rlstore.buffer.core import Core
from rlstore.errors import StateError

T = TypeVar("T")

CLOSED = "The buffer is closed."
FORKED = (
    "This memmap buffer belongs to the parent of this process. To use one buffer from several "
    "processes, make it with ReplayBuffer(shared=True)."
)
BUSY = (
    "The buffer was called in the middle of one of its own calls, as by a signal handler. "
    "Have the handler set a flag, and act on that in the main loop."
)


class Guard:
    """It runs functions, since Ctrl-C can get between a Python `__enter__` and its block."""

    handed = False  # whether another process may have the buffer

    def __init__(self, core: Core) -> None:
        self.core = core
        self.lock = threading.RLock()
        self.refusal: str | None = None  # why no call can start

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.lock:
            if self.refusal:
                raise StateError(self.refusal)
            try:
                self.refusal = BUSY
                return function(*arguments)
            finally:
                self.refusal = None

    def close(self) -> None:
        with self.lock:
            if self.refusal is BUSY:
                raise StateError(BUSY)
            if not self.refusal:
                self._release(CLOSED)

    def _release(self, refusal: str) -> None:
        self.refusal = refusal
        self.core.close()

    def before_fork(self) -> None:
        """Called with `lock` held."""

    def after_fork(self) -> None:
        """Called in the child."""
        if self.core.storage.memory.is_mapped and not self.refusal:
            self._release(FORKED)

"""A progress bar for slow saves and loads, shown only on a terminal."""

import sys
import time

DELAY = 1.0  # seconds before the bar appears
_WIDTH = 30


class Progress:
    """A bar on stderr for `total` bytes, which appears once `action` has taken `DELAY` seconds."""

    def __init__(self, action: str, total: int) -> None:
        self._action, self._total, self._done = action, max(total, 1), 0
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + DELAY
        self._shown = False

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._terminal and time.monotonic() >= self._due:
            self._due, self._shown = time.monotonic() + 0.1, True
            bar = "#" * (_WIDTH * self._done // self._total)
            sizes = f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB"
            print(f"\r{self._action} [{bar:{_WIDTH}}] {sizes}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

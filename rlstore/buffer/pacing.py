"""Waiting: for enough data, and for the other side to keep to `samples_per_insert`.

Waiters poll. A queue of them would have to be repaired whenever a process in it was killed.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rlstore.atomic import publish
from rlstore.buffer.core import NoBatch
from rlstore.buffer.guard import Guard, Held
from rlstore.buffer.prefetch import Batch, Prefetcher
from rlstore.columns.ring import NEXT
from rlstore.errors import EmptyError, StateError, WaitError
from rlstore.threads import PREFIX

T = TypeVar("T")

BATCHES_AHEAD = 4  # how far writers may lead
_FIRST_NAP, _LONGEST_NAP = 5e-5, 5e-3
_HELD = (
    "Another thread or process is still inside the buffer: it is saving, say, or has been stopped."
)


class Pacer:
    """`core.balance` is the number of samples that the items written so far still call for.

    A reader waits unless it is positive, and a writer only while it is several batches and the
    reader could sample. So the two never both wait.
    """

    def __init__(self, guard: Guard, prefetcher: Prefetcher) -> None:
        self._guard, self._prefetcher, self._core = guard, prefetcher, guard.core
        self._ratio = self._core.options.samples_per_insert

    def write(self, function: Callable[[Any], T], data: Any, count: int) -> T:
        """Call `function(data)`, which writes `count` items, once the readers have caught up."""
        run, nap = self._guard.run, _FIRST_NAP
        while (result := run(self._try_write, function, data, count, writes=True)) is None:
            self._refuse_if_alone("Writing", "sampled")
            nap = _sleep(nap, math.inf)
        return result

    def _try_write(self, function: Callable[[Any], T], data: Any, count: int) -> T | None:
        core = self._core
        size = core.options.count(None)
        ahead = count and core.balance[0] > BATCHES_AHEAD * size
        if ahead and core.ready(max(size, core.wanted[0])):
            return None
        number, owed = core.ring.state[NEXT], core.balance[0] + count * (self._ratio or 0.0)
        try:  # `always`, without the cost of its calls
            result = function(data)
            core.balance[0] = owed
        except BaseException:
            publish(self._owe_if_written, number, owed)
            raise
        return result

    def _owe_if_written(self, number: int, owed: float) -> None:
        if self._core.ring.next != number:
            self._core.balance[0] = owed

    def can_read(self, count: int) -> bool:
        return self._core.ready(count) and (not self._ratio or self._core.balance[0] > 0)

    def read(self, count: int, within: int | None, timeout: float | None) -> Batch | NoBatch:
        """The next batch, or the end of the pass `within`."""
        return self.until(partial(self._prefetcher.next, count, within), count, timeout)

    def until(self, attempt: Callable[[float | None], T], count: int, timeout: float | None) -> T:
        """Repeat `attempt(deadline)` while it says that a batch of `count` can't be drawn yet."""
        deadline, nap = None if timeout is None else time.monotonic() + timeout, _FIRST_NAP
        try:
            if self._ratio and count > self._core.wanted[0]:
                self._guard.run(self._want, count, deadline=deadline)
            while (result := attempt(deadline)) is NoBatch.NOT_YET:
                if deadline is None and self._ratio:
                    self._refuse_if_alone("Sampling", "written")
                elif deadline is None or time.monotonic() >= deadline:
                    reason = self._guard.run(self._reason, count, deadline=deadline)
                    if reason is None:  # a write has just come
                        continue
                    if deadline is None:
                        raise EmptyError(reason)
                    break
                nap = _sleep(nap, deadline or math.inf)
            else:
                return result
        except Held:
            reason = _HELD
        raise WaitError(f"No batch could be drawn in {timeout:g} s. {reason}")

    def _want(self, count: int) -> None:
        self._core.wanted[0] = max(self._core.wanted[0], count)

    def _reason(self, count: int) -> str | None:
        if not self._core.ready(count):
            return self._core.shortage(count)
        if self.can_read(count):
            return None
        return f"samples_per_insert={self._ratio:g} allows no more until more is written."

    def _refuse_if_alone(self, action: str, needed: str) -> None:
        threads = [t for t in threading.enumerate() if not t.name.startswith(PREFIX)]
        if len(threads) == 1 and not self._guard.handed:
            raise StateError(
                f"{action} must wait until more is {needed}, to keep samples_per_insert="
                f"{self._ratio:g}, but no other thread or process has this buffer.\n"
                "In a single loop, sample while can_sample(), or leave samples_per_insert out."
            )


def _sleep(nap: float, deadline: float) -> float:
    """Sleep, and return how long to sleep next time."""
    time.sleep(max(min(nap, deadline - time.monotonic()), 0))
    return min(nap * 1.5, _LONGEST_NAP)

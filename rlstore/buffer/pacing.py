"""Waiting: for enough data, for room, and for the other side to keep to `samples_per_insert`.

Waiters poll. A queue of them would have to be repaired whenever a process in it was killed.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rlstore.atomic import publish
from rlstore.buffer.core import Core, Want
from rlstore.buffer.guard import Guard, Held
from rlstore.buffer.prefetch import Finished, Prefetcher
from rlstore.errors import CapacityError, EmptyError, StateError, WaitError
from rlstore.samplers.base import NoBatch
from rlstore.slots.base import NEXT
from rlstore.threads import PREFIX

T = TypeVar("T")
D = TypeVar("D")

BATCHES_AHEAD = 4  # how far writers may lead
_FIRST_NAP, _LONGEST_NAP = 5e-5, 5e-3
_READER_WAITS = "The reader waits too."
_HELD = (
    "Another thread or process is still inside the buffer: it is saving, say, or has been stopped."
)


def lack_of_room(core: Core, count: int, batch: int | None = None) -> str | None:
    """Why a write of `count` must wait for room, if it must. A hopeless wait is refused.

    `batch` is the least that a reader takes from this buffer, if that isn't a whole batch.
    """
    size, capacity = len(core.slots), core.slots.capacity
    if not core.rule.waits or size + count <= capacity:
        return None
    if count > capacity:
        raise CapacityError(
            f'With eviction="wait", {count:,} items can never fit in a storage of {capacity:,}. '
            "Nothing was written.\nWrite fewer at a time, or raise max_size."
        )
    full = f"The buffer has {size:,} of its {capacity:,} items, so {count:,} more don't fit."
    known = core.options.max_uses and (batch or core.wanted[0] or core.options.batch_size)
    batch, group = known or 1, core.sampler.group_size
    if not ((known or group) and (reason := core.shortage(batch))):
        return full
    if core.awaits_keys(batch):
        return f"{full} {_READER_WAITS} {reason}"
    least = f"to {count + batch - 1:,}" if group is None else "for all the groups under way"
    raise StateError(
        f"A write of {count:,} would wait for room, while the reader waits for items. Nothing was "
        f"written.\nRaise max_size {least}, or write fewer at a time. The reader's reason is: "
        f"{reason}"
    )


class Pacer:
    """Makes a buffer's readers and writers wait, and never both.

    `core.balance` is the number of samples that the items written so far still call for. With
    `samples_per_insert`, a reader waits unless it is positive, and a writer only while it is
    several batches and the reader could sample.
    """

    def __init__(self, guard: Guard, prefetcher: Prefetcher) -> None:
        self._guard, self._prefetcher, self._core = guard, prefetcher, guard.core
        self._ratio = self._core.options.samples_per_insert

    def write(self, function: Callable[[D], T], data: D, count: int, timeout: float | None) -> T:
        """Call `function(data)`, which writes `count` items, once they needn't wait."""
        deadline, nap = None if timeout is None else time.monotonic() + timeout, _FIRST_NAP
        run, attempt = self._guard.run, self._try_write
        try:
            while (
                type(outcome := run(attempt, function, data, count, writes=True, deadline=deadline))
                is str
            ):
                if deadline is None:
                    self._refuse_if_alone(outcome)
                elif time.monotonic() >= deadline:
                    break
                nap = _sleep(nap, deadline or math.inf)
            else:
                return outcome  # type: ignore[return-value]
        except Held:
            outcome = _HELD
        raise WaitError(f"Nothing could be written in {timeout:g} s. {outcome}")

    def _try_write(self, function: Callable[[D], T], data: D, count: int) -> T | str:
        """The result of the write, or why it must wait."""
        core = self._core
        if not self._ratio:
            return lack_of_room(core, count) or function(data)
        size = core.options.batch_size or 1  # the limiter needs one
        ahead = count and core.balance[0] > BATCHES_AHEAD * size
        if ahead and core.ready(max(size, core.wanted[0])):
            return self._out_of_step("Writing", "sampled")
        number, owed = core.slots.state[NEXT], core.balance[0] + count * self._ratio
        try:  # `always`, without the cost of its calls
            result = function(data)
            core.balance[0] = owed
        except BaseException:
            publish(self._owe_if_written, number, owed)
            raise
        return result

    def _owe_if_written(self, number: int, owed: float) -> None:
        if self._core.slots.next != number:
            self._core.balance[0] = owed

    def can_read(self, count: int) -> bool:
        return self._core.ready(count) and (not self._ratio or self._core.balance[0] > 0)

    def read(self, want: Want, within: int | None, timeout: float | None) -> Finished | NoBatch:
        """The next batch, or the end of the pass `within`. With `max_uses`, a lack is an end."""
        ends = within is not None and bool(self._core.options.max_uses)
        return self.until(partial(self._prefetcher.next, want, within), want, timeout, ends)

    def until(
        self,
        attempt: Callable[[float | None], T | NoBatch],
        want: Want,
        timeout: float | None,
        ends: bool = False,
    ) -> T | NoBatch:
        """Repeat `attempt(deadline)` while it says that the wanted batch can't be drawn yet."""
        deadline, nap = None if timeout is None else time.monotonic() + timeout, _FIRST_NAP
        core, count, run = self._core, want.size, partial(self._guard.run, deadline=deadline)
        try:
            if self._ratio and count > core.wanted[0]:
                run(self._want, count)
            while (result := attempt(deadline)) is NoBatch.NOT_YET:
                if (reason := run(self._reason, want)) is None:  # a write has just come
                    if deadline is None or time.monotonic() < deadline:
                        continue
                    reason = "Other readers took the items."
                if deadline is not None:
                    if time.monotonic() >= deadline:
                        break
                elif self._ratio:
                    self._refuse_if_alone(self._out_of_step("Sampling", "written"))
                elif not core.sampler.waits or self._is_alone():
                    if ends:
                        return NoBatch.END
                    raise EmptyError(reason)
                if core.rule.waits:
                    run(self._want, count)
                nap = _sleep(nap, deadline or math.inf)
            else:
                return result
        except Held:
            reason = _HELD
        finally:
            if core.rule.waits:  # any other reader that waits will say so again
                core.wanted[0] = 0
        raise WaitError(f"No batch could be drawn in {timeout:g} s. {reason}")

    def _want(self, count: int) -> None:
        self._core.wanted[0] = max(self._core.wanted[0], count)

    def _reason(self, want: Want) -> str | None:
        core, count = self._core, want.size
        if core.options.max_uses:
            core.sampler.check(core.slots.capacity, count, True)
        if reason := core.shortage(count, want.keys):
            return reason
        if self._ratio and core.balance[0] <= 0:
            return f"samples_per_insert={self._ratio:g} allows no more until more is written."
        return None

    def _out_of_step(self, action: str, needed: str) -> str:
        ratio = f"samples_per_insert={self._ratio:g}"
        return f"{action} must wait until more is {needed}, to keep {ratio}."

    def _is_alone(self) -> bool:
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith(PREFIX)]
        return len(threads) == 1 and not self._guard.handed

    def _refuse_if_alone(self, reason: str) -> None:
        if self._is_alone():
            fix = "sample while can_sample(), or leave samples_per_insert out"
            reason, *more = reason.split(f" {_READER_WAITS} ")
            raise StateError(
                f"{reason[:-1]}, but no other thread or process has this buffer.\n"
                f"In a single loop, {fix if self._ratio else 'sample or remove items first'}."
                + "".join(f" {each}" for each in more)
            )


def _sleep(nap: float, deadline: float) -> float:
    """Sleep, and return how long to sleep next time."""
    time.sleep(max(min(nap, deadline - time.monotonic()), 0))
    return min(nap * 1.5, _LONGEST_NAP)

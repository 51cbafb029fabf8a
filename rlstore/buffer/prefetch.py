"""Draws batches ahead of the caller, on one thread."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlstore.buffer.core import Core, Drawn, NoBatch
from rlstore.buffer.guard import BUSY, Guard
from rlstore.buffer.output import Finisher, Info
from rlstore.errors import StateError

THREAD_NAME = "rlstore-prefetch"


class Batch(NamedTuple):
    data: Any
    info: Info
    rows: int


class _Mark(NamedTuple):
    """Where the draws stood."""

    epoch: int
    position: int
    random: dict[str, Any]


@dataclass
class _Job:
    count: int
    within: int
    mark: _Mark | None = None  # from just before its draw
    future: Any = None


class Prefetcher:
    """Keeps up to `depth` batches of the current pass ready. With a depth of 0 it only draws.

    It never begins a pass, and batches that are thrown away are undrawn, so none is lost from one.
    """

    def __init__(self, guard: Guard, finisher: Finisher, depth: int) -> None:
        self._guard, self._finisher, self._depth = guard, finisher, depth
        self.forget()

    def forget(self) -> None:
        """Start without a thread, as a forked child must."""
        self._lock = threading.RLock()  # always taken before the guard's
        self._jobs: deque[_Job] = deque()
        self._executor: ThreadPoolExecutor | None = None

    def next(self, count: int, within: int | None) -> Batch | NoBatch:
        """The next batch, as `Core.draw` would give it."""
        if not self._depth:
            return _finish(self._finisher, self._guard.run(self._guard.core.draw, count, within))
        with self._lock:
            batch: Batch | NoBatch | None = self._prefetched(count, within)
            if batch is None:
                self._discard()
                drawn = self._guard.run(self._guard.core.draw, count, within)
                batch = _finish(self._finisher, drawn)
            if isinstance(batch, Batch):
                self._fill(count)
            return batch

    def _prefetched(self, count: int, within: int | None) -> Batch | None:
        if not self._jobs or self._guard.refusal not in (None, BUSY):
            return None
        job = self._jobs[0]
        if job.count != count or within not in (None, job.within):
            return None
        error = job.future.exception()
        stale = job.mark is None or job.mark.epoch != self._guard.core.epoch[0]
        if stale or not (error or isinstance(job.future.result(), Batch)):
            return None
        return self._jobs.popleft().future.result()

    def _fill(self, count: int) -> None:
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1, THREAD_NAME)
        with suppress(RuntimeError):  # an exiting interpreter starts no work
            while len(self._jobs) < self._depth:
                job = _Job(count, self._guard.core.sampler.passes)
                produce = self._finisher.on_callers_streams(_produce)
                job.future = self._executor.submit(produce, self._guard, self._finisher, job)
                self._jobs.append(job)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Throw away what was drawn ahead, and draw nothing during the block."""
        with self._guard.lock:  # the thread can't finish while this one is inside a call
            if self._guard.refusal is BUSY:
                raise StateError(BUSY)
        with self._lock:
            self._discard()
            yield

    def _discard(self) -> None:
        if not self._jobs:
            return
        running: list[Future[Any]] = [
            j.future for j in reversed(self._jobs) if not j.future.cancel()
        ]
        wait(running)
        mark = next((job.mark for job in self._jobs if job.mark), None)
        if mark:
            with suppress(StateError):  # closed
                self._guard.run(_rewind, self._guard.core, mark)
        while self._jobs:
            self._jobs.pop().future = None

    def close(self) -> None:
        with self.paused():
            if self._executor is not None:
                self._executor.shutdown()
                self._executor = None


def _produce(guard: Guard, finisher: Finisher, job: _Job) -> Batch | NoBatch:
    return _finish(finisher, guard.run(_marked_draw, guard.core, job), ahead=True)


def _marked_draw(core: Core, job: _Job) -> Drawn | NoBatch:
    job.mark = _Mark(core.epoch[0], core.sampler.position, core.random.state())
    return core.draw(job.count, job.within)


def _rewind(core: Core, mark: _Mark) -> None:
    if mark.epoch == core.epoch[0]:
        core.sampler.position = mark.position
        core.random.restore(mark.random)


def _finish(finisher: Finisher, drawn: Drawn | NoBatch, ahead: bool = False) -> Batch | NoBatch:
    if isinstance(drawn, NoBatch):
        return drawn
    return Batch(*finisher.sample(drawn, ahead), drawn.draw.shape[0])

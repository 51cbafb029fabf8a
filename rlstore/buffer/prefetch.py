"""Draws batches ahead of the caller, on one thread."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rlstore.atomic import publish
from rlstore.buffer.core import Core, Drawn, NoBatch
from rlstore.buffer.guard import BUSY, Guard, Held, Lock, patience
from rlstore.buffer.output import Finisher, Info
from rlstore.errors import StateError
from rlstore.threads import Task, Worker

T = TypeVar("T")


class Batch(NamedTuple):
    data: Any
    info: Info
    rows: int


class _Mark(NamedTuple):
    """Where the draws stood."""

    epoch: int
    position: int
    random: Any


class _Order:
    """One batch that is to be drawn ahead."""

    def __init__(self, count: int, within: int) -> None:
        self.count, self.within = count, within
        self.mark: _Mark | None = None  # from just before its draw
        self.cancelled = False


class _Job(NamedTuple):
    order: _Order
    task: Task[Batch | NoBatch]


class Prefetcher:
    """Keeps up to `depth` batches of the current pass ready. With a depth of 0 it only draws.

    It never begins a pass, and batches that are thrown away are undrawn, so none is lost from one.
    """

    def __init__(self, guard: Guard, finisher: Finisher, depth: int) -> None:
        self._guard, self._core, self._finisher, self._depth = guard, guard.core, finisher, depth
        self.forget()

    def forget(self) -> None:
        """Start without a thread, as a forked child must."""
        self._lock = Lock()  # always taken before the guard
        self._jobs: list[_Job] = []
        self._worker: Worker | None = None

    def next(self, count: int, within: int | None, deadline: float | None) -> Batch | NoBatch:
        """The next batch, as `Core.draw` would give it, if `samples_per_insert` allows one."""
        if not self._depth:
            return self._draw(count, within, deadline)
        self._refuse_if_inside()
        return self._lock.run(self._next, count, within, deadline, deadline=deadline)

    def _draw(self, count: int, within: int | None, deadline: float | None) -> Batch | NoBatch:
        drawn = self._guard.run(_paid_draw, self._core, count, within, deadline=deadline)
        return _finish(self._finisher, drawn)

    def _next(self, count: int, within: int | None, deadline: float | None) -> Batch | NoBatch:
        batch: Batch | NoBatch
        if task := self._prefetched(count, within, deadline):
            if self._core.options.samples_per_insert and task.error is None:
                rows = task.value.rows  # type: ignore[union-attr]
                if not self._guard.run(self._buy_first, min(count, rows), deadline=deadline):
                    return NoBatch.NOT_YET
            else:
                del self._jobs[0]
            batch = task.result()
        else:
            self._discard(deadline)
            batch = self._draw(count, within, deadline)
        if isinstance(batch, Batch):
            self._fill(count)
        return batch

    def _buy_first(self, count: int) -> bool:
        """Take the first job, as `count` samples, if `samples_per_insert` allows any more."""
        if (owed := self._core.balance[0]) > 0:
            self._jobs, self._core.balance[0] = self._jobs[1:], owed - count
        return bool(owed > 0)

    def _prefetched(
        self, count: int, within: int | None, deadline: float | None
    ) -> Task[Batch | NoBatch] | None:
        """The first job's task, once it is done, if it has the batch that is wanted or an error."""
        if not self._jobs or self._guard.closed:
            return None
        order, task = self._jobs[0]
        if order.cancelled or order.count != count or within not in (None, order.within):
            return None
        # The deadline is for the lock. A batch that has been drawn is waited for.
        if deadline is not None and not task.wait(patience(deadline)) and order.mark is None:
            raise Held
        task.wait()
        stale = order.mark is None or order.mark.epoch != self._core.epoch[0]
        return None if stale or not (task.error or isinstance(task.value, Batch)) else task

    def _fill(self, count: int) -> None:
        try:
            worker = self._worker = self._worker or Worker("prefetch")
        except RuntimeError:  # an exiting interpreter starts no thread
            return
        while len(self._jobs) < self._depth and not worker.closed:
            order = _Order(count, self._core.sampler.passes)
            produce = self._finisher.on_callers_streams(_produce)
            job = _Job(order, Task(partial(produce, self._guard, self._finisher, order)))
            publish(self._submit, worker, [*self._jobs, job])

    def _submit(self, worker: Worker, jobs: list[_Job]) -> None:
        self._jobs = jobs
        worker.submit(jobs[-1].task)

    def paused(self, function: Callable[..., T], *arguments: Any, writes: bool = False) -> T:
        """Throw away what was drawn ahead, and run `function` through the guard before any more."""
        call = partial(self._guard.run, function, *arguments, writes=writes)
        if not self._depth:
            return call()
        self._refuse_if_inside()
        return self._lock.run(self._after_discarding, call)

    def _after_discarding(self, call: Callable[[], T]) -> T:
        self._discard(None)
        return call()

    def _refuse_if_inside(self) -> None:
        if self._guard.is_mine():  # the thread can't finish while this one is inside a call
            raise StateError(BUSY)

    def _discard(self, deadline: float | None) -> None:
        if not self._jobs:
            return
        if not (self._guard.closed or self._jobs[-1].order.cancelled):
            self._guard.run(publish, self._undraw, deadline=deadline)
        for order, task in self._jobs:
            if order.mark:  # the transform isn't to run twice at once
                task.wait()
        self._jobs = []

    def _undraw(self) -> None:
        mark = next((order.mark for order, _ in self._jobs if order.mark), None)
        if mark and mark.epoch == self._core.epoch[0]:
            self._core.sampler.position = mark.position
            self._core.random.rewind(mark.random)
        for order, task in self._jobs:
            order.cancelled = True
            task.cancel()

    def close(self) -> None:
        """Close the guard, drop the batches and end the thread."""
        self._refuse_if_inside()
        self._lock.run(self._close)

    def _close(self) -> None:
        self._guard.close()
        self._jobs = []
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def _paid_draw(core: Core, count: int, within: int | None) -> Drawn | NoBatch:
    if not core.options.samples_per_insert:
        return core.draw(count, within)
    if (owed := core.balance[0]) <= 0:
        return NoBatch.NOT_YET
    sampler, generator = core.sampler, core.random
    passes, position, state = sampler.passes, sampler.position, generator.position()

    def undo() -> None:
        core.balance[0], sampler.position = owed, position if sampler.passes == passes else 0
        if sampler.passes == passes:  # else the numbers have shuffled a pass, which stays begun
            generator.rewind(state)

    try:
        drawn = core.draw(count, within)
        if isinstance(drawn, Drawn):
            core.balance[0] = owed - min(count, drawn.draw.shape[0])
    except BaseException:
        publish(undo)
        raise
    return drawn


def _produce(guard: Guard, finisher: Finisher, order: _Order) -> Batch | NoBatch:
    return _finish(finisher, guard.run(_marked_draw, guard.core, order), ahead=True)


def _marked_draw(core: Core, order: _Order) -> Drawn | NoBatch:
    if order.cancelled:
        return NoBatch.END
    order.mark = _Mark(core.epoch[0], core.sampler.position, core.random.position())
    return core.draw(order.count, order.within)


def _finish(finisher: Finisher, drawn: Drawn | NoBatch, ahead: bool = False) -> Batch | NoBatch:
    if isinstance(drawn, NoBatch):
        return drawn
    return Batch(*finisher.sample(drawn, ahead), drawn.draw.shape[0])

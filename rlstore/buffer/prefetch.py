"""Draws batches ahead of the caller, on one thread."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from rlstore.atomic import publish
from rlstore.buffer.core import Bill, Core, Drawn, Want
from rlstore.buffer.guard import BUSY, Guard, Held, Lock, patience
from rlstore.buffer.output import Finisher
from rlstore.errors import StateError
from rlstore.samplers.base import Info, NoBatch
from rlstore.samplers.random import Position
from rlstore.threads import Task, TaskThread

T = TypeVar("T")

_NESTED = (
    "With prefetch, a transform or a signal handler can't sample from its own buffer, or remove "
    "from, empty, save, load or close it: the buffer was called in the middle of one of its own "
    "calls.\nSet a flag there, and make this call in the loop that takes the batches."
)


class Finished(NamedTuple):
    """A batch that is ready for the caller: decoded, on its device and transformed."""

    data: object
    info: Info
    rows: int
    bill: Bill | None  # the uses that are still to be counted


class _Mark(NamedTuple):
    """The state of the sampler and the generators before a draw, from which to undo that draw."""

    epoch: int
    position: object
    random: Position


class _Order:
    """One batch that is to be drawn ahead."""

    def __init__(self, want: Want, within: int, earlier: list["_Order"]) -> None:
        self.want, self.within = want, within
        self.earlier = earlier  # the orders before it, until it is drawn
        self.bill: Bill | None = None  # from its draw until it is received
        self.mark: _Mark | None = None  # from just before its draw
        self.cancelled = False


class _Job(NamedTuple):
    """An order, and the task on the prefetch thread that carries it out."""

    order: _Order
    task: Task[Finished | NoBatch]


class Prefetcher:
    """Keeps up to `depth` batches of the current pass ready. With a depth of 0 it only draws.

    It never begins a pass, and batches that are thrown away are undrawn, so none is lost from one.
    With `max_uses`, a batch's uses are counted only as it is handed over. If one of its items has
    left by then, it is thrown away too. So a process that dies with batches drawn ahead loses none.
    """

    def __init__(self, guard: Guard, finisher: Finisher, depth: int) -> None:
        self._guard, self._core, self._finisher, self._depth = guard, guard.core, finisher, depth
        self.forget()

    def forget(self) -> None:
        """Start without a thread, as a forked child must."""
        self._lock = Lock()  # always taken before the guard
        self._jobs: list[_Job] = []
        self._thread: TaskThread | None = None

    def next(self, want: Want, within: int | None, deadline: float | None) -> Finished | NoBatch:
        """The next batch, as `Core.draw` would give it, if `samples_per_insert` allows one."""
        if not self._depth:
            return self._draw(want, within, deadline)
        self._refuse_if_inside()
        want = want._replace(generations=True)  # a later caller may ask for them
        return self._lock.run(self._next, want, within, deadline, deadline=deadline)

    def _draw(self, want: Want, within: int | None, deadline: float | None) -> Finished | NoBatch:
        # A transform may raise, and its items must then keep their uses.
        core, at_once = self._core, self._finisher.transform is None
        run = partial(self._guard.run, writes=bool(core.options.max_uses), deadline=deadline)
        while True:
            batch = _finish(self._finisher, run(_paid_draw, core, want, within, at_once))
            if isinstance(batch, NoBatch) or not batch.bill or run(core.charge, batch.bill):
                return batch

    def _next(self, want: Want, within: int | None, deadline: float | None) -> Finished | NoBatch:
        options, batch = self._core.options, None
        if task := self._prefetched(want, within, deadline):
            if task.error is None and (options.samples_per_insert or options.max_uses):
                writes = bool(options.max_uses)
                batch = self._guard.run(self._buy_first, writes=writes, deadline=deadline)
            else:
                if options.max_uses:  # the items of a batch that failed come before the others
                    self._discard(deadline)
                del self._jobs[:1]
                batch = task.result()
        if batch is None:
            self._discard(deadline)
            batch = self._draw(want, within, deadline)
        if isinstance(batch, Finished):
            self._fill(want)
        return batch

    def _buy_first(self) -> Finished | NoBatch | None:
        """Take the first job's batch, and count it toward `samples_per_insert` and `max_uses`.

        Return NOT_YET if the ratio allows no batch now, and None if one of its items has left.
        """
        core, (order, task) = self._core, self._jobs[0]
        batch, owed = task.result(), core.balance[0]
        assert isinstance(batch, Finished)
        if core.options.samples_per_insert:
            if owed <= 0:
                return NoBatch.NOT_YET
            owed -= min(order.want.size, batch.rows)
        if batch.bill and not (order.bill and core.charge(batch.bill)):
            return None
        self._jobs, core.balance[0], order.bill = self._jobs[1:], owed, None
        return batch

    def _prefetched(
        self, want: Want, within: int | None, deadline: float | None
    ) -> Task[Finished | NoBatch] | None:
        """The first job's task, once it is done, if it has the batch that is wanted or an error."""
        if not self._jobs or self._guard.closed:
            return None
        order, task = self._jobs[0]
        if order.cancelled or order.want != want or within not in (None, order.within):
            return None
        # The deadline is for the lock. A batch that has been drawn is waited for.
        if deadline is not None and not task.wait(patience(deadline)) and order.mark is None:
            raise Held
        task.wait()
        stale = order.mark is None or order.mark.epoch != self._core.epoch[0]
        return None if stale or not (task.error or isinstance(task.value, Finished)) else task

    def _fill(self, want: Want) -> None:
        try:
            thread = self._thread = self._thread or TaskThread("prefetch")
        except RuntimeError:  # an exiting interpreter starts no thread
            return
        while len(self._jobs) < self._depth and not thread.closed:
            order = _Order(want, self._core.sampler.passes, [job.order for job in self._jobs])
            produce = self._finisher.on_callers_streams(_produce)
            job = _Job(order, Task(partial(produce, self._guard, self._finisher, order)))
            publish(self._submit, thread, [*self._jobs, job])

    def _submit(self, thread: TaskThread, jobs: list[_Job]) -> None:
        self._jobs = jobs
        thread.submit(jobs[-1].task)

    def paused(self, function: Callable[..., T], *arguments: object, writes: bool = False) -> T:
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
        if self._lock.is_mine() or ((thread := self._thread) and thread.is_current()):
            raise StateError(_NESTED)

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
        if self._thread is not None:
            self._thread.close()
            self._thread = None


def _paid_draw(core: Core, want: Want, within: int | None, charges: bool) -> Drawn | NoBatch:
    """A draw that counts toward `samples_per_insert`, and with `charges` toward `max_uses`."""
    limited = core.options.samples_per_insert
    drawn = limited_draw(core, want, within) if limited else core.draw(want, within)
    if charges and isinstance(drawn, Drawn) and drawn.bill:
        core.charge(drawn.bill)
        return drawn._replace(bill=None)
    return drawn


def limited_draw(core: Core, want: Want, within: int | None) -> Drawn | NoBatch:
    """`core.draw`, if `samples_per_insert` allows it, and counted toward that."""
    if (owed := core.balance[0]) <= 0:
        return NoBatch.NOT_YET
    sampler, generator = core.sampler, core.random
    passes, position, state = sampler.passes, sampler.position, generator.position()

    def undo() -> None:
        core.balance[0], sampler.position = owed, position if sampler.passes == passes else 0
        if sampler.passes == passes:  # else the numbers have shuffled a pass, which stays begun
            generator.rewind(state)

    try:
        drawn = core.draw(want, within)
        if isinstance(drawn, Drawn):
            core.balance[0] = owed - min(want.size, drawn.draw.shape[0])
    except BaseException:
        publish(undo)
        raise
    return drawn


def _produce(guard: Guard, finisher: Finisher, order: _Order) -> Finished | NoBatch:
    return _finish(finisher, guard.run(_marked_draw, guard.core, order), ahead=True)


def _marked_draw(core: Core, order: _Order) -> Drawn | NoBatch:
    if order.cancelled:
        return NoBatch.END
    order.mark = _Mark(core.epoch[0], core.sampler.position, core.random.position())
    ahead, order.earlier = [each.bill for each in order.earlier if each.bill], []
    drawn = core.draw(order.want, order.within, ahead)
    order.bill = drawn.bill if isinstance(drawn, Drawn) else None
    return drawn


def _finish(finisher: Finisher, drawn: Drawn | NoBatch, ahead: bool = False) -> Finished | NoBatch:
    if isinstance(drawn, NoBatch):
        return drawn
    return Finished(*finisher.sample(drawn, ahead), drawn.draw.shape[0], drawn.bill)

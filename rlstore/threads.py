"""A thread that runs functions in order, and whose callers may be interrupted at any point.

`concurrent.futures` takes locks in Python code, where Ctrl-C can leave one held for good. Here the
caller only uses a queue and plain locks, whose calls are single steps.
"""

import atexit
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

PREFIX = "rlstore-"  # of the name of each of these threads

_THREADS: "weakref.WeakSet[TaskThread]" = weakref.WeakSet()


class Task(Generic[T]):
    """A call that a `TaskThread` makes once, however often it is submitted."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self.begun = self.done = False
        self.error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        if self.done:
            return
        self.begun, function, self._function = True, self._function, None
        try:
            if function is not None:
                self.value = function()
        except BaseException as error:
            self.error = error
        self.done = True
        self._running.release()

    def cancel(self) -> None:
        """Skip the call, unless it has begun."""
        self._function = None

    def wait(self, timeout: float = -1) -> bool:
        """Whether the task is done, after waiting for at most `timeout` seconds."""
        if not self.done and self._running.acquire(timeout=timeout):
            self._running.release()
        return self.done

    def result(self) -> T:
        """What the call returned or raised. The task must be done, and not cancelled."""
        if self.error is not None:
            raise self.error
        return self.value


class TaskThread:
    """A thread that runs `Task`s in order, until this object is closed or dropped.

    `job` goes into the thread's name.
    """

    def __init__(self, job: str) -> None:
        self._tasks: SimpleQueue[Task[object] | None] = SimpleQueue()
        self.closed = False
        weakref.finalize(self, self._tasks.put, None).atexit = False
        self._thread = threading.Thread(None, _serve, PREFIX + job, [self._tasks], daemon=True)
        self._thread.start()
        _THREADS.add(self)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Task[T]) -> None:
        self._tasks.put(task)  # type: ignore[arg-type]

    def close(self) -> None:
        """Wait for the tasks that aren't cancelled."""
        self.closed = True
        self._tasks.put(None)
        self._thread.join()


def _serve(tasks: "SimpleQueue[Task[object] | None]") -> None:
    while task := tasks.get():
        task.run()
        del task  # or its batch would be kept while this thread waits


@atexit.register
def _close_all() -> None:
    """Python would stop the threads in the middle of a call to torch, which aborts the process."""
    for thread in list(_THREADS):
        thread.close()

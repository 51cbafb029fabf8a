"""Runs large copies, and compression, on as many threads as torch may use.

Torch's own threads can't serve: in a forked child, their OpenMP runtime waits for ever.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial

import torch

from rlstore.atomic import always
from rlstore.threads import Task, TaskThread

Job = Callable[[], object]


def spread(jobs: Iterable[Job]) -> None:
    """Run `jobs`, which release the GIL. None is still running when this returns or raises.

    The caller's thread takes jobs too, so a helper that starts late, or never, costs nothing.
    """
    waiting, helpers = deque(jobs), torch.get_num_threads() - 1
    tasks = [Task(partial(_drain, waiting)) for _ in range(min(helpers, len(waiting) - 1))]

    def run() -> None:
        with suppress(RuntimeError):  # an exiting interpreter starts no thread
            for thread, task in zip(_threads(helpers), tasks, strict=False):
                thread.submit(task)
        _drain(waiting)

    def stop() -> None:
        waiting.clear()
        for task in tasks:
            if task.begun:
                task.wait()

    always(run, stop)
    for task in tasks:
        if task.error:
            raise task.error


def _drain(waiting: deque[Job]) -> None:
    while True:
        try:
            job = waiting.popleft()
        except IndexError:
            return
        job()


@lru_cache(maxsize=1)  # their threads end when they are dropped
def _threads(count: int) -> list[TaskThread]:
    return [TaskThread("copy") for _ in range(count)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)

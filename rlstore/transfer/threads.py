"""Runs large copies on as many threads as torch may use.

Torch's own threads can't serve: in a forked child, their OpenMP runtime waits for ever.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache

import torch

Job = Callable[[], object]
THREAD_NAME = "rlstore-copy"


def spread(jobs: Iterable[Job]) -> None:
    """Run `jobs`, which release the GIL. None is still running when this returns or raises.

    The caller's thread takes jobs too, so a helper that starts late, or never, costs nothing.
    """
    waiting, helpers = deque(jobs), torch.get_num_threads() - 1
    futures: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # an exiting interpreter starts no work
            for _ in range(min(helpers, len(waiting) - 1)):
                futures.append(_pool(helpers).submit(_drain, waiting))
        _drain(waiting)
    finally:
        waiting.clear()
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()


def _drain(waiting: deque[Job]) -> None:
    while True:
        try:
            job = waiting.popleft()
        except IndexError:
            return
        job()


@lru_cache(maxsize=1)  # the threads of a pool end when it is dropped
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, THREAD_NAME)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)

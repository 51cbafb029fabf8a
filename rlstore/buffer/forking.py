"""Carries buffers across `fork`: no call is half done, and the child has no dead thread."""

import os
import threading
import weakref

from rlstore.buffer.children import Birth
from rlstore.buffer.guard import Guard
from rlstore.buffer.prefetch import Prefetcher

_BUFFERS: "weakref.WeakKeyDictionary[Prefetcher, Guard]" = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()
_held: list[tuple[Prefetcher, Guard]] = []
_births: dict[Guard, Birth] = {}


def register(prefetcher: Prefetcher, guard: Guard) -> None:
    with _LOCK:
        _BUFFERS[prefetcher] = guard


def _before() -> None:
    _LOCK.acquire()
    for prefetcher, guard in list(_BUFFERS.items()):
        guard.lock.acquire()
        _held.append((prefetcher, guard))
        if not guard.closed:
            _births[guard] = guard.before_fork()


def _in_parent() -> None:
    _births.clear()
    while _held:
        _held.pop()[1].lock.release()
    _LOCK.release()


def _in_child() -> None:
    held, births = list(_held), dict(_births)
    _in_parent()
    for prefetcher, guard in held:
        prefetcher.forget()
        if guard in births:
            guard.after_fork(births[guard])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)

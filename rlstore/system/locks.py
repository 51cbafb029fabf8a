"""Locks among processes. The system holds them, so they end when their holder is killed.

A `flock` belongs to one opening of a file. Descriptors that are copied, by `fork` or by sending
them, share that opening and its lock.
"""

import hashlib
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rlstore.system import POSIX
from rlstore.system.files import Directory, Handle, send

if POSIX:
    import fcntl

LOCK_FILE = "rlstore.lock"
NOW = 0.0  # a deadline that has passed
_FIRST_PAUSE, _LONGEST_PAUSE = 2e-5, 1e-3


def acquire(descriptor: int, deadline: float | None, exclusive: bool = True) -> bool:
    """Lock an open file, or return False once `time.monotonic()` has passed `deadline`."""
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    if deadline is None:
        fcntl.flock(descriptor, mode)
        return True
    # `flock` has no timeout, and only the main thread could break its wait with a signal.
    pause = _FIRST_PAUSE
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            left = deadline - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)


class ProcessLock:
    """A lock that is handed to other processes, by `fork` or as the `handle` that `send` gives.

    It doesn't keep the threads of one process apart. `release` does nothing if the lock isn't
    held, and runs no Python code, so that Ctrl-C can't keep a `finally` from reaching it.
    """

    release: Callable[[], object]

    def __init__(self, handle: Handle | None = None) -> None:
        # Each process needs an opening of its own, and only a folder can be opened again through
        # its descriptor.
        self._remove: Callable[[], object] = lambda: None
        self._anchor = self._new_folder() if handle is None else handle.detach()
        self._close_anchor = weakref.finalize(self, os.close, self._anchor)
        self._open()

    def _new_folder(self) -> int:
        path = tempfile.mkdtemp(".lock", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self._remove = weakref.finalize(self, _remove_folder, path, os.getpid())
        anchor = os.open(path, os.O_RDONLY)
        if sys.platform == "linux":  # POSIX doesn't promise that a removed folder opens again
            self._remove()
        return anchor

    def _open(self) -> None:
        self._descriptor = os.open(".", os.O_RDONLY, dir_fd=self._anchor)
        self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
        self.release = partial(fcntl.flock, self._descriptor, fcntl.LOCK_UN)

    def acquire(self, deadline: float | None = None) -> bool:
        """Take the lock, or return False once `time.monotonic()` has passed `deadline`."""
        return acquire(self._descriptor, deadline)

    def send(self) -> Handle:
        return send(self._anchor)

    def after_fork(self) -> None:
        """Call this in the child, which would otherwise share its parent's hold on the lock."""
        self._close_descriptor()
        self._open()

    def close(self) -> None:
        self._close_descriptor()
        self._close_anchor()
        self._remove()


def _remove_folder(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.rmdir(path)


class FolderLock:
    """The lock of a folder that has one writer, or many readers. It has two parts.

    The lock on the directory is the one that rlstore 0.1 takes. On NFS and Lustre it holds only
    on its own machine, so `LOCK_FILE` is locked too: there, a file's lock is kept by the server.
    """

    def __init__(self, directory: Directory, handle: Handle | None = None) -> None:
        self._directory = directory
        self._file: int | None = None
        self._close_file: Callable[[], object] = lambda: None
        if handle is not None:
            self._keep(handle.detach())

    def lock_directory(self, deadline: float | None, exclusive: bool) -> bool:
        """Take the first part, which leaves no trace in a folder that may not be ours."""
        if self._directory.descriptor is None:
            return self._lock_by_name(deadline)
        try:
            return acquire(self._directory.descriptor, deadline, exclusive)
        except OSError:  # this file system locks only files, if anything
            return True

    def _lock_by_name(self, deadline: float | None) -> bool:
        """Windows can't lock a directory, nor rename one in which a file is open."""
        import filelock

        name = hashlib.sha256(os.fsencode(os.path.normcase(self._directory.path))).hexdigest()
        lock = filelock.FileLock(os.path.join(tempfile.gettempdir(), f"rlstore-{name[:32]}.lock"))
        self._close_file = lock.release
        with suppress(filelock.Timeout):
            lock.acquire(-1 if deadline is None else max(deadline - time.monotonic(), 0))
        return lock.is_locked

    def lock_file(self, deadline: float | None, exclusive: bool) -> bool:
        """Take the second part. An OSError means that this file system can't lock."""
        # NFS wants a file open for writing for an exclusive lock. A reader creates nothing.
        flags = os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY
        while POSIX and not self.has_file():
            try:
                descriptor = self._keep(self._directory.open(LOCK_FILE, flags))
            except FileNotFoundError:
                if exclusive:
                    raise
                break
            if not acquire(descriptor, deadline, exclusive):
                self.close()
                return False
        return True

    def has_file(self) -> bool:
        """Whether the file that was opened is still `LOCK_FILE`: its last holder may remove it."""
        with suppress(OSError):
            return self._file is not None and os.path.samestat(
                os.fstat(self._file), self._directory.stat(LOCK_FILE)
            )
        return False

    def _keep(self, descriptor: int) -> int:
        self.close()
        self._file, self._close_file = descriptor, weakref.finalize(self, os.close, descriptor)
        return descriptor

    def send(self) -> Handle:
        assert self._file is not None
        return send(self._file)

    def release(self) -> None:
        """Unlock both parts, also for the processes that were forked or sent them."""
        for descriptor in {self._file, self._directory.descriptor}:
            if descriptor is not None:
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        """Give up this process's share of the second part."""
        self._file = None
        self._close_file()

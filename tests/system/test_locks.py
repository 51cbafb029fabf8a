"""The locks of folders and of shared buffers, also as NFS and rlstore 0.1 see them."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import rlstore
from rlstore import errors
from rlstore.system.locks import LOCK_FILE, NOW, ProcessLock
from tests.buffer.support import buffer
from tests.support import in_fork


def live(path, **options):
    return buffer("memmap", scratch_dir=path, resume=True, **options)


@pytest.fixture
def nfs(monkeypatch):
    """Each opening of a folder is as if on a machine of its own: see NFS in flock(2)."""
    flock = fcntl.flock

    def over_nfs(descriptor, mode):
        if os.path.isdir(descriptor):
            return
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if mode & {os.O_RDONLY: fcntl.LOCK_EX, os.O_WRONLY: fcntl.LOCK_SH}.get(access, 0):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", over_nfs)


@contextmanager
def locked_as_in_0_1(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("shared", [False, True])
def test_a_second_machine_is_refused(tmp_path, nfs, shared):
    with live(tmp_path, shared=shared) as rb:
        rb.add(1)
        for second in (live, rlstore.load):
            with pytest.raises(errors.DiskError, match="in use"):
                second(tmp_path)
        rb.add(2)
    assert rlstore.load(tmp_path)[:].tolist() == live(tmp_path)[:].tolist() == [1, 2]


def test_saves_from_several_machines_take_turns(tmp_path, nfs):
    buffers = [buffer() for _ in range(3)]
    for number, rb in enumerate(buffers):
        rb.extend({"a": [number], "b": [number]})
    buffers[0].save(tmp_path)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda rb: [rb.save(tmp_path) for _ in range(5)], buffers))
    last = rlstore.load(tmp_path)[0]
    assert last["a"] == last["b"] and not (tmp_path / LOCK_FILE).exists()


def test_this_release_and_0_1_keep_each_other_out(tmp_path):
    with live(tmp_path), pytest.raises(BlockingIOError), locked_as_in_0_1(tmp_path):
        pass
    with locked_as_in_0_1(tmp_path), pytest.raises(errors.DiskError, match="in use"):
        live(tmp_path)


@pytest.mark.parametrize("name", ["live", "saved"])
def test_a_read_only_folder_without_a_lock_file_is_loaded(tmp_path, monkeypatch, name):
    with live(tmp_path / "live") as rb:
        rb.add(1)
        rb.save(tmp_path / "saved")
    (tmp_path / "live" / LOCK_FILE).unlink()
    plain_open = os.open

    def read_only(path, flags, *arguments, **options):
        if options.get("dir_fd") is not None and flags & (os.O_ACCMODE | os.O_CREAT):
            raise OSError(errno.EROFS, "Read-only file system")
        return plain_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", read_only)
    assert rlstore.load(tmp_path / name)[:].tolist() == [1]


def test_without_any_locks_a_checkpoint_works_and_a_live_folder_is_refused(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (rb := buffer()).add(1)
    rb.save(tmp_path / "saved")
    assert rlstore.load(tmp_path / "saved")[:].tolist() == [1]
    with pytest.raises(errors.DiskError, match="can't be locked"):
        live(tmp_path / "live")


def test_a_refused_folder_gets_no_lock_file(tmp_path):
    (tmp_path / "thesis.tex").touch()
    for use in (live, rlstore.load, buffer().save):
        with pytest.raises(errors.DiskError):
            use(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_what_file_browsers_leave_doesnt_fill_a_folder(tmp_path):
    for name in (".DS_Store", f"._{LOCK_FILE}", "Thumbs.db"):
        (tmp_path / name).touch()
    assert buffer("memmap", scratch_dir=tmp_path).add(1) == 0


def test_a_process_lock_has_a_deadline_and_ends_with_its_holder():
    lock = ProcessLock()

    def waits():
        lock.after_fork()
        deadline = time.monotonic() + 0.05
        assert not lock.acquire(deadline) and time.monotonic() >= deadline

    def dies_holding_it():
        lock.after_fork()
        os._exit(not lock.acquire(NOW))

    assert lock.acquire()
    in_fork(waits)
    lock.release()
    in_fork(dies_holding_it)
    assert lock.acquire(NOW)
    lock.close()

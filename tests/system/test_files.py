"""The calls of macOS and of other file systems, played as their manual pages describe them."""

import errno
import fcntl
import mmap
import os
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.system import files, locks
from tests.buffer.support import RAGGED, assert_whole, buffer, item, snapshot
from tests.support import in_fork

pytestmark = pytest.mark.linux
F_PREALLOCATE, F_FULLFSYNC = 42, 51


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


class Mac:
    """Records the requests to `fcntl`, and fails those whose command is in `errors`."""

    def __init__(self):
        self.flushed, self.reserved, self.errors = [], [], {}

    def fcntl(self, descriptor, command, argument=0):
        if command in self.errors:
            failing(self.errors[command])()
        if command == F_FULLFSYNC:
            self.flushed.append(os.fstat(descriptor).st_ino)
        else:
            *request, nbytes, _ = struct.unpack("Iiqqq", argument)
            assert (command, request) == (F_PREALLOCATE, [4, 3, 0])  # all of it, from the end
            self.reserved.append(nbytes)


@pytest.fixture
def mac(monkeypatch):
    system = Mac()
    for module in (files, locks):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "fcntl", system.fcntl)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    for name in ("posix_fallocate", "posix_fadvise", "memfd_create"):
        monkeypatch.delattr(os, name)
    monkeypatch.delattr(mmap, "MADV_REMOVE")
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != "/dev/shm" and access(path, mode))
    return system


def filled(**options):
    rb = buffer(ragged=RAGGED, **options)
    for n in range(25):
        rb.add(item(n))
    return rb


def test_a_save_on_macos_empties_the_drives_cache(tmp_path, mac):
    filled().save(tmp_path)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.iterdir())} <= set(mac.flushed)
    assert mac.flushed[-1] == tmp_path.stat().st_ino


def test_a_share_that_cant_do_that_is_still_synced(tmp_path, mac, monkeypatch):
    mac.errors[F_FULLFSYNC], synced = errno.ENOTSUP, set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    filled().save(tmp_path)
    assert {path.stat().st_ino for path in tmp_path.iterdir()} <= synced


def test_a_flush_that_fails_keeps_the_old_checkpoint(tmp_path, mac):
    rb = filled()
    rb.save(tmp_path)
    before, mac.errors[F_FULLFSYNC] = snapshot(rb), errno.EIO
    rb.add(item(30))
    with pytest.raises(errors.DiskError, match="Input/output"):
        rb.save(tmp_path)
    assert snapshot(rlstore.load(tmp_path)) == before


@pytest.mark.parametrize("named", [True, False])
def test_macos_reserves_without_writing_zeros(tmp_path, mac, monkeypatch, named):
    monkeypatch.delattr(os, "pwrite")
    rb = buffer("memmap", size=10_000, scratch_dir=tmp_path if named else None)
    rb.add(torch.ones(1000))
    assert 40e6 <= sum(mac.reserved) < 80e6
    assert rb[0].equal(torch.ones(1000))


@pytest.mark.parametrize("named", [True, False])
def test_a_full_disk_on_macos(tmp_path, mac, named):
    rb = filled(kind="memmap", scratch_dir=tmp_path if named else None)
    before, mac.errors[F_PREALLOCATE] = snapshot(rb), errno.ENOSPC
    with pytest.raises(errors.DiskError, match="No space"):
        rb.add({**item(0), "nodes": torch.ones(99_999, 3)})
    assert snapshot(rb) == before


@pytest.mark.parametrize("kind", ["tensor", "memmap"])
def test_a_shared_buffer_on_macos(tmp_path, mac, monkeypatch, kind):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with filled(kind=kind, shared=True) as rb:
        in_fork(lambda: [rb.add(item(n)) for n in range(25, 60)])
        assert sorted(rb[:]["id"].tolist()) == list(range(50, 60))
        assert_whole(rb[:])
    assert not os.listdir(tmp_path)


def test_a_file_system_that_cant_reserve_gets_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP))
    buffer("memmap", size=1000, scratch_dir=tmp_path).add(torch.ones(1000))
    assert sum(file.stat().st_blocks * 512 for file in tmp_path.iterdir()) >= 4_000_000


def test_the_holes_in_a_copied_folder_are_filled(tmp_path):
    with buffer("memmap", size=1000, scratch_dir=tmp_path) as rb:
        rb.add(torch.ones(1000))
    table = max(tmp_path.iterdir(), key=os.path.getsize)
    size = table.stat().st_size
    os.truncate(table, 8192), os.truncate(table, size)
    assert buffer("memmap", size=1000, scratch_dir=tmp_path, resume=True)[0].sum() == 1000
    assert table.stat().st_blocks * 512 >= size


def test_a_folder_that_cant_be_synced_is_saved_to(tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    (rb := filled()).save(tmp_path / "saved")
    assert snapshot(rlstore.load(tmp_path / "saved")) == snapshot(rb)


def test_no_write_is_larger_than_macos_takes(monkeypatch):
    calls = []

    def pwrite(descriptor, data, offset):
        assert len(data) < 2**31 and offset == 7 + sum(calls)
        calls.append(len(data))
        return len(data)

    monkeypatch.setattr(os, "pwrite", pwrite)
    untouched = mmap.mmap(-1, 5 << 30, prot=mmap.PROT_READ, flags=mmap.MAP_PRIVATE)
    files.write_at(-1, memoryview(untouched), 7)
    assert sum(calls) == 5 << 30


def test_short_writes_are_finished(monkeypatch):
    pwrite, values = os.pwrite, np.arange(400_000).reshape(100, -1)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:9973], at))
    rb = buffer("memmap", size=100, shared=True)
    rb.extend(values)
    assert np.array_equal(rb[:], values)


def test_a_writer_that_dies_while_listing_the_folder_hides_no_file(tmp_path):
    rb = buffer("memmap", scratch_dir=tmp_path, shared=True, ragged=RAGGED)

    def write():
        rb.add(item(0))
        listing = os.scandir(rb.storage.memory.folder._directory.descriptor)
        next(listing)
        os._exit(0)  # with the listing open: closing it would rewind it

    in_fork(write)
    assert rb[:]["id"].tolist() == [0]

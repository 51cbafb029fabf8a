"""Opening, writing, flushing and reserving files, in the same way on every system."""

import errno
import os
import shutil
import struct
import sys
import tempfile
import weakref
from multiprocessing import reduction
from pathlib import Path
from typing import Protocol

from rlstore.system import POSIX

if POSIX:
    import fcntl

_LARGEST_WRITE = 1 << 30  # macOS refuses a call with 2 GiB or more, where Linux writes a part
_GONE = {errno.ENOENT, errno.ESTALE}  # NFS gives the second for what was removed while open
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}

# From macOS's <sys/fcntl.h>. The structure is `fstore_t`: flags, mode, offset, length, result.
_F_PREALLOCATE, _F_ALLOCATEALL, _F_PEOFPOSMODE = 42, 4, 3
_FSTORE = struct.Struct("Iiqqq")


class Handle(Protocol):
    """A descriptor on its way to another process."""

    def detach(self) -> int:
        """The descriptor, in the process that received this."""


def send(descriptor: int) -> Handle:
    return reduction.DupFd(descriptor)


class Directory:
    """An open directory. It stays usable if it is moved, except on Windows, which can't open one.

    `descriptor` is then None, and the files are reached by their paths.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        if not POSIX:
            os.listdir(path)  # fails as opening it would
        elif descriptor is None:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.path, self.descriptor = path, descriptor
        self._close = None if descriptor is None else weakref.finalize(self, os.close, descriptor)

    def _at(self, name: str) -> str | Path:
        return self.path / name if self.descriptor is None else name

    def names(self) -> list[str]:
        if self.descriptor is None:
            return os.listdir(self.path)
        # Processes share the place in the listing, where one that was killed may have left it.
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.listdir(self.descriptor)

    def stat(self, name: str) -> os.stat_result:
        return os.stat(self._at(name), dir_fd=self.descriptor, follow_symlinks=False)

    def has(self, name: str) -> bool:
        try:
            self.stat(name)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return False
        return True

    def is_at_path(self) -> bool:
        try:
            found = os.stat(self.path)
            return self.descriptor is None or os.path.samestat(found, os.fstat(self.descriptor))
        except OSError:
            return False

    def open(self, name: str, flags: int) -> int:
        """`os.open`, which neither follows a link nor waits at a pipe."""
        if not POSIX and os.path.islink(self._at(name)):
            raise OSError(errno.ELOOP, "It is a link")
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK if POSIX else getattr(os, "O_BINARY", 0)
        return os.open(self._at(name), flags, 0o666, dir_fd=self.descriptor)

    def replace(self, source: str, target: str) -> None:
        here = self.descriptor
        os.replace(self._at(source), self._at(target), src_dir_fd=here, dst_dir_fd=here)

    def remove(self, name: str) -> None:
        os.unlink(self._at(name), dir_fd=self.descriptor)

    def flush(self) -> None:
        """Make the names durable, where that is possible: Windows and SMB have no way."""
        try:
            if self.descriptor is not None:
                flush(self.descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise

    def free_bytes(self) -> float:
        if self.descriptor is None:
            return shutil.disk_usage(self.path).free
        return free_bytes(self.descriptor)

    def close(self) -> None:
        if self._close:
            self._close()


def has_files_in_ram() -> bool:
    return hasattr(os, "memfd_create")  # only Linux does


def nameless_file(on_disk: bool) -> int:
    """A file that the system removes when its last user ends."""
    if not on_disk and has_files_in_ram():
        return os.memfd_create("rlstore")
    with tempfile.TemporaryFile(buffering=0) as file:
        return os.dup(file.fileno())


def flush(descriptor: int) -> None:
    """Return once the file would survive a power loss."""
    # On macOS, `fsync` leaves the data in the drive's cache.
    if POSIX and (full := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on a network file system
                raise
    os.fsync(descriptor)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Write all of these bytes, however many they are."""
    while data:
        count = os.pwrite(descriptor, data[:_LARGEST_WRITE], offset)
        data, offset = data[count:], offset + count


def write_zeros(descriptor: int, offset: int, nbytes: int) -> None:
    zeros = memoryview(bytes(1 << 20))
    for done in range(0, nbytes, len(zeros)):
        write_at(descriptor, zeros[: nbytes - done], offset + done)


def free_bytes(descriptor: int) -> float:
    """The room on the file's disk. Some network file systems don't say."""
    disk = os.fstatvfs(descriptor)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else float("inf")


def preallocate(descriptor: int, offset: int, nbytes: int) -> bool:
    """Take disk space for a range without changing its bytes. False if the system has no way."""
    try:
        if nbytes:
            os.posix_fallocate(descriptor, offset, nbytes)
    except (AttributeError, OSError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in _UNSUPPORTED:
            raise
        return False
    return True


def fill_holes(descriptor: int) -> None:
    """Take disk space for the parts of a file that have none, where the system can."""
    status = os.fstat(descriptor)
    # Asking first matters on NFS 3, where the C library reserves by visiting every block.
    if status.st_blocks * 512 < status.st_size:
        preallocate(descriptor, 0, status.st_size)


def reserve(descriptor: int, offset: int, nbytes: int) -> None:
    """Extend a file over an unused range, and take its disk space now.

    Touching a mapped page for which the disk has no room is a bus error.
    """
    if hasattr(os, "posix_fallocate"):
        if not preallocate(descriptor, offset, nbytes):
            write_zeros(descriptor, offset, nbytes)
    elif (more := offset + nbytes - os.fstat(descriptor).st_size) > 0:
        # Zeros would take minutes on macOS and reserve nothing, since APFS copies on write.
        if sys.platform == "darwin":
            _preallocate_end(descriptor, more)
        os.ftruncate(descriptor, offset + nbytes)


def _preallocate_end(descriptor: int, nbytes: int) -> None:
    request = _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, nbytes, 0)
    try:
        fcntl.fcntl(descriptor, _F_PREALLOCATE, request)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise

"""A folder of ours: its lock, its manifest and its `.npy` files.

Files are never edited to change what a folder holds. New ones are added under new numbers, the
manifest is replaced in one step, and then the files that it no longer names are removed.
"""

import errno
import fcntl
import io
import os
import stat
import tokenize
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from rlstore.disk import manifest as manifests
from rlstore.disk.manifest import FILE_NAME, NAME, Manifest, Record, damaged
from rlstore.errors import ArgumentError, DiskError, Error

SHARDS = "shards.json"  # see `distributed.saving`
_NEXT_MANIFEST = NAME + ".next"


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise ArgumentError(f"{name} must be the path of a folder, but is {path!r}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def disk_errors(action: str, path: object) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        ours = DiskError(f"Can't {action} {path}: {error.strerror or error}.")
        raise ours from error


class Folder:
    """An open folder. It stays usable if it is moved."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        with disk_errors("open the folder", path):
            flags = os.O_RDONLY | os.O_DIRECTORY
            self.descriptor = os.open(path, flags) if descriptor is None else descriptor
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def lock(self, exclusive: bool, wait: bool) -> None:
        """Lock the folder until `unlock`, or until the last process that has it open ends."""
        mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
        try:
            fcntl.flock(self.descriptor, mode)
        except BlockingIOError:
            raise DiskError(
                f"{self.path} is in use by another storage. Close that one first. To write from "
                "several processes, hand them one ReplayBuffer(shared=True)."
            ) from None
        except OSError as error:
            # Some network file systems can't lock. Only a live folder depends on it.
            if not wait:
                raise DiskError(f"{self.path} can't be locked. Use a local disk.") from error

    def unlock(self) -> None:
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def is_empty(self) -> bool:
        return not set(os.listdir(self.descriptor)) - {_NEXT_MANIFEST, "lost+found"}

    def read_manifest(self) -> Manifest:
        if NAME not in (names := os.listdir(self.descriptor)):
            if SHARDS in names:
                raise DiskError(
                    f"{self.path} is the checkpoint of a RayReplayBuffer: open it with that "
                    "class's loads().\nEach shard's part, shards-*/NUMBER, is an ordinary one."
                )
            raise DiskError(f"{self.path} isn't an rlstore folder: it has no {NAME}.")
        with self._open(NAME, os.O_RDONLY) as file:
            size = min(os.fstat(file.fileno()).st_size, manifests.MAX_BYTES + 1)
            return manifests.decode(file.read(size), str(self.path / NAME))

    def write_manifest(self, manifest: Manifest, sync: bool) -> None:
        data = manifest.encode()
        with self._open(_NEXT_MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            write_all(file, memoryview(data))
            if sync:
                os.fsync(file.fileno())
        if sync:  # the files that it names must reach the disk before it does
            os.fsync(self.descriptor)
        os.replace(_NEXT_MANIFEST, NAME, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        if sync:
            os.fsync(self.descriptor)

    def numbers(self) -> Iterator[str]:
        """Names for new files."""
        used = [int(name[:-4]) for name in os.listdir(self.descriptor) if FILE_NAME.fullmatch(name)]
        number = max(used, default=0)
        while True:
            number += 1
            yield f"{number:06d}.npy"

    def create_array(self, record: Record) -> tuple[BinaryIO, bytes]:
        """A new file with its header written, and that header."""
        header = io.BytesIO()
        fields = {"descr": record.dtype.str, "fortran_order": False, "shape": record.shape}
        npy.write_array_header_1_0(header, fields)
        file = self._open(record.file, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            write_all(file, header.getbuffer())
        except BaseException:
            file.close()
            raise
        return file, header.getvalue()

    def open_array(self, record: Record, writable: bool = False) -> BinaryIO:
        """The file of `record`, at the start of its data, if it is what the manifest says."""
        file = self._open(record.file, os.O_RDWR if writable else os.O_RDONLY)
        try:
            _check_array(file, record)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError, EOFError) as error:
            file.close()
            raise damaged(str(self.path / record.file), error) from None
        return file

    def sweep(self, arrays: dict[str, Record]) -> None:
        """Remove the array files that aren't among `arrays`. Other files are left alone."""
        wanted = {record.file for record in arrays.values()}
        for name in os.listdir(self.descriptor):
            if FILE_NAME.fullmatch(name) and name not in wanted:
                with suppress(OSError):
                    os.unlink(name, dir_fd=self.descriptor)

    def _open(self, name: str, flags: int) -> BinaryIO:
        path = self.path / name
        with disk_errors("open", path):
            try:
                flags |= os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(name, flags, 0o666, dir_fd=self.descriptor)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                raise DiskError(f"{path} is a link. Replace it with the file itself.") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise DiskError(f"{path} isn't a plain file.")
        return io.FileIO(descriptor, "r+" if flags & (os.O_RDWR | os.O_WRONLY) else "r")


def _check_array(file: BinaryIO, record: Record) -> None:
    if npy.read_magic(file) != (1, 0):
        raise ValueError("its .npy version isn't 1.0")
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = npy.read_array_header_1_0(file)
    if (shape, fortran_order, dtype) != (record.shape, False, record.dtype):
        raise ValueError(
            f"it holds {dtype} {shape}, but the manifest says {record.dtype} {record.shape}"
        )
    size, expected = os.fstat(file.fileno()).st_size, file.tell() + record.nbytes
    if size != expected:
        raise ValueError(f"it has {size:,} bytes, but should have {expected:,}")
    np.empty((0, *shape[1:]), dtype)  # an empty file can claim a shape that no array can have


def reserve(descriptor: int, offset: int, nbytes: int) -> bool:
    """Take the disk space now: touching a mapped page that has none would be a bus error.

    Where the system can't, this returns False, and new space must be taken by writing to it.
    """
    try:
        if nbytes:
            os.posix_fallocate(descriptor, offset, nbytes)
    except (AttributeError, OSError) as error:
        if getattr(error, "errno", errno.EINVAL) not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return False
    return True


def write_all(file: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def check_free(descriptor: int, nbytes: int, where: object) -> None:
    """Refuse what the disk of `descriptor` has no room for."""
    disk = os.fstatvfs(descriptor)
    free = disk.f_bavail * disk.f_frsize
    if disk.f_blocks and nbytes > free:
        raise DiskError(
            f"This needs {nbytes:,} bytes in {where}, but {free:,} are free. Nothing was written."
            "\nFree some space, choose another disk, or store less."
        )

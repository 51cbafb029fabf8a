"""A folder of ours: its lock, its manifest and its `.npy` files.

Files are never edited to change what a folder holds. New ones are added under new numbers, the
manifest is replaced in one step, and then the files that it no longer names are removed.
"""

import errno
import io
import os
import stat
import tokenize
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.lib import format as npy

from rlstore.atomic import always
from rlstore.disk import manifest as manifests
from rlstore.disk.manifest import FILE_NAME, NAME, Manifest, Record, damaged
from rlstore.errors import ArgumentError, DiskError, Error
from rlstore.system.files import Directory, Handle, flush, send
from rlstore.system.locks import LOCK_FILE, NOW, FolderLock

T = TypeVar("T")

SHARDS = "shards.json"  # see `distributed.saving`
_NEXT_MANIFEST = NAME + ".next"
# What a killed writer, a file system or a file browser leaves in a folder that is otherwise empty.
_LITTER: tuple[str, ...] = (_NEXT_MANIFEST, LOCK_FILE, "lost+found", ".nfs")
_LITTER += (".DS_Store", "._", "Thumbs.db", "desktop.ini")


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
    """An open checkpoint or live folder, with its lock.

    In a process that is handed the folder, `handles` are those that `send` gave.
    """

    def __init__(self, path: Path, handles: tuple[Handle, Handle] | None = None) -> None:
        self.path = path
        with disk_errors("open the folder", path):
            self._directory = Directory(path, handles[0].detach() if handles else None)
            self._lock = FolderLock(self._directory, handles[1] if handles else None)

    def send(self) -> tuple[Handle, Handle]:
        """What gives another process this folder, and a share in its lock."""
        assert self._directory.descriptor is not None
        return send(self._directory.descriptor), self._lock.send()

    def close(self) -> None:
        self._lock.close()
        self._directory.close()

    def lock(self, exclusive: bool, wait: bool, check: Callable[[], object] = bool) -> None:
        """Lock the folder until `unlock`, or until the last process that has it open ends.

        `check` may refuse the folder before a lock file is put in it.
        """
        deadline = None if wait else NOW
        if self._lock.lock_directory(deadline, exclusive):
            check()
            try:
                if self._lock.lock_file(deadline, exclusive):
                    return
            except OSError as error:
                # Some network file systems can't lock. Only a live folder depends on it.
                if wait:
                    return
                raise DiskError(
                    f"{self.path} can't be locked: {error.strerror}. Use a local disk that you "
                    "may write to, or mount this one with locks (flock on Lustre)."
                ) from error
        raise DiskError(
            f"{self.path} is in use by another storage. Close that one first. To write from "
            "several processes, hand them one ReplayBuffer(shared=True)."
        )

    def unlock(self) -> None:
        self._lock.release()

    def holding(self, function: Callable[[], T], exclusive: bool, wait: bool = True) -> T:
        """Call `function` with the lock, for one save or load, and leave no lock file behind."""

        def locked() -> T:
            self.lock(exclusive, wait)
            return function()

        def unlock() -> None:  # a process forked meanwhile would keep a lock that is only closed
            if exclusive and self._lock.has_file():
                with suppress(OSError):
                    self.remove(LOCK_FILE)
            self.unlock()

        return always(locked, unlock)

    def names(self) -> list[str]:
        return [name for name in self._directory.names() if not name.startswith(_LITTER)]

    def has_manifest(self) -> bool:
        return self._directory.has(NAME)

    def is_at_path(self) -> bool:
        """Whether `path` still names this folder, which may have been moved or removed."""
        return self._directory.is_at_path()

    def remove(self, name: str) -> None:
        self._directory.remove(name)

    def flush(self) -> None:
        self._directory.flush()

    def check_free(self, nbytes: int) -> None:
        check_free(self._directory.free_bytes(), nbytes, self.path)

    def read_manifest(self) -> Manifest:
        if NAME not in (names := self.names()):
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
                flush(file.fileno())
        if sync:  # the files that it names must reach the disk before it does
            self.flush()
        self._directory.replace(_NEXT_MANIFEST, NAME)
        if sync:
            self.flush()

    def numbers(self) -> Iterator[str]:
        """Names for new files."""
        used = [int(name[:-4]) for name in self.names() if FILE_NAME.fullmatch(name)]
        number = max(used, default=0)
        while True:
            number += 1
            yield f"{number:06d}.npy"

    def create_array(self, record: Record) -> tuple[BinaryIO, bytes]:
        """A new file with its header written, and that header."""
        header = _header(record)
        file = self._open(record.file, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            write_all(file, memoryview(header))
        except BaseException:
            file.close()
            raise
        return file, header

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
        for name in self.names():
            if FILE_NAME.fullmatch(name) and name not in wanted:
                with suppress(OSError):
                    self.remove(name)

    def _open(self, name: str, flags: int) -> BinaryIO:
        path = self.path / name
        with disk_errors("open", path):
            try:
                descriptor = self._directory.open(name, flags)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                raise DiskError(f"{path} is a link. Replace it with the file itself.") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise DiskError(f"{path} isn't a plain file.")
        return io.FileIO(descriptor, "r+" if flags & (os.O_RDWR | os.O_WRONLY) else "r")


def _header(record: Record) -> bytes:
    fields = {"descr": record.dtype.str, "fortran_order": False, "shape": record.shape}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def _check_array(file: BinaryIO, record: Record) -> None:
    header = _header(record)
    if file.read(len(header)) != header:  # parsing is slow, but another NumPy may pad it otherwise
        file.seek(0)
        _check_header(file, record)
    size, expected = os.fstat(file.fileno()).st_size, file.tell() + record.nbytes
    if size != expected:
        raise ValueError(f"it has {size:,} bytes, but should have {expected:,}")
    np.empty((0, *record.shape[1:]), record.dtype)  # an empty file can claim an impossible shape


def _check_header(file: BinaryIO, record: Record) -> None:
    if npy.read_magic(file) != (1, 0):
        raise ValueError("its .npy version isn't 1.0")
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = npy.read_array_header_1_0(file)
    if (shape, fortran_order, dtype) != (record.shape, False, record.dtype):
        raise ValueError(
            f"it holds {dtype} {shape}, but the manifest says {record.dtype} {record.shape}"
        )


def write_all(file: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def check_free(free: float, nbytes: int, where: object) -> None:
    """Refuse what a disk with `free` bytes has no room for."""
    if nbytes > free:
        raise DiskError(
            f"This needs {nbytes:,} bytes in {where}, but {free:,} are free. Nothing was written."
            "\nFree some space, choose another disk, or store less."
        )

"""Writes a checkpoint atomically, and reads one back with every byte checked."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from rlstore.atomic import always
from rlstore.disk.checksums import Checksums
from rlstore.disk.folder import Folder, as_path, disk_errors, write_all
from rlstore.disk.manifest import LIVE, NAME, UNFINISHED, Manifest, Record, damaged, malformed
from rlstore.disk.streams import CHUNK_BYTES, Chunked, Json, Source, raw
from rlstore.errors import DiskError
from rlstore.system.files import flush, preallocate

T = TypeVar("T")


def write(path: object, kind: str, content: Json, arrays: Mapping[str, Chunked]) -> None:
    """Save to the folder `path`. After a crash it holds the old checkpoint or the new one."""
    target = as_path("path", path)
    with disk_errors("save to", target):
        if not target.exists():
            # A first checkpoint is built aside, so that a path which exists can always be loaded.
            make_parents(target.parent)
            partial = target.with_name(f".{target.name[:200]}.partial")
            try:
                partial.mkdir(exist_ok=True)
                _write_into(partial, kind, content, arrays, rename=target)
                return
            except _Overtaken:
                pass
            finally:
                with suppress(OSError):
                    partial.rmdir()
        _write_into(target, kind, content, arrays)


class _Overtaken(Exception):
    """Another first save to the same path has finished meanwhile."""


def _write_into(
    path: Path,
    kind: str,
    content: Json,
    arrays: Mapping[str, Chunked],
    rename: Path | None = None,
) -> None:
    begun = False

    def replace(folder: Folder) -> None:
        folder.check_free(sum(array.nbytes for array in arrays.values()))
        folder.write_manifest(Manifest(kind, content, _files(folder, arrays)), sync=True)

    def save(folder: Folder) -> None:
        nonlocal begun
        if rename and rename.exists():
            raise _Overtaken
        begun, previous = True, _previous(folder)
        if previous is None:  # marks the folder as ours, should this save be cut short
            folder.write_manifest(Manifest(UNFINISHED, {}, {}), sync=True)
        folder.sweep(previous.arrays if previous else {})
        always(lambda: replace(folder), lambda: _tidy(folder))
        if rename:
            os.rename(path, rename)
            flush_folder(rename.parent)

    try:
        with closing(Folder(path)) as folder:
            _previous(folder)  # a live folder's lock would never be released
            folder.holding(lambda: save(folder), exclusive=True)
    except DiskError:
        if begun or not (rename and rename.exists()):
            raise
        raise _Overtaken from None


def _previous(folder: Folder) -> Manifest | None:
    if not folder.names():
        return None
    try:
        manifest = folder.read_manifest()
    except DiskError as error:
        raise DiskError(f"{error} Nothing was replaced: save to a new or empty folder.") from None
    if manifest.kind == LIVE:
        raise DiskError(
            f"{folder.path} is the scratch_dir of a storage, not a checkpoint. "
            "Nothing was replaced: save to another folder."
        )
    return manifest


def _tidy(folder: Folder) -> None:
    """Leave only what the manifest on disk names, whether or not it was replaced."""
    if not folder.has_manifest():  # this has been done already
        return
    manifest = folder.read_manifest()
    folder.sweep(manifest.arrays)
    if manifest.kind == UNFINISHED:
        folder.remove(NAME)


def _files(folder: Folder, arrays: Mapping[str, Chunked]) -> dict[str, Record]:
    records, numbers = {}, folder.numbers()
    with Checksums("Saving", sum(array.nbytes for array in arrays.values())) as checksums:
        for name, array in arrays.items():
            record = Record(next(numbers), array.dtype, tuple(map(int, array.shape)))
            file, header = folder.create_array(record)
            with file:
                preallocate(file.fileno(), len(header), record.nbytes)  # then writing is faster
                checksums.start(header)
                for chunk in array.chunks:
                    for piece in _pieces(raw(np.ascontiguousarray(chunk))):
                        checksums.add(piece)
                        write_all(file, piece)
                flush(file.fileno())
            records[name] = record._replace(crc32=checksums.result())
    return records


def read(path: object, function: Callable[["Checkpoint"], T]) -> T:
    """Call `function` on a checkpoint, or on a live folder that no storage is using.

    Every file's size is checked first. If `function` trips over content that makes no sense, that
    too is reported as a damaged manifest.
    """
    target = as_path("path", path)

    def checked() -> T:
        manifest = folder.read_manifest()
        check_files(folder, manifest)
        total = sum(record.nbytes for record in manifest.arrays.values())
        with Checksums("Loading", total) as checksums, malformed(str(target / NAME)):
            return function(Checkpoint(folder, manifest, checksums))

    with closing(Folder(target)) as folder, disk_errors("read", target):
        return folder.holding(checked, exclusive=False, wait=folder.read_manifest().kind != LIVE)


def check_files(folder: Folder, manifest: Manifest) -> None:
    """Refuse a folder whose save never finished, or whose files aren't what `manifest` says."""
    if manifest.kind == UNFINISHED:
        raise DiskError(f"{folder.path} holds nothing: the first save to it never finished.")
    for record in manifest.arrays.values():
        folder.open_array(record).close()


class Checkpoint(Source):
    """A `Source` that reads the arrays of an open folder, and checks each against its CRC-32."""

    def __init__(self, folder: Folder, manifest: Manifest, checksums: Checksums) -> None:
        self.kind, self.content, self._arrays = manifest
        self._folder, self._checksums = folder, checksums

    def names(self) -> list[str]:
        return list(self._arrays)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def dtype(self, name: str) -> np.dtype:
        return self._arrays[name].dtype

    def _copy(self, name: str, out: np.ndarray) -> None:
        self._read(self._arrays[name], _pieces(raw(out)))

    def verify(self, name: str) -> None:
        """Check the array's file without keeping it."""
        record = self._arrays[name]
        sizes = (
            min(CHUNK_BYTES, record.nbytes - at) for at in range(0, record.nbytes, CHUNK_BYTES)
        )
        self._read(record, (memoryview(bytearray(size)) for size in sizes))

    def _read(self, record: Record, pieces: Iterator[memoryview]) -> None:
        path, left = str(self._folder.path / record.file), record.nbytes
        with self._folder.open_array(record) as file:
            header_size = file.tell()
            file.seek(0)
            self._checksums.start(file.read(header_size))
            for piece in pieces:
                rest = piece
                while rest:
                    count = file.readinto(rest)  # type: ignore[attr-defined]
                    if not count:
                        raise damaged(path, "it ends too early")
                    rest = rest[count:]
                left -= len(piece)
                self._checksums.add(piece, last=not left)
        if record.crc32 not in (self._checksums.result(), None):
            raise damaged(path, "its checksum doesn't match")


def _pieces(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def make_parents(path: Path) -> None:
    if not path.is_dir():
        make_parents(path.parent)
        path.mkdir(exist_ok=True)
        flush_folder(path.parent)


def flush_folder(path: Path) -> None:
    with closing(Folder(path)) as folder:
        folder.flush()

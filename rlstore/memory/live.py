"""Memory in a folder that outlives the process: a manifest, and a mapped file for each array."""

from pathlib import Path

import numpy as np
import torch

from rlstore.disk.folder import Folder, disk_errors
from rlstore.disk.manifest import LIVE, Manifest, Record
from rlstore.errors import DiskError
from rlstore.memory.base import Memory, Shape
from rlstore.memory.mapped import MappedMemory, claim_file
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.system.files import Handle, fill_holes, reserve
from rlstore.system.pages import map_array


class LiveFolder(MappedMemory[Record]):
    """Memory in a `scratch_dir`, with a file for each block.

    The folder survives the death of its process, but only a checkpoint is synced against power
    loss.
    """

    durable = True

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.folder = folder
        self._opened()

    @classmethod
    def open(cls, path: Path, resume: bool) -> "LiveFolder":
        memory = cls(_made(path))
        try:
            if _take(memory.folder, resume):
                memory.refresh()
            else:
                memory._publish()
        except BaseException:
            memory.close()
            raise
        return memory

    def renew(self) -> None:
        if self.document is not None or self._is_handed_on or self.folder.has_manifest():
            return
        # A folder that was only emptied is still locked by this process.
        folder = self.folder if self.folder.is_at_path() else _made(self.folder.path)
        try:
            _take(folder, resume=False)
            self.blocks = {}
            _publish(folder, Manifest(LIVE, {}, {}))
            self.folder, folder = folder, self.folder
        finally:
            if folder is not self.folder:
                folder.close()

    def __reduce__(self) -> tuple[object, ...]:
        self._before_sending()
        return _received, (self.folder.path, self.folder.send())

    def check_room(self, nbytes: int) -> None:
        if not self.folder.has_manifest():
            raise DiskError(
                f"The scratch_dir {self.folder.path} was removed while it was in use. Nothing was "
                "written.\nsave() the buffer if it has items, and make a new one."
            )
        self.folder.check_free(nbytes)

    def refresh(self) -> None:
        if self.folder.has_manifest():  # the files of a removed folder stay mapped
            manifest = self.folder.read_manifest()
            self._adopt(manifest.arrays, manifest.content or None)

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        record = Record(next(self.folder.numbers()), numpy_dtype(dtype), shape)
        self.check_room(record.nbytes)
        with disk_errors(f"reserve {record.nbytes:,} bytes in", self.folder.path):
            file, header = self.folder.create_array(record)
            with file:
                claim_file(file.fileno(), record.nbytes)
                reserve(file.fileno(), len(header), record.nbytes)
        return self._placed(record, self._map(record))

    def _map(self, place: Record) -> np.ndarray:
        with (
            disk_errors("map", self.folder.path / place.file),
            self.folder.open_array(place, writable=True) as file,
        ):
            # A copy of the folder may have holes where the original had reserved space.
            fill_holes(file.fileno())
            return map_array(file.fileno(), file.tell(), place.shape, place.dtype)

    def _publish(self) -> None:
        _publish(self.folder, Manifest(LIVE, self.document or {}, self._directory()))

    def _sweep(self) -> None:
        self._forget()
        self.folder.sweep(self._directory())

    def let_go(self) -> None:
        self.folder.unlock()

    def _close_files(self) -> None:
        self.folder.close()


def _made(path: Path) -> Folder:
    with disk_errors("make the folder", path):
        path.mkdir(parents=True, exist_ok=True)
    return Folder(path)


def _take(folder: Folder, resume: bool) -> bool:
    """Lock a folder that a storage may write to, and return whether it has a manifest."""
    folder.lock(exclusive=True, wait=False, check=lambda: _live_manifest(folder, resume))
    manifest = _live_manifest(folder, resume)  # again, now that no machine can change it
    if manifest and manifest.content and not resume:
        raise DiskError(
            f"{folder.path} isn't empty: it holds a storage. Go on with that by "
            "LazyMemmapStorage(..., resume=True), or choose another scratch_dir."
        )
    return manifest is not None


def _live_manifest(folder: Folder, resume: bool) -> Manifest | None:
    """The manifest of a live folder, or None for an empty one. Any other is refused."""
    if not folder.names():
        return None
    try:
        manifest = folder.read_manifest()
    except DiskError as error:
        if resume:
            raise
        raise DiskError(f"{folder.path} isn't empty. Choose a new or empty scratch_dir.") from error
    if manifest.kind != LIVE:
        raise DiskError(
            f"{folder.path} is a checkpoint, which a storage must not write to. Open it with "
            "rlstore.load(path), and choose another scratch_dir."
        )
    return manifest


def _publish(folder: Folder, manifest: Manifest) -> None:
    with disk_errors("write to", folder.path):
        folder.write_manifest(manifest, sync=False)


def _received(path: Path, handles: tuple[Handle, Handle]) -> Memory:
    memory = LiveFolder(Folder(path, handles))
    memory.is_shared = memory._is_handed_on = True
    return memory

"""Memory in a folder that outlives the process: a manifest, and a mapped file for each array."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlstore.columns.mapped import MappedMemory
from rlstore.columns.memory import Memory, Shape
from rlstore.disk.folder import Folder, disk_errors
from rlstore.disk.manifest import LIVE, Manifest, Record
from rlstore.errors import DiskError
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.system.files import Handle, fill_holes, reserve
from rlstore.system.pages import map_array


class LiveFolder(MappedMemory):
    """It survives the death of its process. Only a checkpoint is synced against power loss."""

    durable = True

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.folder = folder
        self._opened()

    @classmethod
    def open(cls, path: Path, resume: bool) -> "LiveFolder":
        with disk_errors("make the folder", path):
            path.mkdir(parents=True, exist_ok=True)
        memory = cls(Folder(path))
        try:
            memory.folder.lock(exclusive=True, wait=False, check=lambda: memory._check_ours(resume))
            if manifest := memory._check_ours(resume):  # again, now that no machine can change it
                memory._check_unused(manifest, resume)
                memory.refresh()
            else:
                memory._publish()
        except BaseException:
            memory.close()
            raise
        return memory

    def _check_ours(self, resume: bool) -> Manifest | None:
        """The manifest of a live folder, or None for an empty one. Any other is refused."""
        path = self.folder.path
        if not self.folder.names():
            return None
        try:
            manifest = self.folder.read_manifest()
        except DiskError as error:
            if resume:
                raise
            raise DiskError(f"{path} isn't empty. Choose a new or empty scratch_dir.") from error
        if manifest.kind != LIVE:
            raise DiskError(
                f"{path} is a checkpoint, which a storage must not write to. Open it with "
                "rlstore.load(path), and choose another scratch_dir."
            )
        return manifest

    def _check_unused(self, manifest: Manifest, resume: bool) -> None:
        if manifest.content and not resume:
            raise DiskError(
                f"{self.folder.path} isn't empty: it holds a storage. Go on with that by "
                "LazyMemmapStorage(..., resume=True), or choose another scratch_dir."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        self._before_sending()
        return _received, (self.folder.path, self.folder.send())

    def check_room(self, nbytes: int) -> None:
        self.folder.check_free(nbytes)

    def refresh(self) -> None:
        manifest = self.folder.read_manifest()
        self._adopt(manifest.arrays, manifest.content or None)

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        record = Record(next(self.folder.numbers()), numpy_dtype(dtype), shape)
        self.check_room(record.nbytes)
        with disk_errors(f"reserve {record.nbytes:,} bytes in", self.folder.path):
            file, header = self.folder.create_array(record)
            with file:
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
        with disk_errors("write to", self.folder.path):
            manifest = Manifest(LIVE, self.document or {}, self._directory())
            self.folder.write_manifest(manifest, sync=False)

    def _sweep(self) -> None:
        self._forget()
        self.folder.sweep(self._directory())

    def let_go(self) -> None:
        self.folder.unlock()

    def _close_files(self) -> None:
        self.folder.close()


def _received(path: Path, handles: tuple[Handle, Handle]) -> Memory:
    memory = LiveFolder(Folder(path, handles))
    memory.is_shared = True
    return memory

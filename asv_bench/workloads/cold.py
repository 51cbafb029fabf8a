"""Atari steps in a memmap whose files aren't in the page cache. TMPDIR must be on a disk."""

import os
from pathlib import Path
from typing import Any

import rlstore
from asv_bench.workloads import frames
from asv_bench.workloads.disk import Scratch


class Cold:
    """A full buffer in a live folder. `evict` leaves it as it would be after a restart."""

    def __init__(self, layout: str, size: int) -> None:
        if not hasattr(os, "posix_fadvise"):
            raise NotImplementedError("this system can't drop a file from the page cache")
        self.layout, self.size = layout, size
        self.folder, self.saved = Scratch(), Scratch()
        self.buffer = self._open()
        for _ in range(size // frames.EPISODE):
            self.buffer.extend(frames.episode())

    def _open(self) -> Any:
        storage = rlstore.LazyMemmapStorage(
            self.size, scratch_dir=self.folder, resume=True, **frames.LAYOUTS[self.layout]
        )
        return rlstore.ReplayBuffer(storage=storage)

    def files(self) -> list[Path]:
        return sorted(Path(self.folder).glob("*.npy"))

    def evict(self) -> None:
        self.buffer.close()  # pages that are mapped would stay
        self.buffer = self._open()
        for path in self.files():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sample(self, batch: int = 32) -> None:
        self.buffer.sample(batch)

    def save(self) -> None:
        self.buffer.save(self.saved)

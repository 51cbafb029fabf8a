"""A memmap whose files aren't in the page cache. TMPDIR must be on a disk."""

import os
from pathlib import Path
from typing import Any

import rlstore
from asv_bench.workloads import control, frames
from asv_bench.workloads.disk import Scratch

WRITES = 256


class Cold:
    """A full buffer in a live folder. `evict` leaves it as it would be after a restart.

    It holds Atari steps in one of `frames.LAYOUTS`, or control steps if `layout` is "control".
    """

    def __init__(self, layout: str, size: int) -> None:
        if not hasattr(os, "posix_fadvise"):
            raise NotImplementedError("this system can't drop a file from the page cache")
        self.layout, self.size = layout, size
        self.folder, self.saved = Scratch(), Scratch()
        self.buffer = self._open()
        steps = control.steps() if layout == "control" else frames.episode()
        for _ in range(size // len(steps)):
            self.buffer.extend(steps)
        self._writes = steps[:WRITES].unbind(0)

    def _open(self) -> Any:
        options = {} if self.layout == "control" else frames.LAYOUTS[self.layout]
        storage = rlstore.LazyMemmapStorage(
            self.size, scratch_dir=self.folder, resume=True, **options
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

    def add(self) -> None:
        for step in self._writes:
            self.buffer.add(step)

    def save(self) -> None:
        self.buffer.save(self.saved)

"""Storages, a sampler and writers that take TorchRL's arguments."""

import os
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from rlstore.arguments import whole
from rlstore.devices import as_device
from rlstore.errors import ArgumentError, DiskError, StateError
from rlstore.samplers import prioritized
from rlstore.storage import presets
from rlstore.storage.base import MAX_SIZE, Storage
from rlstore.torchrl import advice

Device = torch.device | str | int | None

READERS: "weakref.WeakKeyDictionary[Storage, weakref.WeakMethod[Callable[[object], object]]]"
READERS = weakref.WeakKeyDictionary()
"""What reads each storage, under its buffer's lock."""


class _Indexable(Storage):
    """A storage that can be read as its buffer is, but with no transform."""

    ndim = 1
    _samples_to: torch.device | None = None  # the `device` of its buffer, unless that has one

    def __getitem__(self, index: object) -> Any:
        if self not in READERS or (read := READERS[self]()) is None:
            raise StateError("A storage is read through its buffer, and this one has none.")
        return read(index)

    def __getattr__(self, name: str) -> Any:
        way = advice.STORAGE_MEMBERS.get(name, "")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {way}".rstrip())


class ListStorage(_Indexable, presets.ListStorage):
    """An `rlstore.ListStorage` that takes TorchRL's arguments, and can be indexed.

    Args:
        max_size: with None, no item leaves.
        device: where samples go.
        ours: the other arguments of `rlstore.ListStorage`.
    """

    def __init__(self, max_size: int | None = None, *, device: Device = None, **ours: Any) -> None:
        ours.setdefault("keep_batch_dims", True)
        super().__init__(MAX_SIZE if max_size is None else max_size, **ours)
        self._samples_to = None if device is None else as_device(device)


class LazyTensorStorage(_Indexable, presets.LazyTensorStorage):
    """An `rlstore.LazyTensorStorage` that takes TorchRL's arguments, and can be indexed.

    Args:
        ndim: so many leading dimensions of a write count its items. The last of them is time.
        consolidated, shared_init, cleanup_memmap: choose how TorchRL works, and change nothing
            here.
        max_size, device, ours: the arguments of `rlstore.LazyTensorStorage`.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
        **ours: Any,
    ) -> None:
        if device == "auto" and torch.accelerator.is_available():
            raise ArgumentError('device="auto" isn\'t taken. Name the device that the data is on.')
        ours.setdefault("keep_batch_dims", True)
        self.ndim = whole("ndim", ndim)
        super().__init__(max_size, device="cpu" if device in (None, "auto") else device, **ours)  # type: ignore[arg-type]


class LazyMemmapStorage(_Indexable, presets.LazyMemmapStorage):
    """An `rlstore.LazyMemmapStorage` that takes TorchRL's arguments, and can be indexed.

    Args:
        ndim, shared_init: as for `LazyTensorStorage`.
        existsok: replace the storage that `scratch_dir` holds, unless it is in use.
        auto_cleanup: remove the storage's files once it is dropped, or the process ends.
        max_size, scratch_dir, device, ours: the arguments of `rlstore.LazyMemmapStorage`.
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: Device = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
        **ours: Any,
    ) -> None:
        ours.setdefault("keep_batch_dims", True)
        ours["device"] = "cpu" if device in (None, "auto") else device
        self.ndim = whole("ndim", ndim)
        if existsok and scratch_dir is not None and not ours.get("resume"):
            presets.LazyMemmapStorage(max_size, **ours).release()  # bad arguments delete nothing
            _clear(Path(scratch_dir))
        super().__init__(max_size, scratch_dir=scratch_dir, **ours)
        if auto_cleanup and self.scratch_dir is not None:
            weakref.finalize(self, _remove, self.memory.close, self.scratch_dir, os.getpid())


def make_indexable(storage: Storage, ndim: int) -> None:
    """Give the storage of a copied buffer, which is one of the root's, this module's class."""
    for kind in ListStorage, LazyTensorStorage, LazyMemmapStorage:
        if type(storage) in kind.__bases__:
            storage.__class__ = kind
            vars(storage)["ndim"] = ndim


def _clear(path: Path) -> None:
    """Delete the files of the storage in `path`. A checkpoint, or one in use, is refused."""
    from rlstore.disk.folder import LOCK_FILE
    from rlstore.disk.manifest import NAME
    from rlstore.memory.live import LiveFolder

    if (path / NAME).exists():
        with closing(LiveFolder.open(path, resume=True)) as memory:
            memory.folder.remove(NAME)
            memory.folder.sweep({})
            with suppress(FileNotFoundError):
                memory.folder.remove(LOCK_FILE)


def _remove(close: Callable[[], None], path: str, process: int) -> None:
    if process == os.getpid():
        close()
        with suppress(OSError, DiskError):  # a folder that has other files stays
            _clear(Path(path))
            os.rmdir(path)


class PrioritizedSampler(prioritized.PrioritizedSampler):
    """An `rlstore.PrioritizedSampler`, with its arguments in TorchRL's order.

    Priorities are float64, and are kept where the storage is, whatever `dtype` and `device` say.
    """

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str | float = "max",
        max_priority_within_buffer: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__(max_capacity, alpha, beta, eps, reduction, max_priority_within_buffer)


class RoundRobinWriter:
    """A writer under which the oldest items leave first, as they do by default.

    Args:
        compilable: changes nothing.
        track_generations: a sample also has its `"index_generation"`.
    """

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        self.tracks_generations = track_generations


TensorDictRoundRobinWriter = RoundRobinWriter


class TensorDictMaxValueWriter:
    """A writer that keeps the items with the highest `rank_key` entry: `eviction="lowest"`.

    That entry must have one value for each item, so `reduction` has nothing to reduce. `compilable`
    changes nothing either.
    """

    def __init__(
        self,
        rank_key: str | tuple[str, ...] | None = None,
        reduction: str = "sum",
        compilable: bool = False,
    ) -> None:
        self.rank_key = ("next", "reward") if rank_key is None else rank_key

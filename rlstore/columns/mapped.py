"""What the memories over mapped files have in common."""

import math
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from rlstore.columns.memory import Memory, Shape
from rlstore.disk.folder import write_all
from rlstore.errors import StateError
from rlstore.schema.arrays import Array

_OPEN: "weakref.WeakSet[MappedMemory]" = weakref.WeakSet()


class MappedMemory(Memory, ABC):
    """Arrays that are views of files. Each has a place: a record that says where it lies."""

    is_mapped = True

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[int, tuple[Any, np.ndarray]] = {}  # by the id of the array

    def shared(self) -> Memory:
        with self.change():
            self.is_shared = self.durable = True
        return self

    def close(self) -> None:
        super().close()
        self._places = {}
        self._close_files()

    def _opened(self) -> None:
        """Call this once there are files to close."""
        _OPEN.add(self)

    def _placed(self, place: Any, array: np.ndarray) -> np.ndarray:
        self._places[id(array)] = place, array
        return array

    def _directory(self) -> dict[str, Any]:
        """The place of each block."""
        return {name: self._places[id(array)][0] for name, array in self.blocks.items()}

    def _adopt(self, directory: dict[str, Any], document: dict[str, Any] | None) -> None:
        """Take over what another process published, mapping only what is new."""
        known = dict(self._places.values())
        arrays = {n: known[p] if p in known else self._map(p) for n, p in directory.items()}
        self._places |= {id(array): (directory[name], array) for name, array in arrays.items()}
        self.blocks, self.document = arrays, document
        if not self._changing:
            self._forget()

    def _forget(self) -> list[np.ndarray]:
        """Drop and return the arrays that are no longer blocks."""
        used = set(map(id, self.blocks.values()))
        return [self._places.pop(key)[1] for key in list(self._places) if key not in used]

    @abstractmethod
    def _map(self, place: Any) -> np.ndarray: ...

    @abstractmethod
    def _close_files(self) -> None: ...

    def _send(self, descriptor: int) -> Any:
        """A handle on which the receiving process calls `detach` to get `descriptor`."""
        if not self.is_shared:
            raise StateError("Only the storage of a ReplayBuffer(shared=True) can be sent.")
        return DupFd(descriptor)


def map_array(descriptor: int, offset: int, shape: Shape, dtype: np.dtype) -> Array:
    """The array that lies at `offset` in a file."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.zeros(shape, dtype)
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(descriptor, offset - start + nbytes, offset=start)
    # Samples are scattered, so reading ahead would only push useful pages out of memory.
    mapping.madvise(mmap.MADV_RANDOM)
    return np.ndarray(shape, dtype, mapping, offset - start)


def write_zeros(descriptor: int, offset: int, nbytes: int) -> None:
    zeros = memoryview(bytes(min(nbytes, 1 << 20)))
    with open(descriptor, "r+b", buffering=0, closefd=False) as file:
        file.seek(offset)
        for done in range(0, nbytes, len(zeros)):
            write_all(file, zeros[: nbytes - done])


def _after_fork() -> None:
    """A child must not keep the parent's folder locked, or its temporary file alive."""
    for memory in list(_OPEN):
        if not memory.is_shared:
            memory.close()


os.register_at_fork(after_in_child=_after_fork)

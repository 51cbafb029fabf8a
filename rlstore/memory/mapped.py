"""What the memories over mapped files have in common."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np

from rlstore.disk.streams import Json
from rlstore.errors import StateError
from rlstore.memory.base import Memory, claim_ram
from rlstore.schema.arrays import Array
from rlstore.system.limits import is_in_ram, memory_limit
from rlstore.system.pages import read_ahead

_LARGE_WRITE = 1 << 18
_OPEN: "weakref.WeakSet[MappedMemory]" = weakref.WeakSet()


Place = TypeVar("Place", bound=Hashable)


class MappedMemory(Memory, ABC, Generic[Place]):
    """Memory whose blocks are views of files. A block's `Place` says where in them it lies."""

    is_mapped = True
    in_ram = False

    def __init__(self) -> None:
        super().__init__()
        self._is_handed_on = False  # whether another process may have these files open
        self._places: dict[int, tuple[Place, np.ndarray]] = {}  # by the id of the array

    def shared(self) -> Memory:
        """This memory, from now on with every change published to other processes."""

        def share() -> None:
            self.is_shared = self.durable = True

        self.change(share)
        return self

    def write(self, array: Array, start: int, values: Array) -> None:
        if values.nbytes < _LARGE_WRITE or self.in_ram:
            array[start : start + len(values)] = values  # type: ignore[assignment]
        else:
            self._write_large(array, start, values)  # type: ignore[arg-type]

    def _write_large(self, array: np.ndarray, start: int, values: np.ndarray) -> None:
        # A page that is on disk is read before it is written through the mapping.
        try:
            read_ahead(array, True)
            array[start : start + len(values)] = values
        finally:
            read_ahead(array, False)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        arrays = list(self.blocks.values())
        try:
            for array in arrays:
                read_ahead(array, True)
            yield
        finally:
            for array in arrays:
                read_ahead(array, False)

    def close(self) -> None:
        super().close()
        self._places = {}
        self._close_files()

    def _opened(self) -> None:
        """Call this once there are files to close."""
        _OPEN.add(self)

    def _placed(self, place: Place, array: np.ndarray) -> np.ndarray:
        self._places[id(array)] = place, array
        return array

    def _directory(self) -> dict[str, Place]:
        """The place of each block."""
        return {name: self._places[id(array)][0] for name, array in self.blocks.items()}

    def _adopt(self, directory: dict[str, Place], document: Json | None) -> None:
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
    def _map(self, place: Place) -> np.ndarray: ...

    @abstractmethod
    def _close_files(self) -> None: ...

    def _before_sending(self) -> None:
        if not self.is_shared:
            raise StateError("Only the storage of a ReplayBuffer(shared=True) can be sent.")
        self._is_handed_on = True


def claim_file(descriptor: int, nbytes: int) -> None:
    """Refuse to reserve more than the memory limit allows for a file that is really in RAM."""
    if memory_limit() < math.inf and is_in_ram(descriptor):
        claim_ram(nbytes)


def _before_fork() -> None:
    for memory in list(_OPEN):
        memory._is_handed_on |= memory.is_shared


def _after_fork() -> None:
    """A child must not keep the parent's folder locked, or its temporary file alive."""
    for memory in list(_OPEN):
        if not memory.is_shared:
            memory.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

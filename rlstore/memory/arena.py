"""Memory in one nameless file, which the system removes when its last user ends."""

import json
import math
import mmap
import os
import struct
import tempfile
import weakref

import numpy as np
import torch

from rlstore.disk.folder import check_free, disk_errors
from rlstore.disk.manifest import MAX_BYTES
from rlstore.disk.streams import raw
from rlstore.errors import DiskError
from rlstore.memory.base import Memory, Shape
from rlstore.memory.mapped import MappedMemory, claim_file
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.system.files import (
    Handle,
    free_bytes,
    has_files_in_ram,
    nameless_file,
    reserve,
    send,
    write_at,
    write_zeros,
)
from rlstore.system.pages import discard, map_array

# When shared, the file starts with a pointer to one of two places for a JSON directory.
_POINTER = struct.Struct("<qq")
_PAGE = mmap.ALLOCATIONGRANULARITY
_FIRST_BLOCK = _PAGE + 2 * MAX_BYTES

_Place = tuple[int, Shape, str]  # offset, shape, dtype


class Arena(MappedMemory[_Place]):
    """Memory in one nameless file, on the disk of the temporary folder or else in RAM.

    One descriptor reaches every block, so processes can share blocks that don't exist yet.
    """

    def __init__(self, on_disk: bool, descriptor: int | None = None) -> None:
        super().__init__()
        self._on_disk = on_disk
        self.in_ram = not on_disk and has_files_in_ram()
        self._where = tempfile.gettempdir() if on_disk else "shared memory"
        with disk_errors("make a file in", self._where):
            self._descriptor = nameless_file(on_disk) if descriptor is None else descriptor
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._opened()

    def __reduce__(self) -> tuple[object, ...]:
        self._before_sending()
        return _received, (self._on_disk, send(self._descriptor))

    def check_room(self, nbytes: int) -> None:
        if self._on_disk:
            check_free(free_bytes(self._descriptor), nbytes, self._where)
        else:
            super().check_room(nbytes)

    def _write_large(self, array: np.ndarray, start: int, values: np.ndarray) -> None:
        # Writing to a file's clean page through the mapping costs a fault, and a read if the page
        # isn't in memory. A large write is cheaper as one call.
        plain = values.dtype == array.dtype and values.flags.c_contiguous
        if not (plain and self._on_disk):
            return super()._write_large(array, start, values)
        offset = self._places[id(array)][0][0] + start * array.strides[0]
        write_at(self._descriptor, raw(values), offset)

    def refresh(self) -> None:
        if self.is_shared and (pointer := self._pointer()):
            directory, document = json.loads(os.pread(self._descriptor, pointer[1], pointer[0]))
            places = {
                name: (at, tuple(shape), kind) for name, (at, shape, kind) in directory.items()
            }
            self._adopt(places, document)

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        self.check_room(nbytes)
        if not self.in_ram:
            claim_file(self._descriptor, nbytes)
        with disk_errors(f"reserve {nbytes:,} bytes in", self._where):
            offset, end = self._gap(nbytes), os.fstat(self._descriptor).st_size
            place = (offset, shape, numpy_dtype(dtype).str)
            if offset + nbytes > end and self.in_ram:
                os.ftruncate(self._descriptor, offset + nbytes)
            elif offset + nbytes > end:
                reserve(self._descriptor, max(offset, end), offset + nbytes - max(offset, end))
            array = self._placed(place, self._map(place))
            if offset < end and nbytes:  # reused space may have what a killed process left there
                if not discard(array):
                    write_zeros(self._descriptor, offset, min(nbytes, end - offset))
                if not self.in_ram:
                    reserve(self._descriptor, offset, nbytes)
        return array

    def _gap(self, nbytes: int) -> int:
        """The first offset with `nbytes` free after it."""
        offset = _FIRST_BLOCK
        for start, size in sorted((place[0], a.nbytes) for place, a in self._places.values()):
            if size and start - offset >= nbytes:
                break
            offset = max(offset, start + -(-size // _PAGE) * _PAGE)
        return offset

    def _map(self, place: _Place) -> np.ndarray:
        return map_array(self._descriptor, place[0], place[1], np.dtype(place[2]))

    def _pointer(self) -> tuple[int, int] | None:
        data = os.pread(self._descriptor, _POINTER.size, 0)
        return _POINTER.unpack(data) if any(data) else None

    def _publish(self) -> None:
        if not self.is_shared:
            return
        data = json.dumps([self._directory(), self.document]).encode()
        offset = _PAGE + MAX_BYTES if (self._pointer() or (0, 0))[0] == _PAGE else _PAGE
        with disk_errors("write to", self._where):
            if len(data) > MAX_BYTES:
                raise DiskError(f"There is no room for the list of entries in {self._where}.")
            write_at(self._descriptor, memoryview(data), offset)
            write_at(self._descriptor, memoryview(_POINTER.pack(offset, len(data))), 0)

    def _sweep(self) -> None:
        for array in self._forget():
            discard(array)

    def _close_files(self) -> None:
        self._close()


def _received(on_disk: bool, handle: Handle) -> Memory:
    arena = Arena(on_disk, handle.detach())
    arena.is_shared = arena.durable = True
    return arena

"""Passes workspaces from a worker to its parent through one nameless file in shared memory."""

import mmap
import os
from typing import Any

import numpy as np

from rlstore.disk.folder import disk_errors
from rlstore.schema.arrays import to_numpy, to_tensor
from rlstore.workspace.core import Workspace

_ALIGNMENT = 64


def write(descriptor: int, workspace: Workspace) -> Any:
    """Overwrite the file, which grows as needed. Return the small note that `Reader` takes."""
    meta, tensors = workspace._state()
    places, offset = {}, 0
    with disk_errors("write a batch to", "shared memory"):
        for name, tensor in tensors.items():
            array = to_numpy(tensor)
            places[name] = offset, array.shape, array.dtype.str, tensor.dtype
            rest = array.reshape(-1).view(np.uint8)
            while len(rest):
                written = os.pwrite(descriptor, rest.data, offset)
                rest, offset = rest[written:], offset + written
            offset += -offset % _ALIGNMENT
    return meta, places


class Reader:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: Any = b""

    def view(self, note: Any) -> Workspace:
        """The workspace in the file. Copy it before the worker writes another."""
        meta, places = note
        if (size := os.fstat(self.descriptor).st_size) > len(self._mapping):
            self._mapping = mmap.mmap(self.descriptor, size)
        tensors = {}
        for name, (offset, shape, kind, dtype) in places.items():
            array = np.ndarray(shape, kind, self._mapping, offset) if all(shape) else None
            tensors[name] = to_tensor(np.empty(shape, kind) if array is None else array, dtype)
        return Workspace._from_state(meta, tensors)

    def close(self) -> None:
        self._mapping = b""
        os.close(self.descriptor)

"""Passes workspaces from a worker to its parent through one nameless file in shared memory."""

import mmap
import os
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlstore.collect.tracks import dense_variable, workspace_of
from rlstore.disk.folder import disk_errors
from rlstore.disk.streams import raw
from rlstore.errors import EntryError
from rlstore.schema.arrays import to_numpy, to_tensor
from rlstore.schema.keys import Key, listed
from rlstore.schema.recycling import Recycler
from rlstore.system.files import write_at
from rlstore.workspace.core import Workspace
from rlstore.workspace.dense import Dense
from rlstore.workspace.variable import Variable

_ALIGNMENT = 64

Place = tuple[int, tuple[int, ...], str, torch.dtype]
"""An offset in the file, a shape, and the dtype in NumPy and in torch."""


class Note(NamedTuple):
    """What is in the file. Variables that aren't dense are there as a workspace's saved state."""

    keys: list[Key]
    dense: dict[Key, Place]
    meta: dict[str, object]
    others: dict[str, Place]


def write(descriptor: int, workspace: Workspace) -> Note:
    """Overwrite the file, which grows as needed."""
    end = 0

    def put(tensor: Tensor) -> Place:
        nonlocal end
        array, start = to_numpy(tensor.contiguous()), end
        write_at(descriptor, raw(array), start)
        end += array.nbytes
        end += -end % _ALIGNMENT
        return start, array.shape, array.dtype.str, tensor.dtype

    variables = workspace._variables.by_key
    with disk_errors("write a batch to", "shared memory"):
        dense = {key: put(each.entry()) for key, each in variables.items() if type(each) is Dense}
        others = workspace_of({key: each for key, each in variables.items() if key not in dense})
        meta, tensors = others._state()
        return Note(list(variables), dense, meta, {name: put(x) for name, x in tensors.items()})


class SharedFile:
    """The parent's end of a worker's file. It gives views: copy them before the next write."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: bytes | mmap.mmap = b""

    def array(self, place: Place) -> np.ndarray:
        offset, shape, kind, _ = place
        if not all(shape):
            return np.empty(shape, kind)
        try:
            return np.ndarray(shape, kind, self._mapping, offset)
        except (TypeError, ValueError):  # the file has grown
            self._mapping = mmap.mmap(self.descriptor, 0)
            return np.ndarray(shape, kind, self._mapping, offset)

    def workspace(self, note: Note, without: Container[Key]) -> Workspace:
        def tensor(place: Place) -> Tensor:
            return to_tensor(self.array(place), place[3])

        others = Workspace._from_state(note.meta, {n: tensor(p) for n, p in note.others.items()})
        dense = {k: dense_variable(tensor(p)) for k, p in note.dense.items() if k not in without}
        return workspace_of(others._variables.by_key | dense)

    def close(self) -> None:
        self._mapping = b""
        os.close(self.descriptor)


def read(batches: Sequence[tuple[SharedFile, Note]], memory: Recycler) -> Workspace:
    """A copy of the workers' batches, side by side."""
    first = batches[0][1]
    for _, note in batches[1:]:
        if odd := set(first.keys).symmetric_difference(note.keys):
            raise EntryError(
                f"Some workers' batches have {listed(sorted(odd))}, and others don't.\n"
                "Have the policy write the same keys, and the factory make the same spaces, in all."
            )
    joined: dict[Key, Variable] = {}
    for key, (_, shape, kind, dtype) in first.dense.items():
        places = [(file, note.dense[key]) for file, note in batches if key in note.dense]
        alike = all(place[1][2:] == shape[2:] and place[3] is dtype for _, place in places)
        if alike and len(places) == len(batches):
            width = sum(place[1][1] for _, place in places)
            out = memory.empty(key, (shape[0], width, *shape[2:]), np.dtype(kind))
            np.concatenate([file.array(place) for file, place in places], 1, out)
            joined[key] = dense_variable(to_tensor(out, dtype))
    if len(joined) < len(first.keys):
        rest = Workspace.cat_batch([file.workspace(note, joined) for file, note in batches])
        joined |= rest._variables.by_key
    return workspace_of({key: joined[key] for key in first.keys})

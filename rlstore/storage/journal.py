"""Makes an assignment or an update whole or absent in memory that outlives its writer.

The new rows go to the array "journal" first. While its first 8 bytes, their number, aren't zero,
whoever opens the memory writes them to their slots again. If the rows have only some of the parts
that can be assigned, that number is negative, and a flag for each such part follows the header.
"""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch

from rlstore.memory.base import Memory
from rlstore.schema.arrays import numpy_dtype
from rlstore.schema.parts import Part, Payload, Rows, sizes_of

NAME = "journal"
_ALIGN = 16


def reserve(memory: Memory, given: np.ndarray, slots: np.ndarray, payload: Payload) -> None:
    """Make the journal large enough for `record`."""
    needed = _ALIGN + sum(_padded(array.nbytes) for array in _arrays(given, slots, payload))
    if NAME not in memory.blocks or len(memory.blocks[NAME]) < needed:
        memory.create(NAME, (2 * needed,), torch.uint8)


def record(memory: Memory, given: np.ndarray, slots: np.ndarray, payload: Payload) -> None:
    """Note new rows for `slots`. The mask `given` says which of the assignable parts they have."""
    journal, offset = memory.blocks[NAME], _ALIGN
    for array in _arrays(given, slots, payload):
        np.ndarray(array.shape, array.dtype, journal, offset)[...] = array
        offset += _padded(array.nbytes)
    _count(journal)[0] = len(slots) if given.all() else -len(slots)


def _arrays(given: np.ndarray, slots: np.ndarray, payload: Payload) -> list[np.ndarray]:
    arrays = [slots] if given.all() else [given, slots]
    for part in payload:
        arrays += [part.extents, part.values] if isinstance(part, Rows) else [part]  # type: ignore[list-item]
    return arrays


def clear(memory: Memory) -> None:
    if NAME in memory.blocks:
        _count(memory.blocks[NAME])[0] = 0


def pending(
    journal: np.ndarray | None, parts: Sequence[Part]
) -> tuple[np.ndarray, np.ndarray, Payload] | None:
    """The arguments of a `record` whose rows may not all have been written."""
    count = 0 if journal is None else _count(journal)[0]
    if journal is None or not count:
        return None
    offset = _ALIGN

    def read(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
        nonlocal offset
        array = np.ndarray(shape, numpy_dtype(dtype), journal, offset)
        offset += _padded(math.prod(shape) * dtype.itemsize)
        return array

    given = np.ones(len(parts), bool) if count > 0 else read((len(parts),), torch.bool)
    slots = read((count := abs(count),), torch.int64)
    payload: Payload = []
    for part in compress(parts, given):
        if not part.rank:
            payload.append(read((count, *part.shape), part.dtype))
            continue
        extents = read((count, part.rank), torch.int64)
        if (extents < 0).any():
            raise ValueError("the journal has a negative size")
        payload.append(Rows(read((int(sizes_of(extents).sum()), *part.shape), part.dtype), extents))
    return given, slots, payload


def _count(journal: np.ndarray) -> memoryview:
    return journal[:8].view(np.int64).data


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGN) * _ALIGN

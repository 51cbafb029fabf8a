"""Gathers and scatters of whole rows, for NumPy arrays and for tensors on any device."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a small host array to `device`, without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_rows(array: Any, index: Any) -> Any:
    """`array[index]`, as fresh memory."""
    if isinstance(array, Tensor):
        return _bits(array).index_select(0, index).view(array.dtype)
    return array.take(index, 0)


def put_rows(array: Any, index: Any, rows: Any) -> None:
    """`array[index] = rows`, for distinct positions."""
    if isinstance(array, Tensor):
        _bits(array).index_copy_(0, index, _bits(rows))
    else:
        array[index] = rows


def take_spans(pool: Any, starts: np.ndarray, sizes: np.ndarray) -> Any:
    """The rows of `sizes` units at `starts`, end to end. Addresses wrap around the pool."""
    total = int(np.add.reduce(sizes))
    if isinstance(pool, Tensor):
        shifts, counts = upload(np.stack([starts - sizes.cumsum() + sizes, sizes]), pool.device)
        index = shifts.repeat_interleave(counts, output_size=total)
        index += torch.arange(total, device=pool.device)
        return take_rows(pool, index % len(pool))
    out = np.empty((total, *pool.shape[1:]), pool.dtype)
    if out.size:
        width = math.prod(pool.shape[1:]) * pool.itemsize
        starts, sizes = np.ascontiguousarray(starts), np.ascontiguousarray(sizes)
        _gather().copy_spans(_bytes(pool), starts, sizes, width, _bytes(out))
    return out


def take_runs(array: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """`take_rows` for a contiguous array, which is faster where slots follow each other."""
    out = np.empty((len(slots), *array.shape[1:]), array.dtype)
    if out.size:
        _gather().copy_runs(_bytes(array), slots, out.nbytes // len(out), _bytes(out))
    return out


@cache
def _gather() -> Any:
    from rlstore.kernels import gather

    return gather


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array, np.uint8)


def _bits(tensor: Tensor) -> Tensor:
    """Torch has no indexing kernels for some dtypes, such as uint16."""
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))

"""Gathers and scatters of whole rows, for NumPy arrays and for tensors on any device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore import kernels

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEXED = {*_BITS.values(), torch.bool, torch.uint8}
_INDEXED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_STAGED = 1 << 16  # bytes up to which CUDA copies from ordinary memory without waiting


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host array to `device`, without waiting for the device."""
    # A copy, since the card would read an array in pinned memory after the caller has changed it.
    tensor = torch.from_numpy(np.array(array, order="C"))
    if device.type != "cuda":
        return tensor.to(device)
    if array.nbytes > _STAGED:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def take_rows(array: Any, index: Any) -> Any:
    """`array[index]`, as fresh memory."""
    if not isinstance(array, Tensor):
        return array.take(index, 0)
    if array.dtype in _INDEXED:
        return array.index_select(0, index)
    return _bits(array).index_select(0, index).view(array.dtype)


def put_rows(array: Any, index: Any, rows: Any) -> None:
    """`array[index] = rows`, for distinct positions."""
    if isinstance(array, Tensor):
        _bits(array).index_copy_(0, index, _bits(rows))
    else:
        array[index] = rows


def take_spans(pool: Any, starts: np.ndarray, sizes: np.ndarray) -> Any:
    """The rows of `sizes` units at `starts`, end to end. Addresses wrap around the pool."""
    if isinstance(pool, Tensor):
        return take_rows(pool, _span_index(starts % len(pool), sizes, pool))
    out = np.empty((np.add.reduce(sizes), *pool.shape[1:]), pool.dtype)
    if out.size:
        starts, sizes = np.ascontiguousarray(starts), np.ascontiguousarray(sizes)
        kernels.gather.copy_spans(_bytes(pool), starts, sizes, out.nbytes // len(out), _bytes(out))
    return out


def _span_index(starts: np.ndarray, sizes: np.ndarray, pool: Tensor) -> Tensor:
    """The position of each unit, in few launches: `repeat_interleave` alone costs five."""
    stops = sizes.cumsum()
    bounds, shifts = upload(np.array([stops, starts - stops + sizes]), pool.device).unbind()
    index = torch.arange(int(stops[-1]) if len(stops) else 0, device=pool.device)
    index += shifts.index_select(0, torch.searchsorted(bounds, index, right=True))
    return index % len(pool) if (starts + sizes > len(pool)).any() else index


def run_taker(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """`take_rows` of a contiguous array, which is faster where slots follow each other."""
    shape, dtype = array.shape[1:], array.dtype
    table, width = _bytes(array), math.prod(shape) * array.itemsize

    def take(slots: np.ndarray) -> np.ndarray:
        out = np.empty(len(slots) * width, np.uint8)
        kernels.gather.copy_runs(table, slots, width, out)
        return np.ndarray((len(slots), *shape), dtype, out)

    return take


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array, np.uint8)


def _bits(tensor: Tensor) -> Tensor:
    """Torch has no indexing kernels for some dtypes, such as uint16."""
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))

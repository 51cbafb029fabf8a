"""Gathers and scatters of whole rows, for NumPy arrays and for tensors on any device."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore import kernels

_Same = TypeVar("_Same", np.ndarray, Tensor, np.ndarray | Tensor)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEXED = {*_BITS.values(), torch.bool, torch.uint8}
_INDEXED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_PAGEABLE = 1 << 16  # bytes up to which CUDA copies from ordinary memory without waiting
_MOST_PINNED = 1 << 26  # torch never gives pinned memory back, so a larger copy waits instead
_ALIGN = 16


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host array to `device`, without waiting for the device."""
    return uploads([array], device)[0]


def uploads(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """`upload` for several arrays, in one copy. The results are views of one storage."""
    sent, starts = send(arrays, device)
    typed: dict[np.dtype, Tensor] = {}
    views = []
    for array, start in zip(arrays, starts, strict=True):
        if (flat := typed.get(dtype := array.dtype)) is None:
            flat = typed[dtype] = sent.view(torch_dtype_of(dtype))
        views.append(flat.as_strided(array.shape, _strides(array.shape), start // dtype.itemsize))
    return views


@lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def send(arrays: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, list[int]]:
    """Upload arrays in one copy. Return their bytes, and where each array starts among those."""
    starts, size = [], 0
    for array in arrays:
        starts.append(size)
        size += -(-array.nbytes // _ALIGN) * _ALIGN
    # The card would read an array in pinned memory after the caller has changed it, so copy first.
    staged, host = _staging(size, device)
    for array, start in zip(arrays, starts, strict=True):
        np.ndarray(array.shape, array.dtype, host, start)[...] = array
    return staged.to(device, non_blocking=device.type == "cuda", copy=True), starts


def _staging(nbytes: int, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Host memory from which to copy to `device`, as a tensor and as an array."""
    if device.type == "cuda" and _PAGEABLE < nbytes <= _MOST_PINNED:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return tensor, tensor.numpy()
    array = np.empty(nbytes, np.uint8)
    return torch.from_numpy(array) if nbytes else torch.empty(0, dtype=torch.uint8), array


@cache
def torch_dtype_of(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def take_rows(array: _Same, index: np.ndarray | Tensor) -> _Same:
    """`array[index]`, as fresh memory."""
    if not isinstance(array, Tensor):
        return array.take(index, 0)
    if array.dtype in _INDEXED:
        return array.index_select(0, index)  # type: ignore[arg-type]
    return _bits(array).index_select(0, index).view(array.dtype)  # type: ignore[arg-type]


def put_rows(
    array: np.ndarray | Tensor, index: np.ndarray | Tensor, rows: np.ndarray | Tensor
) -> None:
    """`array[index] = rows`, for distinct positions."""
    if isinstance(array, Tensor):
        _bits(array).index_copy_(0, index, _bits(rows))  # type: ignore[arg-type]
    else:
        array[index] = rows


def take_spans(pool: _Same, starts: np.ndarray, sizes: np.ndarray) -> _Same:
    """The rows of `sizes` units at `starts`, end to end. Addresses wrap around the pool."""
    if isinstance(pool, Tensor):
        return take_rows(pool, _span_index(starts % len(pool), sizes, pool))
    out = np.empty((np.add.reduce(sizes), *pool.shape[1:]), pool.dtype)
    if out.size:
        starts, sizes = np.ascontiguousarray(starts), np.ascontiguousarray(sizes)
        kernels.gather.copy_spans(
            as_bytes(pool), starts, sizes, out.nbytes // len(out), as_bytes(out)
        )
    return out


def _span_index(starts: np.ndarray, sizes: np.ndarray, pool: Tensor) -> Tensor:
    """The position of each unit, in few launches: `repeat_interleave` alone costs five."""
    stops = sizes.cumsum()
    bounds, shifts = upload(np.array([stops, starts - stops + sizes]), pool.device).unbind()
    index = torch.arange(int(stops[-1]) if len(stops) else 0, device=pool.device)
    index += shifts.index_select(0, torch.searchsorted(bounds, index, right=True))
    return index % len(pool) if (starts + sizes > len(pool)).any() else index


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A contiguous array as flat bytes, the one type for which the compiled copies are built."""
    return np.frombuffer(array, np.uint8)


def _bits(tensor: Tensor) -> Tensor:
    """Torch has no indexing kernels for some dtypes, such as uint16."""
    return tensor.view(_BITS.get(tensor.itemsize, tensor.dtype))

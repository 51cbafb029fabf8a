"""Conversion between tensors and NumPy arrays, which are several times cheaper to call."""

from typing import TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError

Array = np.ndarray | Tensor
"""A NumPy array in host memory, or a tensor on a device."""
ArrayT = TypeVar("ArrayT", np.ndarray, Tensor, Array)
"""For a function whose result is the same sort of `Array` as its argument."""

NATIVE: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_TORCH = {native: dtype for dtype, native in NATIVE.items()}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype that holds `dtype` in NumPy. Those it lacks, like bfloat16, are kept as bits."""
    return NATIVE[dtype if dtype in NATIVE else _BITS[dtype.itemsize]]


def torch_dtype(dtype: object) -> torch.dtype:
    """Read a torch or NumPy dtype that a user gave."""
    if isinstance(dtype, torch.dtype):
        if dtype in NATIVE or dtype.is_floating_point:
            return dtype
    elif isinstance(dtype, (np.dtype, type)) and np.dtype(dtype) in _TORCH:
        return _TORCH[np.dtype(dtype)]
    raise ArgumentError(f"Expected a numeric torch or NumPy dtype, but got {dtype!r}.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is an ordinary dense tensor: not sparse, nested or a subclass."""
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def to_numpy(tensor: Tensor) -> np.ndarray:
    """The tensor's values on the host, without a copy where possible."""
    if tensor.dtype in NATIVE:
        return tensor.numpy(force=True)
    return (
        tensor.detach().resolve_conj().resolve_neg().view(_BITS[tensor.itemsize]).numpy(force=True)
    )


def to_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """Undo `to_numpy`, without a copy. A tensor passes through."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def from_user_array(array: np.ndarray) -> Tensor:
    """A tensor with the values of any numeric array. It may share the array's memory."""
    native = array.dtype.newbyteorder("=")
    # NumPy loads `ma` at its first use, which is slow.
    masked = type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)
    if native not in _TORCH or masked:
        what = "a masked array" if native in _TORCH else f"an array of dtype {array.dtype}"
        raise DtypeError(f"is {what}, which no tensor can hold.\nConvert it to a numeric array.")
    flags = array.flags
    clean = flags.c_contiguous and flags.writeable and flags.aligned and array.dtype.isnative
    # NumPy calls an array contiguous whatever the stride of a dimension of size 1.
    if not clean or any(step < 0 or step % array.itemsize for step in array.strides):
        array = np.array(array, native, order="C")
    return torch.from_numpy(array.view(np.dtype(native.name), np.ndarray))

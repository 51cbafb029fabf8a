"""Checks of the time steps and batch indices that a user gives."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ArgumentError, RangeError


def as_time(t: Any, name: str = "t") -> int:
    """Any integer, also a NumPy one or a tensor that holds one."""
    if not isinstance(t, bool) and getattr(t, "dtype", None) is not torch.bool:
        try:
            return operator.index(t)
        except TypeError:
            pass
    raise ArgumentError(f"{name} must be an integer time step, but is {t!r}.")


def refuse_slices(index: Any) -> None:
    if any(isinstance(part, slice) for part in (index if type(index) is tuple else (index,))):
        raise ArgumentError(
            "A workspace is indexed by a key or by one step, not by a slice. Use subtime(), "
            "select_batch() or set_full(), or slice what to_tensordict() returns."
        )


def time_to_write(t: Any, name: str = "t") -> int:
    t = as_time(t, name)
    if t < 0:
        raise RangeError(f"{name} must not be negative, but is {t}. Nothing was written.")
    return t


def time_to_read(t: Any, length: int, owner: str) -> int:
    """A negative t counts from the end."""
    t = as_time(t)
    if not -length <= t < length:
        raise RangeError(f"{owner} has {length} steps, so there is none at t={t}.")
    return t % length


def time_range(start: Any, stop: Any, length: int, owner: str) -> tuple[int, int]:
    """At least one step. As in a slice, `stop` may lie beyond the end."""
    start, stop = as_time(start, "The first step"), as_time(stop, "The end")
    if not 0 <= start < min(stop, length):
        raise RangeError(
            f"{owner} has {length} steps, so there are none from t={start} up to t={stop}. "
            "Give 0 <= from < to, with from inside it."
        )
    return start, min(stop, length)


def as_vector(name: str, given: Any, kinds: str = "iu") -> np.ndarray:
    """A tensor, an array or a list with one dimension, and a dtype of one of NumPy's `kinds`."""
    try:
        array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ArgumentError(f"{name} must be a vector of integers, but is {given!r}.")
    return array


def as_columns(given: Any, batch: int) -> np.ndarray:
    """Batch elements, given as indices (negative from the end), a mask or a slice."""
    if isinstance(given, slice):
        try:
            return np.arange(batch)[given]
        except (TypeError, ValueError):
            raise ArgumentError(
                f"A slice of the batch needs integers and a step other than 0, but is {given!r}."
            ) from None
    array = as_vector("batch_indexes", given, "iub")
    if array.dtype == bool:
        if len(array) != batch:
            raise RangeError(f"The mask has {len(array)} elements, but the batch size is {batch}.")
        return np.flatnonzero(array)
    outside = (array < -batch) | (array >= batch)
    if outside.any():
        raise RangeError(f"The batch size is {batch}, so there is no element {array[outside][0]}.")
    return array.astype(np.int64) % max(batch, 1)

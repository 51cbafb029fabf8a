"""Checks of the time steps and batch indices that a user gives."""

import operator

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ArgumentError, RangeError


def as_time(t: object, name: str = "t") -> int:
    """Any integer, also a NumPy one or a tensor that holds one."""
    is_flag = isinstance(t, bool) or getattr(t, "dtype", None) is torch.bool
    if hasattr(t, "__index__") and not is_flag:
        try:
            return operator.index(t)
        except TypeError:
            pass
    several = " For several steps, use ws[times, :]." if getattr(t, "ndim", 0) == 1 else ""
    raise ArgumentError(f"{name} must be an integer time step, but is {t!r}.{several}")


def is_selection(index: object) -> bool:
    """Whether `ws[index]` selects by time and batch, rather than naming a key or one step."""
    if type(index) is tuple:
        return bool(index) and not any(isinstance(part, str) for part in index)
    if type(index) is list:
        return bool(index) and all(isinstance(part, (int, np.integer)) for part in index)
    if isinstance(index, (Tensor, np.ndarray)):
        return index.ndim == 2 and index.dtype in (torch.bool, bool)
    return isinstance(index, slice) or index is ...


def axes_of(index: object) -> tuple[object, object] | None:
    """The parts of a selection for time and for the batch, if its result keeps both apart.

    An integer drops its dimension, and a mask of both or a pair of vectors merges them.
    """
    parts = list(index) if type(index) is tuple else [index]
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    del parts[gap : gap + 1]
    if len(parts) > 2:
        raise RangeError(
            f"A workspace is indexed by time and batch, but {len(parts)} indices came. "
            "For the dimensions of an element, index its variable: ws[key][...]."
        )
    parts[gap:gap] = [slice(None)] * (2 - len(parts))
    others = [part for part in parts if not isinstance(part, slice)]
    vectors = [p for p in others if isinstance(p, (list, range)) or getattr(p, "ndim", 0) == 1]
    return (parts[0], parts[1]) if len(vectors) == len(others) < 2 else None


def time_to_write(t: object, name: str = "t") -> int:
    t = as_time(t, name)
    if t < 0:
        raise RangeError(f"{name} must not be negative, but is {t}. Nothing was written.")
    return t


def time_to_read(t: object, length: int, owner: str) -> int:
    """The step that `t` names among `length`. A negative t counts from the end."""
    t = as_time(t)
    if not -length <= t < length:
        raise RangeError(f"{owner} has {length} steps, so there is none at t={t}.")
    return t % length


def time_range(start: object, stop: object, length: int, owner: str) -> tuple[int, int]:
    """The bounds of a range of at least one step. As in a slice, `stop` may lie past the end."""
    start, stop = as_time(start, "The first step"), as_time(stop, "The end")
    if not 0 <= start < min(stop, length):
        raise RangeError(
            f"{owner} has {length} steps, so there are none from t={start} up to t={stop}. "
            "Give 0 <= from < to, with from inside it."
        )
    return start, min(stop, length)


def as_vector(name: str, given: object, kinds: str = "iu") -> np.ndarray:
    """A tensor, an array or a list with one dimension, and a dtype of one of NumPy's `kinds`."""
    try:
        array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ArgumentError(f"{name} must be a vector of integers, but is {given!r}.")
    return array


def as_positions(name: str, given: object, size: int, axis: str) -> np.ndarray:
    """Positions in "time" or "batch", from indices (negative from the end), a mask or a slice."""
    if isinstance(given, slice):
        try:
            return np.arange(size)[given]
        except (TypeError, ValueError):
            raise ArgumentError(
                f"A slice of the {axis} needs integers and a step other than 0, but is {given!r}."
            ) from None
    array = as_vector(name, given, "iub")
    if array.dtype == bool:
        if len(array) != size:
            raise RangeError(f"The mask has {len(array)} elements, but the {axis} size is {size}.")
        return np.flatnonzero(array)
    outside = (array < -size) | (array >= size)
    if outside.any():
        raise RangeError(f"The {axis} size is {size}, so there is no element {array[outside][0]}.")
    return array.astype(np.int64) % max(size, 1)

"""Reuses the memory of a batch once nothing refers to it any more.

The kernel takes several times as long to supply fresh pages as it takes to copy into them.
"""

import math

import numpy as np

from rlstore.schema.keys import Key

_LARGE = 1 << 17  # below this, malloc reuses memory by itself


class Recycler:
    """Allocates a batch's arrays, and keeps the last one given back for each key, to use again."""

    def __init__(self) -> None:
        self._spare: dict[Key, np.ndarray] = {}
        self._open = True

    def empty(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if math.prod(shape) * dtype.itemsize < _LARGE:
            return np.empty(shape, dtype)
        array = self._spare.pop(key, None)
        if array is None or array.shape != shape or array.dtype != dtype:
            array = np.empty(shape, dtype)
        return np.asarray(_Lent(self, key, array))

    def take_back(self, key: Key, array: np.ndarray) -> None:
        if self._open:
            self._spare[key] = array

    def close(self) -> None:
        self._open = False
        self._spare.clear()


class _Lent:
    """The base of a lent array, so it lives as long as any view or tensor of that does."""

    def __init__(self, lender: Recycler, key: Key, array: np.ndarray) -> None:
        self._lender, self._key, self._array = lender, key, array
        self.__array_interface__ = array.__array_interface__

    def __del__(self) -> None:
        self._lender.take_back(self._key, self._array)

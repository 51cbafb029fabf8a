"""Entries whose shape never changes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.schema.arrays import NATIVE, Array
from rlstore.schema.cast import EXACT
from rlstore.schema.field import Field, Output, Spec, flat_batch
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf
from rlstore.schema.parts import Part, Payload

_LARGEST = {each: torch.finfo(each).max for each in (torch.float16, torch.float32, torch.float64)}


class DenseField(Field):
    """An entry of one shape, stored as one fixed part."""

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        super().__init__(spec, device)
        self.shape = spec.unit
        self.parts = (Part(self.shape, spec.dtype),)
        self._native = NATIVE.get(spec.dtype)
        self._viewed = self._native is not None and device is None
        self._largest = _LARGEST.get(spec.dtype)
        self._scalars = _safe_scalars(self._native) if not self.shape else {}
        if self._warns and self._scalars:
            self._scalars[float] = (-EXACT, EXACT)

    def allow_rounding(self) -> None:
        super().allow_rounding()
        self._scalars = _safe_scalars(self._native) if not self.shape else {}

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return Spec(key, "dense", leaf.dtype(key), leaf.shapes().pop())

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._expect(leaf, "dense", "ragged")
        shapes = leaf.shapes()
        if shapes != {self.shape}:
            self._check_shapes(shapes)
        values = (
            torch.empty(*leaf.batch, 0, dtype=self.dtype) if leaf.data is None else leaf.dense()
        )
        payload.append(self._array(flat_batch(values, leaf.batch), self.dtype))

    def as_it_is(self, value: Any, batch: tuple[int, ...]) -> Array | None:
        # Values that already fit skip torch, which would cost ten times the write.
        array: Array
        if type(value) is np.ndarray:
            # The write of a single item rounds its floats as it assigns them.
            if value.dtype is not self._native and (batch or not self._rounds(value)):
                return None
            array = value
        elif type(value) is not Tensor:
            span = self._scalars.get(type(value))
            if batch or span is None:
                return None
            return value if span is _ALL or span[0] <= value <= span[1] else None
        elif value.dtype is not self.dtype:
            return None
        elif self._viewed and value.is_cpu:
            try:
                array = value.numpy(force=True)
            except (RuntimeError, TypeError):  # it is sparse or nested
                return None
        elif value.layout is torch.strided and not (value.is_nested or value.is_meta):
            array = self._array(value, self.dtype)
        else:
            return None
        if not batch:
            return array if array.shape == self.shape else None
        if array.shape != batch + self.shape:
            return None
        return array if len(batch) < 2 else array.reshape(math.prod(batch), *self.shape)

    def _rounds(self, value: np.ndarray) -> bool:
        """Whether `value` has floats that stay finite in this field's float type."""
        if not (self._largest and value.dtype.char in "efd" and value.size):
            return False
        return float(np.abs(value).max()) <= self._largest

    def decode(self, parts: Iterator[Any], batch: torch.Size, output: Output) -> Tensor:
        values = next(parts)
        if len(batch) != 1:
            values = values.reshape((*batch, *self.shape))
        if self._viewed and type(output) is Output:  # two calls fewer
            return torch.from_numpy(values)
        return output.tensor(values, self.dtype)


_ALL = (-math.inf, math.inf)


def _safe_scalars(dtype: np.dtype | None) -> dict[type, tuple[float, float]]:
    """For each common scalar type, the values that `dtype` is sure to hold."""
    if dtype is None:
        return {}
    spans: dict[type, tuple[float, float]] = {bool: _ALL, np.bool_: _ALL}
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        largest, exact = float(limits.max), 2 ** (limits.nmant + 1)
        spans[float] = spans[np.float64] = (-largest, largest)
        spans[int] = (-exact, exact)
    elif dtype.kind in "iu":
        spans[int] = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {**spans, dtype.type: _ALL}

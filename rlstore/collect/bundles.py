"""Bundles: the values that one entry has in all the environments, at one step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import DtypeError, Error, RangeError, ShapeError
from rlstore.ragged.layout import Packed, unpack_rows
from rlstore.schema.arrays import NATIVE, from_user_array, to_numpy
from rlstore.schema.cast import exact_cast
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, show
from rlstore.schema.leaves import as_leaf

Bundle = np.ndarray | list[Any]
"""An array `[B, ...]` for a dense entry. Otherwise a list of B ragged rows, or of B strings."""

Limits = tuple[int | np.ndarray, int | np.ndarray]
"""The least and the greatest value of a discrete space, for all its elements or for each."""


class SpaceLeaf:
    """Holds the values of one leaf of a Gymnasium space to its spec, and bundles them.

    A ragged row has its varying dimension first, wherever the spec has it.
    """

    def __init__(self, spec: Spec, limits: Limits | None = None) -> None:
        self.spec, self.key, self.limits = spec, spec.key, limits
        self._unit, self._native, self._dense = spec.unit, NATIVE[spec.dtype], spec.kind == "dense"

    def array(self, value: Any, count: int | None) -> np.ndarray:
        """`count` values (or any number) as one array of this dtype. It may be `value` itself."""
        if type(value) is not np.ndarray:
            try:
                value = to_numpy(value) if isinstance(value, Tensor) else np.array(value)
            except ValueError:
                raise ShapeError(
                    f"{show(self.key)} has values of several shapes, but its space gives them all "
                    f"the shape {self._unit}.\nUse a Sequence space for a size that varies."
                ) from None
        shape = value.shape
        if not shape or shape[1:] != self._unit or count not in (None, shape[0]):
            if shape[:1] == (0,) and not count:
                return np.empty((0, *self._unit), self._native)
            expected = str(("n" if count is None else count, *self._unit)).replace("'", "")
            raise ShapeError(
                f"{show(self.key)} has shape {shape}, but its space calls for {expected}.\n"
                "Correct the value or the space."
            )
        if value.dtype == self._native:
            return value
        try:
            return self._cast(from_user_array(value))
        except Error as error:
            raise named(self.key, error) from None

    def action(self, value: object, count: int) -> Bundle:
        """What a policy wrote, as a bundle in memory of its own."""
        if not (type(value) is Tensor and self._dense and value.layout is torch.strided):
            return self._unusual_action(value, count)
        if value.is_nested or value.shape != (count, *self._unit):
            got = "ragged rows" if value.is_nested else f"shape {tuple(value.shape)}"
            raise ShapeError(
                f"The policy wrote {show(self.key)} with {got}, but {count} environment(s) take "
                f"{(count, *self._unit)}.\nReshape it: one action for each environment."
            )
        return self._chosen(value)

    def _unusual_action(self, value: object, count: int) -> Bundle:
        try:
            leaf = as_leaf(value, 1)
            if leaf.batch != (count,):
                raise ShapeError(f"has {leaf.batch[0]} actions for {count} environment(s).")
            if leaf.kind == "sparse" or (leaf.kind == "text") != (self.spec.kind == "text"):
                raise DtypeError(f"is {leaf.kind}, which its space doesn't hold.")
            data = leaf.dense() if self._dense else leaf.data
        except Error as error:
            raise named(self.key, error) from None
        if self._dense and isinstance(data, Tensor):
            return self.action(data.as_subclass(Tensor), count)
        if isinstance(data, list):
            return list(data)
        if data is None:
            return [self.array((), None)] * count
        rows = unpack_rows(data) if isinstance(data, Packed) else data.unbind()
        turned = self.spec.varying != (0,)
        return [self.array(self._chosen(row.t() if turned else row), None) for row in rows]

    def _chosen(self, value: Tensor) -> np.ndarray:
        """A copy of actions in the space's dtype, if they are within its limits."""
        if value.dtype is self.spec.dtype:
            array = value.numpy(force=True).copy()
        else:
            try:
                array = self._cast(value)
            except Error as error:
                raise named(self.key, error) from None
        if self.limits is not None:
            self.check_limits(array)
        return array

    def check_limits(self, actions: np.ndarray, whose: str = "") -> None:
        if self.limits is None or not actions.size:
            return
        low, high = self.limits
        if type(low) is int:  # for a few numbers, Python is faster
            numbers = actions.ravel().tolist()
            if low <= min(numbers) and max(numbers) <= high:
                return
        elif actions.shape[1:] != self._unit:  # the caller refuses that
            return
        if (outside := (actions < low) | (actions > high)).any():
            value, low, high = (x[outside][0] for x in np.broadcast_arrays(actions, low, high))
            raise RangeError(
                f"The policy wrote {value} in {show(self.key)}{whose}, but the actions run from "
                f"{low} to {high}.\nChoose one of those."
            )

    def _cast(self, value: Tensor) -> np.ndarray:
        try:
            return to_numpy(exact_cast(value, self.spec.dtype))
        except DtypeError as error:
            fault = str(error).partition("\n")[0].replace("its dtype", "its space's dtype")
            raise DtypeError(f"{fault}\nCorrect the value or the space.") from None


def packed(spec: Spec, rows: Bundle) -> Packed:
    """A copy of ragged rows, each of which has its varying dimension first."""
    extents = np.fromiter(map(len, rows), np.int64, len(rows))[:, None]
    values = np.ascontiguousarray(np.concatenate(rows))
    return Packed(torch.from_numpy(values), torch.from_numpy(extents), spec.varying)


def rows_of(bundles: list[Bundle], rows: np.ndarray) -> list[Bundle]:
    """The values of some of the environments."""
    return [x[rows] if type(x) is np.ndarray else [x[row] for row in rows] for x in bundles]


def named(key: Key, error: Error) -> Error:
    """`error`, whose message has no subject, as one about `key`."""
    text = str(error)
    return type(error)(f"{show(key)}{' ' if text[:1].islower() else ': '}{text}")

"""Bundles: the values that one entry has in all the environments, at one step."""

from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import DtypeError, Error, RangeError, ShapeError
from rlstore.ragged.layout import Packed, unpack_rows
from rlstore.schema.arrays import NATIVE, from_user_array, to_numpy
from rlstore.schema.cast import exact_cast
from rlstore.schema.cells import EMPTY
from rlstore.schema.field import Spec
from rlstore.schema.keys import show, with_subject
from rlstore.schema.reading import as_leaf

Bundle = np.ndarray | list[Any]
"""An array `[B, ...]` for a dense entry. Otherwise a list of B ragged rows, or of B text cells."""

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
        # The commonest casts are made in NumPy, which takes a tenth of torch's time.
        kinds = value.dtype.kind + self._native.kind
        if kinds == "ff" and value.itemsize < self._native.itemsize:
            return value.astype(self._native)
        if {*kinds} <= {*"biu"} and ((cast := value.astype(self._native)) == value).all():
            return cast
        try:
            return self._cast(from_user_array(value))
        except Error as error:
            raise with_subject(self.key, error) from None

    def blank(self, count: int) -> Bundle:
        """`count` stand-ins for absent values: the first choice, zeros, empty rows or ""."""
        if not self._dense:
            return [self.array((), None) if self.spec.kind == "ragged" else ""] * count
        return np.full((count, *self._unit), self.limits[0] if self.limits else 0, self._native)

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
            if self.spec.kind == "text" and leaf.is_empty_lists:
                leaf = leaf.filled(EMPTY)
            if leaf.kind == "sparse" or (leaf.kind == "text") != (self.spec.kind == "text"):
                raise DtypeError(f"is {leaf.kind}, which its space doesn't hold.")
            data = leaf.dense() if self._dense else leaf.data
        except Error as error:
            raise with_subject(self.key, error) from None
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
                raise with_subject(self.key, error) from None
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


def patched(bundles: list[Bundle], rows: np.ndarray, patches: list[Bundle]) -> list[Bundle]:
    """`bundles`, whose `rows` are overwritten in place."""
    for bundle, patch in zip(bundles, patches, strict=True):
        if type(bundle) is np.ndarray:
            bundle[rows] = patch
        else:
            for row, value in zip(rows, patch, strict=True):
                bundle[row] = value
    return bundles


def numbers(value: Any) -> np.ndarray | None:
    """`value` as an array of real numbers, which may share its memory. None if it is no such."""
    if type(value) is not np.ndarray:
        if isinstance(value, Tensor):
            return (value if value.dtype in NATIVE else value.float()).numpy(force=True)
        try:
            array = np.asarray(value)
            if array.dtype.hasobject and isinstance(value, SupportsFloat):  # such as a Fraction
                return np.asarray(float(value))
        except (TypeError, ValueError, RuntimeError):
            return None
        value = array
    return value if value.dtype.kind in "biuf" else None

"""Reads one value, however the user wrote it, into a `Leaf`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from tensordict import UnbatchedTensor
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlstore.errors import DtypeError, ShapeError
from rlstore.lazy import Deferred
from rlstore.ragged.layout import Packed, concat
from rlstore.schema.arrays import from_user_array, is_plain
from rlstore.schema.cells import EMPTY, NONE, cell_of, is_document
from rlstore.schema.foreign import Stacked, plain
from rlstore.schema.leaves import ABSENT, Leaf, TextEntry, Varying, Whole, cast_leaf

if TYPE_CHECKING:
    from rlstore.ragged import packed, sparse
    from rlstore.ragged import tensor as ragged
else:
    packed = Deferred("rlstore.ragged.packed")
    ragged = Deferred("rlstore.ragged.tensor")
    sparse = Deferred("rlstore.ragged.sparse")

AS_OBJECTS = "A storage with dtypes={key: object} keeps plain Python values as they are."
NOT_COME = (
    "leave the items whose value hasn't come out of update(), or give extend() a list of dicts"
)
_IN_PLACE_OF_NONE = (
    f"If the key is late, {NOT_COME}. Otherwise put a number, such as 0 or NaN, in place of None. "
)
_NUMBERS = (bool, int, float, complex)


def as_leaf(value: Any, ndim: int) -> Leaf:
    """Read `value`, whose first `ndim` dimensions are batch dimensions.

    Errors don't name the key: pass them through `keys.about`.
    """
    if isinstance(value, Tensor):
        return _from_tensor(value, ndim)
    if isinstance(value, (str, bytes)) or value is None:
        return _batched(Leaf([cell_of(value)], ()), ndim)
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind in "OSUT":
            return as_leaf(value.tolist(), ndim)
        return _from_tensor(from_user_array(np.asanyarray(value)), ndim)
    if isinstance(value, _NUMBERS):
        return _from_numbers(value, ndim)
    if isinstance(value, (list, tuple)):
        return _from_list(value, ndim) if ndim else _from_sequence(value)
    if isinstance(value, Varying):
        leaf = as_leaf(value.value, ndim)
        if leaf.kind != "dense":
            return leaf
        return replace(leaf, data=leaf.packed((value.dim,)), carried=True)
    if value is ABSENT:
        return _batched(Leaf(None, ()), ndim)
    if is_non_tensor(value):
        return as_leaf(value.tolist(), ndim)
    if isinstance(value, Whole):
        return _from_objects(value.value, ndim)
    if isinstance(value, dict):
        raise DtypeError(
            f"is a dict in some elements of its list, and not in others.\n{AS_OBJECTS}"
        )
    converted = plain(value)
    wrapped = isinstance(converted, np.ndarray) and converted.dtype == object and not converted.ndim
    if converted is not value and not wrapped:
        return as_leaf(converted, ndim)
    raise DtypeError(
        f"is a {type(value).__name__}, where a tensor, a NumPy array, a number or a string is "
        "expected.\nConvert it, or leave it out."
    )


def _from_objects(value: Any, ndim: int) -> Leaf:
    while isinstance(value, Varying):
        value = value.value
    if type(value) not in (list, dict, str) and is_non_tensor(value):
        value = value.tolist()
    if not ndim:
        return Leaf([cell_of(value)], ())
    value = value if isinstance(value, (list, tuple)) else plain(value)
    if not (isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim)):
        raise ShapeError(
            f"holds Python objects, and is one {type(value).__name__} where a batch is expected.\n"
            "Give it a list, with one object for each item."
        )
    leaves = [_from_objects(element, ndim - 1) for element in value]
    return Leaf([cell for leaf in leaves for cell in leaf.cells], _batch_of(leaves, ndim))


def _batch_of(leaves: list[Leaf], ndim: int) -> tuple[int, ...]:
    """The batch size of a list of these leaves."""
    inner = {leaf.batch for leaf in leaves} or {(0,) * (ndim - 1)}
    if len(inner) > 1:
        raise ShapeError("is a list whose elements differ in batch size.")
    return (len(leaves), *inner.pop())


def _from_tensor(value: Tensor, ndim: int) -> Leaf:
    if type(value) is not Tensor and isinstance(value, ragged.Ragged):
        return _batched(Leaf(value._packed(), tuple(value.shape), carried=True), ndim)
    if ndim and isinstance(value, UnbatchedTensor):
        raise DtypeError("is an UnbatchedTensor.\nExpand it to one value for each element.")
    if value.is_nested:
        carried = value.layout is torch.jagged
        return _batched(Leaf(packed.pack_nested(value), (value.size(0),), carried=carried), ndim)
    if value.layout not in (torch.strided, torch.sparse_coo):
        raise DtypeError(f"has layout {value.layout}.\nConvert it with .to_sparse_coo().")
    if value.is_meta or value.is_quantized:
        raise DtypeError("is a meta or quantized tensor, which has no plain values.")
    batch = tuple(value.shape[:ndim])
    if len(batch) < ndim:
        return _batched(Leaf(value, batch), ndim)
    return Leaf(sparse.pack_sparse(value, ndim) if value.is_sparse else value, batch)


def _batched(leaf: Leaf, ndim: int) -> Leaf:
    """`leaf`, if it has exactly `ndim` batch dimensions."""
    if len(leaf.batch) < ndim:
        raise ShapeError(
            f"has shape {leaf.batch}, where {ndim} leading batch dimension(s) are expected.\n"
            "Give it one value for each element of the batch."
        )
    if len(leaf.batch) > ndim:
        raise ShapeError(
            f"is a batch {leaf.batch} of rows, where {ndim} batch dimension(s) are expected.\n"
            "An element is one tensor or one string: write each row as an element of its own."
        )
    return leaf


def _from_numbers(value: object, ndim: int) -> Leaf:
    array = np.array(value)
    if array.dtype == object:
        raise DtypeError("has an integer that doesn't fit in 64 bits.")
    if array.dtype.kind == "f" and array.ndim and np.count_nonzero(np.abs(array) >= 2**53):
        # NumPy has turned any integers among the floats into floats.
        given = np.array(value, object).ravel().tolist()
        integers = [number for number in given if type(number) is int]
        if len(integers) == len(given) or any(float(number) != number for number in integers):
            raise DtypeError("has integers that no one dtype can hold beside its other values.")
    return _batched(Leaf(from_user_array(array), array.shape[:ndim], python=True), ndim)


def _from_sequence(elements: Sequence[object]) -> Leaf:
    """A list inside one element: an array of Python numbers, a document, or a Sequence value."""
    if not elements:
        return Leaf(None, ())
    if all(type(element) in _NUMBERS for element in elements):
        return _from_numbers(elements, 0)
    depth, first = _innermost(elements)
    if depth > 32:
        raise ShapeError("is a list nested deeper than the limit of 32 levels.")
    if isinstance(first, TextEntry):
        elements = [each.tolist() if isinstance(each, TextEntry) else each for each in elements]
    numbers = isinstance(first, (Tensor, *_NUMBERS))  # most likely, so they are tried first
    if not numbers and is_document(elements):
        return Leaf([cell_of(elements)], ())
    try:
        leaf = _from_list(Stacked(elements), 1)
    except RecursionError:
        raise ShapeError("is a list that is nested too deeply, or contains itself.") from None
    except (DtypeError, ShapeError):
        if numbers and is_document(elements):
            return Leaf([cell_of(elements)], ())
        raise
    if leaf.kind == "text" and set(leaf.cells) == {NONE}:
        return Leaf([cell_of(elements)], ())
    if leaf.kind != "dense":
        raise ShapeError(
            "is a list of values that don't stack into one numeric tensor.\n"
            "If they are a fixed number of fields, pass a tuple or a dict. If their number varies, "
            f"concatenate them, and store their lengths. {AS_OBJECTS}"
        )
    leaf = replace(leaf, batch=())
    if leaf.python or isinstance(elements, Stacked):
        return leaf
    return replace(leaf, data=leaf.packed((0,)), carried=True)


def _innermost(value: object) -> tuple[int, object]:
    """How deep the first value of nested lists lies, and that value."""
    depth = 0
    while depth <= 32 and isinstance(value, (list, tuple)) and value:
        value, depth = value[0], depth + 1
    return depth, value


def _from_list(elements: Sequence[object], ndim: int) -> Leaf:
    """A list with one value for each position along the first batch dimension."""
    if not elements:
        return Leaf(None, (0,) * ndim)
    if ndim == 1 and all(type(element) in _NUMBERS for element in elements):
        return _from_numbers(elements, 1)
    if ndim == 1 and all(type(element) is str for element in elements):
        return Leaf(list(elements), (len(elements),))  # type: ignore[arg-type]
    if ndim == 1 and isinstance(elements, Stacked) and _arrays_alike(elements):
        return _from_tensor(from_user_array(np.array(elements)), 1)
    if ndim == 1 and _plain_and_alike(elements):
        return _from_dense(elements, (len(elements),), False, isinstance(elements, Stacked))
    leaves = [as_leaf(element, ndim - 1) for element in elements]
    batch = _batch_of(leaves, ndim)
    known = [leaf for leaf in leaves if leaf.data is not None]
    if not known:
        return Leaf(None, batch)
    kinds = {leaf.kind for leaf in leaves}
    if "text" in kinds and all(leaf.kind == "text" or leaf.is_empty_lists for leaf in leaves):
        texts = [leaf.filled(EMPTY) if leaf.is_empty_lists else leaf for leaf in leaves]
        return Leaf([cell for leaf in texts for cell in leaf.cells], batch)
    if len(kinds) > 1 and kinds != {"dense", "ragged"}:
        found = {leaf.what for leaf in leaves}
        fix = _IN_PLACE_OF_NONE * ("None" in found)
        raise DtypeError(
            f"mixes {' and '.join(sorted(found))} values.\n{fix}To keep plain Python values of "
            "any kind, pass dtypes={key: object}. The key of a bare value is ()."
        )
    python, carried = all(leaf.python for leaf in known), any(leaf.carried for leaf in known)
    leaves = _alike(leaves, known)
    if kinds == {"dense"}:
        tensors = [leaf.numbers() for leaf in leaves]
        return _from_dense(tensors, batch, python, python or isinstance(elements, Stacked))
    return Leaf(_join(leaves), batch, python, carried)


def _arrays_alike(elements: Sequence[object]) -> bool:
    """Whether these are numeric NumPy arrays of one dtype and shape, which NumPy can stack."""
    first = elements[0]
    if type(first) is not np.ndarray or first.dtype.kind not in "biufc":
        return False
    return all(
        type(each) is np.ndarray and each.dtype == first.dtype and each.shape == first.shape
        for each in elements
    )


def _plain_and_alike(elements: Sequence[object]) -> TypeGuard[Sequence[Tensor]]:
    """Whether these are strided tensors of one dtype and device, which need no further reading."""
    tensors = [each for each in elements if type(each) is Tensor]
    if len(tensors) < len(elements):
        return False
    kinds = {(each.layout, each.is_nested, each.dtype, each.device) for each in tensors}
    first = tensors[0]
    return len(kinds) == 1 and is_plain(first) and not (first.is_meta or first.is_quantized)


def _from_dense(
    tensors: Sequence[Tensor], batch: tuple[int, ...], python: bool, stacks: bool
) -> Leaf:
    """The tensors as ragged rows. Equal shapes are stacked instead, if scalar or if `stacks`."""
    shape, inner = tensors[0].shape, len(batch) - 1
    if (stacks or len(shape) == inner) and all(tensor.shape == shape for tensor in tensors):
        return Leaf(torch.stack(tuple(tensors)), batch, python)
    rows = [row for tensor in tensors for row in tensor.flatten(0, inner - 1)] if inner else tensors
    return Leaf(packed.pack_rows(rows), batch, python)


def _alike(leaves: list[Leaf], known: list[Leaf]) -> list[Leaf]:
    """The numeric `leaves` in one dtype. `known` are those that aren't empty sequences."""
    devices = {str(leaf.numbers().device) for leaf in known}
    if len(devices) > 1:
        raise DtypeError(f"mixes the devices {' and '.join(sorted(devices))}.")
    dtypes = {leaf.numbers().dtype for leaf in known}
    if len(dtypes) == 1:
        return leaves
    with suppress(RuntimeError, DtypeError):
        return _cast_all(leaves, reduce(torch.promote_types, dtypes))
    widest = torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64
    return _cast_all(leaves, torch.complex128 if any(d.is_complex for d in dtypes) else widest)


def _cast_all(leaves: list[Leaf], dtype: torch.dtype) -> list[Leaf]:
    return [leaf if leaf.data is None else cast_leaf(leaf, dtype) for leaf in leaves]


def _join(leaves: list[Leaf]) -> Packed:
    """Concatenate leaves of which some are rows already, or empty sequences."""
    dims = next((leaf.data.dims for leaf in leaves if isinstance(leaf.data, Packed)), (0,))
    packs = {
        i: leaf.data if isinstance(leaf.data, Packed) else leaf.packed(dims)
        for i, leaf in enumerate(leaves)
        if leaf.data is not None
    }
    like = next(iter(packs.values()))
    if len(packs) < len(leaves) and like.indices is not None:
        raise DtypeError("mixes sparse values and empty sequences.")
    count = math.prod(leaves[0].batch)
    empty = Packed(like.values[:0], like.extents.new_zeros(count, len(like.dims)), like.dims)
    return concat([packs.get(i, empty) for i in range(len(leaves))])

"""What the values of one variable must have in common, and in which dimensions they differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlstore.errors import DtypeError, ShapeError
from rlstore.ragged.layout import Packed, row_shapes
from rlstore.schema.arrays import dtype_name
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.workspace.snapshot import map_tensors

_REPLACE = "or call remove_variable first."


class Form(NamedTuple):
    """`sizes` is the shape of an element, with None for a dimension that may vary."""

    layout: str
    dtype: Any
    device: Any
    sizes: tuple[int | None, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, size in enumerate(self.sizes) if size is None)

    def holds(self, sizes: Sequence[int | None]) -> bool:
        return all(mine in (None, size) for mine, size in zip(self.sizes, sizes, strict=True))


TEXT = Form("text", None, None, ())


def form_of(leaf: Leaf) -> Form:
    data = leaf.data
    if isinstance(data, Tensor):
        return Form("strided", data.dtype, data.device, tuple(data.shape[len(leaf.batch) :]))
    if not isinstance(data, Packed):
        return TEXT
    sizes: list[int | None] = list(data.values.shape[1:])
    for dim in data.dims if data.shapes is None else range(data.shapes.shape[1]):
        sizes.insert(dim, None)
    layout = "strided" if data.shapes is None else "sparse"
    return Form(layout, data.values.dtype, data.values.device, tuple(sizes))


def conform(leaf: Leaf, form: Form) -> Leaf:
    """`leaf`, if it differs from `form` in nothing but sizes.

    Python numbers and empty sequences have no dtype or device, and take those of `form`.
    """
    if leaf.data is None:
        return empty_rows(form, leaf.batch)
    if leaf.python and form.layout == "strided":
        leaf = map_tensors(cast_leaf(leaf, form.dtype), lambda tensor: tensor.to(form.device))
    found = form_of(leaf)
    if found.layout != form.layout:
        raise DtypeError(
            f"is {found.layout}, but the variable is {form.layout}.\nConvert it, {_REPLACE}"
        )
    if found.dtype is not form.dtype:
        raise DtypeError(
            f"has dtype {dtype_name(found.dtype)}, but the variable holds "
            f"{dtype_name(form.dtype)}.\nConvert it with .to({form.dtype}), {_REPLACE}"
        )
    if found.device != form.device:
        raise DtypeError(
            f"is on the device {found.device}, but the variable is on {form.device}.\n"
            f'Move it with .to("{form.device}"), {_REPLACE}'
        )
    if len(found.sizes) != len(form.sizes):
        raise ShapeError(
            f"has elements of rank {len(found.sizes)}, {sizes_text(found.sizes)}, but the "
            f"variable's have rank {len(form.sizes)}, {sizes_text(form.sizes)}.\n"
            f"Sizes may vary, but the number of dimensions may not: reshape it, {_REPLACE}"
        )
    if form.layout == "sparse" and found.sizes != form.sizes:
        raise ShapeError(
            f"has sparse elements {sizes_text(found.sizes)}, but the variable's are "
            f"{sizes_text(form.sizes)}, where * is a sparse dimension.\n"
            f"Only the sizes of sparse dimensions may vary: reshape it, {_REPLACE}"
        )
    return leaf


def empty_rows(form: Form, batch: tuple[int, ...]) -> Leaf:
    """A row of length zero for each element of `batch`."""
    if form.layout != "strided" or not form.sizes:
        held = "scalars" if form.layout == "strided" else form.layout
        raise ShapeError(f"is an empty sequence, but the variable's elements are {held}.")
    dims = form.dims or (0,)
    fixed: list = [size for dim, size in enumerate(form.sizes) if dim not in dims]
    values = torch.empty(0, *fixed, dtype=form.dtype, device=form.device)
    extents = torch.zeros(*batch, len(dims), dtype=torch.int64, device=form.device)
    return Leaf(Packed(values, extents.flatten(0, -2), dims), batch, carried=True)


def spread(leaves: Sequence[Leaf]) -> tuple[list[int], list[int]]:
    """The least and the greatest size, in each dimension, of the elements of numeric leaves."""
    ends: list[Sequence[int]] = []
    for leaf in leaves:
        if isinstance(leaf.data, Tensor):
            ends.append(leaf.data.shape[len(leaf.batch) :])
        elif isinstance(leaf.data, Packed) and len(leaf.data.extents):
            ends.extend(end.tolist() for end in torch.aminmax(row_shapes(leaf.data), dim=0))
    ends = ends or [[size or 0 for size in form_of(leaf).sizes] for leaf in leaves]
    return [*map(min, zip(*ends, strict=True))], [*map(max, zip(*ends, strict=True))]


def shown_sizes(leaves: Sequence[Leaf]) -> tuple[int | None, ...]:
    """The shape of the elements, with None where they do differ."""
    return tuple(low if low == high else None for low, high in zip(*spread(leaves), strict=True))


def common_dims(leaves: Sequence[Leaf]) -> tuple[tuple[int, ...], bool]:
    """The varying dimensions of strided leaves taken together, and False if they are a guess.

    A list of equal tensors is ragged without showing where. Dimension 0 stands in until one does
    vary, so that an edge list `[2, E]` doesn't end up varying in both.
    """
    packs = [(leaf.data, leaf.carried) for leaf in leaves if isinstance(leaf.data, Packed)]
    dims = {dim for dim, size in enumerate(shown_sizes(leaves)) if size is None}
    dims.update(d for pack, carried in packs if carried or not len(pack.extents) for d in pack.dims)
    if dims or not packs:
        return tuple(sorted(dims)), True
    return packs[0][0].dims, False


def sizes_text(sizes: Sequence[int | None]) -> str:
    return str(tuple(sizes)).replace("None", "*")


def first_cast(leaf: Leaf, key: tuple[str, ...]) -> Leaf:
    """The first value of a variable, with Python numbers in the dtype that they stand for."""
    if leaf.data is not None and not leaf.python:
        return leaf
    return replace(cast_leaf(leaf, leaf.dtype(key)), python=False)

"""The spec of a variable: what its values must have in common, and where their sizes differ."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlstore.arguments import warn
from rlstore.errors import DtypeError, ShapeError
from rlstore.ragged.layout import Packed, fixed_dims, row_shapes
from rlstore.schema.arrays import dtype_name
from rlstore.schema.cast import spoilt_by_float32
from rlstore.schema.cells import EMPTY
from rlstore.schema.field import Spec
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.workspace.snapshot import map_tensors

_REPLACE = "or call remove_variable first."


def spec_of(leaf: Leaf) -> Spec:
    """The spec of a leaf, without a key. Every sparse dimension may vary."""
    data = leaf.data
    if isinstance(data, Tensor):
        return Spec((), "dense", data.dtype, tuple(data.shape[len(leaf.batch) :]))
    if not isinstance(data, Packed):
        return Spec.text(())
    sparse_dim = 0 if data.shapes is None else data.shapes.shape[1]
    shape: list[int | None] = list(data.values.shape[1:])
    for dim in data.dims or range(sparse_dim):
        shape.insert(dim, None)
    return Spec((), leaf.kind, data.values.dtype, tuple(shape), sparse_dim)


def device_of(leaf: Leaf) -> torch.device | None:
    """The device of a leaf's numbers, or None if it has none."""
    return None if (values := leaf.tensor) is None else values.device


def layout_of(spec: Spec) -> str:
    """The kind, with dense and ragged both "strided": a variable may go from one to the other."""
    return "strided" if spec.kind in ("dense", "ragged") else spec.kind


def allows(spec: Spec, shape: Sequence[int | None]) -> bool:
    """Whether an element of `shape` has every size that `spec` fixes."""
    return all(fixed in (None, size) for fixed, size in zip(spec.shape, shape, strict=True))


def conform(leaf: Leaf, spec: Spec, device: torch.device | None) -> Leaf:
    """`leaf`, if it is on `device` and differs from `spec` in nothing but sizes.

    Python numbers and empty sequences have no dtype or device, and take the variable's.
    """
    if spec.kind == "text" and leaf.is_empty_lists:
        return leaf.filled(EMPTY)
    if leaf.data is None:
        return empty_rows(spec, device, leaf.batch)
    layout = layout_of(spec)
    if leaf.python and layout == "strided":
        leaf = map_tensors(_from_python(leaf, spec.dtype), lambda tensor: tensor.to(device))
    found = spec_of(leaf)
    if layout_of(found) != layout:
        what = leaf.what if leaf.has_objects else layout_of(found)
        raise DtypeError(f"is {what}, but the variable is {layout}.\nConvert it, {_REPLACE}")
    if found.dtype is not spec.dtype:
        raise DtypeError(
            f"has dtype {dtype_name(found.dtype)}, but the variable holds "
            f"{dtype_name(spec.dtype)}.\nConvert it with .to({spec.dtype}), {_REPLACE}"
        )
    if device_of(leaf) != device:
        raise DtypeError(
            f"is on the device {device_of(leaf)}, but the variable is on {device}.\n"
            f'Move it with .to("{device}"), {_REPLACE}'
        )
    if len(found.shape) != len(spec.shape):
        raise ShapeError(
            f"has elements of rank {len(found.shape)}, {found.shape_text}, but the "
            f"variable's have rank {len(spec.shape)}, {spec.shape_text}.\n"
            f"Sizes may vary, but the number of dimensions may not: reshape it, {_REPLACE}"
        )
    if layout == "sparse" and found.shape != spec.shape:
        raise ShapeError(
            f"has sparse elements {found.shape_text}, but the variable's are "
            f"{spec.shape_text}, where * is a sparse dimension.\n"
            f"Only the sizes of sparse dimensions may vary: reshape it, {_REPLACE}"
        )
    return leaf


def empty_rows(spec: Spec, device: torch.device | None, batch: tuple[int, ...]) -> Leaf:
    """A row of length zero for each element of `batch`."""
    if layout_of(spec) != "strided" or not spec.shape:
        held = "scalars" if spec.kind == "dense" else spec.kind
        raise ShapeError(f"is an empty sequence, but the variable's elements are {held}.")
    dims = spec.varying or (0,)
    fixed = [spec.shape[dim] or 0 for dim in fixed_dims(dims, len(spec.shape))]
    values = torch.empty(0, *fixed, dtype=spec.dtype, device=device)
    extents = torch.zeros(*batch, len(dims), dtype=torch.int64, device=device)
    return Leaf(Packed(values, extents.flatten(0, -2), dims), batch, carried=True)


def spread(leaves: Sequence[Leaf]) -> tuple[list[int], list[int]]:
    """The least and the greatest size, in each dimension, of the elements of numeric leaves."""
    ends: list[Sequence[int]] = []
    for leaf in leaves:
        if isinstance(leaf.data, Tensor):
            ends.append(leaf.data.shape[len(leaf.batch) :])
        elif isinstance(leaf.data, Packed) and len(leaf.data.extents):
            ends.extend(end.tolist() for end in torch.aminmax(row_shapes(leaf.data), dim=0))
    ends = ends or [[size or 0 for size in spec_of(leaf).shape] for leaf in leaves]
    return [*map(min, zip(*ends, strict=True))], [*map(max, zip(*ends, strict=True))]


def shown_sizes(leaves: Sequence[Leaf]) -> tuple[int | None, ...]:
    """The shape of the elements, with None where they do differ."""
    return tuple(low if low == high else None for low, high in zip(*spread(leaves), strict=True))


def common_dims(leaves: Sequence[Leaf]) -> tuple[tuple[int, ...], bool]:
    """The dimensions in which strided leaves vary, and whether they are known or only guessed.

    A list of equal tensors is ragged without showing where. Dimension 0 stands in until one does
    vary, so that an edge list `[2, E]` doesn't end up varying in both.
    """
    packs = [(leaf.data, leaf.carried) for leaf in leaves if isinstance(leaf.data, Packed)]
    shown = shown_sizes(leaves)
    dims = {dim for dim, size in enumerate(shown) if size is None}
    for leaf in leaves:  # one without rows shows no size, but still has its fixed ones
        dims.update(d for d, size in enumerate(spec_of(leaf).shape) if size not in (None, shown[d]))
    dims.update(d for pack, carried in packs if carried or not len(pack.extents) for d in pack.dims)
    if dims or not packs:
        return tuple(sorted(dims)), True
    return packs[0][0].dims, False


def first_cast(leaf: Leaf, key: tuple[str, ...]) -> Leaf:
    """The first value of a variable, with Python numbers in the dtype that they stand for."""
    if leaf.data is not None and not leaf.python:
        return leaf
    return replace(_from_python(leaf, leaf.dtype(key)), python=False)


def _from_python(leaf: Leaf, dtype: torch.dtype) -> Leaf:
    """`cast_leaf` for Python numbers. Python shows its warning once for each line that writes."""
    if dtype is torch.float32 and spoilt_by_float32(leaf.numbers()):
        warn(
            "A workspace holds Python floats as float32, which changes whole numbers above "
            "16,777,216, such as some of these.\nTo keep them, write "
            "torch.tensor(values, dtype=torch.float64) from the first step on."
        )
    return cast_leaf(leaf, dtype)

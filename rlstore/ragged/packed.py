"""Every form of variable-sized input, checked and turned into a `Packed`.

Gradients flow through `values`. Only `pack_rows` always copies: the others may return a view of
their input. Errors name no key; the caller knows it and puts it in front.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.jagged import open_jagged
from rlstore.ragged.layout import (
    Packed,
    checked_dims,
    stored_order,
)
from rlstore.ragged.sparse import pack_sparse_rows


def pack_rows(rows: Sequence[Tensor], dims: Iterable[int] | None = None) -> Packed:
    """Pack strided or sparse COO rows.

    `dims` are the dimensions that may vary: by default those that do, or else dimension 0.
    Sparse rows ignore it, since all their sparse dimensions may vary.
    """
    _check_alike(rows)
    first = rows[0]
    if first.is_sparse:
        return pack_sparse_rows(rows)

    sizes = list(zip(*[row.shape for row in rows], strict=True))  # one tuple a dimension
    differing = [d for d, column in enumerate(sizes) if column.count(column[0]) != len(rows)]
    dims = checked_dims((differing or (0,)) if dims is None else dims, len(sizes))
    for dim in differing:
        if dim not in dims:
            i = next(i for i, size in enumerate(sizes[dim]) if size != first.shape[dim])
            raise ShapeError(
                f"Row {i} has shape {tuple(rows[i].shape)} and row 0 has {tuple(first.shape)}, "
                f"but only dimensions {dims} may vary. Declare dimension {dim} as varying too."
            )

    if len(dims) == 1:
        values = torch.cat(tuple(rows), dims[0]).movedim(dims[0], 0)
    else:
        order = stored_order(dims, len(sizes))
        values = torch.cat([row.permute(order).flatten(0, len(dims) - 1) for row in rows])
    extents = torch.tensor([sizes[d] for d in dims], dtype=torch.int64, device=first.device)
    return Packed(values.contiguous(), extents.t().contiguous(), dims)


def _check_alike(rows: Sequence[Tensor]) -> None:
    if not len(rows):
        raise ArgumentError(
            "The list of rows is empty, so their dtype and shape are unknown. Give at least one."
        )
    expected = None
    for i, row in enumerate(rows):
        if not isinstance(row, Tensor):
            raise DtypeError(f"Row {i} is a {type(row).__name__}, but must be a tensor.")
        if row.is_nested or hasattr(row, "_packed"):
            raise DtypeError(f"Row {i} is itself ragged, but must be a plain tensor.")
        found = (row.layout, row.dtype, row.device, row.dim())
        if found == expected:
            continue
        if row.layout not in (torch.strided, torch.sparse_coo):
            raise DtypeError(
                f"Row {i} has layout {row.layout}, but must be strided or sparse COO. "
                "Call .to_sparse_coo() on it."
            )
        if expected is None:
            expected = found
            continue
        for what, mine, theirs in zip(("layout", "dtype", "device"), found, expected, strict=False):
            if mine != theirs:
                raise DtypeError(
                    f"Row {i} has {what} {mine}, but row 0 has {theirs}. "
                    f"Convert the rows to one {what}."
                )
        raise ShapeError(
            f"Row {i} has shape {tuple(row.shape)}, but row 0 has {tuple(rows[0].shape)}. "
            "Sizes may vary, but the number of dimensions may not."
        )


def pack_dense(x: Tensor, dims: Iterable[int]) -> Packed:
    """Pack `[n, *row]` as n rows of one shape, whose dimensions `dims` count as varying."""
    rank = max(x.dim() - 1, 0)
    dims = checked_dims(dims, rank)
    n, *shape = x.shape
    order = stored_order(dims, rank)
    extent = [shape[d] for d in dims]
    fixed = [shape[d] for d in order[len(dims) :]]
    values = x.permute(0, *(d + 1 for d in order)).reshape(n * math.prod(extent), *fixed)
    extents = torch.tensor(extent, dtype=torch.int64, device=x.device).expand(n, -1)
    return Packed(values.contiguous(), extents.contiguous(), dims)


def pack_nested(nt: Tensor) -> Packed:
    """Pack a jagged or strided NestedTensor."""
    if not isinstance(nt, Tensor) or not nt.is_nested:
        raise DtypeError(f"Expected a NestedTensor, but got a {type(nt).__name__}.")
    if type(nt) is Tensor:  # strided
        return pack_rows(nt.unbind())
    values, lengths, dim, _ = open_jagged(nt)
    return Packed(values.contiguous(), lengths.unsqueeze(1), (dim,))

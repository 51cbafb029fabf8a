"""Sparse COO tensors to and from `Packed`, with indices and values exactly as written."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlstore.errors import DtypeError, ShapeError
from rlstore.ragged.layout import Packed, owners_of, span_of, sparse_tensor, take_units


class _StoredValues(torch.autograd.Function):
    """The values of an uncoalesced tensor, with the gradient that `_values()` drops."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.indices, ctx.shape = x._indices(), x.shape
        return x._values().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Duplicates each receive the gradient of the element that they add up to, and the
        # duplicates of a sparse gradient add up too. Divide, or it would be counted twice.
        keys = ctx.indices.new_zeros(ctx.indices.shape[1])
        for index, size in zip(ctx.indices, ctx.shape, strict=False):
            keys = keys * size + index
        _, group, counts = keys.unique(return_inverse=True, return_counts=True)
        shares = grad / counts[group].view(-1, *[1] * (grad.dim() - 1))
        return sparse_tensor(ctx.indices, shares, ctx.shape)


def _stored_values(x: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _StoredValues.apply(x)
    return x._values()


def _check_bounds(indices: Tensor, sizes: Tensor) -> None:
    """`indices` is `[nnz, sparse_dim]`. Torch doesn't check them unless asked to."""
    outside = ((indices < 0) | (indices >= sizes)).any(1)
    if outside.any():
        at = int(outside.nonzero()[0])
        raise ShapeError(
            f"The sparse index {tuple(indices[at].tolist())} is outside the sparse dimensions "
            f"{tuple(sizes.expand_as(indices)[at].tolist())}. Correct the index or the size."
        )


def pack_sparse_rows(rows: Sequence[Tensor]) -> Packed:
    """Pack sparse COO rows that are known to agree in rank, dtype and device."""
    first = rows[0]
    sparse_dim = first.sparse_dim()
    for i, row in enumerate(rows):
        if row.sparse_dim() != sparse_dim or row.shape[sparse_dim:] != first.shape[sparse_dim:]:
            raise ShapeError(
                f"Row {i} has shape {tuple(row.shape)} with {row.sparse_dim()} sparse dimensions, "
                f"but row 0 has {tuple(first.shape)} with {sparse_dim}. "
                "Only the sizes of sparse dimensions may vary."
            )
    indices = torch.cat([row._indices().t() for row in rows])
    counts = indices.new_tensor([row._nnz() for row in rows])
    shapes = indices.new_tensor([row.shape[:sparse_dim] for row in rows])
    _check_bounds(indices, shapes.index_select(0, owners_of(counts, len(indices))))
    values = torch.cat([_stored_values(row) for row in rows])
    return Packed(values, counts.unsqueeze(1), (), indices, shapes)


def pack_sparse(x: Tensor, batch_ndim: int) -> Packed:
    """Pack a sparse COO tensor, one row for each element of its first `batch_ndim` dimensions."""
    if x.layout != torch.sparse_coo:
        raise DtypeError(f"Expected a sparse COO tensor, not {x.layout}. Call .to_sparse_coo().")
    if not 0 <= batch_ndim <= x.dim():
        raise ShapeError(f"Shape {tuple(x.shape)} doesn't have {batch_ndim} batch dimensions.")
    indices, values = x._indices().t(), _stored_values(x)
    _check_bounds(indices, indices.new_tensor(x.shape[: x.sparse_dim()]))

    owners = indices.new_zeros(len(indices))
    for dim, size in enumerate(x.shape[:batch_ndim]):
        if dim < x.sparse_dim():
            owners = owners * size + indices[:, dim]
        else:  # a dense batch dimension: each stored block has a part in `size` rows
            owners = (owners.unsqueeze(1) * size + torch.arange(size, device=x.device)).flatten()
            values = values.flatten(0, 1)
    indices = indices[:, batch_ndim:] if batch_ndim < x.sparse_dim() else owners[:, None][:, :0]
    if (owners[1:] < owners[:-1]).any():
        order = owners.argsort(stable=True)
        indices, values = indices[order], take_units(values, order)

    n = math.prod(x.shape[:batch_ndim])
    shapes = indices.new_tensor(x.shape[batch_ndim : x.sparse_dim()]).repeat(n, 1)
    extents = torch.bincount(owners, minlength=n).unsqueeze(1)
    return Packed(values.contiguous(), extents, (), indices.contiguous(), shapes)


def to_sparse(
    packed: Packed, batch_size: Sequence[int], sizes: Sequence[int] | None = None
) -> Tensor:
    """Sparse rows of one shape as one uncoalesced COO tensor, `[*batch_size, *row]`.

    Given the `sizes` of the sparse dimensions, this doesn't wait for a device to read them.
    """
    if packed.indices is None or packed.shapes is None:
        raise DtypeError("These rows are strided, so they don't make a sparse tensor.")
    n, total = packed.extents.shape[0], packed.values.shape[0]
    if math.prod(batch_size) != n:
        raise ShapeError(f"{n} rows don't fill the batch size {tuple(batch_size)}.")
    sizes = _one_shape(packed.shapes) if sizes is None else sizes
    indices = packed.indices.new_empty(len(batch_size) + len(sizes), total)
    indices[len(batch_size) :] = packed.indices.t()
    owners = owners_of(packed.extents[:, 0], total)
    for dim in reversed(range(1, len(batch_size))):
        indices[dim] = owners % batch_size[dim]
        owners = owners // batch_size[dim]
    if batch_size:
        indices[0] = owners
    shape = (*batch_size, *sizes, *packed.values.shape[1:])
    return sparse_tensor(indices, packed.values, shape)


def _one_shape(shapes: Tensor) -> list[int]:
    spans = [span_of(sizes) for sizes in shapes.unbind(1)]
    for dim, (low, high) in enumerate(spans):
        if low != high:
            raise ShapeError(
                f"Dimension {dim} of these sparse rows has sizes from {low} to {high}, so they "
                "don't make one sparse tensor. Read them as a Ragged, and call .rows()."
            )
    return [size for size, _ in spans]

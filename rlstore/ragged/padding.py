"""Packed rows to and from one padded tensor."""

import math
from numbers import Number

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, CapacityError, DtypeError, ShapeError, UnsupportedError
from rlstore.ragged.layout import (
    SIGNED,
    Packed,
    holds_integers,
    owners_of,
    places_of,
    rank_of,
    row_order,
    span_of,
    take_rows,
    take_units,
    units_of,
)


def unpad(x: Tensor, lengths: Tensor) -> Packed:
    """Keep the first `lengths[i]` of each `x[i]`, for `x` of `[*lengths.shape, longest, ...]`."""
    if not holds_integers(lengths):
        raise DtypeError(
            f"lengths must be integers, but is {lengths.dtype}. "
            "For a mask, use Ragged.from_padded(x, mask=mask)."
        )
    batch_ndim = lengths.dim()
    if x.dim() <= batch_ndim or x.shape[:batch_ndim] != lengths.shape:
        raise ShapeError(
            f"x has shape {tuple(x.shape)}, but must begin with the shape of lengths, "
            f"{tuple(lengths.shape)}, followed by the padded dimension. "
            "For a mask, use Ragged.from_padded(x, mask=mask)."
        )
    extents = lengths.to(x.device, torch.int64, copy=True).reshape(-1, 1)
    (low, high), width = span_of(extents), x.shape[batch_ndim]
    if low < 0 or high > width:
        raise ShapeError(f"lengths run from {low} to {high}, but must be from 0 to {width}.")
    starts = torch.arange(len(extents), device=x.device) * width
    return take_rows(Packed(x.flatten(0, batch_ndim), extents, (0,)), starts)


def unmask(x: Tensor, mask: Tensor) -> Packed:
    """Keep `x[i][mask[i]]` for each i, for `x` of `[*mask.shape, ...]`."""
    if not mask.dim() or x.shape[: mask.dim()] != mask.shape:
        raise ShapeError(
            f"x has shape {tuple(x.shape)}, but must begin with the shape of mask, "
            f"{tuple(mask.shape)}: the batch, followed by the padded dimension."
        )
    kept = mask.to(x.device, torch.bool)
    if mask.dtype != torch.bool and not torch.equal(kept.to(mask), mask):
        raise DtypeError("mask must hold booleans, or only 0 and 1, with 1 where the data is real.")
    values = take_units(x.flatten(0, mask.dim() - 1), kept.flatten().nonzero().squeeze(1))
    return Packed(values, kept.sum(-1).reshape(-1, 1), (0,))


def pad(packed: Packed, fill: complex, side: str = "right") -> tuple[Tensor, Tensor]:
    """The rows as `[n, *largest row]`, and a mask `[n, *largest varying sizes]` of real units."""
    if side not in ("left", "right"):
        raise ArgumentError(f'side must be "left" or "right", but is {side!r}.')
    if packed.indices is not None:
        raise UnsupportedError("Padding would make these sparse rows dense. Use .rows().")
    values, extents = packed.values, packed.extents
    _check_fill(fill, values.dtype)
    largest = [span_of(sizes)[1] for sizes in extents.unbind(1)]
    grid, fixed = (len(extents), *largest), values.shape[1:]
    try:
        padded = values.new_full((math.prod(grid), *fixed), fill)
        mask = values.new_zeros(math.prod(grid), dtype=torch.bool)
    except RuntimeError as error:
        raise CapacityError(
            f"Padding to shape {(*grid, *fixed)} needs more memory than can be allocated. "
            "Pad fewer rows at once, or use the segment operations."
        ) from error

    units = units_of(extents)
    owners = owners_of(units, len(values))
    places = places_of(units, owners)
    target = owners * math.prod(largest)
    for axis in range(len(largest) - 1, 0, -1):
        size = extents[:, axis].index_select(0, owners)
        target += places % size * math.prod(largest[axis + 1 :])
        places //= size
    target += places * math.prod(largest[1:])
    if side == "left":
        strides = extents.new_tensor(
            [math.prod(largest[axis + 1 :]) for axis in range(len(largest))]
        )
        target += ((extents.new_tensor(largest) - extents) * strides).sum(1).index_select(0, owners)

    signed = SIGNED.get(values.dtype)
    if signed is None:
        padded.index_copy_(0, target, values)
    else:
        padded.view(signed).index_copy_(0, target, values.view(signed))
    order = row_order(packed.dims, rank_of(packed))
    padded = padded.view(*grid, *fixed).permute(0, *(d + 1 for d in order)).contiguous()
    return padded, mask.index_fill_(0, target, True).view(grid)


def _check_fill(fill: complex, dtype: torch.dtype) -> None:
    if not isinstance(fill, Number):
        raise ArgumentError(f"fill must be a number, but is {fill!r}.")
    try:
        stored = torch.full((), fill, dtype=dtype).item()
    except (RuntimeError, OverflowError):
        stored = None
    rounds = dtype.is_floating_point or dtype.is_complex
    if stored is None or (stored != fill and not rounds):
        raise DtypeError(f"fill={fill!r} doesn't fit {dtype}. Choose another, or convert the rows.")

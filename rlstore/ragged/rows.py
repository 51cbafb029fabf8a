"""Measuring, filling, joining and cutting the rows of jagged NestedTensors and of `Ragged`s."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.layout import Packed, holds_integers, offsets_of, rank_of, row_text, take_rows
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.packed import pack_dense
from rlstore.ragged.segments import Segments, check_same_batch

Bound = int | Tensor | Sequence[int] | None


def lengths(x: Tensor) -> Tensor:
    """The size of the varying dimension in each row of `x`, as int64 `[*batch]`.

    If several dimensions vary, it is the product of their sizes.
    """
    rows = Segments(x)
    return rows.batched(rows.units.clone())


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Repeat `values[i]` along the varying dimensions of row i of `like`, in the type of `like`.

    `values` is `[*batch, *fixed]`. If it has fewer fixed dimensions than `like`, it gains leading
    ones, so that the result broadcasts against `like`.
    """
    rows = Segments(like, "like")
    each = _for_each_row("values", values, rows)
    missing = rows.values.dim() - each.dim()
    each = each[(slice(None), *[None] * missing)]
    # Torch can't broadcast a jagged tensor in the dimensions before its varying one.
    leading = rows.values.shape[1 : 1 + max(min(missing, rows.packed.dims[0]), 0)]
    flat = rows.spread(each.expand(-1, *leading, *each.shape[1 + len(leading) :]))
    return rows.in_kind(Packed(flat, rows.packed.extents, rows.packed.dims))


def _for_each_row(name: str, given: object, rows: Segments) -> Tensor:
    """`[*batch, ...]` as `[rows, ...]`, on the rows' device."""
    if not isinstance(given, Tensor):
        try:
            given = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DtypeError(f"{name} must be a tensor, but is {describe(given)}.") from error
    if not is_dense(given):
        raise DtypeError(f"{name} must be a dense tensor, but is {describe(given)}.")
    count = len(rows.batch)
    if given.shape[:count] != rows.batch:
        raise ShapeError(
            f"{name} has shape {tuple(given.shape)}, but must begin with the batch shape of "
            f"{rows.name}, {tuple(rows.batch)}: one value for each row."
        )
    return given.reshape(rows.units.shape[0], *given.shape[count:]).to(rows.values.device)


def cat_rows(parts: Sequence[Tensor]) -> Tensor:
    """Join row i of each of `parts` along its varying dimension.

    A dense part is `[*batch, *row]`. The result has the type of the first ragged part.
    """
    listed = isinstance(parts, (list, tuple))
    ragged = [i for i, part in enumerate(parts) if not is_dense(part)] if listed else []
    if not ragged:
        raise ArgumentError("parts must be a list of tensors, of which at least one is ragged.")
    opened = {i: _with_one_varying(parts[i], f"Part {i}") for i in ragged}
    first = opened[ragged[0]]
    packs = []
    for i, part in enumerate(parts):
        if i in opened:
            check_same_batch(first, opened[i])
            packed = opened[i].packed
        else:
            each = _for_each_row(f"Part {i}", part, first)
            if each.dim() - 1 != rank_of(first.packed):
                raise ShapeError(
                    f"Part {i} has rows {list(each.shape[1:])}, but {first.name} has "
                    f"{row_text(first.packed)}. To add one element, unsqueeze that dimension."
                )
            packed = pack_dense(each, first.packed.dims)
        if packed.dims != first.packed.dims or packed.values.shape[1:] != first.values.shape[1:]:
            raise ShapeError(
                f"Part {i} has rows {row_text(packed)}, but {first.name} has "
                f"{row_text(first.packed)}. They must differ in the varying size alone. To join "
                "features, use map_values(lambda a, b: torch.cat([a, b], -1), x, y)."
            )
        packs.append(packed)
    # Each part's share of a row is a piece of one pool. Read the pieces row by row.
    values = torch.cat([packed.values for packed in packs])
    sizes = torch.stack([packed.extents[:, 0] for packed in packs])
    starts = offsets_of(sizes.flatten())[:-1].view(sizes.shape)
    pieces = Packed(values, sizes.t().reshape(-1, 1), first.packed.dims)
    joined = take_rows(pieces, starts.t().flatten(), total=values.shape[0])
    return first.in_kind(Packed(joined.values, sizes.sum(0).unsqueeze(1), joined.dims))


def slice_rows(x: Tensor, start: Bound = None, stop: Bound = None) -> Tensor:
    """`row[start:stop]` along the varying dimension of each row, in the type of `x`.

    A bound is a number, or integers `[*batch]` with one for each row. As in a Python slice, it may
    be negative, beyond the row, or None.
    """
    rows = _with_one_varying(x, "x")
    first = torch.zeros_like(rows.units) if start is None else _positions("start", start, rows)
    last = rows.units if stop is None else _positions("stop", stop, rows)
    cut = Packed(rows.values, (last - first).clamp_min(0).unsqueeze(1), rows.packed.dims)
    return rows.in_kind(take_rows(cut, offsets_of(rows.units)[:-1] + first))


def _positions(name: str, bound: Bound, rows: Segments) -> Tensor:
    """Where a bound of a slice falls in each row, from 0 to the row's length."""
    units = rows.units
    if isinstance(bound, (int, Integral)) and not isinstance(bound, bool):
        at = torch.full_like(units, max(min(int(bound), 2**62), -(2**62)))
    elif isinstance(bound, (bool, float)):
        raise DtypeError(f"{name} must be an integer, but is {bound!r}.")
    else:
        single = isinstance(bound, Tensor) and not bound.dim()
        at = _for_each_row(name, bound.expand(rows.batch) if single else bound, rows)  # type: ignore[union-attr]
        if not holds_integers(at):
            raise DtypeError(f"{name} must hold integers, but is {at.dtype}.")
        if at.shape[1:].numel() != 1:
            raise ShapeError(f"{name} must have one integer for each row, but has {at.shape[1:]}.")
        at = at.flatten().long()
    return torch.where(at < 0, at + units, at).clamp_min(0).minimum(units)


def _with_one_varying(x: Tensor, name: str) -> Segments:
    rows = Segments(x, name)
    if len(rows.packed.dims) != 1:
        raise ShapeError(
            f"{name} must vary in one dimension, but has rows {row_text(rows.packed)}. "
            "Change each of its .rows(), and call Ragged.from_list."
        )
    return rows

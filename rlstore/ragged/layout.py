"""`Packed`, rows of different sizes laid end to end, and the ways to rearrange one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.tracing import tracing

# `pickle` writes a tensor of these dtypes, and then can't read it. Each has its signed twin here.
NEVER_UNPICKLED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True, slots=True, eq=False, repr=False)  # pickles rely on the first two
class Packed:
    """n rows end to end: the form in which the layers hand each other variable-sized data.

    Strided rows: `dims` are the varying dimensions of a row, sorted, and `extents` holds their
    sizes, `[n, len(dims)]`. A row is stored with those dimensions moved to the front and
    flattened into *units*, so `values` is `[total units, *fixed dimensions]`.

    Sparse COO rows: `dims` is empty and a unit is one stored element. `extents` is `[n, 1]`,
    `values` is `[total, *dense dimensions]`, `indices` is `[total, sparse_dim]`, and `shapes`
    holds the sizes of each row's sparse dimensions, `[n, sparse_dim]`.

    All tensors are on one device, and all but `values` are int64.
    """

    values: Tensor
    extents: Tensor
    dims: tuple[int, ...]
    indices: Tensor | None = None
    shapes: Tensor | None = None


def rank_of(packed: Packed) -> int:
    """The number of dimensions of a row."""
    varying = len(packed.dims) if packed.shapes is None else packed.shapes.shape[1]
    return varying + packed.values.dim() - 1


def fixed_dims(dims: tuple[int, ...], rank: int) -> list[int]:
    """The dimensions of a row other than the varying `dims`."""
    # Under `dynamic=True` the dims are symbolic, and torch 2.11 then traces `in` wrongly.
    return [d for d in range(rank) if all([d != dim for dim in dims])]  # noqa: C419 (traceable)


def units_of(extents: Tensor) -> Tensor:
    """How many units each row has."""
    return extents[:, 0] if extents.shape[1] == 1 else extents.prod(1)


def holds_integers(tensor: Tensor) -> bool:
    """Whether a tensor has an integer dtype. Booleans don't count."""
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def offsets_of(units: Tensor) -> Tensor:
    """The n + 1 boundaries of rows that lie end to end."""
    return torch.constant_pad_nd(units.cumsum(0), (1, 0))


def owners_of(units: Tensor, total: int) -> Tensor:
    """The row that each of the `total` units belongs to."""
    return torch.repeat_interleave(units, output_size=total)


def places_of(units: Tensor, owners: Tensor) -> Tensor:
    """The position of each unit within its row."""
    firsts = (units.cumsum(0) - units).index_select(0, owners)
    return torch.arange(owners.shape[0], device=owners.device) - firsts


def stored_order(dims: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """A row's dimensions in the order in which they are stored: the varying ones first."""
    return (*dims, *fixed_dims(dims, rank))


def row_order(dims: tuple[int, ...], rank: int) -> list[int]:
    """The permutation that undoes `stored_order`."""
    order = stored_order(dims, rank)
    return [order.index(d) for d in range(rank)]


def checked_dims(dims: Iterable[int], rank: int) -> tuple[int, ...]:
    """`dims` sorted and made non-negative, if they are distinct dimensions of such a row."""
    if rank == 0:
        raise ShapeError(
            "A row must have a dimension that can vary, but is 0-dimensional. "
            "Use a dense tensor, or unsqueeze each row."
        )
    given = tuple(dims)
    if not given or not all(isinstance(d, Integral) and not isinstance(d, bool) for d in given):
        raise ArgumentError(f"The varying dimensions must be one or more integers, not {given}.")
    found = sorted({int(d) % rank for d in given if -rank <= d < rank})
    if len(found) != len(given):
        raise ShapeError(
            f"The varying dimensions are given as {given}, but must be distinct dimensions "
            f"of a row, which has {rank}."
        )
    return tuple(found)


def row_shapes(packed: Packed) -> Tensor:
    """The full shape of each row, as int64 `[n, rank]`."""
    extents = packed.extents
    fixed = extents.new_tensor(packed.values.shape[1:]).expand(extents.shape[0], -1)
    if packed.shapes is not None:
        return torch.cat([packed.shapes, fixed], 1)
    return torch.cat([extents, fixed], 1)[:, row_order(packed.dims, rank_of(packed))]


def row_text(packed: Packed) -> str:
    """The shape of a row for a message, with * where the size varies: "[*, 8]"."""
    sizes = [str(size) for size in packed.values.shape[1:]]
    for dim in packed.dims or range(rank_of(packed) - len(sizes)):
        sizes.insert(dim, "*")
    return f"[{', '.join(sizes)}]"


def take_rows(
    pool: Packed,
    starts: Tensor,
    rows: Tensor | None = None,
    may_view: bool = False,
    total: int | None = None,
) -> Packed:
    """Some rows (by default all) of a pool whose row i begins at unit `starts[i]`.

    The values are a copy, unless `may_view` is set and those rows already lie end to end.
    `total` is their number of units, if the caller knows it.
    """
    extents, shapes = pool.extents, pool.shapes
    if rows is not None:
        extents, starts = extents.index_select(0, rows), starts.index_select(0, rows)
        shapes = None if shapes is None else shapes.index_select(0, rows)
    units = units_of(extents)
    ends = units.cumsum(0)
    if total is None:
        total = int(ends[-1]) if ends.shape[0] else 0
    shifts = starts + units - ends  # from where each row will be to where it is
    if may_view and not tracing():
        low, high = span_of(shifts)
        if low == high:
            indices = None if pool.indices is None else pool.indices[low : low + total]
            return Packed(pool.values[low : low + total], extents, pool.dims, indices, shapes)
    source = shifts.index_select(0, owners_of(units, total))
    source += torch.arange(total, device=source.device)
    indices = None if pool.indices is None else take_units(pool.indices, source)
    return Packed(take_units(pool.values, source), extents, pool.dims, indices, shapes)


def first_rows(packed: Packed, count: int) -> Packed:
    """A view of the first `count` rows."""
    extents = packed.extents[:count]
    total = int(units_of(extents).sum())
    indices = None if packed.indices is None else packed.indices[:total]
    shapes = None if packed.shapes is None else packed.shapes[:count]
    return Packed(packed.values[:total], extents, packed.dims, indices, shapes)


SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take_units(values: Tensor, source: Tensor) -> Tensor:
    """`values[source]`, also for the unsigned types that `index_select` lacks."""
    if values.dtype in SIGNED:
        return values.view(SIGNED[values.dtype]).index_select(0, source).view(values.dtype)
    return values.index_select(0, source)


def with_dims(packed: Packed, dims: Iterable[int]) -> Packed:
    """The same rows, laid out for other varying dimensions."""
    dims = tuple(dims)
    if dims == packed.dims:
        return packed
    if packed.indices is not None:
        raise DtypeError(f"Sparse rows have no varying dimensions to set, but {dims} were given.")
    rank = rank_of(packed)
    dims = checked_dims(dims, rank)
    shapes = row_shapes(packed)
    old, new = stored_order(packed.dims, rank), stored_order(dims, rank)
    sizes = dict(zip(old[len(packed.dims) :], packed.values.shape[1:], strict=True))
    for dim in set(packed.dims) - set(dims):
        sizes[dim] = _only_size(shapes[:, dim], dim, dims)
    fixed = [sizes[d] for d in new[len(dims) :]]
    extents = shapes[:, dims]

    values = packed.values
    if old != new:
        # Trailing dimensions that are fixed and stay in place move as whole blocks.
        lead = max(len(dims), len(packed.dims), *(i + 1 for i in range(rank) if old[i] != new[i]))
        blocks = values.flatten(0, lead - len(packed.dims))
        values = take_units(blocks, _transposition(shapes, old[:lead], new[:lead], len(blocks)))
    return Packed(values.reshape(int(units_of(extents).sum()), *fixed), extents, dims)


def _only_size(sizes: Tensor, dim: int, dims: tuple[int, ...]) -> int:
    low, high = span_of(sizes)
    if low != high:
        raise ShapeError(
            f"Dimension {dim} of the rows has sizes from {low} to {high}, but only "
            f"{dims} may vary. Declare dimension {dim} as varying too."
        )
    return low


def span_of(sizes: Tensor) -> tuple[int, int]:
    """The least and the greatest of some sizes; zeros if there are none."""
    if not sizes.numel():
        return 0, 0
    low, high = torch.aminmax(sizes)
    return int(low), int(high)


def _transposition(shapes: Tensor, old: Sequence[int], new: Sequence[int], total: int) -> Tensor:
    """For each element of rows stored in the order `new`, its position when stored in `old`."""
    counts = shapes[:, old].prod(1)
    owners = owners_of(counts, total)
    places = places_of(counts, owners)
    source = torch.arange(total, device=shapes.device) - places
    for dim in reversed(new):
        size = shapes[:, dim].index_select(0, owners)
        stride = shapes[:, old[old.index(dim) + 1 :]].prod(1).index_select(0, owners)
        source += places % size * stride
        places //= size
    return source


def concat(packs: Sequence[Packed]) -> Packed:
    """The rows of all `packs`, in fresh memory. A dimension that differs between them varies."""
    if not packs:
        raise ArgumentError("There are no rows to join: give at least one.")
    first = packs[0]
    for other in packs[1:]:
        _check_joinable(first, other)
    indices = shapes = None
    if first.indices is not None:
        indices = torch.cat([p.indices for p in packs if p.indices is not None])
        shapes = torch.cat([p.shapes for p in packs if p.shapes is not None])
    elif len(layouts := {(p.dims, p.values.shape[1:]) for p in packs}) > 1:
        rank = rank_of(first)
        varying = {d for dims, _ in layouts for d in dims}
        sizes: dict[int, int] = {}
        for dims, fixed in layouts:
            for dim, size in zip(stored_order(dims, rank)[len(dims) :], fixed, strict=True):
                if sizes.setdefault(dim, size) != size:
                    varying.add(dim)
        packs = [with_dims(p, sorted(varying)) for p in packs]
    values, extents = torch.cat([p.values for p in packs]), torch.cat([p.extents for p in packs])
    return Packed(values, extents, packs[0].dims, indices, shapes)


def _check_joinable(first: Packed, other: Packed) -> None:
    a, b = first.values, other.values
    if (first.indices is None) != (other.indices is None):
        raise DtypeError("Some rows are sparse and some are strided. Convert them to one layout.")
    if a.dtype != b.dtype or a.device != b.device:
        raise DtypeError(
            f"Some rows are {a.dtype} on {a.device} and some are {b.dtype} on {b.device}. "
            "Convert them to one dtype and device."
        )
    if rank_of(first) != rank_of(other):
        raise ShapeError(
            f"Some rows have {rank_of(first)} dimensions and some have {rank_of(other)}. "
            "Sizes may vary, but the number of dimensions may not."
        )
    if first.indices is not None and a.shape[1:] != b.shape[1:]:
        raise ShapeError(
            f"Some sparse rows have dense dimensions {tuple(a.shape[1:])} and some have "
            f"{tuple(b.shape[1:])}. Only the sizes of sparse dimensions may vary."
        )


def sparse_tensor(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """An uncoalesced COO tensor from `[sparse_dim, nnz]` indices known to be in bounds."""
    if max(accumulate(shape, lambda a, b: a * b), default=1) >= 2**63:
        raise ShapeError(
            f"A sparse tensor of shape {tuple(shape)} has {math.prod(shape):.3g} elements, and "
            "torch can't count past 2**63. Read fewer rows at once."
        )
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False)


def unpack_rows(packed: Packed) -> list[Tensor]:
    """Each row as a tensor in its own shape: a view of `packed.values`."""
    if not packed.extents.shape[0]:
        return []
    units = units_of(packed.extents).tolist()
    pieces, fixed = packed.values.split_with_sizes(units), packed.values.shape[1:]
    if packed.indices is not None and packed.shapes is not None:
        indices = packed.indices.t().split_with_sizes(units, 1)
        return [
            sparse_tensor(where.contiguous(), piece, (*shape, *fixed))
            for where, piece, shape in zip(indices, pieces, packed.shapes.tolist(), strict=True)
        ]
    if packed.dims == (0,):
        return list(pieces)
    order = row_order(packed.dims, rank_of(packed))
    return [
        piece.reshape(*extent, *fixed).permute(order)
        for piece, extent in zip(pieces, packed.extents.tolist(), strict=True)
    ]

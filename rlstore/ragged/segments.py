"""Sums, maxima and softmaxes within each row, for jagged NestedTensors and `Ragged` alike.

Each works over all the varying dimensions of a row at once, and keeps its fixed dimensions.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.jagged import is_jagged, jagged_of, open_jagged, shared_offsets
from rlstore.ragged.layout import Packed, owners_of, units_of
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.packed import pack_nested
from rlstore.ragged.tensor import Ragged
from rlstore.ragged.tracing import differ, tracing


class Segments:
    """The flat values of a jagged NestedTensor or a `Ragged`, with reductions over its rows.

    It also remembers the argument's type and batch shape, so that results can be given the same.
    """

    _owners: Tensor | None = None

    def __init__(self, x: Tensor, name: str = "x", sparse: bool = False) -> None:
        self.name = name
        self._offsets: Tensor | None = None
        self._nested = not isinstance(x, Ragged)
        if isinstance(x, Ragged):
            self.packed = x._packed()
        elif not (is_jagged(x) or (isinstance(x, Tensor) and x.is_nested)):
            raise DtypeError(
                f"{name} must be a jagged NestedTensor or a Ragged, but is {describe(x)}. "
                "Convert it with Ragged.from_list or Ragged.from_padded."
            )
        elif type(x) is Tensor:  # a strided NestedTensor
            self.packed = pack_nested(x)
        else:
            values, lengths, dim, self._offsets = open_jagged(x)
            self.packed = Packed(values, lengths.unsqueeze(1), (dim,))
        if self.packed.indices is not None and not sparse:
            raise DtypeError(f"{name} has sparse rows, but must have strided ones.")
        self.values = self.packed.values
        self.units = units_of(self.packed.extents)
        self.batch = self.units.shape if self._nested else x.shape

    @property
    def owners(self) -> Tensor:
        """The row of each unit."""
        if self._owners is None:
            self._owners = owners_of(self.units, self.values.shape[0])
        return self._owners

    def floats(self) -> Tensor:
        """The values, which must be floating, in at least single precision."""
        if not self.values.is_floating_point():
            raise DtypeError(
                f"{self.name} must be floating, but is {self.values.dtype}. Call .float() on it."
            )
        return _widened(self.values)

    def sum(self, values: Tensor) -> Tensor:
        """`[units, ...]` to `[rows, ...]`."""
        if _fits_embedding_bag(values):  # which sums runs of vectors four times as fast
            units = torch.arange(values.shape[0], device=values.device)
            return torch.embedding_bag(values, units, self.units.cumsum(0) - self.units)[0]
        zeros = values.new_zeros(self.units.shape + values.shape[1:])
        return zeros.index_add_(0, self.owners, values)

    def extreme(self, values: Tensor, reduce: str, start: float, counted: bool = True) -> Tensor:
        """`[units, ...]` to `[rows, ...]`, by "amax" or "amin". An empty row gives `start`.

        Unless `counted` is False, which is slower, `start` also competes in the other rows.
        """
        index = _along_rows(self.owners, values).expand_as(values)
        result = values.new_full(self.units.shape + values.shape[1:], start)
        return result.scatter_reduce_(0, index, values, reduce, include_self=counted)

    def spread(self, per_row: Tensor) -> Tensor:
        """`[rows, ...]` to `[units, ...]`."""
        return per_row.index_select(0, self.owners)

    def softmax_parts(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values less their row's maximum, their exponentials, and each row's sum of those.

        A row of nothing but -inf gets a finite maximum and a positive sum, so it yields no NaN.
        Any other row sums to at least 1, where the term added for that rounds away.
        """
        peaks = self.extreme(values.detach(), "amax", torch.finfo(values.dtype).min)
        shifted = values - self.spread(peaks)
        weights = shifted.exp()
        totals = self.sum(weights)
        return shifted, weights, totals + 2.0**-60

    def log_softmax(self, values: Tensor) -> Tensor:
        """`[units, ...]`, normalised within each row."""
        shifted, _, totals = self.softmax_parts(values)
        return shifted - self.spread(totals.log())

    def batched(self, per_row: Tensor) -> Tensor:
        """`[rows, ...]` as `[*batch, ...]`."""
        return per_row if len(self.batch) == 1 else per_row.view(self.batch + per_row.shape[1:])

    def rebuilt(self, values: Tensor) -> Tensor:
        """The argument's rows with other values, in the argument's type."""
        dims = self.packed.dims
        if values.dim() != self.values.dim():
            dims = tuple(range(len(dims)))
        own = self.packed
        return self.in_kind(Packed(values, own.extents, dims, own.indices, own.shapes))

    def in_kind(self, packed: Packed) -> Tensor:
        """As many rows as the argument has, in its type and batch shape."""
        if not self._nested:
            return Ragged._from_packed(packed, self.batch)
        if packed.extents is self.packed.extents and self._offsets is not None:
            return jagged_of(packed, self._offsets)
        return jagged_of(packed, shared_offsets(packed.extents[:, 0]))


def _along_rows(vector: Tensor, values: Tensor) -> Tensor:
    """Shape `vector` to broadcast against the first dimension of `values`."""
    return vector if values.dim() == 1 else vector.view(-1, *[1] * (values.dim() - 1))


def _fits_embedding_bag(values: Tensor) -> bool:
    """Its backward pass is slow, and it has no forward-mode derivative."""
    if values.requires_grad or tracing() or values.dim() != 2 or values.dtype != torch.float32:
        return False
    return values.is_cpu and values.numel() > 0 and unpack_dual(values).tangent is None


def _widened(values: Tensor) -> Tensor:
    """A running sum in half precision soon stops growing, so add in single precision."""
    return values.float() if values.element_size() < 4 else values


def segment_sum(x: Tensor) -> Tensor:
    """The sum of each row of `x`, as a dense `[*batch, *fixed]`. An empty row gives 0.

    Integers and booleans give int64, as in `torch.sum`.
    """
    rows = Segments(x)
    values = rows.values
    if values.is_floating_point():
        return rows.batched(rows.sum(_widened(values)).to(values.dtype))
    return rows.batched(rows.sum(values if values.is_complex() else values.long()))


def segment_mean(x: Tensor) -> Tensor:
    """The mean of each row of `x`, as a dense `[*batch, *fixed]`. An empty row gives 0."""
    rows = Segments(x)
    totals = rows.sum(rows.floats())
    means = totals / _along_rows(rows.units.clamp_min(1), totals)
    return rows.batched(means.to(rows.values.dtype))


def segment_max(x: Tensor) -> Tensor:
    """The maximum of each row of `x`, as a dense `[*batch, *fixed]`. An empty row gives 0.

    Ties share the gradient equally, as in `torch.amax`.
    """
    rows = Segments(x)
    values = rows.values
    if values.is_complex():
        raise DtypeError(f"x must be real to have a maximum, but is {values.dtype}.")
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        raise DtypeError(f"Torch can't take the maximum of {values.dtype}. Convert x with .long().")
    if not values.requires_grad:
        return rows.batched(rows.extreme(values, "amax", 0, counted=False))
    # Torch counts the starting value among the ties even when told to leave it out, so a start
    # of 0 would halve the gradient of a maximum of 0. NaN ties with nothing.
    peaks = rows.extreme(values, "amax", math.nan, counted=False)
    return rows.batched(peaks.masked_fill(_along_rows(rows.units == 0, peaks), 0))


def segment_softmax(x: Tensor) -> Tensor:
    """The softmax within each row, in the type of `x`. A row of only -inf gives zeros."""
    rows = Segments(x)
    _, weights, totals = rows.softmax_parts(rows.floats())
    return rows.rebuilt((weights / rows.spread(totals)).to(rows.values.dtype))


def segment_log_softmax(x: Tensor) -> Tensor:
    """The log-softmax within each row, in the type of `x`. A row of only -inf stays so."""
    rows = Segments(x)
    return rows.rebuilt(rows.log_softmax(rows.floats()).to(rows.values.dtype))


def map_values(fn: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """Call `fn` once on the values of all rows, `[total, *fixed]`, and cut the result like `x`.

    `fn` may change the fixed dimensions and the dtype, but must not write to its argument. If it
    changes the number of dimensions, the varying ones come first in the result's rows. `others`
    must have the same varying sizes as `x`; their values are `fn`'s further arguments.
    """
    if not callable(fn):
        raise ArgumentError(f"fn must be callable, but is {describe(fn)}. Call map_values(fn, x).")
    rows = Segments(x, sparse=len(others) == 0)
    more = [Segments(other, f"Argument {i}") for i, other in enumerate(others, 3)]
    for other in more:
        check_same_rows(rows, other)
    result = fn(rows.values, *(other.values for other in more))
    if not is_dense(result):
        raise DtypeError(f"fn must return a dense tensor, but returned {describe(result)}.")
    if result.shape[:1] != rows.values.shape[:1]:
        raise ShapeError(
            f"fn was given shape {tuple(rows.values.shape)} and returned {tuple(result.shape)}, "
            "but must keep the first dimension, which runs through all the rows."
        )
    if result.device != rows.values.device:
        raise DtypeError(
            f"fn moved the values from {rows.values.device} to {result.device}. Use x.to(device)."
        )
    return rows.rebuilt(result)


def check_same_batch(first: Segments, second: Segments) -> None:
    """Refuse two arguments whose rows don't pair up."""
    if first.batch != second.batch:
        raise ShapeError(
            f"{second.name} has batch shape {tuple(second.batch)}, "
            f"but {first.name} has {tuple(first.batch)}."
        )
    if first.values.device != second.values.device:
        raise DtypeError(
            f"{second.name} is on {second.values.device}, "
            f"but {first.name} is on {first.values.device}."
        )


def check_same_rows(first: Segments, second: Segments) -> None:
    """Refuse two arguments whose units don't pair up."""
    check_same_batch(first, second)
    a, b = first.packed.extents, second.packed.extents
    message = f"{second.name} must have the same varying sizes as {first.name}."
    if a.shape[1] != b.shape[1] or differ(a, b, message):
        raise ShapeError(message)
    if tracing():
        torch._check(first.values.shape[0] == second.values.shape[0])

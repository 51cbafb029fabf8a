"""Into and out of `torch.jagged` NestedTensors. Every use of their private parts is here."""

from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from rlstore.errors import DtypeError, ShapeError, UnsupportedError
from rlstore.ragged.layout import Packed, offsets_of, span_of, take_rows
from rlstore.ragged.tracing import fails, tracing

_OFFSETS: WeakValueDictionary[tuple[torch.device, bytes], Tensor] = WeakValueDictionary()


@lru_cache(maxsize=4096)
def _length_marker(length: int, role: str) -> Tensor:
    """Torch keeps a row length as the shape of an empty tensor, so these can be shared.

    `torch.compile` would compile again for each length unless it is marked as dynamic, and also
    if the shortest and the longest, the two roles, were one object.
    """
    with torch.inference_mode(False):
        marker = torch.empty(length, 0, device="cpu")
    marker._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return marker


def shared_offsets(lengths: Tensor) -> Tensor:
    """One offsets object for all rows of these lengths: only then can jagged tensors be added."""
    if tracing():
        return offsets_of(lengths)
    key = (lengths.device, lengths.numpy(force=True).tobytes())
    offsets = _OFFSETS.get(key)
    if offsets is None:
        with torch.inference_mode(False):  # a later call, in another mode, may receive them
            offsets = _OFFSETS[key] = offsets_of(lengths)
    return offsets


def make_jagged(values: Tensor, offsets: Tensor, dim: int, shortest: int, longest: int) -> Tensor:
    """A jagged NestedTensor over `values`, whose dimension `dim` is cut at `offsets`.

    Nothing is checked, and `values` is copied only if its gradient is tracked. Results built on
    one `offsets` object can be added. `shortest` and `longest` must be the exact row lengths:
    torch pads and attends by them.
    """
    if tracing():
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, jagged_dim=dim + 1, min_seqlen=shortest, max_seqlen=longest
        )
    spans = {
        "min_seqlen": _length_marker(shortest, "min"),
        "max_seqlen": _length_marker(longest, "max"),
    }
    return _nest(values, offsets, dim + 1, spans)


def _nest(values: Tensor, offsets: Tensor, ragged_idx: int, spans: dict[str, Tensor]) -> Tensor:
    if values.is_inference() != torch.is_inference_mode_enabled():
        # The wrapper and its values must both be inference tensors, or neither.
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            return _nest(values, offsets, ragged_idx, spans)
    if values.requires_grad:
        if torch.is_grad_enabled():
            return _Nest.apply(values, offsets, ragged_idx, spans)
        values = values.detach()
    with torch._C.DisableTorchFunctionSubclass():  # or it asks itself its rank, through Python
        nested = NestedTensor(values, offsets, _ragged_idx=ragged_idx)
    # Given to the constructor, these would be marked for torch.compile, which imports it.
    nested._metadata_cache = spans
    return nested


def _unnest(nt: Any) -> Tensor:
    if tracing():
        return nt.values()
    with torch._C.DisableTorchFunctionSubclass():
        if torch.is_grad_enabled() and nt.requires_grad:
            return _Unnest.apply(nt) if nt._lengths is None else torch._nested_get_values(nt)
    return nt._values.detach()


# Torch's own way in and out is a pair of views, whose backward pass makes a dozen calls through
# Python's dispatcher and takes three times as long as this. These two copy instead: autograd
# wouldn't know that they were views, and would miss an in-place edit of either side.


class _Nest(torch.autograd.Function):
    """Makes a jagged tensor from a copy of its values, and passes the gradient back."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *layout: Any) -> Tensor:
        ctx.set_materialize_grads(False)  # torch can't make jagged zeros here
        return _nest(values.clone(), *layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        return None if grad is None else _unnest(grad), None, None, None


class _Unnest(torch.autograd.Function):
    """Copies the values out of a jagged tensor, and passes the gradient back."""

    @staticmethod
    def forward(ctx: Any, nt: Any) -> Tensor:
        ctx.layout = nt._offsets, nt._ragged_idx, nt._metadata_cache
        return nt._values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _nest(grad.contiguous(), *ctx.layout)


def is_jagged(x: object) -> bool:
    """Whether `x` is a jagged NestedTensor. Asking the tensor itself goes through Python."""
    return isinstance(x, NestedTensor)


def all_values(nt: Any) -> Tensor:
    """The tensor that a jagged NestedTensor has its rows in, holes included."""
    return nt.values() if tracing() else nt._values


def check_jagged(packed: Packed) -> None:
    """Refuse rows that a jagged NestedTensor can't hold."""
    if len(packed.dims) != 1:
        what = f"vary in dimensions {packed.dims}" if packed.dims else "are sparse"
        raise UnsupportedError(
            f"A jagged NestedTensor has strided rows with one varying dimension, but these {what}. "
            "Use .rows() or .padded(), or rlstore.ragged.map_values."
        )


def jagged_values(packed: Packed) -> Tensor:
    """The rows joined along their one varying dimension, as a jagged NestedTensor holds them."""
    check_jagged(packed)
    dim = packed.dims[0]
    return (packed.values.movedim(0, dim) if dim else packed.values).contiguous()


def jagged_of(packed: Packed, offsets: Tensor | None = None) -> Tensor:
    """Rows with one varying dimension as a jagged NestedTensor, on `offsets` if given."""
    values, lengths, dim = jagged_values(packed), packed.extents[:, 0], packed.dims[0]
    offsets = offsets_of(lengths) if offsets is None else offsets
    return make_jagged(values, offsets, dim, *span_of(lengths))


def values_on(nt: Tensor, offsets: Tensor) -> Tensor | None:
    """The values of `nt` if it is jagged along its rows' first dimension, on these `offsets`."""
    if type(nt) is not NestedTensor or nt._offsets is not offsets:
        return None
    return _unnest(nt) if nt._lengths is None and nt._ragged_idx == 1 else None


def open_jagged(nt: Any) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """Check a jagged NestedTensor, and return `(values, lengths, dim, offsets)`.

    `values` has the rows end to end along its first dimension, which is dimension `dim` of a row.
    `offsets` is the tensor's own object, or None if holes had to be left out.
    """
    values, own, holes, dim = _unnest(nt), nt._offsets, nt._lengths, nt._ragged_idx - 1
    if dim:
        values = values.movedim(dim, 0)
    for part in (own, holes):
        if part is not None and part.dtype not in (torch.int64, torch.int32):
            raise DtypeError(f"Jagged offsets and lengths must be int64, but are {part.dtype}.")
    offsets, total = own.long(), values.shape[0]
    lengths = offsets.diff() if holes is None else holes.long()
    if not lengths.shape[0]:
        return values[:0], lengths, dim, None

    if tracing():
        if holes is not None:
            pool = Packed(values, lengths.unsqueeze(1), (dim,))
            return take_rows(pool, offsets[:-1]).values, lengths, dim, None
        covers = (offsets[0] == 0) & (offsets[-1] == total) & (lengths >= 0).all()
        fails(covers, "A jagged tensor's offsets must rise from 0 to the number of its values.")
        return values, lengths, dim, own

    if holes is None:
        first, last = int(offsets[0]), int(offsets[-1])
    else:
        first, last = int(offsets[:-1].min()), int((offsets[:-1] + lengths).max())
    if int(lengths.min()) < 0:
        row = int(lengths.argmin())
        raise ShapeError(
            f"Row {row} of the jagged tensor has length {int(lengths[row])}. "
            "Its offsets must not decrease, and its lengths must not be negative."
        )
    if first < 0 or last > total:
        raise ShapeError(
            f"The offsets of the jagged tensor run from {first} to {last}, but its values run "
            f"from 0 to {total}. Build it with offsets that lie inside its values."
        )
    if holes is not None:
        pool = Packed(values, lengths.unsqueeze(1), (dim,))
        return take_rows(pool, offsets[:-1]).values, lengths, dim, None
    if last - first != total:
        return values[first:last], lengths, dim, None
    return values, lengths, dim, own

"""Into and out of `torch.jagged` NestedTensors. Every use of their private parts is here."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from rlstore.errors import DtypeError, ShapeError, UnsupportedError
from rlstore.ragged.layout import Packed, offsets_of, span_of, take_rows


@lru_cache(maxsize=4096)
def _length_marker(length: int) -> Tensor:
    """Torch keeps a row length as the shape of an empty tensor, so these can be shared."""
    with torch.inference_mode(False):
        return torch.zeros(length, 0, device="cpu")


def make_jagged(values: Tensor, offsets: Tensor, dim: int, shortest: int, longest: int) -> Tensor:
    """A jagged NestedTensor over `values`, whose dimension `dim` is cut at `offsets`.

    Nothing is checked or copied. Results built on one `offsets` object can be added.
    `shortest` and `longest` must be the exact row lengths: torch pads and attends by them.
    """
    if values.is_inference() != torch.is_inference_mode_enabled():
        # The wrapper and its values must both be inference tensors, or neither.
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            return make_jagged(values, offsets, dim, shortest, longest)
    if values.requires_grad:
        if torch.is_grad_enabled():
            return torch.nested.nested_tensor_from_jagged(
                values, offsets, jagged_dim=dim + 1, min_seqlen=shortest, max_seqlen=longest
            )
        values = values.detach()
    nested = NestedTensor(values, offsets, _ragged_idx=dim + 1)
    # Given to the constructor, these would be marked for torch.compile, which imports it.
    nested._metadata_cache = {
        "min_seqlen": _length_marker(shortest),
        "max_seqlen": _length_marker(longest),
    }
    return nested


def jagged_of(packed: Packed, offsets: Tensor | None = None) -> Tensor:
    """Rows with one varying dimension as a jagged NestedTensor, on `offsets` if given."""
    if len(packed.dims) != 1:
        what = f"vary in dimensions {packed.dims}" if packed.dims else "are sparse"
        raise UnsupportedError(
            f"A jagged NestedTensor has strided rows with one varying dimension, but these {what}. "
            "Use .rows() or .padded()."
        )
    lengths, dim = packed.extents[:, 0], packed.dims[0]
    values = packed.values.movedim(0, dim).contiguous()
    offsets = offsets_of(lengths) if offsets is None else offsets
    return make_jagged(values, offsets, dim, *span_of(lengths))


def open_jagged(nt: Any) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """Check a jagged NestedTensor, and return `(values, lengths, dim, offsets)`.

    `values` has the rows end to end along its first dimension, which is dimension `dim` of a row.
    `offsets` is the tensor's own object, or None if holes had to be left out.
    """
    with torch._C.DisableTorchFunctionSubclass():
        tracked = nt.requires_grad and torch.is_grad_enabled()
        values = torch._nested_get_values(nt) if tracked else nt._values.detach()
    own, holes, dim = nt._offsets, nt._lengths, nt._ragged_idx - 1
    if dim:
        values = values.movedim(dim, 0)
    for part in (own, holes):
        if part is not None and part.dtype not in (torch.int64, torch.int32):
            raise DtypeError(f"Jagged offsets and lengths must be int64, but are {part.dtype}.")
    offsets, total = own.long(), values.shape[0]
    lengths = offsets.diff() if holes is None else holes.long()
    if not lengths.shape[0]:
        return values[:0], lengths, dim, None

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

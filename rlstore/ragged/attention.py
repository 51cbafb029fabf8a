"""Attention within each row, without padding every row to the longest."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlstore.arguments import flag
from rlstore.errors import DtypeError, ShapeError
from rlstore.ragged.layout import Packed, offsets_of, owners_of, places_of, row_text, span_of
from rlstore.ragged.segments import Segments, check_same_batch, check_same_rows
from rlstore.ragged.tracing import tracing

# Rows are attended in groups of similar length. These are the longest rows of the groups: a short
# row gains at most 7 elements of padding, and a long one at most half its length.
_LIMITS = [8, 16, *(size << power for power in range(40) for size in (24, 32))]


def segment_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    """Scaled dot-product attention of each row's queries to that row's keys, in the type of `q`.

    Rows are `[n, heads, d]`. Those of `k` and `v` have one length, which may differ from that of
    `q` unless `causal` is set, where query i sees keys 0 to i. A row without keys gives zeros.
    """
    queries, keys, values = Segments(q, "q"), Segments(k, "k"), Segments(v, "v")
    for rows in (queries, keys, values):
        if rows.packed.dims != (0,) or rows.values.dim() != 3:
            raise ShapeError(
                f"The rows of {rows.name} must be [n, heads, d], and vary in n, but are "
                f"{row_text(rows.packed)}. Split the features into heads with "
                f"map_values(lambda x: x.unflatten(-1, (heads, -1)), {rows.name})."
            )
        if rows.values.dtype != queries.values.dtype or not rows.values.is_floating_point():
            raise DtypeError(
                f"q, k and v must have one floating dtype, but have {queries.values.dtype}, "
                f"{keys.values.dtype} and {values.values.dtype}. Convert them with .float()."
            )
    flat = queries.values, keys.values, values.values
    if flat[0].shape[1:] != flat[1].shape[1:] or flat[0].shape[1] != flat[2].shape[1]:
        raise ShapeError(
            "q, k and v must have as many heads, and q and k the same d, but their rows are "
            f"{', '.join(row_text(rows.packed) for rows in (queries, keys, values))}."
        )
    (check_same_rows if flag("causal", causal) else check_same_batch)(queries, keys)
    check_same_rows(keys, values)
    if tracing():
        from rlstore.ragged.attention_op import opaque_attend

        result = opaque_attend(*flat, queries.units, keys.units, causal)
    else:
        result = attend(*flat, queries.units, keys.units, causal)
    return queries.in_kind(Packed(result, queries.packed.extents, (0,)))


def attend(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: Tensor, k_lengths: Tensor, causal: bool
) -> Tensor:
    """`segment_attention` on flat values `[total, heads, d]` and the lengths of their rows."""
    if not q_lengths.shape[0]:
        return v.clone()
    method = _in_one_kernel if _has_kernel(q, k, v) else _in_groups
    return method(q, k, v, q_lengths, k_lengths, causal)


def _has_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the device has variable-length FlashAttention for these tensors."""
    if not (q.is_cuda and q.shape[0] and k.shape[0] and q.shape[2] % 8 == 0):
        return False
    as_batch = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    call = torch.backends.cuda.SDPAParams(*as_batch, None, 0.0, False, False)  # type: ignore[arg-type,call-arg]
    return torch.backends.cuda.can_use_flash_attention(call)


def _in_one_kernel(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: Tensor, k_lengths: Tensor, causal: bool
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    offsets = offsets_of(q_lengths).int(), offsets_of(k_lengths).int()
    longest = span_of(q_lengths)[1], span_of(k_lengths)[1]
    window = (-1, 0) if causal else (-1, -1)
    return varlen_attn(q, k, v, *offsets, *longest, window_size=window)  # type: ignore[return-value]


def _in_groups(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: Tensor, k_lengths: Tensor, causal: bool
) -> Tensor:
    """One dense call for each group of rows with similar lengths, padded to the group's longest."""
    limits = q_lengths.new_tensor(_LIMITS)
    kinds = [torch.bucketize(x.contiguous(), limits) for x in (q_lengths, k_lengths)]
    ranked, order = (kinds[0] * len(_LIMITS) + kinds[1]).sort(stable=True)
    _, groups, counts = ranked.unique_consecutive(return_inverse=True, return_counts=True)
    queries = _Padding(q_lengths, q.shape[0], order, groups, counts)
    same = torch.equal(q_lengths, k_lengths)
    keys = queries if same else _Padding(k_lengths, k.shape[0], order, groups, counts)
    results = []
    # A row without keys attends to one of its padding, whose value is 0.
    seen = k_lengths[order].clamp_min(1).view(-1, 1, 1, 1).split_with_sizes(keys.counts)
    groups = zip(queries.pad(q), keys.pad(k), keys.pad(v), seen, strict=True)
    for query, key, value, count in groups:
        # Padding comes last, so a causal query never sees it.
        mask = None if causal else torch.arange(key.shape[2], device=q.device) < count
        result = scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal)
        results.append(result.transpose(1, 2).flatten(0, 1))
    return torch.cat(results).index_select(0, queries.places)


class _Padding:
    """Where the elements of rows lie once the rows are sorted by group, and each group is padded.

    `order` lists the rows by group, `groups` has the group of each of those, and `counts` has the
    number of rows in each group.
    """

    def __init__(
        self, lengths: Tensor, total: int, order: Tensor, groups: Tensor, counts: Tensor
    ) -> None:
        widths = torch.ones_like(counts).scatter_reduce_(0, groups, lengths[order], "amax")
        starts = torch.empty_like(order).index_copy_(0, order, offsets_of(widths[groups])[:-1])
        owners = owners_of(lengths, total)
        self.places = starts.index_select(0, owners) + places_of(lengths, owners)
        self.counts: list[int] = counts.tolist()
        self.sizes: list[int] = (counts * widths).tolist()

    def pad(self, values: Tensor) -> list[Tensor]:
        """Flat values as `[rows, heads, width, d]` for each group."""
        padded = values.new_zeros(sum(self.sizes), *values.shape[1:])
        parts = padded.index_put_((self.places,), values).split_with_sizes(self.sizes)
        return [
            part.unflatten(0, (count, -1)).transpose(1, 2)
            for part, count in zip(parts, self.counts, strict=True)
        ]

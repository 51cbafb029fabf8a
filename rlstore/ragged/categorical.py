"""A categorical distribution whose number of choices differs between batch elements."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from rlstore.errors import ArgumentError, DtypeError, RangeError, ShapeError
from rlstore.ragged.layout import holds_integers, offsets_of
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.segments import Segments, check_same_rows


class RaggedCategorical(Distribution):
    """One choice within each row of `logits`, a jagged NestedTensor or a `Ragged`.

    Rows are `[n]` or `[n, 1]`, and a choice is an index within its row (row-major, if several
    dimensions vary). A logit of -inf masks a choice. A row with nothing to choose, because it is
    empty or all masked, gives the index -1 with log-probability 0, and has entropy 0.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]

    def __init__(self, logits: Tensor) -> None:
        rows = self._rows = Segments(logits, "logits")
        if rows.values.shape[1:].numel() != 1:
            raise ShapeError(
                "logits must have one number for each choice, in rows of shape [n] or [n, 1], "
                f"but its rows have the fixed dimensions {tuple(rows.values.shape[1:])}."
            )
        values = rows.floats().flatten()
        if values.numel() and not float(values.detach().max()) < math.inf:
            row = int(rows.owners[~(values < math.inf)][0])
            raise ArgumentError(
                f"logits must be finite, or -inf to mask a choice, but row {row} has NaN or +inf."
            )
        self._log_probs = rows.log_softmax(values)
        self._starts = offsets_of(rows.units)[:-1]
        self._stuck = rows.extreme(values.detach(), "amax", -math.inf) == -math.inf
        super().__init__(rows.batch, validate_args=False)

    @property
    def logits(self) -> Tensor:
        """The normalised log-probabilities, in the type and shape of the argument."""
        return self._like_argument(self._log_probs)

    @property
    def probs(self) -> Tensor:
        """The probabilities, in the type and shape of the argument."""
        return self._like_argument(self._log_probs.exp())

    @property
    def mode(self) -> Tensor:
        """The likeliest index of each row; the first, among equals."""
        return self._best(self._rows.values.detach().flatten()).view(self.batch_shape)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode, under the name that TensorDict's probabilistic modules look for."""
        return self.mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw int64 indices, `[*sample_shape, *batch]`, by the Gumbel-max trick."""
        log_probs = self._log_probs.detach()
        noise = log_probs.new_empty(len(log_probs), math.prod(sample_shape)).exponential_()
        scores = log_probs.unsqueeze(1) - noise.clamp_min_(torch.finfo(noise.dtype).tiny).log_()
        return self._best(scores.squeeze(1)).t().reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of the indices `value`, which is `[..., *batch]`."""
        index = self._checked(value)
        # Index -1 reads a zero put after the last row.
        table = torch.constant_pad_nd(self._log_probs, (0, 1))
        places = (self._starts + index).masked_fill_(index < 0, len(table) - 1)
        return table.index_select(0, places.flatten()).view(value.shape)

    def entropy(self) -> Tensor:
        """The entropy of each row, `[*batch]`."""
        return self._expected(-self._log_probs)

    def __repr__(self) -> str:
        return f"RaggedCategorical(batch_shape={tuple(self.batch_shape)})"

    def _like_argument(self, flat: Tensor) -> Tensor:
        return self._rows.rebuilt(flat.view(self._rows.values.shape))

    def _expected(self, terms: Tensor) -> Tensor:
        """The mean of `terms` under this distribution. Masked choices add exactly nothing."""
        terms = terms.masked_fill(self._log_probs == -math.inf, 0)
        return self._rows.batched(self._rows.sum(self._log_probs.exp() * terms))

    def _best(self, scores: Tensor) -> Tensor:
        """The index of the first highest of `scores`, `[units, ...]`, within each row."""
        rows, total, tail = self._rows, len(scores), [1] * (scores.dim() - 1)
        beaten = scores < rows.spread(rows.extreme(scores, "amax", -math.inf))
        places = torch.arange(total, device=scores.device).view(-1, *tail)
        best = rows.extreme(places.masked_fill(beaten, total), "amin", total)
        return (best - self._starts.view(-1, *tail)).masked_fill_(self._stuck.view(-1, *tail), -1)

    def _checked(self, value: Tensor) -> Tensor:
        """`value` as int64 `[samples, rows]`, if every index is one of its row's."""
        if not is_dense(value):
            raise DtypeError(f"value must be a dense tensor of indices, but is {describe(value)}.")
        if not holds_integers(value):
            raise DtypeError(f"value must hold integer indices, but is {value.dtype}.")
        extra = value.dim() - len(self.batch_shape)
        if extra < 0 or value.shape[extra:] != self.batch_shape:
            raise ShapeError(
                f"value has shape {tuple(value.shape)}, but must end in the batch shape "
                f"{tuple(self.batch_shape)}: one index for each row, with no trailing 1."
            )
        units = self._rows.units
        index = value.long().reshape(value.shape[:extra].numel(), len(units))
        outside = (index >= units) | (index < -self._stuck.long())
        if outside.any():
            draw, row = outside.nonzero()[0].tolist()
            raise RangeError(
                f"Index {int(index[draw, row])} is not among the {int(units[row])} choices of row "
                f"{row}. Indices count within a row, and -1 is for a row with nothing to choose."
            )
        return index


@register_kl(RaggedCategorical, RaggedCategorical)
def _divergence(p: RaggedCategorical, q: RaggedCategorical) -> Tensor:
    check_same_rows(p._rows, q._rows)
    # A choice that only p can make counts, even if its probability rounds to 0.
    impossible = (q._log_probs == -math.inf) & (p._log_probs > -math.inf)
    finite = p._expected((p._log_probs - q._log_probs).masked_fill(impossible, 0))
    return finite.masked_fill(p._rows.batched(p._rows.sum(impossible.long())) > 0, math.inf)

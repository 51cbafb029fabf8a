"""Group relative policy optimisation (Shao et al., 2024), on rows of tokens."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.arguments import one_of, real
from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.losses.base import Loss
from rlstore.losses.batch import States, per_step, widened
from rlstore.losses.ppo import clipped_ratio
from rlstore.ragged.layout import row_text
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.segments import Segments
from rlstore.ragged.tensor import Ragged
from rlstore.returns.checks import as_flags, holds
from rlstore.schema.keys import NestedKey, as_key

_MASK_FIX = "It is True for the tokens to learn from. To learn from all, pass mask_key=None."


class GRPOLoss(Loss):
    """The loss of group relative policy optimisation (Shao et al., 2024), for a language model.

    It holds no network: it is called on the model's log-probabilities of a batch's tokens. For each
    marked token, with the batch's `"advantage"` A, ρ = π / π_old and δ = log π_ref − log π:

    - `"loss_objective"` = −min(ρ·A, clip(ρ, 1 − `clip_low`, 1 + `clip_high`)·A)
    - `"loss_kl"` = `kl_coeff`·(exp δ − δ − 1), unless `kl_coeff` is 0

    Args:
        mean: `"token"` averages over all marked tokens. `"sequence"` averages within each row,
            and then over the rows that have any.
        mask_key: the entry that marks the tokens to learn from. With None, all count.
        log_prob_key: the entry with log π_old. With None, π_old is the model as it is now.
        ref_log_prob_key: the entry with log π_ref.
    """

    def __init__(
        self,
        *,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        kl_coeff: float = 0.0,
        mean: str = "token",
        mask_key: NestedKey | None = "mask",
        log_prob_key: NestedKey | None = "log_prob",
        ref_log_prob_key: NestedKey = "ref_log_prob",
    ) -> None:
        super().__init__("mean")
        self.clip_low = real("clip_low", clip_low, 0, 0.999)
        self.clip_high = real("clip_high", clip_high)
        self.kl_coeff = real("kl_coeff", kl_coeff)
        self.mean = one_of("mean", mean, ("token", "sequence"))
        self.mask_key = None if mask_key is None else as_key(mask_key)
        self.log_prob_key = None if log_prob_key is None else as_key(log_prob_key)
        self.ref_log_prob_key = as_key(ref_log_prob_key)

    def count(self, data: TensorDictBase) -> Tensor:
        """The divisor of the mean over `data`: its marked tokens, or its rows that have any."""
        states = _states_of(data)
        key = self.mask_key or self.log_prob_key or "tokens"
        entry = states.get(key, _MASK_FIX if self.mask_key else "It gives the rows' lengths.")
        rows = _rows_of(states.name(key), entry, states.shape)
        return self._count(_Tokens(states, rows, self.mask_key))

    def forward(
        self, log_prob: Tensor, data: TensorDictBase, *, total: Tensor | float | None = None
    ) -> TensorDict:
        """The terms and figures for `data`, given the model's `log_prob` of each of its tokens.

        If `data` is a part of a batch, `total` must be `count(batch)`. The parts' results and their
        gradients then add up to those of the whole.
        """
        states = _states_of(data)
        tokens = _Tokens(states, _rows_of("log_prob", log_prob, states.shape), self.mask_key)
        new = tokens.marked("log_prob", tokens.rows.floats().reshape(-1))
        old = new.detach()
        if self.log_prob_key is not None:
            fix = "It is the generator's. If that is the model as it is, pass log_prob_key=None."
            old = tokens.numbers(self.log_prob_key, fix)
        advantage = tokens.advantage().to(new.dtype)
        shares = self._shares(tokens, total, new.dtype)

        log_ratio = new - old
        ratio, is_clipped = clipped_ratio(log_ratio, advantage, self.clip_low, self.clip_high)
        terms = {"loss_objective": -(advantage * ratio * shares).sum()}
        if self.kl_coeff:
            gap = tokens.numbers(self.ref_log_prob_key, "kl_coeff needs it.") - new
            divergence = ((gap.expm1() - gap) * shares).sum()
            terms |= {"loss_kl": self.kl_coeff * divergence, "kl_to_ref": divergence.detach()}
        terms["clip_fraction"] = (is_clipped * shares).sum()
        terms["kl_approx"] = -(log_ratio.detach() * shares).sum()
        return self._result(terms)

    def _count(self, tokens: "_Tokens") -> Tensor:
        return tokens.mask.sum() if self.mean == "token" else tokens.counts().count_nonzero()

    def _shares(
        self, tokens: "_Tokens", total: Tensor | float | None, dtype: torch.dtype
    ) -> Tensor:
        """The weight of each token in the mean."""
        shares = tokens.mask.to(dtype)
        if total is None:
            divisor = self._count(tokens).to(dtype)
        elif is_dense(total) and total.numel() == 1:
            divisor = total.detach().reshape(()).to(shares)
        else:
            divisor = shares.new_full((), real("total", total))
        rule = "total must be count(batch) of the whole batch, which is above 0"
        if not holds((divisor > 0) | ~tokens.mask.any(), rule):
            raise ArgumentError(f"{rule}, but is {total}.")
        if self.mean == "sequence":
            shares = shares / tokens.rows.spread(tokens.counts().clamp_min(1))
        return shares / divisor.masked_fill(divisor == 0, 1)


class _Tokens:
    """A batch's entries with one number for each token of `rows`, as flat vectors.

    Numbers read as 0 outside the mask, so that what is there reaches neither a term nor a gradient.
    """

    def __init__(self, states: States, rows: Segments, mask_key: NestedKey | None) -> None:
        self.states, self.rows = states, rows
        if mask_key is None:
            self.mask = rows.values.new_ones(len(rows.values), dtype=torch.bool)
        else:
            self.mask = as_flags(states.name(mask_key), self._values(mask_key, _MASK_FIX))

    def counts(self) -> Tensor:
        """The number of marked tokens in each row."""
        return self.rows.sum(self.mask.long())

    def numbers(self, key: NestedKey, fix: str) -> Tensor:
        return self.marked(self.states.name(key), widened(self._values(key, fix)))

    def advantage(self) -> Tensor:
        """`"advantage"`, which has one number for each row or for each token."""
        fix = "Fill it with rlstore.tokens.group_advantage."
        entry, shape = self.states.get("advantage", fix), self.states.shape
        if not is_dense(entry) or entry.shape[len(shape) :].numel() != 1:
            return self.numbers("advantage", fix)
        each = per_step(entry.detach(), shape, lambda: '"advantage"').to(self.mask.device)
        return self.marked('"advantage"', self.rows.spread(each.reshape(-1)))

    def marked(self, name: str, values: Tensor) -> Tensor:
        """`values`, which must be finite within the mask, with 0 outside it."""
        values = values.masked_fill(~self.mask, 0)
        finite, rule = values.detach().abs() < math.inf, f"{name} must be finite within the mask"
        if not holds(finite, rule):
            raise ArgumentError(
                f"{rule}, but is {values[~finite][0].item()} in "
                f"{self._row(int(self.rows.owners[~finite][0]))}. Mark that token False."
            )
        return values

    def _values(self, key: NestedKey, fix: str) -> Tensor:
        name = self.states.name(key)
        rows = _rows_of(name, self.states.get(key, fix), self.states.shape)
        found, wanted = rows.units.to(self.rows.units.device), self.rows.units
        rule = f"{name} must have one value for each token"
        if len(rows.values) != len(self.rows.values) or not holds(found == wanted, rule):
            row = int((found != wanted).nonzero()[0])
            raise ShapeError(
                f"{rule}, but has {int(found[row])} in {self._row(row)}, which has "
                f"{int(wanted[row])} tokens. If it leaves out the prompt or the first token, put "
                "zeros before it, as with rlstore.ragged.cat_rows."
            )
        return rows.values.detach().reshape(-1).to(wanted.device)

    def _row(self, row: int) -> str:
        """A row of the flattened batch, with its slot if the batch came from a buffer."""
        index = self.states.find("index")
        is_sampled = is_dense(index) and index.numel() == self.states.shape.numel()
        return f"row {row} (slot {int(index.reshape(-1)[row])})" if is_sampled else f"row {row}"


def _states_of(data: TensorDictBase) -> States:
    if not isinstance(data, TensorDictBase):
        raise DtypeError(
            f"The batch must be a TensorDict, but is {describe(data)}. Call loss(log_prob, batch), "
            "and wrap a dict as TensorDict(entries, [rows])."
        )
    return States(data)


def _rows_of(name: str, value: Tensor, batch: torch.Size) -> Segments:
    """`value` as a row of numbers for each item of `batch`. A dense one has rows of one length."""
    if is_dense(value) and value.ndim > len(batch) and value.shape[: len(batch)] == batch:
        value = Ragged.from_padded(value, torch.full(batch, value.shape[len(batch)]))
    elif is_dense(value):
        raise ShapeError(
            f"{name} must have a row of numbers, one for each token, for each item of the batch "
            f"size {tuple(batch)}, but is dense with shape {tuple(value.shape)}."
        )
    rows = Segments(value, name)
    if len(rows.units) != batch.numel() or rows.values.shape[1:].numel() != 1:
        raise ShapeError(
            f"{name} must have {batch.numel()} rows, as the batch has, with one number for each "
            f"token, but has {len(rows.units)} rows of {row_text(rows.packed)}."
        )
    return rows

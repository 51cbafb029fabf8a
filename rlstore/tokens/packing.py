"""Rows of tokens as one sequence for a language model, and its logits as rows again."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable

from rlstore.arguments import real
from rlstore.errors import DtypeError, RangeError, ShapeError
from rlstore.ragged.layout import holds_integers, offsets_of, places_of, row_text
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.segments import Segments
from rlstore.ragged.tensor import Ragged
from rlstore.returns.checks import holds

Tokens = Tensor | Sequence[Tensor | ArrayLike]

# The most logits to work on at once: what a core's cache holds, or what keeps a card busy.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_CARD = 2**17, 2**25


class ModelInputs(TypedDict):
    """The keyword arguments of a call to a Hugging Face model on packed rows."""

    input_ids: Tensor
    position_ids: Tensor
    cu_seq_lens_q: Tensor
    cu_seq_lens_k: Tensor
    max_length_q: int
    max_length_k: int
    use_cache: bool


def pack(tokens: Tokens) -> ModelInputs:
    """The keyword arguments of a padding-free call to a Hugging Face model: `model(**pack(x))`.

    `tokens` is a jagged tensor, a `Ragged` or a list of rows. The rows become one sequence, whose
    positions start again at each. Don't add an `attention_mask`, with which a model would let the
    rows attend to each other.
    """
    rows = _rows_of(tokens)
    boundaries = offsets_of(rows.units).int()
    longest = int(rows.units.max()) if len(rows.units) else 0
    return {
        "input_ids": rows.values.long().unsqueeze(0),
        "position_ids": places_of(rows.units, rows.owners).unsqueeze(0),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


def token_log_probs(logits: Tensor, tokens: Tokens, *, temperature: float = 1.0) -> Tensor:
    """Each token's log-probability given those before it in its row, and 0 for a row's first.

    `logits` is `[total, V]` or `[1, total, V]`, from the call on `pack(tokens)`. The result has the
    rows and the ragged type of `tokens`, and is float32 unless the logits are float64. Nothing as
    large as the logits is allocated, but for their gradient. Pass the `temperature` that the
    tokens were sampled at.
    """
    temperature = real("temperature", temperature, 1e-30)
    rows = _rows_of(tokens)
    logits = _checked_logits(logits, rows)
    ids = rows.values.long()
    known, rule = (ids >= 0) & (ids < logits.shape[1]), "tokens must be in the logits' vocabulary"
    if not holds(known, rule):
        raise RangeError(
            f"{rule}, from 0 to {logits.shape[1] - 1}, but row {int(rows.owners[~known][0])} has "
            f'{int(ids[~known][0])}. Pass the true ids, and leave tokens out with a "mask".'
        )
    # The logits at each place rate the token at the next, unless that one begins another row.
    is_last = (places_of(rows.units, rows.owners) == 0).roll(-1)
    rated = _LogProbs.apply(logits, ids.roll(-1), is_last, temperature)
    return rows.rebuilt(rated.roll(1))


class _LogProbs(torch.autograd.Function):
    """`log_softmax(logits / temperature)` at `targets`, and 0 at the places that are `skipped`.

    Both passes go through the logits a few places at a time, so no softmax of them all is kept.
    """

    @staticmethod
    def forward(
        ctx: BackwardCFunction, logits: Tensor, targets: Tensor, skipped: Tensor, temperature: float
    ) -> Tensor:
        ctx.save_for_backward(logits, targets, skipped)
        vars(ctx)["temperature"] = temperature
        result = logits.new_empty(len(logits), 1, dtype=_wide(logits))
        for places, scaled in _pieces(logits, temperature):
            torch.gather(scaled.log_softmax(1), 1, targets[places, None], out=result[places])
        return result.squeeze(1).masked_fill(skipped, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: BackwardCFunction, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, targets, skipped = list(ctx.saved_tensors)
        temperature = vars(ctx)["temperature"]
        weights = (grad.masked_fill(skipped, 0) / temperature).unsqueeze(1)
        result = logits.new_empty(logits.shape)
        for places, scaled in _pieces(logits, temperature):
            piece = scaled.softmax(1).mul_(-weights[places])
            result[places] = piece.scatter_add_(1, targets[places, None], weights[places])
        return result, None, None, None


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _pieces(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    """Runs of places, with their logits over the temperature in at least single precision."""
    at_once = _AT_ONCE_ON_CPU * torch.get_num_threads() if logits.is_cpu else _AT_ONCE_ON_CARD
    total, vocabulary = logits.shape
    step = max(1, min(at_once // vocabulary, total // 16))
    for start in range(0, total, step):
        places = slice(start, start + step)
        piece = logits[places].to(_wide(logits))
        yield places, piece if temperature == 1 else piece / temperature


def _rows_of(tokens: Tokens) -> Segments:
    """The rows of `tokens`, if each is a vector of integers."""
    if isinstance(tokens, (list, tuple)):
        try:
            listed = [torch.as_tensor(row) for row in tokens]
        except (TypeError, ValueError, RuntimeError) as error:
            raise DtypeError(f"Each row of tokens must hold token ids: {error}") from error
        # An empty list has become floats, and the other rows may have any integer types.
        listed = [row if row.numel() and not holds_integers(row) else row.long() for row in listed]
        tokens = Ragged.from_list(listed)
    if not isinstance(tokens, Tensor) or is_dense(tokens):
        raise DtypeError(
            f"tokens must be a jagged tensor, a Ragged or a list of rows, but is "
            f"{describe(tokens)}. For a padded batch, pass Ragged.from_padded(input_ids, "
            "mask=attention_mask). If no row is padded, pass list(input_ids)."
        )
    rows = Segments(tokens, "tokens")
    if rows.values.ndim != 1 or len(rows.packed.dims) != 1:
        raise ShapeError(
            f"Each row of tokens must be a vector of ids, but the rows are {row_text(rows.packed)}."
            " Flatten each row."
        )
    if not holds_integers(rows.values):
        raise DtypeError(f"tokens must hold integer ids, but is {tokens.dtype}. Store it as int64.")
    return rows


def _checked_logits(logits: Tensor, rows: Segments) -> Tensor:
    """`logits` as `[total, V]`, if it has a place for each token."""
    if not is_dense(logits) or not logits.is_floating_point():
        raise DtypeError(
            f"logits must be a dense tensor of floats, but is {describe(logits)}. "
            "Pass model(**pack(tokens)).logits."
        )
    total = len(rows.values)
    if logits.shape[:-1] not in ((total,), (1, total)) or not logits.shape[-1]:
        raise ShapeError(
            f"logits must have the shape [{total}, V] or [1, {total}, V], with a place for each of "
            f"the tokens, but has {tuple(logits.shape)}. Pass model(**pack(tokens)).logits."
        )
    if logits.device != rows.values.device:
        raise DtypeError(
            f"logits is on {logits.device}, but tokens is on {rows.values.device}. "
            "Pass tokens.to(logits.device)."
        )
    # The backward pass of `logits[0]` would copy the gradient, and that of `squeeze` doesn't.
    return logits.squeeze(0) if logits.ndim == 3 else logits

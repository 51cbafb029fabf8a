"""`split_by_budget`: micro-batches of at most so many tokens, and as many for each rank.

Here a micro-batch is a *bin*. `sizes` has the rows' lengths, longest first, and `bins` has the bin
of each row.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlstore import kernels
from rlstore.arguments import whole
from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.operations import describe, is_dense

_ROUNDS = 16  # of exchanges between heavy and light bins
_SEARCH_STEPS = 2_000_000  # about a second


def split_by_budget(
    lengths: Tensor | ArrayLike, max_tokens: int | Tensor, *, ranks: int = 1
) -> list[list[Tensor]]:
    """Split rows of these `lengths` into few micro-batches of at most `max_tokens`.

    It returns, for each of `ranks` processes, a list of int64 tensors of row numbers. Each row is
    in one, and none is empty. Every rank gets as many, and their sizes are balanced. The same
    arguments always give the same split, so each rank can work it out for itself.
    """
    most = max_tokens.tolist() if isinstance(max_tokens, Tensor) else max_tokens
    budget, ranks = whole("max_tokens", most, 1, 2**40), whole("ranks", ranks)
    given = _checked(lengths, budget, ranks)
    rows = np.argsort(-given, kind="stable")
    sizes = given[rows]
    bins = np.empty_like(rows)
    bins[rows] = _fewest_bins(sizes, budget, ranks)

    # Deal the bins by weight, to and fro, so that ranks are level at each step and in all.
    turns = np.argsort(-_loads(given, bins), kind="stable").reshape(-1, ranks)
    turns[1::2] = turns[1::2, ::-1]
    members = torch.from_numpy(np.argsort(bins, kind="stable")).split(np.bincount(bins).tolist())
    return [[members[number] for number in numbers] for numbers in turns.T.tolist()]


def _checked(lengths: Tensor | ArrayLike, budget: int, ranks: int) -> np.ndarray:
    """`lengths` as an int64 vector, if each row fits the budget and each rank can have one."""
    if isinstance(lengths, Tensor) and not is_dense(lengths):
        raise DtypeError(
            f"lengths must have one integer for each row, but is {describe(lengths)}. "
            "Pass rlstore.ragged.lengths(tokens)."
        )
    try:
        given = np.asarray(lengths.detach().cpu() if isinstance(lengths, Tensor) else lengths)
    except (TypeError, ValueError) as error:
        raise DtypeError(f"lengths must have one integer for each row: {error}") from error
    if given.ndim == 0 or given.shape[1:] not in ((), (1,)):
        raise ShapeError(
            f"lengths must have one integer for each row, but has shape {given.shape}. "
            "Flatten a batch of groups first, with batch = batch.reshape(-1)."
        )
    given = given.reshape(-1)
    if given.dtype.kind not in "iuf":
        raise DtypeError(f"lengths must hold integers, but is {given.dtype}.")
    if len(wrong := np.flatnonzero((given < 0) | (given != given.round()))):
        raise ArgumentError(f"Row {wrong[0]} can't have {given[wrong[0]]} tokens.")
    if len(over := np.flatnonzero(given > budget)):
        raise ArgumentError(
            f"Row {over[0]} has {given[over[0]]} tokens, but max_tokens is {budget}. Rows over the "
            f"budget: {len(over)}. Shorten or drop them, or pass max_tokens={given.max()}."
        )
    if not len(given):
        raise ArgumentError("There are 0 rows, and no micro-batch may be empty. Skip the step.")
    if len(given) < ranks:
        raise ArgumentError(
            f"Each of {ranks} ranks needs a row, but there are {len(given)} rows. "
            f"Add {ranks - len(given)} more, or drop all {len(given)} and skip the step."
        )
    return given.astype(np.int64)


def _fewest_bins(sizes: np.ndarray, budget: int, ranks: int) -> np.ndarray:
    """Level bins within the budget, whose number is a small multiple of `ranks`.

    First fit gives a number that is enough. A bisection then tries fewer, by levelling so many
    bins and seeing if they keep to the budget. It stops within 1% of a number that doesn't.
    """
    fitted = kernels.bins.first_fit(sizes, budget)
    enough = min(int(fitted.max()) // ranks + 1, len(sizes) // ranks)  # bins for each rank
    most_rows = int(np.searchsorted(sizes[::-1].cumsum(), budget, "right"))  # that a bin can hold
    too_few = max((int(sizes.sum()) - 1) // budget, (len(sizes) - 1) // most_rows) // ranks
    best = None
    while enough - too_few > max(1, too_few // 100):
        middle = (enough + too_few) // 2
        if (bins := _try(sizes, middle * ranks, budget)) is None:
            too_few = middle
        else:
            best, enough = bins, middle
    if best is None:
        best = _try(sizes, enough * ranks, budget)
    if best is None:
        if fitted.max() >= enough * ranks:
            fitted = _search(sizes, enough * ranks, budget, ranks)
        best = _levelled(sizes, _spread(fitted, enough * ranks), budget)
    return best


def _loads(sizes: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins, sizes).astype(np.int64)


def _try(sizes: np.ndarray, count: int, budget: int) -> np.ndarray | None:
    """`count` level bins, or None if they go over the budget."""
    bins = _levelled(sizes, kernels.bins.lightest_first(sizes, count), budget)
    return bins if _loads(sizes, bins).max() <= budget else None


def _levelled(sizes: np.ndarray, bins: np.ndarray, budget: int) -> np.ndarray:
    """`bins`, after rounds in which each heavy bin exchanges rows with a light one."""
    loads = _loads(sizes, bins)
    half = len(loads) // 2
    pairs = np.empty((half, 2), np.int64)
    for round_ in range(_ROUNDS):
        ranking = np.argsort(loads * len(loads) + np.arange(len(loads)))  # no ties: one order
        if loads[ranking[-1]] - loads[ranking[0]] <= 1:
            break
        # The heaviest meets the lightest, and in later rounds others.
        pairs[:, 0], pairs[:, 1] = ranking[::-1][:half], np.roll(ranking[:half], -round_)
        kernels.bins.exchange(sizes, bins, loads, pairs.reshape(-1), budget)
    return bins


def _spread(bins: np.ndarray, count: int) -> np.ndarray:
    """`bins`, with rows that share a bin moved to bins of their own until there are `count`."""
    used, firsts, bins = np.unique(bins, return_index=True, return_inverse=True)
    moved = np.delete(np.arange(len(bins)), firsts)[: count - len(used)]
    bins[moved] = np.arange(len(used), count)
    return bins


def _search(sizes: np.ndarray, count: int, budget: int, ranks: int) -> np.ndarray:
    """At most `count` bins, by trying every way, for rows that outnumber them by under `ranks`.

    With s rows too many, there is a way exactly if the 2s shortest rows fit in s bins.
    """
    surplus = len(sizes) - count
    alone = len(sizes) - 2 * surplus
    shortest = sizes[alone:].tolist()
    waiting: list[tuple[list[int], list[int]]] = [([], [budget] * surplus)]
    seen: set[tuple[int, ...]] = set()
    while waiting and len(seen) * surplus < _SEARCH_STEPS:
        placed, rooms = waiting.pop()
        if len(placed) == len(shortest):
            return np.concatenate([np.arange(alone), alone + np.array(placed)])
        usable = sorted(room for room in rooms if room >= shortest[-1])
        state = (len(placed), *usable)
        if state in seen or sum(usable) < sum(shortest[len(placed) :]):
            continue
        seen.add(state)
        size = shortest[len(placed)]
        for room in sorted({room for room in usable if room >= size}, reverse=True):
            at = rooms.index(room)
            waiting.append(([*placed, at], [*rooms[:at], room - size, *rooms[at + 1 :]]))
    raise ArgumentError(
        f"No way was found to give each of {ranks} ranks as many micro-batches of these "
        f"{len(sizes)} rows, with none empty or over {budget} tokens. Drop {surplus} "
        f"row{'s' * (surplus > 1)}, whichever you like, or raise max_tokens."
    )

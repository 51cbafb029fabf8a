"""`split_by_budget` keeps its promises, and refuses only what has no split."""

import re

import numpy as np
import pytest
import torch

from rlstore import Ragged, errors
from rlstore.tokens import split_by_budget


def loads(lengths, budget, ranks=1):
    """The tokens of each micro-batch, `[ranks, steps]`, of a split that has been checked."""
    split = split_by_budget(lengths, budget, ranks=ranks)
    batches = [rows for own in split for rows in own]
    assert len(split) == ranks and len({len(own) for own in split}) == 1
    assert all(len(rows) and rows.dtype is torch.int64 for rows in batches)
    assert sorted(torch.cat(batches).tolist()) == list(range(len(lengths)))
    found = np.array([np.asarray(lengths)[rows.numpy()].sum() for rows in batches])
    assert found.max() <= budget
    return found.reshape(ranks, -1)


def fewest(lengths, budget):
    """The exact least number of micro-batches, from the best (count, last load) of each subset."""
    best = [(1, 0)]
    for subset in range(1, 2 ** len(lengths)):
        ways = [(*best[subset ^ 1 << i], n) for i, n in enumerate(lengths) if subset >> i & 1]
        best.append(min((k, load + n) if load + n <= budget else (k + 1, n) for k, load, n in ways))
    return best[-1][0]


def test_small_cases():
    assert loads([7] * 8, 8).tolist() == [[7] * 8]
    assert loads([1] * 5, 100, ranks=2).tolist() == [[3], [2]]
    assert loads([0] * 4, 1, ranks=3).shape == (3, 1)
    assert loads([5, 5, 0, 0], 5, ranks=4).shape == (4, 1)
    assert loads([3, 3, 2, 2, 2, 2], 7).tolist() == [[7, 7]]  # first fit takes three
    assert len(split_by_budget([3, 4, 1], torch.tensor(4))[0]) == 2
    assert loads([5, 5, 4, 4, 3, 3, 3, 3, 10], 15, ranks=3).shape == (3, 1)
    assert loads([12, 12, 12, 6, 6, 4, 4, 4], 12, ranks=5).tolist() == [[12]] * 5


@pytest.mark.parametrize("form", [list, np.uint16, np.float32, torch.tensor, lambda x: np.c_[x]])
def test_lengths_of_any_type(form):
    assert loads(form([4, 1, 3, 2]), 5).tolist() == [[5, 5]]


def test_only_what_has_no_split_is_refused_and_the_advice_works():
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(400):
        count = int(rng.integers(2, 10))
        lengths, ranks = rng.integers(3, 21, count).tolist(), int(rng.integers(1, count + 1))
        if fewest(lengths, 20) <= count // ranks * ranks:
            loads(lengths, 20, ranks)
            continue
        with pytest.raises(errors.ArgumentError, match=r"Drop \d+ row") as caught:
            split_by_budget(lengths, 20, ranks=ranks)
        loads(lengths[int(re.search(r"Drop (\d+)", str(caught.value))[1]) :], 20, ranks)
        refusals += 1
    assert refusals > 20


def test_a_split_that_only_a_search_finds(monkeypatch):
    monkeypatch.setattr("rlstore.tokens.budget._try", lambda *_: None)
    assert loads([12, 12, 12, 5, 5, 4, 4, 3, 3], 12, ranks=5).tolist() == [[12]] * 5


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.integers(256, 4096, n),
        lambda rng, n: rng.integers(1, 100, n),
        lambda rng, n: rng.integers(2600, 3900, n),
        lambda rng, n: rng.lognormal(7, 1, n).clip(1, 4095).astype(int),
        lambda rng, n: rng.choice([128, 512, 1000, 2048, 4000], n),
        lambda rng, n: rng.choice([100, 2100, 4000], n),  # needs exchanges of two rows for one
    ],
)
def test_short_rows_take_nearly_the_fewest_batches_and_are_balanced(draw):
    lengths = draw(np.random.default_rng(0), 8192)
    found = loads(lengths, 16384, ranks=8)
    assert found.shape[1] <= 1.03 * np.ceil(lengths.sum() / 16384 / 8)
    assert found.min() > 0.8 * found.max() and found.std() < 0.02 * found.mean()
    assert found.sum(1).min() > 0.995 * found.sum(1).max()


@pytest.mark.parametrize(
    ("lengths", "ranks", "message"),
    [
        ([3, 21, 4], 1, "Row 1 has 21 tokens, but max_tokens is 20"),
        ([3, 4], 3, "Add 1 more"),
        ([], 1, "0 rows"),
        ([20, 20, 20], 2, "Drop 1 row,"),
        ([3, -1], 1, "Row 1"),
        ([3, 1.5], 1, "Row 1"),
        ([float("nan")], 1, "Row 0"),
        ([3], 0, "ranks"),
        (["3"], 1, "integers"),
        ([[1, 2], [3]], 1, "one integer for each row"),
        (torch.ones(2, 4).long(), 1, "reshape(-1)"),
        (Ragged.from_list([torch.ones(2)]), 1, "lengths(tokens)"),
    ],
)
def test_refusals(lengths, ranks, message):
    with pytest.raises(errors.Error, match=re.escape(message)):
        split_by_budget(lengths, 20, ranks=ranks)

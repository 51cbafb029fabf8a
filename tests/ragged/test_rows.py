"""Measuring, filling, joining, cutting and attending, on both ragged types, against a loop."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged import (
    Ragged,
    attention,
    broadcast_rows,
    cat_rows,
    lengths,
    segment_attention,
    slice_rows,
)
from tests.ragged.support import (
    nested,
    operands,
    rows_of,
    same_with_gradients,
    shuffled,
    strided_rows,
)

BUILDS = {"jagged": nested, "ragged": lambda rows, dim=0: shuffled(rows, dim, (len(rows),))}
FORMS = st.sampled_from(list(BUILDS.values()))
BOUNDS = st.integers(-5, 5)


def leaves(rows):
    return [row.requires_grad_() for row in rows]


@settings(max_examples=40)
@given(operands(), st.data())
def test_lengths_and_broadcast_rows(case, data):
    x, rows, dims, batch = case
    counts = [math.prod(row.shape[d] for d in dims) for row in rows]
    assert_close(lengths(x), torch.tensor(counts).view(batch))
    fixed = [size for d, size in enumerate(rows[0].shape) if d not in dims]
    given = fixed[data.draw(st.integers(0, len(fixed))) :]
    values = torch.randn((*batch, *given), dtype=torch.float64, requires_grad=True)
    wanted = []
    for row, value in zip(rows, values.reshape(len(rows), *given), strict=True):
        gained = [n if d < dims[0] else 1 for d, n in enumerate(fixed[: len(fixed) - len(given)])]
        value = value.expand(gained + given)
        for dim in dims:
            value = value.unsqueeze(dim).repeat_interleave(row.shape[dim], dim)
        wanted.append(value)
    result = broadcast_rows(values, x)
    assert type(result) is type(x)
    same_with_gradients(rows_of(result), wanted, [values])
    assert_close(rows_of(x * result), list(map(torch.mul, rows, wanted)))


@settings(max_examples=40)
@given(strided_rows(most_dims=1), FORMS, FORMS, st.data())
def test_cat_rows(case, build, build_other, data):
    first, (dim,) = leaves(case[0]), case[1]

    def row(length):
        return torch.randn(
            [length if d == dim else n for d, n in enumerate(first[0].shape)]
        ).double()

    second = leaves([row(data.draw(st.integers(0, 3))) for _ in first])
    dense = torch.stack([row(2) for _ in first]).requires_grad_()
    x = build(first, dim)
    result = cat_rows([dense, x, build_other(second, dim)])
    assert type(result) is type(x)
    wanted = [torch.cat(parts, dim) for parts in zip(dense, first, second, strict=True)]
    same_with_gradients(rows_of(result), wanted, [dense, *first, *second])


@settings(max_examples=60)
@given(strided_rows(most_dims=1), FORMS, st.data())
def test_slice_rows(case, build, data):
    rows, (dim,) = leaves(case[0]), case[1]
    bound = st.none() | BOUNDS | st.lists(BOUNDS, min_size=len(rows), max_size=len(rows))
    start, stop = data.draw(bound), data.draw(bound)
    each = [b if isinstance(b, list) else [b] * len(rows) for b in (start, stop)]
    wanted = [
        row[(*[slice(None)] * dim, slice(a, b))] for row, a, b in zip(rows, *each, strict=True)
    ]
    x = build(rows, dim)
    result = slice_rows(x, start, torch.tensor(stop) if isinstance(stop, list) else stop)
    assert type(result) is type(x)
    same_with_gradients(rows_of(result), wanted, rows)


def attended(q, k, v, causal):
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2])
    if causal:
        scores = scores.masked_fill(torch.ones(len(q), len(k)).triu(1).bool(), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


SET = st.sampled_from([0, 1, 2, 8, 9, 17, 40, 70])


@settings(max_examples=60)
@given(st.lists(st.tuples(SET, SET), min_size=1, max_size=6), FORMS, st.booleans())
def test_segment_attention(sizes, build, causal):
    q, k, v = (
        leaves([torch.randn(pair[side and not causal], 2, d).double() for pair in sizes])
        for side, d in ((0, 4), (1, 4), (1, 3))
    )
    result = segment_attention(build(q), build(k), build(v), causal=causal)
    assert type(result) is type(build(q))
    wanted = [attended(*row, causal) for row in zip(q, k, v, strict=True)]
    same_with_gradients(rows_of(result), wanted, q + k + v)


def test_attention_never_pads_all_rows_to_the_longest(monkeypatch):
    scores, real = [], attention.scaled_dot_product_attention

    def counting(q, k, v, **options):
        scores.append(len(q) * q.shape[2] * k.shape[2])
        return real(q, k, v, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counting)
    sizes = [300, *range(1, 33)]
    x = Ragged.from_list([torch.randn(n, 1, 2) for n in sizes])
    segment_attention(x, x, x)
    assert 0 < sum(scores) < 1.1 * sum(n * n for n in sizes)


def test_a_batch_of_any_shape_keeps_it():
    rows = [torch.randn(n, 1, 2) for n in (3, 0, 1, 2, 5, 4)]
    x, stops = Ragged.from_list(rows, (2, 3)), torch.arange(6).view(2, 3)
    for part, bounds in (x, stops), (x[:0], stops[:0]), (x[1, 1], stops[1, 1]):
        cut = slice_rows(part, stop=bounds)
        assert_close(lengths(cut), lengths(part).minimum(bounds))
        assert_close(lengths(cat_rows([cut, part])), lengths(cut) + lengths(part))
        assert_close(lengths(segment_attention(cut, part, part)), lengths(cut))


@given(strided_rows(most_dims=1))
def test_values_and_offsets_are_those_of_nested(case):
    rows, (dim,) = case
    x = shuffled(rows, dim, (len(rows), 1))
    assert_close((x.values(), x.offsets()), (torch.cat(rows, dim), nested(rows, dim).offsets()))
    assert_close((x.values(), x.offsets()), (x.nested().values(), x.nested().offsets()))


@given(strided_rows())
def test_padding_on_the_left(case):
    rows, dims = case
    flipped = Ragged.from_list([row.flip(dims) for row in rows], dims=dims)
    tensor, mask = flipped.padded(-7)
    wanted = tensor.flip([d + 1 for d in dims]), mask.flip(list(range(1, mask.dim())))
    assert_close(Ragged.from_list(rows, dims=dims).padded(-7, side="left"), wanted)


def test_a_mask_keeps_left_padded_tokens():
    tokens = torch.tensor([[0, 0, 5, 6], [0, 0, 0, 0], [7, 0, 8, 9]])
    for mask in tokens > 0, (tokens > 0).long():
        x = Ragged.from_padded(tokens, mask=mask)
        assert [row.tolist() for row in x.rows()] == [[5, 6], [], [7, 8, 9]]
        with pytest.raises((DtypeError, ShapeError), match="mask=mask"):
            Ragged.from_padded(tokens, mask)


X = Ragged.from_list([torch.ones(n, 2, 4) for n in (1, 3)])
GRID = Ragged.from_list([torch.ones(1, 2), torch.ones(2, 1)])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: lengths(torch.ones(2, 2)), DtypeError),
        (lambda: broadcast_rows(torch.ones(3), X), ShapeError),
        (lambda: broadcast_rows(X, X), DtypeError),
        (lambda: cat_rows(X), ArgumentError),
        (lambda: cat_rows([X, X[:1]]), ShapeError),
        (lambda: cat_rows([X, torch.ones(2, 2, 4)]), ShapeError),
        (lambda: cat_rows([X, torch.ones(2, 1, 2, 5)]), ShapeError),
        (lambda: slice_rows(GRID, 1), ShapeError),
        (lambda: slice_rows(X, 1.0), DtypeError),
        (lambda: slice_rows(X, [1, 2, 3]), ShapeError),
        (lambda: segment_attention(GRID, GRID, GRID), ShapeError),
        (lambda: segment_attention(X, X, X.double()), DtypeError),
        (lambda: segment_attention(X, X, X.flip(0)), ShapeError),
        (lambda: segment_attention(X.flip(0), X, X, causal=True), ShapeError),
        (lambda: Ragged.from_padded(torch.ones(1, 2), mask=[[1, 2]]), DtypeError),
        (lambda: Ragged.from_padded(torch.ones(1, 2), [1], mask=[[1, 1]]), ArgumentError),
        (lambda: X.padded(side="both"), ArgumentError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()

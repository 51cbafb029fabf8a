import math

import pytest
import torch
from hypothesis import given, settings

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged import (
    Ragged,
    map_values,
    segment_log_softmax,
    segment_max,
    segment_mean,
    segment_softmax,
    segment_sum,
)
from tests.ragged.support import coo, jagged, nested, operands, plain, plains, rows_of

REDUCTIONS = {
    segment_sum: sum,
    segment_mean: lambda xs: sum(xs) / max(len(xs), 1),
    segment_max: lambda xs: max(xs, default=0),
}
NORMALISERS = {
    segment_softmax: lambda xs: [math.exp(x) / sum(map(math.exp, xs)) for x in xs],
    segment_log_softmax: lambda xs: [x - math.log(sum(map(math.exp, xs))) for x in xs],
}
both_types = pytest.mark.parametrize("build", [nested, Ragged.from_list])


def columns(row, dims):
    """For each position in the fixed dimensions, the list of values along the varying ones."""
    fixed = [d for d in range(row.dim()) if d not in dims]
    counts = (math.prod(row.shape[d] for d in group) for group in (fixed, dims))
    return row.permute(*fixed, *dims).reshape(*counts).tolist()


def flat(x):
    return torch.cat(rows_of(x)) if isinstance(x, Ragged) or x.is_nested else x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("operation", REDUCTIONS)
@settings(max_examples=50)
@given(operands())
def test_reductions_against_lists(operation, dtype, case):
    x, rows, dims, batch = case
    result = operation(x.to(dtype))
    assert result.shape == (*batch, *(n for d, n in enumerate(rows[0].shape) if d not in dims))
    assert result.dtype == dtype
    wanted = [REDUCTIONS[operation](xs) for row in rows for xs in columns(row, dims)]
    assert result.flatten().tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("operation", NORMALISERS)
@given(operands())
def test_softmaxes_against_lists(operation, case):
    x, rows, dims, _ = case
    result = operation(x)
    assert type(result) is type(x)
    assert result.shape == x.shape  # for jagged tensors, only if they share their offsets
    for ours, row in zip(rows_of(result), rows, strict=True):
        assert ours.shape == row.shape
        for got, xs in zip(columns(ours, dims), columns(row, dims), strict=True):
            assert got == pytest.approx(NORMALISERS[operation](xs))


@both_types
@pytest.mark.parametrize(
    "operation", [*REDUCTIONS, *NORMALISERS, lambda x: map_values(torch.sin, x)]
)
def test_gradcheck(build, operation):
    def through(values):
        return flat(operation(build(values.split([2, 0, 1, 3]))))

    values = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(through, values)
    if build is not nested:  # torch's jagged constructor has no second derivative
        assert torch.autograd.gradgradcheck(through, values, fast_mode=True)


def test_forward_mode_derivatives():
    def through(values):
        return segment_sum(Ragged.from_list(values.split([2, 1])))

    _, tangent = torch.func.jvp(through, (torch.randn(3, 2),), (torch.ones(3, 2),))
    assert tangent.tolist() == [[2, 2], [1, 1]]


def test_the_softmax_gradient_that_torch_gets_wrong():
    def gradient(softmax):
        values = torch.zeros(2, 1, requires_grad=True)
        softmax(nested([values])).values()[0, 0].backward()
        return values.grad.flatten().tolist()

    assert gradient(segment_softmax) == [0.25, -0.25]
    assert gradient(lambda x: x.softmax(1)) == [0.25, 0], "torch is mended: drop the docs' warning"


@both_types
def test_ties_at_zero_share_the_whole_gradient(build):
    values = torch.tensor([0.0, -1.0, 0.0, 0.0], requires_grad=True)
    result = segment_max(build(values.split([2, 0, 2])))
    result.sum().backward()
    assert result.tolist() == [0, 0, 0]
    assert values.grad.tolist() == [1, 0, 0.5, 0.5]


@both_types
def test_extreme_values(build):
    inf = math.inf
    values = torch.tensor([1e30, 1e30, -inf, -inf, -inf, -1e30], requires_grad=True)
    x = build(values.split(2))
    assert flat(segment_softmax(x)).tolist() == [0.5, 0.5, 0, 0, 0, 1]
    assert flat(segment_log_softmax(x)).tolist()[2:] == [-inf, -inf, -inf, 0]
    assert segment_max(x).tolist()[1] == -inf
    (flat(segment_softmax(x)) * torch.arange(6)).sum().backward()
    assert values.grad.tolist() == [-0.25, 0.25, 0, 0, 0, 0]


@pytest.mark.parametrize("operation", [*REDUCTIONS, *NORMALISERS])
def test_nan_shows_in_its_own_row_only(operation):
    result = operation(Ragged.from_list([torch.tensor([1.0, math.nan]), torch.ones(1)]))
    *first, last = flat(result).isnan().tolist()
    assert all(first) and not last


@pytest.mark.parametrize("operation", [*REDUCTIONS, *NORMALISERS])
def test_a_batch_of_no_rows(operation):
    result = operation(Ragged.from_list([torch.ones(2, 3)])[:0])
    assert result.shape == ((0, 3) if operation in REDUCTIONS else (0,))


def test_narrow_types_dont_saturate():
    ones = Ragged.from_list([torch.ones(1024)])
    assert segment_sum(ones.byte()).tolist() == segment_sum(ones.bool()).tolist() == [1024]
    half = ones.bfloat16()
    assert segment_sum(half).tolist() == [1024] and segment_mean(half).tolist() == [1]
    assert segment_softmax(half).rows()[0][0] == 1 / 1024
    assert segment_sum(half).dtype == segment_softmax(half).dtype == torch.bfloat16
    assert segment_max(Ragged.from_list([torch.tensor([-3, -2])])).tolist() == [-2]


def test_holes_are_left_out():
    x = jagged(torch.arange(6.0), [0, 3, 6], lengths=torch.tensor([2, 1]))
    assert segment_sum(x).tolist() == [1, 3]
    assert plains(map_values(torch.neg, x).unbind()) == [((2,), [0, -1]), ((1,), [-3])]


def test_one_long_row_pads_nothing():
    lengths = torch.tensor([1_000_000] + [1] * 100_000)  # padded, 400 GB
    x = Ragged.from_nested(jagged(torch.ones(1_100_000), [0, *lengths.cumsum(0).tolist()])).flip(0)
    assert torch.equal(segment_sum(x), lengths.flip(0).float())
    assert torch.equal(segment_max(segment_softmax(x)), 1 / lengths.flip(0))


@given(operands())
def test_map_values_against_lists(case):
    x, rows, _, _ = case
    result = map_values(lambda a, b: a * 2 > b + 1, x, x)
    assert type(result) is type(x)
    assert plains(rows_of(result)) == plains(row * 2 > row + 1 for row in rows)


@both_types
def test_map_values_may_change_the_fixed_dimensions(build):
    rows = [torch.randn(2, n) for n in (3, 0, 1)]
    x = build(rows, 1) if build is nested else build(rows)
    assert plains(rows_of(map_values(lambda v: v[:, :1], x))) == plains(row[:1] for row in rows)
    assert plains(rows_of(map_values(lambda v: v[:, 1], x))) == plains(row[1] for row in rows)


def test_map_values_sees_the_stored_values_of_sparse_rows():
    result = map_values(torch.neg, Ragged.from_list([coo([[4, 4]], [1, 2], (9,))]))
    assert plain(result.rows()[0]) == ((9,), [[4, 4]], [-1, -2])


X = Ragged.from_list([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: segment_sum(torch.ones(2, 3)), DtypeError),
        (lambda: segment_sum([torch.ones(2)]), DtypeError),
        (lambda: segment_sum(Ragged.from_list([torch.ones(2).to_sparse()])), DtypeError),
        (lambda: segment_sum(jagged(torch.ones(2), [0, 3])), ShapeError),
        (lambda: segment_mean(X.long()), DtypeError),
        (lambda: segment_softmax(X.long()), DtypeError),
        (lambda: segment_max(X.cfloat()), DtypeError),
        (lambda: map_values(X, torch.neg), ArgumentError),
        (lambda: map_values(torch.sum, X), ShapeError),
        (lambda: map_values(torch.Tensor.tolist, X), DtypeError),
        (lambda: map_values(lambda v: v.to("meta"), X), DtypeError),
        (lambda: map_values(torch.add, X, X.flip(0)), ShapeError),
        (lambda: map_values(torch.add, X, X[None]), ShapeError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()

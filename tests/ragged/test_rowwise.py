"""Every operation on a Ragged, with its gradients, against a loop over the rows."""

import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from rlstore.errors import DtypeError, ShapeError, UnsupportedError
from rlstore.ragged import Ragged, broadcast_rows, map_values, operations
from tests.ragged.support import coo, nested, same_with_gradients, shuffled, strided_rows

OPERATORS = {name for name in operations.ELEMENTWISE if name.startswith("__")}
RANDOM = {"bernoulli", "rand_like", "randn_like", "empty_like"}
TWO = """
    add arctan2 atan2 copysign div divide eq float_power floor_divide fmax fmin fmod ge greater
    greater_equal gt heaviside hypot isclose le less less_equal logaddexp logical_and logical_or
    logical_xor lt maximum minimum mul multiply ne not_equal pow remainder rsub sub subtract
    true_divide xlogy special_xlogy clamp clamp_max clamp_min clip
"""
NO_GRADIENT = {"floor_divide", "heaviside", "__floordiv__", "__rfloordiv__"}
SPECIAL = {
    "where": lambda a, b: torch.where(a > 1, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 1, 7.0),
    "full_like": lambda a, b: torch.full_like(a, 3),
    "threshold": lambda a, b: torch.threshold(a, 1, 2),
    "_threshold": lambda a, b: functional.threshold(a, 1, 2),
    "log_sigmoid": lambda a, b: functional.logsigmoid(a),
    "dropout": lambda a, b: functional.dropout(a, training=False),
    "alpha_dropout": lambda a, b: functional.alpha_dropout(a),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=2),
    "addcmul": lambda a, b: a.addcmul(b, b),
    "lerp": lambda a, b: torch.lerp(a, b, weight=a),
}


def elementwise(name):
    """The operation of that name, as a function of two operands."""
    if name in SPECIAL:
        return SPECIAL[name]
    spaces = (operator, functional, torch, torch.special)
    plain = name.removeprefix("special_")
    if name in OPERATORS and not hasattr(operator, name):
        function = lambda a, b: getattr(a, name)(b)  # noqa: E731
    else:
        function = next(
            getattr(s, plain) for s in spaces[name not in OPERATORS :] if hasattr(s, plain)
        )
    unary = name.strip("_") in ("neg", "pos", "abs", "invert", "bitwise_not")
    bits = "bitwise" in name or name.rstrip("_").endswith(("and", "or", "shift", "invert"))
    bits = bits and name not in ("floor", *TWO.split())
    count = 2 if (name in OPERATORS or name in TWO.split() or bits) and not unary else 1

    def call(*operands):
        if name in NO_GRADIENT:
            operands = [x.detach() for x in operands]
        return function(*[(3 * x).long() if bits else x for x in operands[:count]])

    return call


FUNCTIONS = {name: elementwise(name) for name in sorted(operations.ELEMENTWISE - RANDOM)}


@st.composite
def cases(draw, fixed_last=0):
    """`(rows, dims, batch)`. Often the rows' sizes and the batch size all happen to be equal."""
    batch = draw(st.sampled_from([(), (1,), (3,), (2, 2)]))
    rows, dims = draw(strided_rows(math.prod(batch), rank=draw(st.integers(1, 3))))
    shapes = [row.shape for row in rows]
    if draw(st.integers(0, 3)) == 0:
        shapes = [[len(rows)] * len(shape) for shape in shapes]
    shapes = [(*shape, *[4] * fixed_last) for shape in shapes]
    return (
        [(2 * torch.rand(s, dtype=torch.float64) + 0.1).requires_grad_() for s in shapes],
        dims,
        batch,
    )


def check(result, wanted, leaves, dims, batch):
    assert type(result) is Ragged and result.shape == batch and result._packed().dims == dims
    same_with_gradients(result.rows(), wanted, leaves)


@settings(max_examples=16)
@given(cases(), st.sampled_from(["ragged", "dense"]), st.data())
def test_every_elementwise_operation(case, kind, data):
    rows, dims, batch = case
    x = shuffled(rows, dims, batch)
    if kind == "ragged":
        others = leaves = [torch.rand_like(row).add(0.5).requires_grad_() for row in rows]
        y = Ragged.from_list(others, batch, dims=dims)
    else:
        shape = [1 if d in dims else size for d, size in enumerate(rows[0].shape)]
        y = torch.rand(shape[data.draw(st.integers(0, len(shape))) :]).double().requires_grad_()
        others, leaves = [y] * len(rows), [y]
    for name, function in FUNCTIONS.items():
        wanted = list(map(function, rows, others))
        try:
            check(function(x, y), wanted, rows + leaves, dims, batch)
        except Exception as error:
            error.add_note(f"in {name}")
            raise


MIXED = [
    lambda x: 2 - x,
    lambda x: 3 / x**2,
    lambda x: 2**x % 1.5,
    lambda x: np.float64(2) * x,
    lambda x: torch.tensor([2.0]) - x,
    lambda x: torch.tensor(2.0).double() * x.float(),
    lambda x: torch.where(x > 1, 0.0, x),
    lambda x: torch.where(torch.tensor([True]), x, -x),
    lambda x: x.where((x < 1) | (x > 2), other=1),
    lambda x: torch.add(input=x, other=x, alpha=2),
    lambda x: x.clamp(min=0.5, max=1).long() / 2,
    lambda x: x.to(torch.float32).half().type_as(x),
    lambda x: nn.ReLU(inplace=True)(x - 1),
    lambda x: nn.PReLU().double()(x - 1),
    lambda x: nn.Embedding.from_pretrained(torch.eye(3))(x.long()),
    lambda x: functional.one_hot(x.long(), 3),
]
WEIGHT = torch.linspace(-1, 1, 8).double().view(4, 2).requires_grad_()
LAYERS = [
    nn.Linear(4, 3).double(),
    nn.LayerNorm(4).double(),
    nn.LayerNorm((4, 4)).double(),
    nn.RMSNorm(4).double(),
    nn.Sequential(
        nn.Linear(4, 6), nn.GELU(), nn.Dropout().eval(), nn.GLU(), nn.Softmax(-1)
    ).double(),
    lambda x: x @ WEIGHT,
    lambda x: torch.matmul(x, WEIGHT[:, 0]),
    lambda x: x.log_softmax(-2),
    lambda x: functional.softmin(x, dim=-1),
    lambda x: functional.normalize(x, dim=-1),
]


@pytest.mark.parametrize(("functions", "fixed_last"), [(MIXED, 0), (LAYERS, 2)])
@settings(max_examples=30)
@given(st.data())
def test_numbers_casts_and_layers(functions, fixed_last, data):
    rows, dims, batch = data.draw(cases(fixed_last))
    x = shuffled(rows, dims, batch)
    for function in functions:
        weights = list(function.parameters()) if isinstance(function, nn.Module) else [WEIGHT]
        check(function(x), list(map(function, rows)), rows + weights, dims, batch)


def test_embedding_has_gradients():
    table, rows = nn.Embedding(5, 2, padding_idx=0), [torch.tensor([1, 0, 1]), torch.tensor([4])]
    check(table(Ragged.from_list(rows)), list(map(table, rows)), [table.weight], (0,), (2,))


def test_random_operations_draw_for_each_value():
    x = Ragged.from_list([torch.full((n, 2), 0.5) for n in (300, 0, 200)])
    for drawn in nn.Dropout()(x), x.bernoulli(), torch.rand_like(x), torch.randn_like(x) + 0.5:
        assert torch.equal(drawn.sizes(), x.sizes())
        assert abs(drawn.values().mean() - 0.5) < 0.1 and drawn.values().std() > 0.2
    assert torch.equal(torch.empty_like(x).sizes(), x.sizes())


def test_rows_of_lower_rank_and_jagged_operands_broadcast():
    wide, flat = ([torch.rand(*lead, n) for n in (2, 0, 3)] for lead in ((4,), ()))
    x, wanted = Ragged.from_list(wide), list(map(torch.mul, wide, flat))
    for product in x * Ragged.from_list(flat), Ragged.from_list(flat) * x, x * nested(flat):
        assert_close(product.rows(), wanted)


def test_a_numpy_array_is_a_dense_operand():
    x, scale = Ragged.from_list([torch.ones(n, 2) for n in (1, 2)]), np.array([2, 3])
    assert (x * scale).values().tolist() == (scale * x).values().tolist() == [[2, 3]] * 3


def test_equal_lengths_dont_change_the_varying_dimension():
    across = Ragged.from_list([torch.rand(4, 4) for _ in range(4)], dims=1)
    down = Ragged.from_list(across.rows(), dims=0)
    assert_close((across * torch.arange(4.0)[:, None]).rows()[1][3], 3 * across.rows()[1][3])
    assert_close((down * torch.arange(4.0)).rows()[1][:, 3], 3 * down.rows()[1][:, 3])
    for call in (
        lambda: across * torch.ones(4),
        lambda: nn.Linear(4, 1)(across),
        lambda: across + down,
    ):
        with pytest.raises(ShapeError):
            call()


X = Ragged.from_list([torch.ones(n, 3) for n in (2, 2)])


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda: X * torch.ones(2, 1), ShapeError, "broadcast_rows"),
        (lambda: X * torch.ones(1, 1, 3), ShapeError, "broadcast_rows"),
        (lambda: X * torch.ones(2), ShapeError, "broadcast_rows"),
        (lambda: X + X[:1], ShapeError, "batch shapes"),
        (lambda: X + Ragged.from_list([torch.ones(n, 3) for n in (1, 3)]), ShapeError, "row 0"),
        (lambda: X + X.to("meta"), DtypeError, "device"),
        (lambda: X.softmax(-2), ShapeError, "segment_softmax"),
        (lambda: X.softmax(1), UnsupportedError, "dim=-1"),
        (lambda: nn.LayerNorm((2, 3))(X), ShapeError, "fixed"),
        (lambda: nn.BatchNorm1d(3)(X[None]), UnsupportedError, "map_values"),
        (lambda: X.sum(), UnsupportedError, "segment_sum"),
        (lambda: X.mean(-1), UnsupportedError, "segment_mean"),
        (lambda: X.sum(-1), UnsupportedError, r"map_values\(lambda v: v.sum\(-1\), x\)"),
        (lambda: torch.distributions.Categorical(logits=X), UnsupportedError, "RaggedCategorical"),
        (lambda: torch.ones(2, 4)[X.long()], UnsupportedError, "embedding"),
        (lambda: torch.add(X.nested(), X), UnsupportedError, "from_nested"),
        (lambda: torch.where(X > 0), UnsupportedError, "both"),
        (lambda: X.argmax(), UnsupportedError, "RaggedCategorical"),
        (lambda: X @ X, UnsupportedError, "map_values"),
        (lambda: X.add_(1), UnsupportedError, "read-only"),
        (lambda: torch.add(X, 1, out=X), UnsupportedError, "read-only"),
        (lambda: functional.one_hot(X.long()), UnsupportedError, "num_classes"),
        (lambda: functional.mse_loss(X, X), UnsupportedError, "values"),
        (lambda: functional.scaled_dot_product_attention(X, X, X), UnsupportedError, "segment_att"),
    ],
)
def test_a_refusal_names_what_works(call, error, advice):
    with pytest.raises(error, match=advice):
        call()


def test_following_the_advice_gives_each_row_its_value():
    scaled = X * broadcast_rows(torch.tensor([2.0, 5.0]), X)
    assert scaled.values().tolist() == [[2] * 3] * 2 + [[5] * 3] * 2


def test_following_the_advice_filters_each_row():
    x = Ragged.from_list([torch.tensor([1, -2, 3]), torch.tensor([-4]), torch.tensor([5, 6])])
    keep = x > 0
    with pytest.raises(UnsupportedError, match="from_padded"):
        x[keep]
    kept = Ragged.from_padded(x.padded()[0], mask=keep.padded()[0])
    assert [row.tolist() for row in kept.rows()] == [[1, 3], [], [5, 6]]


def test_following_the_advice_sizes_a_lazy_layer():
    with pytest.raises(ShapeError, match=r"lazy.*x\.values\(\)"):
        nn.LazyLinear(4)(X)
    lazy = nn.LazyLinear(4)
    assert_close(lazy(X.values()), lazy(X).values())


def test_sparse_rows_can_only_be_scaled():
    row = coo([[1, 1]], [1.0, 2.0], (3,))
    x = Ragged.from_list([row])
    assert_close((-2 * x / 4).rows()[0].to_dense(), row.to_dense() / -2)
    for call in lambda: x + 1, lambda: 1 / x, lambda: x * x, x.exp, lambda: nn.Linear(3, 1)(x):
        with pytest.raises(UnsupportedError, match="map_values"):
            call()
    assert_close(map_values(torch.neg, x).rows()[0].to_dense(), -row.to_dense())

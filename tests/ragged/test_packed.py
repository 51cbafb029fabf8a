import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged import Ragged
from rlstore.ragged.layout import concat, row_shapes, unpack_rows, with_dims
from rlstore.ragged.packed import pack_dense, pack_nested, pack_rows
from rlstore.ragged.sparse import pack_sparse, to_sparse
from tests.ragged.support import (
    SIZES,
    coo,
    dims_of,
    jagged,
    nested,
    plain,
    plains,
    sparse_rows,
    sparse_tensors,
    strided_rows,
)


def holds(packed, rows):
    assert plains(unpack_rows(packed)) == plains(rows)
    assert row_shapes(packed).tolist() == [list(row.shape) for row in rows]
    assert packed.extents.dtype == row_shapes(packed).dtype == torch.int64
    assert packed.values.is_contiguous()


def test_the_varying_dimension_is_stored_first():
    packed = pack_rows([torch.tensor([[0, 1], [2, 3]]), torch.tensor([[4], [5]])])
    assert packed.dims == (1,)
    assert packed.values.tolist() == [[0, 2], [1, 3], [4, 5]]
    assert packed.extents.tolist() == [[2], [1]]
    assert pack_rows([torch.ones(2, 3)] * 2).dims == (0,)
    assert pack_rows([torch.ones(2, 3)], (-1, 0)).dims == (0, 1)


@given(strided_rows())
def test_strided_rows_come_back(case):
    rows, dims = case
    holds(pack_rows(rows), rows)
    holds(pack_rows(rows, dims), rows)


@given(sparse_rows())
def test_sparse_rows_come_back_as_written(rows):
    holds(pack_rows(rows), rows)


@given(strided_rows(), st.data())
def test_with_dims_equals_packing_afresh(case, data):
    rows, dims = case
    wanted = data.draw(dims_of(rows[0].dim()))
    if any(len({row.shape[d] for row in rows}) > 1 for d in set(dims) - set(wanted)):
        with pytest.raises(ShapeError, match="may vary"):
            with_dims(pack_rows(rows, dims), wanted)
        return
    moved, fresh = with_dims(pack_rows(rows, dims), wanted), pack_rows(rows, wanted)
    assert moved.dims == wanted
    assert torch.equal(moved.values, fresh.values)
    assert torch.equal(moved.extents, fresh.extents)


@given(st.lists(strided_rows(rank=3), min_size=1, max_size=3))
def test_concat_widens_as_needed(cases):
    joined = concat([pack_rows(*case) for case in cases])
    rows = [row for case in cases for row in case[0]]
    holds(joined, rows)
    differing = {d for d in range(3) if len({row.shape[d] for row in rows}) > 1}
    assert set(joined.dims) == differing.union(*(dims for _, dims in cases))


@given(st.lists(SIZES, min_size=2, max_size=4), st.data())
def test_pack_dense(shape, data):
    x = torch.arange(math.prod(shape)).view(shape)
    holds(pack_dense(x, data.draw(dims_of(x.dim() - 1))), list(x))


@given(strided_rows(most_dims=1))
def test_pack_jagged(case):
    rows, (dim,) = case
    packed = pack_nested(nested(rows, dim))
    assert packed.dims == (dim,)
    holds(packed, rows)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pack_other_nested_tensors():
    v = torch.arange(16.0).view(8, 2)
    holds(pack_nested(jagged(v, [0, 3, 8]).transpose(1, 2)), [v[:3].T, v[3:].T])
    holds(pack_nested(jagged(v, [2, 3, 6])), [v[2:3], v[3:6]])
    holds(pack_nested(jagged(v, torch.tensor([0, 3, 8], dtype=torch.int32))), [v[:3], v[3:]])
    holds(pack_nested(jagged(v, [0, 3, 8], lengths=torch.tensor([1, 2]))), [v[:1], v[3:5]])
    holds(pack_nested(jagged(v, [0])), [])
    holds(pack_nested(torch.nested.nested_tensor([v, v.T])), [v, v.T])


@pytest.mark.parametrize(
    ("offsets", "lengths"),
    [([0, 2, 9], None), ([0, 5, 3], None), ([-1, 2, 8], None), ([0, 6, 8], [1, 3])],
)
def test_offsets_outside_the_values_are_refused(offsets, lengths):
    nt = jagged(torch.ones(8, 2), offsets, lengths=lengths and torch.tensor(lengths))
    with pytest.raises(ShapeError, match="offsets"):
        pack_nested(nt)


@given(st.lists(SIZES, max_size=3), st.lists(SIZES, max_size=2), st.data())
def test_pack_sparse_keeps_each_elements_entries_in_order(sparse_shape, dense_shape, data):
    x = data.draw(sparse_tensors(sparse_shape, dense_shape))
    k = data.draw(st.integers(0, x.dim()))
    packed = pack_sparse(x, k)
    entries = list(zip(x._indices().t().tolist(), x._values(), strict=True))
    elements = itertools.product(*map(range, x.shape[:k]))
    for element, row in zip(elements, unpack_rows(packed), strict=True):
        in_sparse, in_dense = list(element[: x.sparse_dim()]), element[x.sparse_dim() :]
        mine = [(index[k:], value[in_dense]) for index, value in entries if index[:k] == in_sparse]
        assert row.shape == x.shape[k:]
        assert row._indices().t().tolist() == [index for index, _ in mine]
        assert row._values().tolist() == [value.tolist() for _, value in mine]
    if len(packed.extents):
        assert torch.allclose(to_sparse(packed, x.shape[:k]).to_dense(), x.to_dense())


def test_a_huge_dimension_and_duplicates_survive():
    row = coo([[10**10 - 1, 7, 7]], [1.0, 2.0, 3.0], (10**10,))
    whole = to_sparse(concat([pack_rows([row]), pack_sparse(row, 0)]), (2,))
    assert not whole.is_coalesced()
    assert plain(whole) == (
        (2, 10**10),
        [[0, 0, 0, 1, 1, 1], [10**10 - 1, 7, 7] * 2],
        [1, 2, 3] * 2,
    )


def test_to_sparse_refusals():
    big = coo([[0], [0]], [1.0], (2**31, 2**31))
    with pytest.raises(ShapeError, match="can't count"):
        to_sparse(pack_rows([big, big]), (2,))
    with pytest.raises(ShapeError, match="from 2 to 3"):
        to_sparse(pack_rows([torch.ones(2).to_sparse(), torch.ones(3).to_sparse()]), (2,))
    with pytest.raises(ShapeError, match="batch size"):
        to_sparse(pack_rows([big]), (2,))


@pytest.mark.parametrize("index", [-1, 3])
def test_sparse_indices_out_of_bounds_are_refused(index):
    bad = coo([[0, index]], [1.0, 2.0], (3,))
    with pytest.raises(ShapeError, match="outside"):
        pack_sparse(bad, 1)
    with pytest.raises(ShapeError, match="outside"):
        pack_rows([torch.ones(9).to_sparse(), bad])


@pytest.mark.parametrize(
    ("other", "error", "words"),
    [
        (torch.ones(2), ShapeError, "number of dimensions"),
        (torch.ones(2, 3).double(), DtypeError, "float64"),
        (torch.ones(2, 3, device="meta"), DtypeError, "meta"),
        (torch.ones(2, 3).to_sparse(), DtypeError, "layout"),
    ],
)
def test_unlike_rows_are_refused(other, error, words):
    with pytest.raises(error, match=words):
        pack_rows([torch.ones(2, 3), other])
    with pytest.raises(error, match=words):
        concat([pack_rows([torch.ones(2, 3)]), pack_rows([other])])


@pytest.mark.parametrize(
    ("rows", "dims", "error"),
    [
        ([], None, ArgumentError),
        ([torch.tensor(1.0)], None, ShapeError),
        ([[1.0]], None, DtypeError),
        ([Ragged.from_list([torch.ones(2)])], None, DtypeError),
        ([torch.ones(2, 3), torch.ones(2, 4)], (0,), ShapeError),
        ([torch.ones(2)], (1,), ShapeError),
        ([torch.ones(2)], (0, 0), ShapeError),
        ([torch.ones(2)], (), ArgumentError),
        ([torch.ones(2, 2).to_sparse(1), torch.ones(2, 2).to_sparse(2)], None, ShapeError),
    ],
)
def test_bad_rows_are_refused(rows, dims, error):
    with pytest.raises(error):
        pack_rows(rows, dims)


def test_gradients_flow_through_packing():
    def relaid(a, b):
        return with_dims(concat([pack_rows([a]), pack_dense(b, (1,))]), (0, 1, 2)).values

    shapes = (2, 3, 2), (2, 1, 2, 3)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(relaid, inputs)


@pytest.mark.parametrize("pack", [lambda x: pack_sparse(x, 1), lambda x: pack_rows([x])])
def test_sparse_gradients_count_duplicates_once(pack):
    def round_trip(values):
        packed = pack(coo([[1, 0, 1, 1], [2, 1, 2, 0]], values, (2, 3)))
        return to_sparse(packed, packed.extents.shape[:1]).to_dense()

    assert torch.autograd.gradcheck(round_trip, torch.randn(4).double().requires_grad_())

"""Strategies for rows of every kind, and comparisons through plain Python lists."""

import math

import pytest
import torch
from hypothesis import strategies as st

from rlstore.ragged import Ragged

SIZES = st.integers(0, 3)
BATCHES = st.lists(st.integers(1, 3), max_size=3).map(tuple)


def geometric_or_skip():
    """PyTorch Geometric 2.8 needs `torch.jit.script` to be imported, which newer torches lack."""
    try:
        return pytest.importorskip("torch_geometric")
    except AttributeError as error:
        pytest.skip(f"PyG can't be imported with this torch: {error}", allow_module_level=True)


def plain(row):
    """A row as Python values: its shape, and for a sparse row its entries as stored."""
    if row.is_sparse:
        return tuple(row.shape), row._indices().tolist(), row._values().tolist()
    return tuple(row.shape), row.tolist()


def plains(rows):
    return [plain(row) for row in rows]


def rows_of(x):
    return x.rows() if isinstance(x, Ragged) else list(x.unbind())


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def jagged(values, offsets, **options):
    offsets = torch.as_tensor(offsets, device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


def nested(rows, dim=0):
    """Built with torch's public constructor, and keeping gradients."""
    lengths = [row.shape[dim] for row in rows]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    spans = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
    return jagged(torch.cat(list(rows), dim), offsets, jagged_dim=dim + 1, **spans)


def dims_of(rank, most=None):
    return st.sets(st.integers(0, rank - 1), min_size=1, max_size=most).map(sorted).map(tuple)


def noise(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    return lambda shape: torch.randn(tuple(shape), generator=generator, dtype=torch.float64)


@st.composite
def strided_rows(draw, n=None, rank=None, most_dims=None):
    """`(rows, dims)`: float64 rows whose sizes differ at most in `dims`."""
    n, rank = n or draw(st.integers(1, 5)), rank or draw(st.integers(1, 4))
    dims, base = draw(dims_of(rank, most_dims)), [draw(SIZES) for _ in range(rank)]
    make = noise(draw)
    shapes = [[draw(SIZES) if d in dims else base[d] for d in range(rank)] for _ in range(n)]
    return [make(shape) for shape in shapes], dims


@st.composite
def sparse_tensors(draw, sparse_shape, dense_shape):
    """Unsorted, and with duplicates."""
    nnz = draw(st.integers(0, 6)) if math.prod(sparse_shape) else 0
    indices = [[draw(st.integers(0, size - 1)) for _ in range(nnz)] for size in sparse_shape]
    indices = torch.tensor(indices, dtype=torch.int64).view(len(sparse_shape), nnz)
    return coo(indices, noise(draw)((nnz, *dense_shape)), (*sparse_shape, *dense_shape))


@st.composite
def sparse_rows(draw, n=None):
    sparse_dim, dense = draw(st.integers(0, 2)), draw(st.lists(SIZES, max_size=1))
    shapes = [[draw(SIZES) for _ in range(sparse_dim)] for _ in range(n or draw(st.integers(1, 4)))]
    return [draw(sparse_tensors(shape, dense)) for shape in shapes]


@st.composite
def raggeds(draw, batches=BATCHES):
    """`(ragged, rows)`, strided or sparse."""
    batch = draw(batches)
    n = math.prod(batch)
    rows, dims = draw(strided_rows(n) | st.tuples(sparse_rows(n), st.none()))
    return Ragged.from_list(rows, batch, dims=dims), rows


@st.composite
def operands(draw):
    """`(x, rows, dims, batch)`: a jagged tensor, or a Ragged whose pool is in another order."""
    if draw(st.booleans()):
        rows, dims = draw(strided_rows(most_dims=1))
        return nested(rows, dims[0]), rows, dims, (len(rows),)
    batch = draw(BATCHES)
    rows, dims = draw(strided_rows(math.prod(batch)))
    return shuffled(rows, dims, batch), rows, dims, batch


def shuffled(rows, dims, batch):
    """A Ragged of `rows` whose pool has them in another order."""
    return Ragged.from_list(rows[::-1], dims=dims).flip(0).reshape(batch)


def same_with_gradients(got, wanted, leaves):
    """Two lists of rows agree in shapes, dtypes and values, and in their gradients to `leaves`."""
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    flats = [torch.cat([row.flatten() for row in rows]) for rows in (got, wanted)]
    assert flats[0].requires_grad == flats[1].requires_grad
    if flats[0].requires_grad:
        seed = torch.randn_like(flats[0])
        options = {"retain_graph": True, "materialize_grads": True}
        grads = [torch.autograd.grad(flat, leaves, seed, **options) for flat in flats]
        flats = [torch.cat([x, *map(torch.ravel, g)]) for x, g in zip(flats, grads, strict=True)]
    torch.testing.assert_close(*flats, equal_nan=True, rtol=1e-6, atol=1e-6)

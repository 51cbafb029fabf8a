import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlstore.errors import DtypeError, RangeError, ShapeError
from rlstore.ragged import Ragged, batch_graphs
from tests.ragged.support import geometric_or_skip, nested

BUILDS = {
    "jagged": lambda nodes, edges: (nested(nodes), nested(edges, 1)),
    "ragged": lambda nodes, edges: (Ragged.from_list(nodes), Ragged.from_list(edges)),
    "grid": lambda nodes, edges: (
        Ragged.from_list(nodes, (1, len(nodes)), dims=(0, 1)),
        Ragged.from_list(edges, (1, len(edges)), dims=(0, 1)).int(),
    ),
}


@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=5))
def test_against_pytorch_geometric(build, sizes):
    data = geometric_or_skip().data
    nodes = [torch.randn(n, 3) for n, _ in sizes]
    edges = [torch.randint(max(n, 1), (2, e if n else 0)) for n, e in sizes]
    wanted = data.Batch.from_data_list(list(map(data.Data, nodes, edges)))
    x, edge_index, batch = batch_graphs(*BUILDS[build](nodes, edges))
    assert torch.equal(x, wanted.x)
    assert torch.equal(edge_index, wanted.edge_index)
    assert torch.equal(batch, wanted.batch)
    assert edge_index.dtype == batch.dtype == torch.int64 and edge_index.is_contiguous()


@pytest.mark.parametrize("build", BUILDS)
def test_gradcheck(build):
    edges = [torch.tensor([[0, 1], [1, 1]]), torch.tensor([[2], [0]])]

    def messages(values):
        x, edge_index, _ = batch_graphs(*BUILDS[build](values.split([2, 3]), edges))
        return x[edge_index[0]] * x[edge_index[1]]

    assert torch.autograd.gradcheck(messages, torch.randn(5, 2).double().requires_grad_())


NODES = Ragged.from_list([torch.ones(2, 1), torch.ones(3, 1)])
EDGE = torch.tensor([[0], [1]])


def test_no_graphs():
    x, edge_index, batch = batch_graphs(NODES[:0], Ragged.from_list([EDGE])[:0])
    assert (x.shape, edge_index.shape, batch.shape) == ((0, 1), (2, 0), (0,))


@pytest.mark.parametrize(
    ("edges", "error", "words"),
    [
        ([EDGE + 1, EDGE], RangeError, r"\(1, 2\) in graph 0, which has 2 nodes"),
        ([EDGE, EDGE - 1], RangeError, "graph 1"),
        ([EDGE.T, EDGE.T], ShapeError, "transpose"),
        ([EDGE[:, 0], EDGE[:, 0]], ShapeError, r"\[2, E\]"),
        ([EDGE.float(), EDGE.float()], DtypeError, "integers"),
        ([EDGE], ShapeError, "batch shape"),
    ],
)
def test_bad_edges(edges, error, words):
    with pytest.raises(error, match=words):
        batch_graphs(NODES, Ragged.from_list(edges))


def test_nodes_must_vary_in_their_first_dimension():
    nodes = Ragged.from_list([torch.ones(2, 1), torch.ones(2, 3)])
    with pytest.raises(ShapeError, match="nodes"):
        batch_graphs(nodes, Ragged.from_list([EDGE, EDGE]))

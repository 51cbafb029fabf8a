"""PyTorch Geometric's graphs into a buffer and out again, against `Batch.from_data_list`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from rlstore import LazyTensorStorage, Ragged, ReplayBuffer, Workspace
from rlstore.errors import ArgumentError, EntryError, RangeError, ShapeError
from rlstore.ragged import to_pyg
from tests.ragged.support import geometric_or_skip

pyg = geometric_or_skip()
GraphInstance = pytest.importorskip("gymnasium.spaces").GraphInstance
Batch, Data, HeteroData = pyg.data.Batch, pyg.data.Data, pyg.data.HeteroData


def links(sources, targets, count):
    count = count if sources and targets else 0
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (sources, targets)])


def plain(n, e):
    edges = links(n, n, e)
    return Data(torch.randn(n, 2), edges, torch.randn(edges.shape[1], 2), y=torch.tensor([n]))


def rich(n, e):
    return Data(
        num_nodes=n,
        edge_index=pyg.EdgeIndex(links(n, n, e)),
        face=torch.zeros(3, min(n, e), dtype=torch.int64),
        root_index=torch.arange(n)[:1],
        part_batch=torch.arange(e + 1) // 2,
        state=torch.randn(1, 4),
        value=torch.randn(()),
        step=e,
        cost=n / 2,
        name="é" * n,
        extra={"colour": torch.randn(n)},
    )


def mixed(n, e):
    graph = HeteroData(y=torch.randn(1))
    graph["user"].x, graph["film"].num_nodes = torch.randn(n, 2), e
    graph["film"].year = torch.arange(e)
    graph["user", "rates", "film"].edge_index = edges = links(n, e, 3)
    graph["user", "rates", "film"].edge_attr = torch.randn(edges.shape[1], 1)
    graph["user", "rates", "film"].edge_label_index = links(n, e, 2)
    graph["film", "follows", "film"].edge_index = links(e, e, n)
    return graph


def same(got, wanted):
    """Two graphs or batches have the same attributes."""
    if not isinstance(got, dict):
        assert isinstance(got, HeteroData) == isinstance(wanted, HeteroData)
        got, wanted = got.to_dict(), wanted.to_dict()
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        if isinstance(value, dict):
            same(got[name], value)
        elif isinstance(value, torch.Tensor):
            value = value.as_tensor() if isinstance(value, pyg.EdgeIndex) else value
            assert_close(got[name].to_dense(), value.to_dense(), rtol=0, atol=0)
        else:
            assert got[name] == value


def buffer():
    return ReplayBuffer(storage=LazyTensorStorage(20))


@pytest.mark.parametrize("make", [plain, rich, mixed])
@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4))
def test_every_way_in_gives_the_batch_that_pyg_makes(make, sizes):
    graphs, rb = [make(*size) for size in sizes], buffer()
    batch = Batch.from_data_list(graphs)
    rb.add({"graph": graphs[0]})
    rb.extend({"graph": graphs})
    rb.extend({"graph": batch})
    rb.extend(TensorDict(graph=batch, batch_size=[len(graphs)]))
    got, wanted = to_pyg(rb[:]["graph"]), Batch.from_data_list(graphs[:1] + graphs * 3)
    same(got, wanted)
    assert got.num_graphs == wanted.num_graphs and isinstance(got, Batch)
    same(got[got.num_graphs - 1], wanted[got.num_graphs - 1])
    same(to_pyg(rb[0]["graph"]), Batch.from_data_list(graphs[:1]))
    rb.extend({"graph": got[:1]})
    same(
        to_pyg(rb[torch.tensor([[0], [len(rb) - 1]])]["graph"]),
        Batch.from_data_list(graphs[:1] * 2),
    )


def test_an_edge_type_is_a_nested_key():
    graph, rb = mixed(2, 3), buffer()
    rb.add(graph)
    stored = rb[0]["user", "rates", "film"]["edge_index"]
    assert torch.equal(stored, graph["user", "rates", "film"].edge_index)


def test_a_sample_of_whole_graphs_goes_through_a_layer():
    graphs, rb, layer = [plain(n, 4) for n in (3, 1, 5)], buffer(), pyg.nn.GCNConv(2, 3)
    rb.extend(Batch.from_data_list(graphs, follow_batch=["edge_attr"]))
    batch = to_pyg(rb.sample(6))
    wanted = [layer(graphs[i].x, graphs[i].edge_index).sum(0) for i in batch.index]
    pooled = pyg.nn.global_add_pool(layer(batch.x, batch.edge_index), batch.batch)
    assert_close(pooled, torch.stack(wanted))


def test_a_workspace_keeps_gradients():
    steps, ws = [[plain(n, 2) for n in sizes] for sizes in ((2, 2), (1, 4))], Workspace()
    steps[1][1].x.requires_grad_()
    ws[0], ws[1] = {"graph": steps[0]}, {"graph": Batch.from_data_list(steps[1])}
    batch = to_pyg(ws.to_tensordict()["graph"])
    same(batch, Batch.from_data_list(steps[0] + steps[1]))
    batch.x.sum().backward()
    assert torch.equal(steps[1][1].x.grad, torch.ones(4, 2))


def test_gymnasium_graphs_and_dicts_of_rows():
    graphs, rb = [plain(n, 3) for n in (2, 2)], buffer()
    for graph in graphs:
        del graph.y
        rb.add(GraphInstance(*map(np.asarray, (graph.x, graph.edge_attr, graph.edge_index.T))))
    wanted = Batch.from_data_list(graphs)
    same(to_pyg(rb[:]), wanted)
    rows = {
        name: Ragged.from_list([g[name] for g in graphs]) for name in ("edge_index", "edge_attr")
    }
    same(to_pyg({"x": torch.stack([graph.x for graph in graphs]), **rows}), wanted)
    assert to_pyg(rb[:0]).num_graphs == 0


def test_a_sparse_adjacency_matrix():
    graphs, rb = (
        [Data(torch.ones(n, 1), adj=torch.rand(n, n).to_sparse()) for n in (2, 3)],
        buffer(),
    )
    rb.extend(graphs)
    same(to_pyg(rb[:]), Batch.from_data_list(graphs))


def edited(**changes):
    return Batch.from_data_list([plain(2, 2), plain(3, 2)]).update(changes)


def clashing():
    graph = mixed(1, 1)
    graph["user"].rates = torch.ones(1)
    return graph


@pytest.mark.parametrize(
    ("write", "error", "advice"),
    [
        (lambda rb: rb.add(edited()), ShapeError, "extend"),
        (lambda rb: rb.extend(plain(2, 2)), ShapeError, "list of graphs"),
        (lambda rb: rb.extend(edited(h=torch.ones(5))), EntryError, "'h'"),
        (lambda rb: rb.extend(edited(x=torch.ones(6, 2))), ShapeError, "from_data_list"),
        (lambda rb: rb.extend(edited(edge_index=links(2, 2, 4))), ShapeError, "from_data_list"),
        (lambda rb: rb.extend(Batch(x=torch.ones(2, 1))), EntryError, "from_data_list"),
        (lambda rb: rb.add(clashing()), EntryError, "Rename"),
    ],
)
def test_a_refused_write_stores_nothing(write, error, advice):
    rb = buffer()
    with pytest.raises(error, match=advice):
        write(rb)
    assert len(rb) == 0


X = Ragged.from_list([torch.ones(n, 1) for n in (2, 3)])
EDGES = Ragged.from_list([torch.tensor([[0], [1]])] * 2, dims=1)


@pytest.mark.parametrize(
    ("graphs", "error", "advice"),
    [
        (X, ArgumentError, "TensorDict"),
        ({"x": torch.ones(2, 1)}, ArgumentError, "batch size"),
        ({"edge_index": EDGES}, EntryError, "num_nodes"),
        ({"x": X, "edge_index": EDGES + 1}, RangeError, "graph 0"),
        ({"x": X, "edge_index": EDGES[:1]}, ShapeError, "batch shape"),
        ({"x": X, "map": Ragged.from_list([torch.eye(1), torch.eye(2)])}, ShapeError, "exclude"),
        ({"observation": {"x": X, "edge_index": EDGES}}, EntryError, r"graphs\['observation'\]"),
        ({"a": {"x": X, "to": {"b": {"edge_index": EDGES}}}}, EntryError, "'b'"),
    ],
)
def test_bad_graphs(graphs, error, advice):
    with pytest.raises(error, match=advice):
        to_pyg(graphs)

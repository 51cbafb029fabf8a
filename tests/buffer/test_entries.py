"""Every kind of entry goes through every storage and sampler, unpadded."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import rlstore
from rlstore import Ragged
from tests.buffer.support import RAGGED, assert_whole, buffer, canon, item, rows


def test_every_kind_comes_back_as_written(kind, draws):
    rb = buffer(kind, draws, 12, ragged=RAGGED)
    for start in range(0, 60, 6):
        rb.add(item(start))
        rb.extend([item(start + n) for n in range(1, 6)])
        batch = rb.sample(5)
        assert_whole(batch)
        assert torch.equal(batch["id"] % 12, batch["index"])
    assert batch["nodes"].layout is batch["edge_index"].layout is torch.jagged
    assert isinstance(batch["map"], Ragged)
    assert batch["sparse"].shape == (len(batch), 10**10, 3)
    for index in (3, [], [[1, 2], [3, 3]], slice(2, 9, 3)):
        assert_whole(rb[index])
    assert isinstance(rb[[[1, 2]]]["nodes"], Ragged)


def test_what_is_read_can_be_written_again(kind):
    rb, other = buffer(kind, ragged=RAGGED), buffer(kind)
    rb.extend([item(n) for n in range(6)])
    other.extend(rb[:])
    other.add(rb[2])
    other[[0, 1]] = rb.sample(2)
    other[[[2], [3]]] = rb[[[5], [4]]]
    assert other[2:]["id"].tolist() == [5, 4, 4, 5, 2]
    assert_whole(other[:])


def test_a_workspace_of_every_kind(kind):
    ws, rb = rlstore.Workspace(ragged=RAGGED), buffer(kind, ragged=RAGGED)
    rb.extend([item(n) for n in range(6)])
    for t in range(3):
        ws[t] = rb[2 * t : 2 * t + 2]
    other = buffer(kind)
    other.extend(ws)
    assert other[:]["id"].tolist() == list(range(6))
    assert_whole(other[:])


ROWS = [torch.rand(2, 3), torch.rand(2, 3)]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda rows: {"x": rows},
        lambda rows: {"x": [row.numpy() for row in rows]},
        lambda rows: {"x": torch.nested.nested_tensor(rows, layout=torch.jagged)},
        lambda rows: {"x": torch.nested.nested_tensor(rows)},
        lambda rows: TensorDict({"x": Ragged.from_list(rows)}, [len(rows)]),
    ],
)
def test_ragged_input_is_ragged_even_if_its_sizes_are_equal(kind, make):
    rb, more = buffer(kind), [torch.rand(0, 3), torch.rand(5, 3)]
    rb.extend(make(ROWS))
    assert rb.sample(2)["x"].layout is torch.jagged
    rb.extend(make(more))
    assert list(map(canon, rb[:]["x"].unbind())) == list(map(canon, ROWS + more))


def test_a_lazy_stack_shows_its_varying_dimension(kind):
    rb, written = buffer(kind), [torch.rand(2, 3), torch.rand(2, 5)]
    rb.extend(lazy_stack([TensorDict({"x": x, "y": torch.ones(2)}) for x in written]))
    assert list(map(canon, rb[:]["x"].unbind())) == list(map(canon, written))
    assert rb[:]["y"].shape == (2, 2)


def test_whole_episodes_as_items(kind, draws):
    def episode(length):
        return TensorDict(
            {"x": torch.rand(length, 2), "r": torch.rand(length)}, [length], names=["time"]
        )

    rb, written = buffer(kind, draws), [episode(n) for n in (3, 1, 7, 7)]
    rb.add(written[0])
    rb.add(written[1])
    rb.extend(written[2:])
    batch = rb.sample(4)
    for slot, x in zip(batch["index"].tolist(), batch["x"].unbind(), strict=True):
        assert canon(x) == canon(written[slot]["x"])
    assert batch["x"].offsets() is batch["r"].offsets()


def test_graph_instances(kind):
    space = gym.spaces.Graph(gym.spaces.Box(0, 1, (3,)), gym.spaces.Box(0, 1, (2,)), seed=0)
    graphs = [space.sample(num_nodes=n, num_edges=e) for n, e in [(4, 6), (1, 0), (7, 3), (2, 0)]]
    rb = buffer(kind)
    rb.add({"observation": graphs[0]})
    rb.add({"observation": graphs[1]})
    rb.extend([{"observation": graph} for graph in graphs[2:]])
    for slot, graph in enumerate(graphs):
        stored = rb[slot]["observation"].cpu()
        assert canon(stored["nodes"]) == canon(graph.nodes)
        assert stored["edge_index"].dtype is torch.int64
        if graph.edges is None:
            assert (stored["edges"].shape, stored["edge_index"].shape) == ((0, 2), (2, 0))
        else:
            assert canon(stored["edges"]) == canon(graph.edges)
            assert np.array_equal(stored["edge_index"].T, graph.edge_links)


def test_a_key_covers_its_leaves_and_its_twin(kind):
    def one(n):
        seen = {"a": torch.ones(n), "b": torch.ones(n, 2)}
        return {"observation": seen, "next": {"observation": seen}}

    rb = buffer(kind, ragged=["observation"])
    rb.add(one(1))
    rb.add(one(2))
    batch = rb[:]
    total = batch["observation", "b"] + batch["next", "observation", "b"]
    assert total.values().tolist() == [[2, 2]] * 3


def test_a_sampled_jagged_entry_pads_to_its_longest_row(kind):
    rb = buffer(kind, ragged={"edge_index": 1})
    rb.extend([{"edge_index": torch.ones(2, n)} for n in (3, 9, 1)])
    with torch.inference_mode():
        assert rb[[0, 2]]["edge_index"].to_padded_tensor(0.0).shape == (2, 2, 3)


def test_a_large_sparse_matrix_costs_only_its_edges(kind, draws):
    indices = torch.randint(50_000, (2, 100_000))
    matrix = torch.sparse_coo_tensor(
        indices, torch.rand(100_000), (50_000,) * 2, check_invariants=True
    )
    rb = buffer(kind, draws, 4)
    rb.extend([{"adjacency": matrix}] * 2)
    assert rb.nbytes < 1.5 * 2 * 100_000 * 20
    batch = rb.sample(2)
    assert list(map(canon, rows(batch["adjacency"], (2,)))) == [canon(matrix)] * 2


def test_sparse_matrices_of_many_sizes(kind):
    written = [torch.eye(n).to_sparse() for n in (2, 5)]
    rb = buffer(kind, ragged={"adjacency": (0, 1)})
    for matrix in written:
        rb.add({"adjacency": matrix})
    assert list(map(canon, rb[:]["adjacency"].rows())) == list(map(canon, written))


@pytest.mark.parametrize(
    "bad",
    [
        torch.ones(3),
        torch.ones(3, 4),
        torch.full((3, 2), 0.5),
        torch.ones(3, 2).long().to_sparse(),
    ],
)
def test_a_ragged_entry_keeps_its_rank_width_dtype_and_layout(kind, bad):
    rb = buffer(kind, ragged=["x"])
    rb.add({"x": torch.ones(1, 2).long()})
    with pytest.raises(rlstore.Error, match='"x"'):
        rb.add({"x": bad})
    assert len(rb) == 1


def test_offsets_that_overrun_their_values_are_refused(kind):
    rb = buffer(kind)
    broken = torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), torch.tensor([0, 2, 9]))
    with pytest.raises(rlstore.Error, match='"x"'):
        rb.extend({"x": broken})
    assert len(rb) == 0


def test_a_pool_reuses_evicted_space(columns):
    rb, rng, sizes = buffer(columns, size=200, ragged=["x"]), np.random.default_rng(0), []
    for _ in range(2000):
        sizes.append(int(rng.integers(5, 61)))
        rb.add({"x": np.ones((sizes[-1], 16), np.float32)})
    assert rb.nbytes <= 1.5 * 64 * np.convolve(sizes, np.ones(200)).max()


def test_the_table_shows_each_entry(kind):
    rb = buffer(kind, ragged={**RAGGED, "<b>": 0})
    assert "0 items" in repr(rb)
    rb.extend([{**item(n), "<b>": torch.ones(n + 1, 2)} for n in range(4)])
    assert any(
        line.split()[:4] == ['"<b>"', "float32", "(1..4,", "2)"] for line in repr(rb).splitlines()
    )
    assert "bfloat16" in repr(rb)
    assert "&lt;b&gt;" in rb._repr_html_()
    assert "<b>" not in rb._repr_html_()

"""Writing and reading each kind of entry."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlstore import Ragged, Workspace
from rlstore.errors import ShapeError
from tests.workspace.helpers import contents, coo, elements, graph, mixed, plain


def test_a_dense_variable_becomes_ragged_and_steps_read_as_they_were_set():
    ws, first, second = Workspace(), torch.rand(5, 3), torch.rand(5, 5)
    ws.set("obs", 0, first)
    assert ws["obs"].shape == (1, 5, 3)
    ws.set("obs", 1, second)
    assert isinstance(ws["obs"], Ragged) and ws["obs"].shape == (2, 5)
    assert elements(ws["obs"], 2) == elements(first, 1) + elements(second, 1)
    assert torch.equal(ws.get("obs", 0), first) and torch.equal(ws.get("obs", 1), second)


def test_keys():
    ws = Workspace()
    ws[0] = {"env/obs": torch.ones(2), "next": {"reward": torch.zeros(2, 1)}}
    assert ws.keys() == ["env/obs", ("next", "reward")]
    assert "next" in ws and ("next", "reward") in ws and ("env/obs",) in ws
    assert "env" not in ws and ("env/obs", "x") not in ws and 3 not in ws
    assert [value.shape for value in ws[["env/obs", ("next", "reward")]]] == [(1, 2), (1, 2, 1)]
    assert ws["next"].batch_size == (1, 2) and ws["next"].names == ["time", None]
    assert ws.get("next", 0)["reward"].shape == (2, 1)
    assert ws.get_time_truncated("next", 0, 5)["reward"].shape == (1, 2, 1)
    ws.remove_variable("next")
    assert ws.keys() == ["env/obs"]


def test_a_step_has_the_variables_that_reach_it():
    ws = Workspace()
    ws[0] = {"obs": torch.zeros(2), "next": {"reward": torch.zeros(2)}}
    ws.set("obs", np.int64(1), torch.ones(2))
    assert list(ws[1].keys()) == ["obs"] and ws[1].batch_size == (2,)
    assert ws[-1]["obs"].tolist() == ws.get("obs", -1).tolist() == [1, 1]
    assert ws[torch.tensor(0)]["next", "reward"].tolist() == [0, 0]


def test_values_are_copied_in():
    ws, value, rows = Workspace(), torch.zeros(2), [torch.zeros(1), torch.zeros(2)]
    for t in range(3):
        ws[t] = {"x": value, "array": value.numpy(), "rows": rows}
        value += 1
        rows[0] += 1
    assert ws["x"][:, 0].tolist() == ws["array"][:, 0].tolist() == [0, 1, 2]
    assert [row.tolist() for row in ws["rows"][:, 0].rows()] == [[0], [1], [2]]


def _read_only(array):
    array.flags.writeable = False
    return array


BASE = np.arange(6, dtype=np.float32).reshape(2, 3)
COMPLEX = torch.complex(torch.tensor(BASE), torch.tensor(BASE))


@pytest.mark.parametrize(
    "value",
    [
        BASE[::-1],
        np.asfortranarray(BASE),
        BASE.astype(">f4"),
        _read_only(BASE.copy()),
        torch.tensor(BASE).t().contiguous().t(),
        torch.arange(3.0).expand(2, 3),
        torch.arange(9.0).view(3, 3)[1:],
        torch.tensor(BASE)._neg_view(),
        torch._efficientzerotensor(2, 3),
        COMPLEX.conj(),
        torch.tensor(BASE).bfloat16(),
        torch.tensor(BASE).to(torch.uint16),
        torch.tensor(BASE) > 2,
        torch.zeros(2, 0),
    ],
    ids=lambda value: str(value.dtype),
)
def test_odd_memory_is_stored_like_clean_memory(value):
    ws = Workspace()
    for t in range(3):
        ws.set("x", t, value)
    expected = value.clone().tolist() if torch.is_tensor(value) else value.tolist()
    assert ws["x"].tolist() == [expected] * 3 and ws.get("x", 2).tolist() == expected
    assert ws.select_batch([0, 1])["x"].tolist() == [expected] * 3


def test_python_numbers_take_the_dtype_of_the_variable():
    ws = Workspace()
    ws[0] = {"reward": [1, 2], "value": [0.5, 1.5], "count": [1, 2], "wide": np.zeros(2)}
    ws[1] = {"reward": [0.5, 0], "value": [1, 2], "count": [3.0, 4.0], "wide": [0.1, 0.2]}
    dtypes = [value.dtype for value in ws[ws.keys()]]
    assert dtypes == [torch.float32, torch.float32, torch.int64, torch.float64]
    assert ws["wide"][1].tolist() == [0.1, 0.2] and ws["count"][1].tolist() == [3, 4]


def test_growth_keeps_every_step():
    ws = Workspace()
    for t in range(700):
        ws[t] = {"x": torch.full((2, 40), t), "rows": [torch.full((t % 3,), t)] * 2}
    assert ws["x"][:, 1, 39].tolist() == list(range(700))
    assert [row.tolist() for row in ws["rows"][:, 1].rows()] == [[t] * (t % 3) for t in range(700)]


def test_appending_moves_the_memory_a_logarithmic_number_of_times():
    ws, dense, pool = Workspace(), [], []
    for t in range(600):
        ws[t] = {"x": torch.zeros(2, 9000), "rows": [torch.zeros(t % 5, 900), torch.zeros(1, 900)]}
        dense.append(ws["x"].data_ptr())
        pool.append(ws["rows"]._pool.values.data_ptr())
    assert np.count_nonzero(np.diff(dense)) <= 10 and np.count_nonzero(np.diff(pool)) <= 10


def test_overwriting_rows_reuses_their_memory():
    ws = Workspace()
    ws.set("rows", 0, [torch.ones(3)])
    for i in range(300):
        ws.set("rows", 1, [torch.full((1000 + i % 2,), float(i))])
    assert len(ws["rows"]._pool.values) < 4000
    assert elements(ws["rows"], 2) == [plain(torch.ones(3)), plain(torch.full((1001,), 299.0))]


def test_dense_reads_are_views():
    ws = Workspace()
    for t in range(3):
        ws.set("x", t, torch.zeros(2))
    ws.get("x", 1).add_(5)
    ws["x"][2, 0] = 7
    assert ws["x"].tolist() == [[0, 0], [5, 5], [7, 0]]
    with pytest.raises(RuntimeError, match="single memory location"):
        ws["x"][1:] = ws["x"][:-1]


def test_only_an_overwrite_of_what_was_read_copies():
    ws = Workspace()
    for t in range(3):
        ws.set("x", t, torch.zeros(2))
    first = ws.get("x", 0)
    ws.set("x", 2, torch.ones(2))
    assert ws.get("x", 0).data_ptr() == first.data_ptr()
    ws.set("x", 0, torch.ones(2))
    assert ws.get("x", 0).tolist() == [1, 1] and first.tolist() == [0, 0]


def test_skipped_steps_read_as_zeros_or_empty_rows():
    ws = Workspace()
    ws[2] = {
        "x": torch.ones(2, 3),
        "rows": [torch.ones(1, 4), torch.ones(2, 4)],
        "sparse": torch.eye(2, 5).to_sparse(),
        "text": ["a", "b"],
    }
    assert torch.equal(ws["x"][:2], torch.zeros(2, 2, 3))
    assert [row.shape for row in ws.get("rows", 1).unbind()] == [(0, 4), (0, 4)]
    assert ws["sparse"].shape == (3, 2, 5) and ws.get("sparse", 0)._nnz() == 0
    assert ws["text"] == [["", ""], ["", ""], ["a", "b"]]
    ws.set("x", 3, torch.ones(2, 4))
    assert ws["x"].sizes()[:, 0, 0].tolist() == [0, 0, 3, 4]


ROWS = [torch.rand(n, 4) for n in (3, 0, 2)]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: [row.numpy() for row in ROWS],
        lambda: torch.nested.nested_tensor(ROWS, layout=torch.jagged),
        lambda: torch.nested.nested_tensor(ROWS),
        lambda: Ragged.from_list(ROWS),
    ],
)
@pytest.mark.parametrize("dense_first", [False, True])
def test_every_form_of_ragged_input(make, dense_first):
    ws = Workspace()
    if dense_first:
        ws.set("x", 0, torch.zeros(3, 1, 4))
    ws.set("x", 1, make())
    assert ws.get("x", 1).layout is torch.jagged
    assert elements(ws.get("x", 1), 1) == [plain(row) for row in ROWS]


def test_lazy_stacks():
    ws = Workspace()
    ws[0] = lazy_stack([TensorDict(x=row, n=torch.tensor(len(row))) for row in ROWS])
    assert elements(ws["x"], 2) == [plain(row) for row in ROWS]
    assert ws["n"].tolist() == [[3, 0, 2]]


def test_equal_rows_are_ragged_and_the_dimension_that_varies_later_is_found():
    ws = Workspace()
    ws.set("edges", 1, [torch.ones(2, 3), torch.ones(2, 3)])
    assert isinstance(ws["edges"], Ragged)
    ws.set("edges", 2, [torch.ones(2, 1), torch.ones(2, 4)])
    assert ws.get("edges", 2).layout is torch.jagged
    assert ws["edges"].sizes()[:, 1].tolist() == [[2, 0], [2, 3], [2, 4]]


def test_a_step_with_several_varying_dimensions_is_a_ragged():
    ws, maps = Workspace(), [torch.rand(2, 3, 4), torch.rand(5, 3, 1)]
    ws.set("map", 0, maps)
    assert isinstance(ws.get("map", 0), Ragged)
    assert elements(ws[0]["map"], 1) == [plain(row) for row in maps]


def test_empty_sequences_are_empty_rows():
    ws = Workspace()
    ws.set("x", 0, torch.ones(2, 1, 3))
    ws.set("x", 1, [[], []])
    assert ws["x"].sizes()[1].tolist() == [[0, 3], [0, 3]]


def test_jagged_reads_of_equal_lengths_can_be_added():
    ws = Workspace()
    for t in range(2):
        ws[t] = {"a": ROWS, "b": [row * 2 for row in ROWS]}
    step = ws[0]
    total = step["a"] + step["b"] + ws.get("a", 1)
    torch.testing.assert_close(total.values(), torch.cat(ROWS) * 4)


def test_sparse_steps_make_a_sparse_variable():
    ws, steps = Workspace(), [(torch.rand(5, 1000) - 0.99).relu() for _ in range(2)]
    for t, step in enumerate(steps):
        ws.set("s", t, step.to_sparse())
    assert ws["s"].is_sparse and torch.equal(ws["s"].to_dense(), torch.stack(steps))
    assert torch.equal(ws[1]["s"].to_dense(), steps[1])
    td = ws.to_tensordict()
    assert torch.equal(td[1, 2:4]["s"].rows()[0].to_dense(), steps[1][2])
    assert Workspace.from_tensordict(td)["s"].shape == (2, 5, 1000)


def test_duplicate_indices_and_a_huge_dimension_survive():
    ws, value = Workspace(), coo([[0, 10**10 - 1], [0, 3], [0, 3]], [1, 2, 4], (2, 10**10))
    ws.set("s", 0, value)
    assert plain(ws.get("s", 0)) == plain(value) and ws["s"].shape == (1, 2, 10**10)


def test_a_large_adjacency_costs_its_edges_only():
    ws, edges = Workspace(), torch.randint(50_000, (2, 100_000))
    size = (50_000, 50_000)
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(100_000), size, check_invariants=True)
    for t in range(2):
        ws.set("a", t, [adjacency])
    assert torch.equal(ws["a"]._indices()[2:, 100_000:], edges)
    assert sum(tensor.nbytes for tensor in ws._state()[1].values()) < 2 * 100_000 * 21


def test_sparse_rows_whose_shapes_differ_are_a_ragged():
    ws, rows = Workspace(), [torch.eye(2).to_sparse(), torch.eye(3).to_sparse()]
    ws.set("a", 0, [rows[0]])
    ws.set("a", 1, [rows[1]])
    assert ws.get("a", 1).shape == (1, 3, 3) and isinstance(ws["a"], Ragged)
    assert elements(ws["a"], 2) == [plain(row) for row in rows]


def test_text():
    ws, texts = Workspace(), ["", "日本語 🙂\0", "\ud800"]
    ws.set("t", 0, texts)
    ws.get("t", 0).clear()
    assert ws.get("t", 0) == ws[0]["t"] == texts
    assert ws["t"] == ws.to_tensordict()["t"] == [texts]


def test_graphs():
    ws, graphs = Workspace(), [graph(3, 2), graph(1, 0)]
    ws.set("g", 0, graphs)
    step = ws.get("g", 0)
    assert step["edge_index"].dtype is torch.int64
    assert [row.tolist() for row in step["edge_index"].unbind()] == [[[0, 2], [1, 0]], [[], []]]
    assert [row.shape for row in step["edges"].unbind()] == [(2, 3), (0, 3)]
    assert [row.tolist() for row in step["nodes"].unbind()] == [g.nodes.tolist() for g in graphs]


def test_steps_without_edges_are_not_skipped_steps():
    ws = Workspace()
    for t, edges in enumerate([0, 0, 2, 0]):
        ws.set("g", t, [graph(3, edges)])
        ws._require_complete("this")
    assert ws["g", "edges"].sizes()[:, 0, 0].tolist() == [0, 0, 2, 0]
    bare = Workspace()
    bare.set_full("g", [[graph(2, 0)]] * 4)
    both = Workspace.cat_batch([bare, ws])
    assert both["g", "edges"].sizes()[2, :, 0].tolist() == [0, 2]
    both._require_complete("this")


def test_a_declared_key_is_ragged_from_the_first_write():
    ws = Workspace(ragged={"edges": 1, "map": (0, 1)})
    ws[0] = {"edges": torch.ones(2, 2, 3), "map": torch.ones(2, 1, 1), "x": torch.ones(2)}
    ws.set(("next", "edges"), 0, [torch.ones(2, 1), torch.ones(2, 1)])
    assert all(isinstance(value, Ragged) for value in ws[["edges", "map", ("next", "edges")]])
    ws[1] = {"edges": torch.ones(2, 2, 5), "map": torch.ones(2, 4, 2)}
    assert ws["map"].sizes()[1, 0].tolist() == [4, 2] and ws.get("edges", 1).shape == (2, 2, 5)
    assert ws.get(("next", "edges"), 0).values().shape == (2, 2)


def test_to_tensordict_and_back_copy_no_payload():
    ws = mixed()
    td = ws.to_tensordict()
    assert td.batch_size == (4, 3) and td.names == td["next"].names == ["time", None]
    again = Workspace.from_tensordict(td)
    assert contents(again) == contents(ws)
    assert again["dense"].data_ptr() == td["dense"].data_ptr() == ws["dense"].data_ptr()
    for key in ("rows", "map", "sparse"):
        pools = {each.to_tensordict()[key]._pool.values.data_ptr() for each in (ws, again)}
        assert pools == {td[key]._pool.values.data_ptr()}


def test_the_tensordict_given_is_never_written():
    td = TensorDict(x=torch.zeros(2, 3), batch_size=[2, 3])
    ws = Workspace.from_tensordict(td)
    ws.set("x", 1, torch.ones(3))
    ws.set("y", 1, torch.ones(3))
    assert not td["x"].any() and list(td.keys()) == ["x"] and ws["x"].sum() == 3


def test_from_tensordict_finds_the_time_dimension():
    td = TensorDict(x=torch.rand(3, 2, 4), batch_size=[3, 2], names=[None, "time"])
    assert torch.equal(Workspace.from_tensordict(td)["x"], td["x"].transpose(0, 1))
    with pytest.raises(ShapeError, match=r"batch size \[T, B\]"):
        Workspace.from_tensordict(td[0])


def test_from_a_lazy_stack_over_time():
    steps = [TensorDict(x=torch.rand(2, n), batch_size=[2]) for n in (1, 3)]
    ws = Workspace.from_tensordict(lazy_stack(steps))
    assert elements(ws["x"], 2) == [row for step in steps for row in elements(step["x"], 1)]


def test_set_full_takes_every_kind():
    ws, copy = mixed(), Workspace()
    for key in ws.keys():  # noqa: SIM118
        copy[key] = ws[key]
    assert contents(copy) == contents(ws)
    assert copy["dense"].data_ptr() != ws["dense"].data_ptr()


def test_an_empty_workspace():
    ws = mixed()
    ws.clear()
    assert (ws.keys(), ws.time_size(), ws.batch_size()) == ([], 0, 0)
    assert ws.to_tensordict().batch_size == (0, 0)
    ws.set("dense", 0, torch.zeros(7, dtype=torch.int8))
    assert ws.batch_size() == 7


def test_one_huge_row_pads_no_other():
    ws = Workspace()
    for t in range(20):
        ws.set("x", t, [torch.zeros(10_000 if (t, b) == (7, 3) else 1, 16) for b in range(50)])
    payload = (10_000 + 999) * 16 * 4
    for each in (ws, ws.select_batch(slice(None)), ws.select_subtime([0] * 50, 20)):
        assert payload <= each._variables.by_key["x",].values.data.nbytes <= 2 * payload


@pytest.mark.parametrize("shape", [(3, 1, 2), (0, 1, 2), (3, 5, 1)])
def test_other_sizes_after_every_written_step_was_replaced_by_a_gap(shape):
    ws = Workspace()
    ws.set("x", 1, torch.nested.nested_tensor([torch.ones(2, 2, 2)] * 2, layout=torch.jagged))
    ws.copy_time(0, 1, 1)
    step = torch.randn(2, *shape)
    ws.set("x", 2, step)
    assert elements(ws["x"], 2)[4:] == elements(step, 1)

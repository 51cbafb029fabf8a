"""The methods that make one workspace of others. test_against_lists.py covers the rest."""

import pytest
import torch

from rlstore import Workspace
from tests.workspace.helpers import contents, mixed


def located(length=4):
    """Every kind of entry, with each element's own time and column."""
    ws = mixed(length)
    ws["t"] = torch.arange(length)[:, None].expand(length, 3)
    ws["b"] = torch.arange(3).expand(length, 3)
    return ws


def assert_taken_from(part, ws):
    positions = (part["t"] * ws.batch_size() + part["b"]).flatten().tolist()
    expected = {key: [rows[i] for i in positions] for key, rows in contents(ws).items()}
    assert contents(part) == expected


@pytest.mark.parametrize(
    "index", [[2, 1], torch.tensor([-1, 1]), slice(2, 0, -1), torch.tensor([2, 1]).numpy()]
)
def test_select_batch(index):
    ws = located()
    assert ws.select_batch(index)["b"].tolist() == [[2, 1]] * 4
    assert_taken_from(ws.select_batch(index), ws)


def test_select_batch_by_mask_and_with_uneven_lengths():
    ws = located()
    ws.set("t", 4, torch.tensor([7, 8, 9]))
    part = ws.select_batch(torch.tensor([True, False, True]))
    assert part["t"][4].tolist() == [7, 9] and part["b"].shape == (4, 2)


def test_select_batch_n_draws_with_replacement():
    ws = located()
    part = ws.select_batch_n(30)
    assert part.batch_size() == 30 and set(part["b"][0].tolist()) == {0, 1, 2}
    assert_taken_from(part, ws)


def test_sample_subworkspace():
    ws = located()
    part = ws.sample_subworkspace(40, 2, 2)
    times, columns = part["t"].view(2, 40, 2), part["b"].view(2, 40, 2)
    assert (times[1] == times[0] + 1).all() and (times[..., 0] == times[..., 1]).all()
    assert set(times[0].flatten().tolist()) == {0, 1, 2}
    assert (columns[..., 0] != columns[..., 1]).all() and (columns[0] == columns[1]).all()
    assert set(columns.flatten().tolist()) == {0, 1, 2}
    assert_taken_from(part, ws)
    assert contents(ws.sample_subworkspace(1, 3, 4)) == contents(ws)


def test_get_transitions_leaves_out_pairs_that_span_episodes():
    ws = located(3)
    pairs = ws.get_transitions(filter_key=("next", "done"))
    assert pairs["t"].tolist() == [[0, 0, 1, 1], [1, 1, 2, 2]]
    assert pairs["b"].tolist() == [[0, 1, 1, 2]] * 2
    assert_taken_from(pairs, ws)
    assert ws.get_transitions(no_final_state=True)["b"][0].tolist() == [0, 1, 2] * 2


def test_a_workspace_without_transitions_is_usable():
    ws = located(2)
    ws["env/done"] = torch.ones(2, 3, dtype=torch.bool)
    none = ws.get_transitions()
    assert none.to_tensordict().batch_size == (2, 0) and none[0].batch_size == (0,)
    assert all(rows == [] for rows in contents(Workspace._from_state(*none._state())).values())
    assert contents(Workspace.cat_batch([none, ws, none])) == contents(ws)
    assert "batch_size=0" in repr(none)


def test_cat_batch_also_works_from_an_instance():
    ws = located()
    both = ws.cat_batch([ws.select_batch([2]), ws])
    assert both["b"][0].tolist() == [2, 0, 1, 2]
    assert_taken_from(both, ws)


def test_new_workspaces_keep_the_pins():
    ws = Workspace(ragged=())
    ws.set("x", 0, torch.zeros(2, 3))
    for derived in (ws.subtime(0, 1), ws.select_batch([0, 1]), ws.to("cpu"), ws.cat_batch([ws])):
        with pytest.raises(ValueError, match="declare it"):
            derived.set("x", 1, torch.zeros(2, 4))


def test_to_moves_a_copy():
    ws = Workspace()
    ws.set("x", 1, torch.ones(2, 3))
    moved = ws.to("meta")
    assert moved["x"].is_meta and moved["x"].shape == (2, 2, 3) and ws["x"].is_cpu


@pytest.mark.cuda
def test_every_kind_on_cuda():
    ws = mixed()
    moved = ws.to("cuda")
    moved[4] = {key: moved.get(key, 3) for key in ("dense", "grown", "rows", "map", "sparse")}
    moved.copy_time(3, 4, 1, ["text", "graph", "next"])
    ws.copy_time(3, 4, 1)
    assert moved["dense"].is_cuda and contents(moved) == contents(ws)
    assert contents(moved.select_batch([2, 0]).to("cpu")) == contents(ws.select_batch([2, 0]))

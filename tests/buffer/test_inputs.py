"""Inputs that could be read in more than one way."""

import enum

import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance
from tensordict import TensorDict, UnbatchedTensor, lazy_stack

import rlstore
from rlstore import errors
from tests.buffer.support import buffer, snapshot

EDGELESS = GraphInstance(np.ones((1, 2), "f4"), None, None)
LINKED = GraphInstance(np.ones((2, 2)), np.ones((1, 3), "f4"), np.array([[0, 1]]))


def lengths(entry):
    return entry.offsets().diff().tolist()


def episode(n):
    return TensorDict(o=torch.arange(float(n)), batch_size=[n], names=["time"])


def workspace(*graphs):
    ws = rlstore.Workspace()
    ws.set("g", 0, list(graphs))
    return ws


@pytest.mark.parametrize("stored", [0, 2])
@pytest.mark.parametrize("index", [slice(2, 4), slice(4, None), []])
def test_assigning_to_slots_without_items_is_refused(kind, stored, index):
    rb = buffer(kind)
    rb.extend([{"a": n} for n in range(stored)])
    before = snapshot(rb)
    with pytest.raises(errors.ShapeError, match="use extend"):
        rb[index] = {"a": torch.tensor([3, 4])}
    rb[index] = []
    assert snapshot(rb) == before


def test_a_first_graph_without_edges_takes_its_twins_features(kind):
    rb = buffer(kind, dtypes={"g": torch.float32})
    rb.add({"g": EDGELESS, "next": {"g": LINKED}})
    rb.add({"g": LINKED, "next": {"g": EDGELESS}})
    assert lengths(rb[:]["g", "edges"]) == [0, 1]
    assert rb[1]["g", "edge_index"].dtype is rb[1]["next", "g", "edge_index"].dtype is torch.int64
    assert rb[0]["next", "g", "nodes"].dtype is torch.float32


def test_edge_features_that_the_first_graph_could_not_show_name_the_fix():
    rb, fixed = buffer(), buffer()
    rb.add({"g": EDGELESS})
    with pytest.raises(errors.EntryError, match=r"edges=np.zeros"):
        rb.add({"g": LINKED})
    fixed.add({"g": EDGELESS._replace(edges=np.zeros((0, 3), np.float32))})
    fixed.add({"g": LINKED})
    assert lengths(fixed[:]["g", "edges"]) == [0, 1]


def test_a_workspace_that_happens_to_have_no_edges(kind):
    rb = buffer(kind)
    rb.extend(workspace(LINKED, LINKED))
    rb.extend(workspace(EDGELESS, EDGELESS))
    rb.add(workspace(EDGELESS)[0][0])
    assert lengths(rb[:]["g", "edges"]) == [1, 1, 0, 0, 0]


def test_episodes_in_a_list_or_a_lazy_stack_are_items_whatever_their_lengths(kind):
    rb = buffer(kind)
    rb.extend(lazy_stack([episode(2), episode(2)]))
    rb.extend(lazy_stack([episode(1), episode(3)]))
    rb.extend([episode(4), episode(4)])
    assert lengths(rb[:]["o"]) == [2, 2, 1, 3, 4, 4]


def test_workspaces_are_episodes_in_a_list_and_in_an_assignment():
    rb = buffer()
    a, b = (rlstore.Workspace.from_tensordict(episode(n)[:, None]) for n in (2, 3))
    rb.extend([a, b, a])
    rb[0] = b
    assert lengths(rb[:]["o"]) == [3, 3, 2]


def test_an_episode_can_have_one_string():
    rb = buffer()
    rb.add(episode(2).set_non_tensor("task", "lift"))
    assert rb[0]["task"] == "lift"


def test_a_string_enum_is_its_value():
    rb = buffer()
    rb.add({"goal": enum.Enum("Goal", {"N": "north"}, type=str).N})
    assert rb[0]["goal"] == "north"


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(torch.float64, [3001, np.float16(1)]), (torch.uint16, [np.uint16(1), 2])],
)
def test_items_of_several_dtypes_that_all_fit_the_column(dtype, values):
    rb = buffer(dtypes={"a": dtype})
    rb.extend([{"a": value} for value in values])
    assert rb[:]["a"].tolist() == values


def _cycle():
    values = [1]
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rb: rb.extend((torch.zeros(5, 4), torch.zeros(5, 1))), "in a dict"),
        (lambda rb: rb.add((np.zeros(4), np.ones(4))), "in a dict"),
        (
            lambda rb: rb.extend(TensorDict(u=UnbatchedTensor(torch.ones(3)), batch_size=3)),
            "Expand",
        ),
        (lambda rb: rb.add({"a": [2**63, 1]}), "no one dtype"),
        (lambda rb: rb.add({"a": _cycle()}), "contains itself"),
        (lambda rb: rb.sample(1, timeout=""), "timeout"),
        (lambda rb: buffer(ragged=("next", "obs")), "one nested key"),
    ],
)
def test_what_would_be_misread_is_refused(call, words):
    rb = buffer()
    with pytest.raises(rlstore.Error, match=words):
        call(rb)
    assert not len(rb)


def test_a_guessed_dimension_is_not_forced_into_the_fix():
    rb = buffer()
    rb.extend({"x": [torch.ones(2, 3)] * 2})
    with pytest.raises(errors.ShapeError, match=r'or ragged=\{"x": 1\} if'):
        rb.add({"x": torch.ones(2, 4)})

"""The calls that a workspace has in common with a TensorDict."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlstore import Ragged, Workspace
from rlstore.errors import ArgumentError, DtypeError, EntryError, RangeError, ShapeError, StateError
from rlstore.ragged import segment_sum
from tests.workspace.helpers import contents, elements, mixed, mixed_step

NUMBERS = torch.arange(12).view(4, 3)
KEEP_BOTH = [
    np.s_[1:],
    np.s_[:-1],
    np.s_[::2],
    np.s_[:],
    np.s_[...],
    np.s_[-3:99],
    np.s_[4:],
    np.s_[[3, 0]],
    np.s_[:, :2],
    np.s_[:, :0],
    np.s_[..., 1:],
    np.s_[1:3, ...],
    np.s_[1:, ::2],
    np.s_[:2, [2, 2, 0]],
    np.s_[:, torch.tensor([True, False, True])],
    np.s_[torch.tensor([3]), :],
    np.s_[np.array([-1, 0]), 1:],
]


@pytest.mark.parametrize("index", KEEP_BOTH, ids=str)
def test_slices_select_as_they_do_in_a_tensor(index):
    ws, picked = mixed(), NUMBERS[index]
    before, part = contents(ws), ws[index]
    assert type(part) is Workspace and (part.time_size(), part.batch_size()) == picked.shape
    wanted = {key: [rows[i] for i in picked.flatten().tolist()] for key, rows in before.items()}
    assert contents(part) == wanted
    ws[1] = mixed_step(3)
    assert contents(part) == wanted


@pytest.mark.parametrize(
    "index",
    [np.s_[:, 0], np.s_[1, 1:], np.s_[[0, 3], [1, 2]], NUMBERS > 7, np.s_[..., -1]],
    ids=str,
)
def test_a_selection_without_time_and_batch_is_a_tensordict(index):
    ws, picked = mixed(), NUMBERS[index]
    part = ws[index]
    assert type(part) is TensorDict and part.batch_size == picked.shape
    for key in ("dense", "rows", ("graph", "edge_index")):
        assert elements(part[key], 1) == [elements(ws[key], 2)[i] for i in picked.tolist()]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (np.s_[:, :, 0], RangeError, r"ws\[key\]"),
        (np.s_[:, [3]], RangeError, "batch size is 3"),
        (np.s_[[4], :], RangeError, "time size is 4"),
        (np.s_[::0], ArgumentError, "step other than 0"),
        (torch.tensor([0, 1]), ArgumentError, r"ws\[times, :\]"),
    ],
)
def test_bad_selections(index, error, message):
    with pytest.raises(error, match=message):
        mixed()[index]


def test_released_meanings_stay():
    ws = mixed(2)
    assert [step.batch_size for step in ws] == [(3,), (3,)]
    assert list(dict(ws)) == ws.keys() and Workspace() and not hasattr(ws, "__len__")


def test_items_and_values():
    ws = mixed()
    assert {key: elements(value, 2) for key, value in ws.items()} == contents(ws)
    assert [elements(value, 2) for value in ws.values()] == list(contents(ws).values())


def test_select_and_exclude():
    ws = mixed()
    before = contents(ws)
    part = ws.select("text", "next", ("graph", "nodes"))
    assert part.keys() == ["text", ("next", "done"), ("graph", "nodes")]
    assert contents(part) == {key: before[key] for key, _ in part.items()}
    assert ws.select("dense")["dense"].data_ptr() == ws["dense"].data_ptr()
    assert ws.select("dense", "typo", strict=False).keys() == ["dense"]
    rest = ws.exclude("graph", "typo", ("next", "done"))
    assert rest.keys() == ["dense", "grown", "rows", "map", "sparse", "text"]
    rest[0] = {"dense": torch.ones(3, 2), "text": ["a", "b", "c"]}
    assert contents(ws) == before
    with pytest.raises(EntryError, match="typo"):
        ws.select("typo")
    with pytest.raises(EntryError, match="string"):
        ws.exclude(["dense"])


def test_clone_and_detach():
    ws, weight = mixed(), torch.ones((), requires_grad=True)
    for t in range(4):
        ws[t] = {"a": weight.expand(3), "b": [weight.expand(n) for n in (1, 0, 2)]}
    before, clone, detached = contents(ws), ws.clone(), ws.detach()
    assert contents(clone) == contents(detached) == before
    assert not any(getattr(value, "requires_grad", False) for value in detached.values())
    (clone["a"].sum() + segment_sum(clone["b"]).sum()).backward()
    assert weight.grad == 24 and ws["a"].requires_grad
    clone["dense"].zero_()
    clone["rows"].rows()[2].zero_()
    assert contents(ws) == before


def test_apply():
    ws = mixed()
    doubles = ws.apply(lambda x: None if x.dtype is torch.bool else x.double())
    assert contents(doubles) == contents(ws.exclude("next"))
    assert doubles["rows"].dtype == doubles["sparse"].dtype == torch.float64
    assert doubles.get("grown", 2).shape == (3, 3)  # a step that was set dense still reads so
    sums = ws.select("rows").apply(segment_sum)
    assert torch.equal(pickle.loads(pickle.dumps(sums))["rows"], segment_sum(ws["rows"]))
    assert torch.equal(ws.select("dense").apply(torch.add, ws)["dense"], 2 * ws["dense"])
    with pytest.raises(ShapeError, match=r'"dense" has batch size(.|\n)*ws\[1:\]'):
        ws.apply(lambda x: x[1:])


def test_update_runs_a_module_over_the_rollout():
    ws, layer = mixed(), torch.nn.Linear(2, 1)
    before, address = contents(ws), ws["dense"].data_ptr()
    module = TensorDictModule(
        lambda x, rows: layer(x + segment_sum(rows)), ["dense", "rows"], ["v"]
    )
    assert ws.update(module(ws.to_tensordict())) is ws
    assert contents(ws.exclude("v")) == before and ws["dense"].data_ptr() == address
    assert ws.get("grown", 2).shape == (3, 3)
    ws["v"][1:].sum().backward()
    assert layer.bias.grad == 9
    ws[4] = mixed_step(4)
    assert contents(ws.exclude("v")[:4]) == before


def test_update_copies_from_a_dict_a_workspace_or_a_batch_first_tensordict():
    ws, value = mixed(), torch.rand(4, 3, 2)
    ws.update({("next", "a"): value, "b": {"c": value.numpy()}})
    ws.update(TensorDict(d=value.transpose(0, 1), batch_size=[3, 4], names=[None, "time"]))
    kept = value.clone()
    value.zero_()
    assert all(torch.equal(ws[key], kept) for key in (("next", "a"), ("b", "c"), "d"))
    other = Workspace().update(ws)
    assert contents(other) == contents(ws) and other["d"].data_ptr() != ws["d"].data_ptr()


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"x": torch.ones(3, 3)}, ShapeError),
        ({"x": torch.ones(4, 2)}, ShapeError),
        ({"rows": Ragged.from_list([torch.ones(1, 2)] * 3, (1, 3))}, ShapeError),
        ({"grown": torch.ones(4, 3, 1)}, DtypeError),
        ({("dense", "x"): torch.ones(4, 3)}, EntryError),
    ],
)
def test_a_refused_update_changes_nothing(bad, error):
    ws = mixed()
    before = contents(ws)
    with pytest.raises(error, match="Nothing was written"):
        ws.update({"dense": torch.ones(4, 3, 2), "new": torch.ones(4, 3), **bad})
    with pytest.raises(ShapeError, match=r"\[T, B\]"):
        ws.update(ws[0])
    assert contents(ws) == before


@pytest.mark.parametrize("key", ["dense", "rows", "sparse", "text", "tracked"])
def test_skipped_steps_stay_skipped(key):
    ws = Workspace()
    for t in (0, 2):
        ws.set(key, t, (mixed_step(t) | {"tracked": torch.ones(3, requires_grad=True)})[key])
    derived = [ws[:], ws[::-1], ws[:2, 1:], ws.clone(), ws.detach(), ws.select(key), ws.exclude()]
    derived += [ws.apply(torch.clone), Workspace().update(ws), ws.update(ws.to_tensordict())]
    for each in derived:
        with pytest.raises(StateError, match="not set at t=1"):
            pickle.loads(pickle.dumps(each))._require_complete("GAE")
    ws[2:]._require_complete("GAE")

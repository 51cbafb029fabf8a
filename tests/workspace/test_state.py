"""Pickling, other processes, and the state that saving uses."""

import copy
import json
import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.multiprocessing as mp

from rlstore import Error, Workspace
from rlstore.errors import ShapeError, StateError
from tests.workspace.helpers import contents, mixed, mixed_step

PINS = {"grown": 0, "rows": 0, "map": (0, 1), ("graph", "edge_index"): 1, "graph": 0}


def through_json(ws):
    meta, tensors = ws._state()
    assert all(re.fullmatch(r"[a-z0-9.]+", name) for name in tensors)
    assert all(type(x) is torch.Tensor and x.layout is torch.strided for x in tensors.values())
    return Workspace._from_state(json.loads(json.dumps(meta)), tensors)


@pytest.mark.parametrize(
    "restore", [through_json, copy.copy, copy.deepcopy, lambda ws: pickle.loads(pickle.dumps(ws))]
)
def test_a_workspace_is_restored_exactly_and_apart(restore):
    ws = mixed(2, ragged=PINS)
    ws[3] = mixed_step(3)
    ws.set("../half \ud800", 0, torch.rand(3, requires_grad=True).bfloat16())
    ws.set("text", 4, ["\ud800", "\0", "é"])
    again, before = restore(ws), contents(ws)
    assert contents(again) == before and repr(again) == repr(ws)
    assert again.get("grown", 3).shape == (3, 4) and again.get("grown", 2).is_nested
    with pytest.raises(StateError, match='"dense" was not set at t=2'):
        again._require_complete("this")
    with pytest.raises(ShapeError, match="declare it"):
        again.set("dense", 0, torch.zeros(3, 9))
    ws[0] = mixed_step(5)
    assert contents(again) == before
    after = contents(ws)
    again[1] = mixed_step(6)
    assert contents(ws) == after


@pytest.mark.parametrize("ragged", [None, (), ["x"]])
def test_pins_are_restored(ragged):
    ws = Workspace(ragged=ragged)
    assert through_json(ws)._state() == ws._state()
    assert (ws._state()[0]["ragged"] is None) == (ragged is None)


def test_pickles_hold_the_payload_only():
    ws = Workspace()
    for t in [*range(65), *range(40)]:
        ws[t] = {"x": torch.zeros(2, 500), "rows": [torch.zeros(400), torch.zeros(600)]}
    assert len(pickle.dumps(ws)) < 1.02 * 65 * 8000
    assert len(pickle.dumps(ws.subtime(3, 5))) < 1.1 * 2 * 8000
    assert len(pickle.dumps(ws.get("x", 3))) < 1.2 * 4000


def test_sharing_a_read_leaves_the_workspace_where_it_is():
    # A queue does this from its own thread. If it moved the workspace, appends would be lost.
    ws = Workspace()
    ws.set("x", 0, torch.zeros(2))
    address = ws["x"].data_ptr()
    shared = [ws["x"].share_memory_(), ws.get("x", 0).share_memory_()]
    assert ws["x"].data_ptr() == address and not ws["x"].is_shared()
    ws.set("x", 1, torch.ones(2))
    ws.set("x", 0, torch.ones(2))
    assert ws["x"].tolist() == [[1, 1], [1, 1]] and not any(x.any() for x in shared)


def _continue_rollout(ws, queue):
    ws[0] = ws[2] = mixed_step(2) | {"map": ws.get("map", 1)}
    queue.put(ws)


def test_through_torch_multiprocessing():
    ws, context = mixed(2), mp.get_context("spawn")
    before, queue = contents(ws), context.Queue()
    process = context.Process(target=_continue_rollout, args=(ws, queue))
    process.start()
    received = queue.get(timeout=120)
    process.join()
    assert contents(ws) == before
    ws[0] = ws[2] = mixed_step(2) | {"map": ws.get("map", 1)}
    assert contents(received) == contents(ws)


def test_damaged_tensors_are_refused():
    meta, tensors = mixed()._state()
    for name, tensor in tensors.items():
        damages = [None, tensor[1:], tensor.sum(), tensor.to_sparse(), tensor.tolist()]
        if not name.endswith("values"):
            damages += [tensor.float(), tensor - 100]
        if name.endswith(("extents", "indices")):
            damages += [tensor + 2**62]
        for damaged in damages:
            with pytest.raises(Error, match="damaged"):
                Workspace._from_state(meta, {**tensors, name: damaged})
    with pytest.raises(Error, match="no variable uses"):
        Workspace._from_state(meta, {**tensors, "99.values": torch.zeros(1)})


@pytest.mark.parametrize("junk", [None, -1, 2.5, "dense?", [7], [[]], {"a": 1}])
def test_a_damaged_description_is_refused(junk):
    meta, tensors = mixed()._state()
    damaged = [junk, {**meta, "variables": junk}, {**meta, "ragged": junk or 0}]
    for field in ("key", "kind", "batch", "dims"):
        damaged.append(copy.deepcopy(meta))
        damaged[-1]["variables"][2][field] = junk
    for each in damaged:
        with pytest.raises(Error):
            Workspace._from_state(each, tensors)


@pytest.mark.parametrize("key", [["dense"], ["dense", "below"]])
def test_clashing_keys_are_refused(key):
    meta, tensors = mixed()._state()
    meta["variables"][1]["key"] = key
    with pytest.raises(Error, match='"dense"'):
        Workspace._from_state(meta, tensors)


def test_a_workspace_loads_no_numba():
    code = (
        "import sys, torch, rlstore; ws = rlstore.Workspace(); ws.set('x', 0, [torch.ones(2)]);"
        "ws.select_batch([0]).to_tensordict(); sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

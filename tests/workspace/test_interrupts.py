"""Wherever a call to a workspace is interrupted, it leaves the old state or the new one."""

import itertools
import pickle
from functools import cache

import pytest
import torch

import rlstore
from tests.interrupts import POINTS, sweep
from tests.workspace.helpers import contents, coo

WEIGHT = torch.ones((), requires_grad=True)


@cache
def untracked(t):
    return {
        "dense": torch.full((2, 2), t + 0.0),
        "next": {"done": torch.tensor([t == 1, False])},
        "rows": [torch.full((n, 2), t + n / 4) for n in (t % 3, 9)],
        "sparse": coo([[0, t % 9], [1, 7]], [1, t], (2, 9)),
        "text": [f"{t}", ""],
    }


def step(t):
    return {**untracked(t), "tracked": WEIGHT * torch.full((2,), t)}


def written():
    """Three steps, of which one has been read, and one overwritten so that its pool is untidy."""
    ws = rlstore.Workspace()
    for t, number in enumerate((0, 1, 2, 7, 8, 4, 5)):
        ws[min(t, 2)] = step(number)
    ws.get("dense", 1)
    return ws


def borrowed():
    """Its variables have no room to spare, and one graph for all their steps."""
    return rlstore.Workspace.from_tensordict(written().to_tensordict())


def look(ws):
    found = {"contents": contents(ws), "copy": contents(pickle.loads(pickle.dumps(ws)))}
    if "tracked" in ws and (tracked := ws["tracked"]).requires_grad:
        found["gradient"] = torch.autograd.grad(tracked.sum(), WEIGHT, retain_graph=True)[0].item()
    for t in (4, 0):
        ws[t] = step(6)
    return {**found, "later": contents(ws), "table": repr(ws)}


CALLS = {
    "append to one": lambda ws: ws.set("dense", 3, torch.ones(2, 2)),
    "overwrite one": lambda ws: ws.set("dense", 1, torch.zeros(2, 2).numpy()),
    "append plain tensors": lambda ws: ws.__setitem__(
        3, {k: step(3)[k] for k in ("dense", "next")}
    ),
    "append a step": lambda ws: ws.__setitem__(3, step(3)),
    "overwrite a step": lambda ws: ws.__setitem__(1, step(3)),
    "skip steps": lambda ws: ws.__setitem__(6, {**step(3), "new": torch.ones(2)}),
    "turn ragged": lambda ws: ws.__setitem__(3, {**step(3), "dense": torch.ones(2, 5)}),
    "set_full": lambda ws: ws.set_full("next", {"done": ws["next", "done"][:2], "b": ws["dense"]}),
    "update": lambda ws: ws.update({"rows": ws["rows"].flip(0), "new": ws["dense"]}),
    "copy_time": lambda ws: ws.copy_time(0, 2, 3),
    "copy_n_last_steps": lambda ws: ws.copy_n_last_steps(2),
    "zero_grad": lambda ws: ws.zero_grad(),
    "remove_variable": lambda ws: ws.remove_variable("next"),
    "clear": lambda ws: ws.clear(),
}
CASES = [
    pytest.param(make, call, *points.values, marks=points.marks, id=f"{name}-{points.id}")
    for i, make in enumerate([written, borrowed])
    for j, call in enumerate(CALLS)
    for points in POINTS[(i + j) % 2 :]
    for name in [f"{make.__name__}-{call}"]
]


@pytest.mark.parametrize(("make", "call", "points"), CASES)
def test_a_call(make, call, points):
    sweep(make, CALLS[call], look, points)


@pytest.mark.parametrize("points", POINTS)
def test_the_first_step(points):
    sweep(rlstore.Workspace, CALLS["append a step"], look, points)


@pytest.mark.parametrize("points", POINTS)
def test_a_save(points, tmp_path):
    paths = (tmp_path / str(number) for number in itertools.count())

    def make():
        written().subtime(0, 1).save(path := next(paths))
        return written(), path

    def look_and_load(subject):
        ws, path = subject
        found = contents(rlstore.load(path))
        ws.save(path)
        return found, contents(ws)

    sweep(make, lambda subject: subject[0].save(subject[1]), look_and_load, points)

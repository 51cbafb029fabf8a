"""Graphs through a workspace, and the modes of autograd."""

import pytest
import torch
from tensordict import TensorDict

from rlstore import Ragged, Workspace
from tests.workspace.helpers import contents, mixed, mixed_step


def total(value):
    """The sum of squares of any read."""
    if isinstance(value, Ragged):
        return sum(total(row) for row in value.rows())
    if value.is_nested:
        value = value.values()
    return (value.to_dense() ** 2).sum()


KINDS = {
    "dense": lambda x, t: x * (t + 1),
    "grown": lambda x, t: x.repeat(1, t + 1),
    "rows": lambda x, t: [x[0, :t], x[1] * 2],
    "widened": lambda x, t: [x.repeat(1, 1 + (t > 1)), x[:1].repeat(t, 1 + (t > 1))],
    "sparse": lambda x, t: (x * (t + 1)).to_sparse(),
}
READS = {
    "whole": lambda ws: total(ws["x"]),
    "steps": lambda ws: sum(total(ws[t]["x"]) for t in range(3)),
    "tensordict": lambda ws: total(Workspace.from_tensordict(ws.to_tensordict())["x"]),
    "select": lambda ws: total(ws.select_batch([1, 0])["x"]),
    "subtime": lambda ws: total(ws.subtime(0, 1)["x"]) + total(ws.get_time_truncated("x", 1, 3)),
    "cat": lambda ws: total(ws.cat_batch([ws, ws])["x"]) / 2,
    "copy": lambda ws: (ws.copy_time(0, 3, 3), total(ws.subtime(3, 6)["x"]))[1],
}


def expected_gradient(kind, x, times):
    values = [KINDS[kind](x, t) for t in times]
    loss = sum(sum(map(total, value)) if type(value) is list else total(value) for value in values)
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_flow_through_every_kind_and_read(kind, read):
    ws, x = Workspace(), torch.rand(2, 3, requires_grad=True)
    for t in range(3):
        ws.set("x", t, KINDS[kind](x, t))
    READS[read](ws).backward()
    torch.testing.assert_close(x.grad, expected_gradient(kind, x, range(3)))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_writing_other_steps_in_any_mode_keeps_a_graph(kind, mode, whole):
    ws, x = Workspace(), torch.rand(2, 3, requires_grad=True)
    for t in range(2):
        ws.set("x", t, KINDS[kind](x, t))
    if whole:
        ws.set_full("x", ws["x"])
    with mode():
        for t in (0, 2, 0, 0, 0, 0, 0, 0):
            ws.set("x", t, KINDS[kind](x.detach(), 2))
    assert not ws.get("x", 0).requires_grad and not ws.get("x", 2).requires_grad
    total(ws["x"]).backward()
    torch.testing.assert_close(x.grad, expected_gradient(kind, x, [1]))


def test_backpropagation_through_time():
    cell, inputs, ws = torch.nn.GRUCell(3, 4), torch.rand(6, 2, 3), Workspace()
    states = [torch.zeros(2, 4)]
    ws.set("h", 0, states[0])
    for t, x in enumerate(inputs):
        ws.set("x", t, x)
        ws.set("h", t + 1, cell(ws.get("x", t), ws.get("h", t)))
        states.append(cell(x, states[-1]))
    found = torch.autograd.grad(total(ws["h"]), list(cell.parameters()))
    expected = torch.autograd.grad(total(torch.stack(states)), list(cell.parameters()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("key", ["dense", "grown", "rows"])
def test_later_writes_leave_a_pending_backward_valid(key):
    ws, weight = mixed(2), torch.tensor(2.0, requires_grad=True)
    read = ws.get(key, 1)
    read = read.values() if read.is_nested else read
    loss, expected = (read * weight).sum(), read.sum()
    for t in (2, 3, 1, 0):
        ws[t] = mixed_step(t + 1)
    loss.backward()
    assert weight.grad == expected


def test_autograd_notices_an_edit_through_another_read():
    ws, weight = mixed(2), torch.tensor(2.0, requires_grad=True)
    loss = (ws["dense"] * weight).sum()
    ws.get("dense", 0).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_is_stored_as_it_was():
    ws, parameter = Workspace(), torch.nn.Parameter(torch.ones(2))
    ws.set("p", 0, parameter)
    with torch.no_grad():
        parameter += 1
        ws.set("p", 1, parameter)
    assert ws["p"].tolist() == [[1, 1], [2, 2]] and not ws.get("p", 1).requires_grad
    ws["p"].sum().backward()
    assert parameter.grad.tolist() == [1, 1]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_zero_grad_keeps_the_values(kind, whole):
    ws, x = Workspace(), torch.rand(2, 3, requires_grad=True)
    for t in range(3):
        ws.set("x", t, KINDS[kind](x, t))
    if whole:
        ws.set_full("x", ws["x"])
    before, read = contents(ws), ws["x"]
    ws.zero_grad()
    assert contents(ws) == before and read.requires_grad
    assert not ws["x"].requires_grad and not ws.get("x", 1).requires_grad


def test_zero_grad_keeps_an_edit_made_in_place():
    ws = Workspace()
    ws.set("x", 0, torch.ones(2, requires_grad=True))
    ws.get("x", 0).mul_(3)
    ws.zero_grad()
    assert ws["x"].tolist() == [[3, 3]]


def test_from_tensordict_keeps_the_graph_without_a_copy():
    x = torch.rand(3, 2, requires_grad=True)
    ws = Workspace.from_tensordict(TensorDict(x=x, batch_size=[3, 2]))
    assert ws["x"].data_ptr() == x.data_ptr()
    ws.set("x", 1, torch.zeros(2))
    ws["x"].sum().backward()
    assert x.grad.tolist() == [[1, 1], [0, 0], [1, 1]]


def test_a_rollout_in_inference_mode_can_be_continued_and_learned_from():
    with torch.inference_mode():
        ws = mixed(3)
        ws.set_full("whole", torch.ones(4, 3))
        reads = [ws["dense"], ws.get("dense", 1), ws.get("rows", 1).values().clone()]
    ws[3] = mixed_step(3)
    assert contents(ws)["rows"] == contents(mixed(4))["rows"]
    weight = torch.tensor(1.0, requires_grad=True)
    reads[2:] = [ws["whole"], ws.get("rows", 2).values(), ws["rows"].nested().values()]
    sum((read * weight).sum() for read in reads).backward()
    torch.testing.assert_close(weight.grad, sum(read.sum() for read in reads))


def test_a_workspace_made_outside_inference_mode_works_inside():
    ws = mixed(2)
    with torch.inference_mode():
        ws[2] = mixed_step(2)
        ws[0] = ws[2]
        part = ws.select_batch([1])
    ws.copy_time(0, 1, 1)
    part.copy_time(0, 1, 1)
    assert all(rows[:3] == rows[3:6] == rows[6:] for rows in contents(ws).values())
    assert contents(part) == contents(ws.select_batch([1]))

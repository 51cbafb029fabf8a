"""Jagged batches of episodes."""

import pytest
import torch

from rlstore import Ragged
from rlstore.errors import ArgumentError, DtypeError, ShapeError
from tests.returns.reference import NAMES, assert_close, bound, call, expected, random_steps

GAE = "generalized_advantage_estimate"
LENGTHS = (0, 3, 1, 0, 7, 2)


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def with_holes(rows):
    padded = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    return torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)


def episodes(lengths=LENGTHS, features=(1,)):
    return [random_steps(n, *features) | {"gamma": torch.rand(n, *features)} for n in lengths]


def joined(rows, pack=jagged):
    return {
        key: pack([row[key] for row in rows]) if isinstance(x, torch.Tensor) else x
        for key, x in rows[0].items()
    }


def assert_each_alone(name, results, rows):
    parts = [x.rows() if isinstance(x, Ragged) else x.unbind() for x in results]
    for row, *found in zip(rows, *parts, strict=True):
        assert {x.shape for x in found} == {row["reward"].shape}
        if len(row["reward"]):
            assert_close(found, expected(name, row, 0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("pack", [jagged, with_holes, Ragged.from_list])
@pytest.mark.parametrize("features", [(), (2,)])
def test_each_row_is_estimated_alone(backend, name, pack, features):
    rows = episodes(features=features)
    steps = joined(rows, pack)
    results = call(name, steps)
    assert type(results[0]) is type(steps["reward"])
    assert_each_alone(name, results, rows)


def test_results_add_to_the_reward_and_pad_exactly():
    steps = joined(episodes())
    advantage, _ = call(GAE, steps, -2)
    assert (advantage + steps["reward"]).values().shape == (13, 1)
    assert advantage.to_padded_tensor(0.0).shape == (6, 7, 1)


def test_all_rows_empty():
    rows = episodes((0, 0))
    assert_each_alone(GAE, call(GAE, joined(rows)), rows)


def test_time_may_be_a_later_dimension_of_the_rows():
    rows = episodes((3, 2), (4,))
    steps = joined(rows, lambda parts: Ragged.from_list([part.T for part in parts]))
    found = [Ragged.from_list([row.T for row in x.rows()]) for x in call(GAE, steps, -1)]
    assert_each_alone(GAE, found, rows)


@pytest.mark.parametrize("pack", [jagged, Ragged.from_list])
def test_gradients(backend, pack):
    rows = episodes((3, 1, 5))
    leaves = [row["state_value"].requires_grad_() for row in rows]
    advantage, _ = call(GAE, joined(rows, pack))
    flat = torch.cat(advantage.rows()) if isinstance(advantage, Ragged) else advantage.values()
    wanted = torch.cat([expected(GAE, row, 0)[0] for row in rows])
    assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in (flat, wanted)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo")
def test_under_compile():
    torch.compiler.reset()
    rows = episodes((3, 1, 2))
    assert_each_alone(GAE, torch.compile(bound(GAE), backend="eager")(joined(rows)), rows)


def test_several_batch_dimensions_need_time_dim():
    rows = episodes()
    steps = joined(rows, lambda parts: Ragged.from_list(parts, (2, 3)))
    for time_dim in (None, 0):
        with pytest.raises(ArgumentError, match="pass time_dim=2"):
            call(GAE, steps, time_dim)
    results = call(GAE, steps, 2)
    assert results[0].shape == (2, 3)
    assert_each_alone(GAE, results, rows)


def test_rows_that_disagree():
    steps = joined(episodes((3, 2)))
    with pytest.raises(ShapeError, match=r"done \(2, j, 1\) with j = \[2, 3\].*reward .*\[3, 2\]"):
        call(GAE, steps | {"done": joined(episodes((2, 3)))["done"]})
    for key in ("gamma", "done", "reward"):
        with pytest.raises(ShapeError, match=rf"{key} dense \(5, 1\)"):
            call(GAE, steps | {key: steps[key].values()})
    with pytest.raises(ShapeError, match=r"reward \(5, 4\)"):
        call(GAE, steps | {"reward": joined(episodes((3, 2), (4,)))["reward"]})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_rows_that_are_no_episodes():
    with pytest.raises(DtypeError, match="layout=torch.jagged"):
        call(GAE, joined(episodes((3, 2)), torch.nested.nested_tensor), 1)
    with pytest.raises(ShapeError, match=r"vary in dimensions \(0, 1\)"):
        call(GAE, joined(episodes((3,), (2,)) + episodes((2,), (3,)), Ragged.from_list))

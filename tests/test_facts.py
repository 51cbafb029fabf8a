"""Behaviour of torch and tensordict that the code relies on, or that the docs warn of."""

import pytest
import torch
from tensordict import TensorDict

from rlstore.schema.tensordicts import (
    entries_of,
    new_tensordict,
    put_entries,
    tensordict_like,
    time_dim_of,
)


def described(td):
    return type(td), td.batch_size, td.device, td.names, td.is_locked, list(td.keys(True))


@pytest.mark.parametrize("names", [None, [None, "time"]])
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_the_private_constructor_makes_what_the_public_one_does(names, device):
    a, b, size = torch.rand(2, 3, 4), torch.rand(2, 3), torch.Size([2, 3])
    public = TensorDict({"a": a, "inner": {"b": b}, "c": b}, size, device, names)
    inner = new_tensordict({"b": b}, size, device, names)
    ours = new_tensordict({"a": a, "inner": inner}, size, device, names)
    put_entries(ours, {"c": b})
    for made in ours, tensordict_like(public, dict(entries_of(public))):
        assert described(made) == described(public)
        assert vars(made).keys() == vars(TensorDict._new_unsafe({}, size, device, names)).keys()
        assert described(made[:, 1:]) == described(public[:, 1:])
        assert (made == public).all()
        assert time_dim_of(made) == (1 if names else None)
        with pytest.raises(RuntimeError, match="batch dimension"):
            made["wrong"] = torch.zeros(5)


def test_jagged_tensors_add_only_with_one_offsets_object():
    values, offsets = torch.ones(3), torch.tensor([0, 1, 3])
    a, b, c = (
        torch.nested.nested_tensor_from_jagged(values, each)
        for each in (offsets, offsets, offsets.clone())
    )
    assert (a + b).values().tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError):
        a + c


def test_a_write_through_numpy_leaves_a_pending_backward_pass_valid():
    column, weight = torch.ones(4), torch.ones((), requires_grad=True)
    first, second = (column[:2] * weight).sum(), (column[:2] * weight).sum()
    column.numpy()[3] = 5
    first.backward()
    column[3] = 6
    with pytest.raises(RuntimeError, match="inplace"):
        second.backward()

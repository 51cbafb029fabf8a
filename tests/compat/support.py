"""Runs one script on TorchRL and on `rlstore.torchrl`."""

import pytest
import torch
from tensordict import TensorDictBase, is_tensorclass

import rlstore.torchrl

theirs = pytest.importorskip("torchrl.data.replay_buffers")
transforms = pytest.importorskip("torchrl.envs.transforms")


def on_both(script):
    """Run a generator with each library as its argument, and compare what it yields."""
    # TorchRL gives views of its storage, which later writes would change.
    assert_same(*(list(map(_copied, script(lib))) for lib in (rlstore.torchrl, theirs)))


def _copied(value):
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return value.clone() if isinstance(value, (torch.Tensor, TensorDictBase)) else value


def assert_same(found, expected, where="result"):
    if isinstance(expected, TensorDictBase) or is_tensorclass(expected):
        kind = type(expected) if is_tensorclass(expected) else TensorDictBase
        assert isinstance(found, kind) and found.batch_size == expected.batch_size, where
        assert_same(dict(found.items()), dict(expected.items()), where)
    elif isinstance(expected, dict):
        assert type(found) is dict and found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert type(found) is type(expected) and len(found) == len(expected), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        assert torch.equal(found, expected), where
    else:
        assert found == expected, where

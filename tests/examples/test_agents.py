"""Short runs of the examples with several agents."""

import pytest

from tests.examples.test_training import _importable, assert_trains  # noqa: F401


def test_mappo(tmp_path):
    pytest.importorskip("mpe2")
    result = assert_trains("mappo", tmp_path, "--steps 20 --num-envs 2 --horizon 5 --epochs 1")
    assert result["random_return"] < 0


def test_self_play(tmp_path):
    pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    flags = "--steps 32 --num-envs 2 --steps-per-batch 16 --updates-per-batch 2"
    result = assert_trains("self_play", tmp_path, flags)
    assert 0 <= result["lost_first"] <= 1

"""A slice sampler of `rlstore.torchrl` on steps that were written for another sampler."""

import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import torchrl
from rlstore.errors import ShapeError, UnsupportedError


def rollout(environments):
    """Environment e sees 100 e + t."""
    seen = torch.arange(9)[:, None] + 100 * torch.arange(environments)
    following = {"observation": seen[1:], "reward": seen[1:], "done": seen[1:] % 100 == 4}
    return TensorDict(observation=seen[:-1], next=following, batch_size=[8, environments]).rename(
        "time", None
    )


@pytest.fixture(params=["a checkpoint", "a live folder", "a buffer"])
def with_slices(request, tmp_path):
    def with_slices(steps, change=lambda rb: None, **options):
        storage = rlstore.LazyMemmapStorage(20, scratch_dir=tmp_path / "live")
        sampler = torchrl.SliceSampler(slice_len=3)
        with rlstore.ReplayBuffer(storage=storage, **options) as old:
            old.extend(steps)
            change(old)
            if request.param == "a buffer":
                new = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(20), sampler=sampler)
                new.extend(old)
                return new
            old.save(tmp_path / "saved")
        folder = "saved" if request.param == "a checkpoint" else "live"
        return rlstore.load(tmp_path / folder, sampler=sampler)

    return with_slices


def assert_consecutive(rb, environments):
    seen = rb.sample(120)["observation"].view(-1, 3)
    assert (seen.diff() == 1).all() and len((seen // 100).unique()) == environments


def test_links_say_how_many_environments_take_turns(with_slices):
    assert_consecutive(with_slices(rollout(3), sampler=rlstore.EpisodeSampler()), 3)


def test_so_do_streams(with_slices):
    steps = rollout(3)
    assert_consecutive(with_slices(steps.set("stream", steps["observation"] // 100)), 3)


def test_one_environments_steps_need_neither(with_slices):
    assert_consecutive(with_slices(rollout(1)), 1)


def test_those_of_several_are_refused_and_the_advice_works(with_slices):
    with pytest.raises(ShapeError, match="(?s)would join different ones.*ndim=2"):
        with_slices(rollout(3))
    rb = torchrl.TensorDictReplayBuffer(
        storage=torchrl.LazyTensorStorage(24, ndim=2), sampler=torchrl.SliceSampler(slice_len=3)
    )
    rb.extend(rollout(3).transpose(0, 1))
    assert_consecutive(rb, 3)


def test_steps_that_show_nothing_get_a_warning(with_slices):
    with pytest.warns(UserWarning, match="taken to be one environment's"):
        assert_consecutive(with_slices(rollout(1).exclude(("next", "observation"))), 1)


def test_steps_with_gaps_are_refused(with_slices):
    with pytest.raises(UnsupportedError, match="out of turn"):
        with_slices(rollout(1), lambda rb: rb.remove([1]))

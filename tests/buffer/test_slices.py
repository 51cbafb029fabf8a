"""`burn_in` and `cross_episodes`, on cases that the state machine doesn't make."""

import json

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import buffer, episodes, numbers, step
from tests.support import in_fork


def drawn(rb):
    return {tuple(window) for window in rb.sample(500)["index"].tolist()}


def across(length=2, **options):
    return rlstore.SliceSampler(slice_len=length, cross_episodes=True, **options)


def test_the_first_steps_of_an_episode_follow_padding(kind):
    rb = buffer(kind, rlstore.SliceSampler(slice_len=4, burn_in=2))
    rb.extend(episodes(1, 4))
    assert drawn(rb) == {(-1, -1, 1, 2), (-1, 1, 2, 3), (1, 2, 3, 4)}
    batch = rb.sample(20)
    assert torch.equal(batch["step_mask"], batch["index"] >= 0)
    assert numbers(batch) == batch["index"].clamp(0).tolist()


@pytest.mark.parametrize("steps", [slice(None), slice(2, None)], ids=["all", "window"])
def test_errors_may_be_given_for_the_window_alone(steps):
    options = {"alpha": 1, "beta": 1, "eps": 0, "reduction": "mean"}
    rb = buffer(draws=rlstore.PrioritizedSliceSampler(slice_len=4, burn_in=2, **options))
    rb.extend(episodes(5))
    index = rb.sample(200)["index"]
    rb.update_priority(index, (index + 0.5)[:, steps, None])
    batch = rb.sample(200)
    torch.testing.assert_close(batch["priority_weight"][:, 0], 1 / (batch["index"][:, 2] + 1))
    with pytest.raises(errors.ShapeError, match=r'batch\["index"\]\[:, 2\]'):
        rb.update_priority(index[:, 1:], 1.0)


def test_a_burn_in_must_leave_steps_to_learn_from():
    with pytest.raises(errors.ArgumentError, match="slice_len=120"):
        rlstore.PrioritizedSliceSampler(slice_len=40, burn_in=80)
    with pytest.raises(errors.ArgumentError, match="burn_in"):
        rlstore.SliceSampler(slice_len=4, burn_in=-1)


def test_only_a_done_flag_joins_two_episodes(kind):
    rb = buffer(kind, across())
    marks = [(True, False), (False, True), (True, False), (True, True), (False, False)]
    rb.extend([step(n, done=done, is_init=init) for n, (init, done) in enumerate(marks)])
    assert drawn(rb) == {(0, 1), (1, 2)}


def test_n_step_sums_stop_at_the_join():
    rb = buffer(draws=across(4), n_step=3, gamma=1.0)
    rb.extend(episodes(2, 2))
    batch = rb.sample(1)[0]
    assert batch["next", "reward"].ravel().tolist() == [2, 1, 2, 1]
    assert batch["next", "done"].all()


def test_too_few_steps_are_explained():
    (rb := buffer(draws=across(6))).extend(episodes(2, 3))
    with pytest.raises(errors.EmptyError, match="No stream has 6 .* the longest has 5"):
        rb.sample(1)


@pytest.mark.posix
def test_processes_take_turns_at_finding_the_joins():
    with buffer(draws=across(), shared=True) as rb:
        rb.extend([step(0, done=True, stream=0), step(1, done=True, stream=1)])
        assert not rb.can_sample()
        in_fork(lambda: (rb.add(step(2, done=True, stream=0)), rb.sample(1)))
        rb.extend([step(3, stream=0), step(4, stream=1)])
        assert drawn(rb) == {(0, 2), (2, 3), (1, 4)}


def test_a_load_replaces_the_joins(tmp_path):
    rb, other = buffer(draws=across()), buffer(draws=across())
    for each, streams in ((rb, [0, 1, 0, 1]), (other, [0, 0, 1, 1])):
        each.extend([step(n, done=True, stream=stream) for n, stream in enumerate(streams)])
    assert drawn(rb) == {(0, 2), (1, 3)}
    other.save(tmp_path)
    rb.loads(tmp_path)
    assert drawn(rb) == drawn(rlstore.load(tmp_path)) == {(0, 1), (2, 3)}
    assert drawn(rlstore.load(tmp_path, max_size=3)) == {(1, 2)}
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    with pytest.raises(errors.ArgumentError, match="cross_episodes=True"):
        buffer(draws=rlstore.SliceSampler(slice_len=2)).loads(tmp_path)

"""Links, and what is built on them: slices, episodes, n-step sums and frames stored once."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import PrioritizedSliceSampler, SliceSampler, errors
from tests.buffer.support import assert_frequencies, buffer, episodes, items_of, numbers, step


def windows(rb, count=500):
    return set(map(tuple, numbers(rb.sample(count))))


def test_a_slice_never_joins_the_newest_step_to_the_oldest(kind, tmp_path):
    rb = buffer(kind, SliceSampler(slice_len=4), 10)
    for number in range(14):
        rb.add({"observation": torch.tensor([number]), "next": {"done": False}})
    rb.save(tmp_path)
    for each in (rb, rlstore.load(tmp_path)):
        assert windows(each) == {tuple(range(start, start + 4)) for start in range(4, 11)}
    batch = rb.sample(5)
    assert (batch.batch_size, batch.names, batch["index"].shape) == ((5, 4), [None, "time"], (5, 4))


def test_interleaved_streams_stay_apart(kind):
    rb = buffer(kind, "slices", 20)
    for t in range(4):
        for stream in (7, -2):
            rb.add(step(100 * stream + t, stream=stream))
    assert windows(rb) == {(n, n + 1, n + 2) for n in (700, 701, -200, -199)}


@pytest.mark.parametrize("time_first", [True, False])
def test_a_column_is_a_stream_across_writes(kind, time_first):
    rb = buffer(kind, "slices", 20)
    for start in (0, 2):
        seen = (torch.arange(start, start + 2.0)[:, None] + torch.tensor([0, 100]))[..., None]
        following = {"observation": seen + 1, "done": torch.zeros(2, 2, dtype=torch.bool)}
        data = TensorDict({"observation": seen, "next": following}, [2, 2], names=["time", None])
        rb.extend(rlstore.Workspace.from_tensordict(data) if time_first else data.permute(1, 0))
    assert windows(rb) == {(n, n + 1, n + 2) for n in (0, 1, 100, 101)}


def test_only_long_enough_episodes_give_slices(kind):
    rb = buffer(kind, "slices")
    rb.extend(episodes(2, 1, 3, 3, 1))
    assert windows(rb) == {(3, 4, 5), (6, 7, 8)}


def test_short_episodes_are_padded_on_request(kind):
    rb = buffer(kind, SliceSampler(slice_len=3, strict_length=False))
    rb.extend(episodes(1, 4))
    batch = rb.sample(100)
    assert set(map(tuple, batch["index"].tolist())) == {(0, -1, -1), (1, 2, 3), (2, 3, 4)}
    assert torch.equal(batch["step_mask"], batch["index"] >= 0)
    assert torch.equal(batch["next", "reward"][..., 0], batch["step_mask"].float())


def test_windows_are_uniform(kind):
    rb, lengths = buffer(kind, "slices", 60), [9, 3, 30, 2, 5, 20]
    rb.extend(episodes(*lengths))
    owner = np.repeat(np.arange(6), lengths)
    valid = np.append(owner[:-2] == owner[2:], [False, False]) & (np.arange(69) >= 9)
    starts = np.array(numbers(rb.sample(40_000)))[:, 0]
    assert_frequencies(np.bincount(starts, minlength=69), valid)


def test_unrelated_rollouts_are_not_joined():
    rb = buffer("tensor", "slices", 20)
    rb.extend([step(n) for n in (0, 1, 2, 50, 51, 52)])
    assert windows(rb) == {(0, 1, 2), (50, 51, 52)}


@pytest.mark.parametrize("options", [{"draws": "slices"}, {"n_step": 3, "gamma": 0.9}])
def test_unlabelled_interleaved_environments_are_an_error(options):
    rb = buffer(size=500, **options)
    for t in range(60):
        rb.extend([step(t), step(1000 + t)])
    with pytest.raises(RuntimeError, match='"stream"'):
        rb.sample(4)
    rb.empty()
    rb.extend(episodes(5))
    assert len(rb.sample(4)) == 4


def test_bad_input_names_the_fix(kind):
    rb = buffer(kind, SliceSampler(slice_len=5))
    rb.extend(episodes(2, 4, 3))
    with pytest.raises(errors.EmptyError, match=r'(?s)longest has 4.*slice_len.*"stream"'):
        rb.sample(1)
    with pytest.raises(KeyError, match=r'\("next", "done"\)'):
        buffer(kind, "episodes").add({"observation": 1.0, "done": True})
    with pytest.raises(KeyError, match=r'\("next", "reward"\)'):
        buffer(kind, n_step=2, gamma=0.9).add({"reward": 1.0, "next": {"done": True}})
    with pytest.raises(TypeError, match="stream"):
        buffer(kind, "slices").add(step(0, stream=0.5))
    with pytest.raises(ValueError, match="max_size"):
        buffer(kind, SliceSampler(slice_len=11))


def test_declared_repeats_must_exist(columns):
    with pytest.raises(KeyError, match='"pixels"'):
        buffer(columns, dedupe=["pixels"]).add(step(0))
    with pytest.raises(KeyError, match=r'\("next", "action"\)'):
        buffer(columns, dedupe=["action"]).add(step(0, action=1))
    with pytest.raises(ValueError, match="stack of 4"):
        buffer(columns, frame_stack={"observation": 4}).add(step(0))


def test_whole_episodes(kind):
    rb = buffer(kind, "episodes", 9)
    rb.extend([*episodes(3, 2, 4), step(9)])
    batch = rb.sample(2000)
    drawn = [tuple(numbers(one)) for one in batch.split(batch["episode"].bincount().tolist())]
    assert (len(drawn), set(drawn)) == (2000, {(3, 4), (5, 6, 7, 8)})
    assert_frequencies([drawn.count((3, 4)), drawn.count((5, 6, 7, 8))], [1, 1])


@pytest.mark.parametrize(("reduction", "priority"), [("max", 6), ("mean", 4), (0.5, 5)])
def test_a_window_has_the_priority_of_its_real_steps(kind, reduction, priority):
    arguments = {"alpha": 1, "beta": 1, "eps": 0, "reduction": reduction, "strict_length": False}
    rb = buffer(kind, PrioritizedSliceSampler(slice_len=3, **arguments))
    rb.extend(episodes(2, 3))
    batch = rb.sample(50)
    table = torch.tensor([2.0, 6, 1, 1, 1, float("nan")], device=batch.device)
    rb.update_tensordict_priority(batch.set("td_error", table[batch["index"]]))
    batch = rb.sample(20_000).cpu()
    short = batch["index"][:, 0] == 0
    assert_frequencies([short.sum(), (~short).sum()], [priority, 1])
    weights = torch.where(short, 1 / priority, 1.0)[:, None].expand(-1, 3)
    torch.testing.assert_close(batch["priority_weight"], weights)


def test_a_priority_waits_for_its_window_and_leaves_with_its_step():
    rb = buffer("tensor", PrioritizedSliceSampler(slice_len=2, alpha=1, beta=1, eps=0), 3)
    rb.update_priority(rb.add(step(0)), 0.25)
    rb.extend([step(1), step(2)])
    old = rb.sample(50)
    assert set(old["priority_weight"][:, 0].tolist()) == {1, 0.25}
    rb.extend([step(3), step(4)])
    rb.update_priority(old["index"], torch.full((50,), 0.125), old["index_generation"])
    assert rb.sample(50)["priority_weight"].unique().tolist() == [1]


@pytest.mark.parametrize("trailing", [(), (1,)])
@pytest.mark.parametrize(
    ("flag", "targets"), [("terminated", [1.75, 1.5, 1]), ("truncated", [2.75, 3.5, 5])]
)
def test_n_step_targets(kind, flag, targets, trailing):
    rb = buffer(kind, rlstore.SamplerWithoutReplacement(shuffle=False), n_step=3, gamma=0.5)
    ends = torch.tensor([False, False, True, False]).view(4, *trailing)
    following = {"terminated": ends & False, "truncated": ends & False, flag: ends}
    rewards = torch.tensor([1, 1, 1, torch.nan]).view(4, *trailing)
    rb.extend({"next": {"reward": rewards, **following}})
    batch = rb.sample(3)
    steps, after = batch["steps_to_next_obs"], batch["next"]
    assert steps.shape == after["reward"].shape == (3, *trailing)
    assert (after["reward"] + 0.5**steps * 8 * ~after["terminated"]).ravel().tolist() == targets
    assert rb[0]["next", "reward"].item() == 1


def test_n_step_at_the_newest_step_and_with_integer_rewards(kind):
    rb = buffer(kind, rlstore.SamplerWithoutReplacement(shuffle=False), n_step=2, gamma=0.5)
    rb.extend({"next": {"reward": torch.tensor([1, 1, 4]), "done": torch.zeros(3)}})
    batch = rb.sample(3)
    assert batch["next", "reward"].tolist() == [1.5, 3, 4]
    assert batch["steps_to_next_obs"].tolist() == [2, 2, 1]


def test_dedupe_keeps_final_observations(columns):
    rb = buffer(columns, dedupe=["observation"])
    following = [1, 2, 100, 4, 5, 200, 7]
    for number, value in enumerate(following):
        rb.add(step(number, done=number % 3 == 2, following=value))
    assert (numbers(rb[:]), numbers(rb[:]["next"])) == (list(range(7)), following)


def test_dedupe_compares_bytes(columns):
    rb, values = buffer(columns, dedupe=["observation"]), [0.0, -0.0, torch.nan, torch.nan]
    plain = buffer(columns)
    for each in (rb, plain):
        each.extend([step(values[0], following=0.0), step(values[1], following=values[2])])
        each.add(step(values[3], following=1.0))
    assert items_of(rb[:]) == items_of(plain[:])


@pytest.mark.parametrize("padding", ["reset", "zero", np.full(4, 0.25, np.float32)], ids=str)
@pytest.mark.parametrize("dedupe", [None, ["observation"]])
def test_gymnasiums_stacks_are_lossless_and_small(columns, padding, dedupe):
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4, padding_type=padding)
    env = gym.wrappers.TransformObservation(env, lambda stack: stack.repeat(500, 1), None)
    rb = buffer(columns, size=150, dedupe=dedupe, frame_stack={"observation": 4})
    plain, (seen, _) = buffer(columns, size=150), env.reset(seed=0)
    for t in range(400):
        following, _, done, _, _ = env.step(t // 2 % 2)
        for each in (rb, plain):
            each.add({"observation": seen, "next": {"observation": following, "done": done}})
        seen = env.reset()[0] if done else following
        if t % 97 == 0:
            assert items_of(rb[:]) == items_of(plain[:])
    assert items_of(rb[:]) == items_of(plain[:])
    assert rb.nbytes < plain.nbytes / 6


def test_assignment_that_would_break_links_is_refused(kind):
    rb = buffer(kind, "slices")
    rb.extend(episodes(3))
    for changed in (step(9, following=2), step(1, following=9), step(1, done=True)):
        with pytest.raises(errors.UnsupportedError, match="linked"):
            rb[1] = changed
    assert windows(rb) == {(0, 1, 2)}


def test_a_buffer_without_links_has_no_column_for_them():
    rb = buffer(size=1000)
    rb.add(step(0))
    assert rb.storage.nbytes == 1000 * 13


@pytest.mark.parametrize(
    "changed",
    [lambda b: b[:, 2:], lambda b: b.transpose(0, 1), lambda b: b.reshape(-1), lambda b: b[0]],
    ids=["burn-in", "transposed", "flat", "one"],
)
def test_priorities_go_to_whole_windows_only(changed):
    rb = buffer("tensor", PrioritizedSliceSampler(slice_len=5, alpha=1), 30)
    rb.extend(episodes(30))
    batch = rb.sample(5).set("td_error", torch.full((5, 5), 1e9))
    with pytest.raises(errors.ShapeError, match="whole slice"):
        rb.update_tensordict_priority(changed(batch))
    with pytest.raises(errors.ShapeError, match="whole slice"):
        rb.update_priority(batch["index"][:, 2:], batch["td_error"][:, 2:])
    assert len(windows(rb)) == 26
    rb.update_priority(batch["index"][:, 0], batch["td_error"][:, 2:].amax(1))
    assert windows(rb) == set(map(tuple, numbers(batch)))


@pytest.mark.parametrize("source_draws", ["random", "slices"])
def test_a_buffer_extends_another_oldest_first(kind, source_draws):
    source, rb = buffer(kind, source_draws), buffer(kind, SliceSampler(slice_len=4))
    assert not len(rb.extend(source))
    for n in range(14):
        source.add({"pixels": n, "next": {"done": False}})
    assert rb.extend(source).tolist() == list(range(10))
    assert set(rb.sample(500)["pixels"][:, 0].tolist()) == set(range(4, 11))


def test_the_columns_of_a_workspace_stay_streams_in_a_copy():
    source, rb = buffer("tensor", "slices"), buffer("tensor", "slices")
    steps = {"n": torch.arange(8).view(4, 2), "next": {"done": torch.zeros(4, 2, dtype=torch.bool)}}
    source.extend(TensorDict(steps, [4, 2], names=["time", None]))
    rb.extend(source)
    assert (rb.sample(50)["n"].diff() == 2).all()


def test_the_rest_of_an_episode_after_empty_is_not_a_whole_one(kind):
    rb, steps = buffer(kind, "episodes", 20), episodes(10, 2)
    rb.extend(steps[:7])
    rb.empty()
    rb.extend(steps[7:])
    assert numbers(rb.sample(20)) == [10, 11] * 20


def test_streams_that_never_end_are_not_all_remembered():
    rb = buffer("tensor", "slices", 100)
    for first in range(0, 60_000, 1000):
        done = torch.zeros(1000, dtype=torch.bool)
        rb.extend({"stream": torch.arange(first, first + 1000), "next": {"done": done}})
    assert 10_000 <= len(rb.state_dict()["arrays"]["tails"]) <= 20_200


def test_one_strided_element_is_compared_on_the_device():
    rb = buffer("device", "slices", 12)
    observations = torch.arange(13.0)
    following = {"observation": observations[1:], "done": torch.zeros(12, dtype=torch.bool)}
    rb.extend({"observation": observations[:-1], "action": torch.zeros(12), "next": following})
    rb[[1]] = rb[:].set("action", torch.ones(12)).reshape(3, 4)[:1, 1]
    assert rb[:]["action"].nonzero().tolist() == [[1]]


@pytest.mark.parametrize(
    "name",
    [
        *("obs", "state", "pixels", "pixel_values", "info_state"),
        *(("agents", "observation"), ("obs", "values")),
    ],
)
def test_unlabelled_environments_are_never_linked_whatever_the_observation_is_called(kind, name):
    key = name if isinstance(name, tuple) else (name,)
    now = torch.arange(150.0)[:, None] + torch.tensor([0, 1000])  # [time, environment]
    data = TensorDict({key: now, ("next", *key): now + 1}, [150, 2])
    data["next", "reward"], data["next", "done"] = now, now < 0
    data["reward"], data["state_value"], data["next", "state_value"] = now, now, -now
    mixed, labelled = (buffer(kind, size=300, n_step=3, gamma=1) for _ in range(2))
    mixed.extend(data.reshape(-1))
    with pytest.raises(rlstore.errors.StateError, match=f'their "{key[0]}"'):
        mixed.sample(4)
    labelled.extend(data.set("stream", (now >= 1000).long()).reshape(-1))
    batch = labelled.sample(200).cpu()
    assert torch.equal(batch["next", *key] - batch[key], batch["steps_to_next_obs"].float())
    assert batch["steps_to_next_obs"].max() == 3


@pytest.mark.parametrize("name", ["returns", "cut_features", "init_pos"])
def test_a_vector_is_an_observation_although_its_name_is_that_of_a_flag(kind, name):
    now = torch.arange(600.0).view(300, 2)
    following = {name: now + 4, "reward": now[:, 0], "done": now[:, 0] < 0}
    rb = buffer(kind, size=300, n_step=3, gamma=1)
    rb.extend({name: now, "next": following})
    with pytest.raises(rlstore.errors.StateError, match=f'their "{name}"'):
        rb.sample(4)


def test_a_sum_of_float16_rewards_does_not_overflow(kind):
    rb = buffer(kind, rlstore.SamplerWithoutReplacement(shuffle=False), n_step=3, gamma=1)
    reward = torch.full((3,), 60_000, dtype=torch.float16)
    rb.extend({"next": {"reward": reward, "done": torch.zeros(3, dtype=torch.bool)}})
    assert rb.sample(3)["next", "reward"].tolist() == [180_000, 120_000, 60_000]

"""The real envpool, held against a loop that lets it reset by itself."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import VectorWrapper

from rlstore import Collector, errors, rollout
from tests.collect.support import contents, joined

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture(scope="module")
def make():
    return partial(pytest.importorskip("envpool").make_gymnasium, num_envs=3, num_threads=2, seed=1)


def by_hand(pool, actions):
    """Each environment's transitions under its own column of `actions`."""
    steps, count = actions.shape[:2]
    columns, seen, resetting = [[] for _ in range(count)], pool.reset()[0], np.zeros(count, bool)
    while min(map(len, columns)) < steps:
        times = [min(len(column), steps - 1) for column in columns]
        arrived, reward, terminated, truncated, _ = pool.step(actions[times, range(count)].numpy())
        for i in np.flatnonzero(~resetting):
            columns[i].append((seen[i], arrived[i], reward[i], terminated[i], truncated[i]))
        seen, resetting = arrived, terminated | truncated
    return [np.array([[c[t][k] for c in columns] for t in range(steps)]) for k in range(5)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {"max_episode_steps": 17}),
        ("CartPole-v1", {"num_envs": 1}),
        ("Pendulum-v1", {"max_episode_steps": 7}),
        ("FrozenLake-v1", {}),
    ],
)
def test_no_step_is_dropped_or_invented(make, name, options):
    pool = make(name, **options)
    frames = 5 * pool.num_envs
    data = joined(Collector(pool, frames_per_batch=frames, total_frames=16 * frames, seed=1))
    assert data["next", "done"].any(0).all() and not data["next", "cut"].any()
    keys = [
        "observation",
        *(("next", k) for k in ("observation", "reward", "terminated", "truncated")),
    ]
    for key, expected in zip(keys, by_hand(make(name, **options), data["action"]), strict=True):
        assert np.array_equal(data[key].reshape(expected.shape), expected), key
    assert torch.equal(data["is_init"][1:], data["next", "done"][:-1])


def test_dict_observations_a_policy_with_state_and_max_steps(make):
    def turning(data):
        return {"action": torch.ones(3).long(), ("next", "age"): data["age"] + 1}

    options = {"frames_per_batch": 21, "max_steps": 3, "initial_state": {"age": torch.zeros(())}}
    steps = next(Collector(make("MiniGrid-Empty-5x5-v0"), turning, **options))
    assert steps["observation", "image"].shape == (7, 3, 7, 7, 3)
    for key in ("age", ("observation", "direction")):
        assert steps[key].T.tolist() == [[0, 1, 2, 0, 1, 2, 0]] * 3
    assert steps["next", "observation", "direction"][:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize(
    ("name", "options", "wrap"),
    [
        ("CartPole-v1", {}, VectorWrapper),
        ("Breakout-v5", {"episodic_life": True, "img_height": 8, "img_width": 8}, lambda x: x),
    ],
)
def test_a_pool_that_cant_be_reset_singly_resets_by_itself(make, name, options, wrap):
    steps = rollout(wrap(make(name, **options)), 80, seed=1)
    before, after, *_ = by_hand(make(name, **options), steps["action"])
    assert steps["is_init"][1:].any()
    assert np.array_equal(steps["observation"], before)
    assert np.array_equal(steps["next", "observation"], after)


@pytest.mark.filterwarnings("error:EnvPool")
def test_a_seed_that_isnt_the_pools_own_is_warned_of(make):
    first, second = (rollout(make("CartPole-v1"), 30, seed=1) for _ in range(2))
    assert contents(first) == contents(second)
    with pytest.warns(UserWarning, match="pass seed to envpool.make"):
        other = rollout(make("CartPole-v1"), 30, seed=2)
    assert not torch.equal(first["action"], other["action"])


def test_an_asynchronous_pool_is_refused(make):
    with pytest.raises(errors.UnsupportedError, match="without batch_size"):
        rollout(make("CartPole-v1", batch_size=2), 1)

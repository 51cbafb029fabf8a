"""Environments as people write them: their rewards, resets, ids and ways of restarting."""

from fractions import Fraction
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlstore
from rlstore import Collector, errors, rollout
from tests.collect.support import Counting, assert_as_by_hand, by_step, counting_pair, joined


def batch_of(kind, makers):
    """The arguments for these environments, singly or in one of Gymnasium's vectors."""
    if kind is None:
        return {"env": iter([make() for make in makers]).__next__, "num_envs": len(makers)}
    return {"env": partial(kind, makers)}


kinds = pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])


class Paying(Counting):
    """Pays `pay(the step's number)`, and gives its flags through `flag`."""

    def __init__(self, pay, flag=bool):
        super().__init__()
        self.pay, self.flag = pay, flag

    def step(self, action):
        seen, _, terminated, truncated, info = super().step(action)
        return seen, self.pay(int(seen[1])), self.flag(terminated), self.flag(truncated), info


@pytest.mark.parametrize(
    "pay",
    [
        int,
        np.float16,
        Fraction,
        np.array,
        lambda n: np.array([n], np.float32),
        lambda n: [[n]],
        lambda n: np.array([n]) if n == 2 else float(n),
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: torch.tensor(float(n), requires_grad=True),
    ],
)
def test_a_reward_is_one_number_in_any_form(pay):
    steps = rollout(**batch_of(None, [partial(Paying, pay), partial(Paying, float)]), n_steps=4)
    assert steps["next", "reward"].tolist() == [[[n]] * 2 for n in (1, 2, 3, 1)]
    assert steps["next", "episode_reward"][:, 0, 0].tolist() == [1, 3, 6, 1]


@pytest.mark.parametrize("flag", [int, np.bool_, torch.tensor, lambda x: [x], lambda x: x or None])
def test_a_flag_is_one_truth_value_in_any_form(flag):
    steps = rollout(Paying(float, flag), 4)
    assert steps["next", "truncated"].tolist() == [[[False]], [[False]], [[True]], [[False]]]


@kinds
def test_a_later_reward_of_none_is_refused_with_its_step(kind):
    makers = [partial(Paying, float), partial(Paying, lambda n: None if n == 3 else 0.0)]
    with pytest.raises(errors.DtypeError, match=r'Environment 1 gave None.* "reward" in step 2,'):
        rollout(**batch_of(kind, makers), n_steps=4)


@pytest.mark.parametrize(
    ("pay", "message"),
    [
        (lambda n: {"goal": n}, "gave {'goal': 1} as \"reward\" in step 0"),
        (lambda n: "1" if n == 2 else 0, "gave '1' as \"reward\" in step 1"),
        (lambda n: [0, None], r"gave \[0, None\] as"),
        (lambda n: [0.0] * n, "in step 1, counted from 0, where one number is expected"),
        (lambda n: [0.0] * (4 - n), r"in step 1, counted from 0, where the shape \(3,\)"),
    ],
)
def test_a_reward_that_is_no_number_or_changes_its_shape_is_refused(pay, message):
    with pytest.raises(errors.Error, match=message):
        rollout(Paying(pay), 3)


def test_a_reward_that_is_nan_is_the_environments_own():
    assert rollout(Paying(lambda n: np.nan), 1)["next", "reward"].isnan().all()


class Doubled(gymnasium.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return np.stack([rewards, -rewards], 1)


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_a_reward_may_be_a_vector(num_envs, form):
    make = partial(Paying, lambda n: form([n, -n]))
    options = {"frames_per_batch": 2 * num_envs, "total_frames": 4 * num_envs}
    data = joined(Collector(make, num_envs=num_envs, **options))
    assert data["next", "reward"].tolist() == [[[n, -n]] * num_envs for n in (1, 2, 3, 1)]
    assert data["next", "episode_reward"][:, 0].tolist() == [[1, -1], [3, -3], [6, -6], [1, -1]]
    assert data["next", "done"].shape == (4, num_envs, 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_environment_may_give_vectors_of_rewards(mode):
    data = joined(
        Collector(Doubled(counting_pair(mode)), by_step, frames_per_batch=14, total_frames=14)
    )
    plain = rollout(counting_pair(), 7, by_step)
    for key in ("reward", "episode_reward"):
        assert torch.equal(data["next", key], plain["next", key] * torch.tensor([1, -1]))


def test_vectors_of_rewards_are_summed_over_n_steps_and_discounted_by_component():
    steps = rollout(Paying(lambda n: [n, -n]), 3)
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(3), n_step=3, gamma=1.0)
    buffer.extend(steps)
    rewards = buffer.sample(50)["next", "reward"].tolist()
    assert set(map(tuple, rewards)) == {(6, -6), (5, -5), (3, -3)}
    reward, done = steps["next", "reward"], steps["next", "done"]
    with pytest.raises(errors.ShapeError, match=r"flag.expand_as\(reward\)"):
        rlstore.returns.reward2go(reward, done, 1.0, time_dim=0)
    returns = rlstore.returns.reward2go(reward, done.expand_as(reward), 1.0, time_dim=0)
    assert returns[:, 0].tolist() == [[6, -6], [5, -5], [3, -3]]


def test_gae_takes_a_batch_with_vectors_of_rewards_as_it_is():
    def gae(outputs):
        def network(steps):
            return torch.zeros(*steps.batch_size, outputs)

        return rlstore.returns.GAE(gamma=1.0, lmbda=1.0, value_network=network)

    steps = rollout(partial(Paying, lambda n: [n, -n]), 4, num_envs=2)
    with pytest.raises(errors.ShapeError, match="give a value for each"):
        gae(1)(steps)
    assert gae(2)(steps)["advantage"].tolist() == [[[n, -n]] * 2 for n in (6, 5, 3, 1)]


class Goals(Counting):
    def reset(self, *, seed=None, options=None):
        self.goal = 0 if options is None else options["goal"]
        return super().reset(seed=seed)


@kinds
def test_a_reset_is_given_no_options(kind):
    steps = rollout(**batch_of(kind, [partial(Goals, 3), partial(Goals, 2)]), n_steps=7)
    assert_as_by_hand(steps, [Counting(3), Counting(2)])


def test_an_id_without_a_version_is_the_newest():
    assert_as_by_hand(rollout("CartPole", 30, seed=0), [gymnasium.make("CartPole-v1")], 0)
    assert rlstore.collect.environments.factory_of("CartPole")().spec.id == "CartPole-v1"
    with pytest.raises(errors.ArgumentError, match="no environment 'CartPol'"):
        rollout("CartPol", 1)


class Restarting(gymnasium.Wrapper):
    """Resets within the step that ends an episode, as Gym's AutoResetWrapper did."""

    def __init__(self, env, name="final_observation"):
        super().__init__(env)
        self.name = name

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {self.name: seen, "final_info": {"last": True}, "last": False}
            seen = self.env.reset()[0]
        return seen, reward, terminated, truncated, info


@pytest.mark.parametrize("name", ["final_observation", "final_obs", "terminal_observation"])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_single_environment_may_restart_by_itself(name, limit):
    makers = [lambda: Restarting(Counting(3), name), lambda: Restarting(Counting(2), name)]
    options = {"frames_per_batch": 2, "total_frames": 14, "max_steps": limit}
    data = joined(Collector(**batch_of(None, makers), **options, info={"last": False}))
    assert_as_by_hand(data, [Counting(3), Counting(2)], max_steps=limit)
    assert torch.equal(data["next", "info", "last"][:, 1], data["next", "done"][:, 1, 0])


@kinds
def test_beneath_a_time_limit_or_a_vector_it_is_reset_again(kind):
    makers = [lambda n=n: wrappers.TimeLimit(Restarting(Counting(n)), 4) for n in (3, 2)]
    steps = rollout(**batch_of(kind, makers), n_steps=7)
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 1])).all()
    assert steps["next", "done"].sum(0).flatten().tolist() == [2, 3]


@pytest.mark.parametrize("name", ["final_observation", "final_obs"])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_it_may_restart_by_itself_beneath_same_step_autoreset(kind, name):
    makers = [lambda n=n: Restarting(Counting(n), name) for n in (3, 2)]
    steps = rollout(partial(kind, makers, autoreset_mode="SameStep"), 7, info={"last": False})
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 1])).all()
    assert steps["next", "info", "last"].sum(0).tolist() == [2, 3]


def test_a_final_observation_that_repeats_the_returned_one_is_no_restart():
    class Repeating(Counting):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"final_observation": outcome[0]}

    assert_as_by_hand(rollout(Repeating, 7), [Counting()])


def test_a_wrapper_that_overlooks_the_final_observation_is_refused_with_advice_that_works():
    def doubled(env):
        return wrappers.TransformObservation(env, lambda seen: 2 * seen, None)

    with pytest.raises(errors.UnsupportedError, match="TransformObservation changes.*\n.*outside"):
        rollout(doubled(Restarting(Counting())), 4)
    assert_as_by_hand(rollout(Restarting(doubled(Counting())), 7), [doubled(Counting())])


def test_environments_may_differ_in_the_bounds_of_their_observations_but_not_of_their_actions():
    envs = [Counting(), Counting()]
    envs[1].observation_space = spaces.Box(0, 99, (2,), np.float64)
    assert rollout(iter(envs).__next__, 1, num_envs=2).batch_size() == 2
    envs[1].action_space = spaces.Discrete(4)
    with pytest.raises(errors.ArgumentError, match=r"action space Discrete\(4\), but the first"):
        rollout(iter(envs).__next__, 1, num_envs=2)
    envs[1].observation_space = spaces.Box(0, 99, (3,), np.float64)
    with pytest.raises(errors.ArgumentError, match="observation space Box"):
        rollout(iter(envs).__next__, 1, num_envs=2)

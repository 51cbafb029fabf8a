"""Uses that would give wrong transitions, if they weren't honoured or refused."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from rlstore import Collector, errors, rollout
from tests.collect.support import Counting, assert_as_by_hand, by_step, counting_pair, joined


@pytest.mark.parametrize("make", [Counting, counting_pair])
def test_a_collector_whose_environment_was_reset_by_another_stops(make):
    env = make()
    collector = Collector(env, frames_per_batch=2)
    next(collector)
    rollout(make(), 1)
    next(collector)
    rollout((gymnasium.Wrapper if make is Counting else VectorWrapper)(env), 1)
    with pytest.raises(errors.StateError, match="has reset this collector's environment"):
        next(collector)
    assert rollout(env, 1)["is_init"].all()


def test_new_wrappers_around_one_environment_are_refused():
    env = Counting()
    with pytest.raises(errors.ArgumentError, match="the same one each time"):
        rollout(lambda: gymnasium.Wrapper(env), 1, num_envs=2)


def test_threads_take_turns():
    def slow(data):
        time.sleep(0.002)
        return by_step(data)

    collector = Collector(lambda: Counting(99), slow, frames_per_batch=3)
    with ThreadPoolExecutor(3) as threads:
        batches = list(threads.map(next, [collector] * 3))
    batches.sort(key=lambda batch: int(batch["next", "step_count"].min()))
    assert_as_by_hand(joined(batches), [Counting(99)])


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("passed", [lambda x: x or None, copy.deepcopy, lambda x: x and {**x}])
def test_the_mask_of_a_reset_is_an_ordinary_option_and_stops_at_the_vector(kind, passed):
    class Passing(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options=passed(options))

    class Strict(Counting):
        def reset(self, *, seed=None, options=None):
            assert not options
            return super().reset(seed=seed)

    makers = [lambda: Strict(3), lambda: Strict(2)]
    steps = rollout(lambda: Passing(kind(makers, autoreset_mode="Disabled")), 7)
    assert_as_by_hand(steps, [Counting(3), Counting(2)])


class Shifted(VectorWrapper):
    def __init__(self, env, finals):
        super().__init__(env)
        self.finals = finals

    def reset(self, **options):
        seen, info = self.env.reset(**options)
        return seen + 100, info

    def step(self, actions):
        seen, *rest, info = self.env.step(actions)
        seen += 100
        for row in np.flatnonzero(info.get("_final_obs", ())):
            if self.finals == "in place":
                info["final_obs"][row] += 100
            elif self.finals == "anew":
                info["final_obs"][row] = info["final_obs"][row] + 100
        return seen, *rest, info


@pytest.mark.parametrize("finals", ["in place", "anew"])
def test_a_wrapper_under_same_step_autoreset_must_change_final_observations(finals):
    env = counting_pair("SameStep")
    steps, plain = rollout(Shifted(env, finals), 7), rollout(counting_pair(), 7)
    assert torch.equal(steps["next", "observation"], plain["next", "observation"] + 100)
    with pytest.raises(errors.UnsupportedError, match=r'Shifted.* not info\["final_obs"\]'):
        rollout(Shifted(env, "never"), 7)
    assert "step" not in vars(env)


@pytest.mark.parametrize("initial", [None, {"n": np.zeros((), np.float32)}])
@pytest.mark.parametrize("form", [torch.Tensor.numpy, torch.Tensor.tolist])
def test_state_is_carried_when_it_is_written_as_an_array_or_a_list(form, initial):
    def policy(data):
        return {"action": [0], ("next", "n"): form(data.get("n", torch.zeros(1)) + 1)}

    steps = next(Collector(Counting, policy, frames_per_batch=5, initial_state=initial))
    assert steps["n"][:, 0].tolist() == [0, 1, 2, 0, 1]


class Fixed(gymnasium.Env):
    def __init__(self, space, seen, rest=(0.0, False, False, {})):
        self.observation_space = self.action_space = space
        self.seen, self.rest = seen, rest

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, *self.rest


@pytest.mark.parametrize(
    ("space", "good", "bad", "message"),
    [
        (spaces.MultiDiscrete([2, 5], start=[0, -1]), [1, 3], [2, 3], "2 .* from 0 to 1"),
        (spaces.MultiDiscrete([2, 5], start=[0, -1]), [0, -1], [0, -2], "-2 .* from -1 to 3"),
        (spaces.MultiBinary(2), [0, 1], [0, 5], "5 .* from 0 to 1"),
    ],
)
def test_several_discrete_actions_are_each_held_to_their_range(space, good, bad, message):
    env = Fixed(space, space.sample())
    assert rollout(env, 1, lambda _: {"action": [good]})["action"].tolist() == [[good]]
    with pytest.raises(errors.RangeError, match=message):
        rollout(env, 1, lambda _: {"action": [bad]})


BOX, ZEROS = spaces.Box(0, 1, (2,)), np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Fixed(BOX, np.zeros(3)), r'"observation" has shape \(1, 3\)'),
        (Fixed(spaces.Box(0, 9, (1,), np.int8), np.array([300])), '"observation" .* 300'),
        (Fixed(spaces.Discrete(2), 0.7), '"observation" .* 0.7'),
        (Fixed(spaces.Dict(a=BOX), {"a": ZEROS, "b": ZEROS}), "has the keys"),
        (Fixed(BOX, ZEROS, (None, False, False, {})), 'None as "reward"'),
        (Fixed(BOX, ZEROS, (0.0, ZEROS, False, {})), 'as "terminated"'),
        (Fixed(BOX, ZEROS, (0.0, False, {})), r"step\(\) must return"),
    ],
)
def test_an_environment_that_breaks_its_contract_is_told_how(env, message):
    with pytest.raises(errors.Error, match=message):
        rollout(env, 1)

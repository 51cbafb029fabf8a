"""Small environments, and the slow and obvious loop that collected steps are held against."""

import copy
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rlstore import Ragged


class Counting(gymnasium.Env):
    """Shows `[episode, step]`, and pays the step's number plus the action."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3, terminates=False, in_place=False):
        self.length, self.terminates, self.in_place = length, terminates, in_place
        self.state, self.closed = np.array([-1.0, 0.0]), 0

    def seen(self):
        return self.state if self.in_place else self.state.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1, 0
        return self.seen(), {}

    def step(self, action):
        self.state[1] += 1
        over = bool(self.state[1] == self.length)
        ends = over and self.terminates, over and not self.terminates
        return self.seen(), float(self.state[1] + action), *ends, {}

    def close(self):
        self.closed += 1


class Sampling(gymnasium.Env):
    """Shows samples of a space in episodes of three steps, and logs all that passes."""

    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.before, self.actions, self.after = [], [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.latest = self.observation_space.sample()
        return self.latest, {}

    def step(self, action):
        self.before.append(self.latest)
        self.actions.append(action)
        self.latest = self.observation_space.sample()
        self.after.append(self.latest)
        return self.latest, 0.0, len(self.after) % 3 == 0, False, {}


def counting_pair(mode="NextStep", kind=SyncVectorEnv, in_place=False, **options):
    makers = [partial(Counting, length, in_place=in_place) for length in (3, 2)]
    return kind(makers, autoreset_mode=mode, **options)


def by_step(data):
    """A policy for `Counting`."""
    return {"action": data["observation"][:, 1].long() % 3}


def by_hand(env, actions, seed=None, max_steps=None):
    """What one environment does with these actions, under the collector's keys."""
    steps, total, count = [], 0.0, 0
    seen = np.array(env.reset(seed=seed)[0])
    for action in actions.numpy():
        arrived, reward, terminated, truncated, _ = env.step(action)
        arrived, total, count = np.array(arrived), total + float(reward), count + 1
        truncated = truncated or count == max_steps
        steps.append(
            {
                "observation": seen,
                "is_init": [count == 1],
                ("next", "observation"): arrived,
                ("next", "reward"): [float(reward)],
                ("next", "terminated"): [terminated],
                ("next", "truncated"): [truncated],
                ("next", "done"): [terminated or truncated],
                ("next", "episode_reward"): [total],
                ("next", "step_count"): [count],
            }
        )
        seen = arrived
        if terminated or truncated:
            seen, total, count = np.array(env.reset()[0]), 0.0, 0
    arrays = {key: torch.from_numpy(np.array([step[key] for step in steps])) for key in steps[0]}
    return {key: x.float() if x.is_floating_point() else x for key, x in arrays.items()}


def joined(batches):
    return torch.cat([batch.to_tensordict() for batch in batches])


def assert_as_by_hand(steps, envs, seed=None, max_steps=None):
    assert steps["action"].shape[1] == len(envs)
    for column, env in enumerate(envs):
        own_seed = None if seed is None else seed + column
        for key, value in by_hand(env, steps["action"][:, column], own_seed, max_steps).items():
            assert steps[key].dtype == value.dtype, key
            assert torch.equal(steps[key][:, column], value), (key, column)


def contents(workspace):
    """Everything in it as plain lists, to compare with ==."""

    def plain(value):
        if isinstance(value, Ragged):
            return value.dtype, [row.to_dense().tolist() for row in value.rows()]
        return value if isinstance(value, list) else (value.dtype, value.to_dense().tolist())

    return [(key, plain(workspace[key])) for key in workspace.keys()]  # noqa: SIM118

"""Random actions obey an action mask."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlstore import Collector, errors, rollout
from rlstore.collect.masks import Masks, mask_in
from rlstore.collect.spaces import layout_of, space_like
from tests.collect.support import joined

PAIR = spaces.MultiDiscrete([2, 3])
NAMED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3), c=spaces.Box(0, 1, (1,)))


def flags(*values, dtype=np.int8):
    return np.array(values, dtype)


class Masked(gymnasium.Env):
    """Shows one mask for ever, in its observation or its info, and logs the actions."""

    def __init__(self, space, mask, place):
        self.action_space, self.actions = space, []
        self.seen = {"x": np.zeros(1, np.float32)}
        self.info = {}
        (self.seen if place == "observation" else self.info)["action_mask"] = mask
        self.observation_space = space_like(self.seen)

    def reset(self, *, seed=None, options=None):
        return self.seen, self.info

    def step(self, action):
        self.actions.append(action)
        return self.seen, 0.0, len(self.actions) % 4 == 0, False, self.info


def taken(env):
    """The distinct discrete parts of its actions."""
    actions = [[x["a"], x["b"]] if isinstance(x, dict) else x for x in env.actions]
    return {tuple(np.ravel(action).tolist()) for action in actions}


places = pytest.mark.parametrize("place", ["observation", "info"])


@places
@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.Discrete(3), flags(1, 0, 0), {(0,)}),
        (spaces.Discrete(3), flags(0, 1, 1, dtype=np.bool_), {(1,), (2,)}),
        (spaces.Discrete(3, start=-1), flags(1, 0, 1, dtype=np.float32), {(-1,), (1,)}),
        (spaces.Discrete(4), flags([0, 0], [1, 0]), {(2,)}),
        (spaces.Discrete(3, start=5), flags(0, 0, 0), {(5,)}),
        (PAIR, flags(0, 1, 1, 0, 1), {(1, 0), (1, 2)}),
        (PAIR, (flags(0, 1), flags(1, 0, 1)), {(1, 0), (1, 2)}),
        (PAIR, flags(0, 0, 0, 0, 1), {(0, 2)}),
        (spaces.MultiDiscrete([2, 2], start=[1, 3]), flags([0, 1], [1, 1]), {(2, 3), (2, 4)}),
        (spaces.MultiBinary(3), flags(0, 1, 2), {(0, 1, 0), (0, 1, 1)}),
        (spaces.MultiBinary(2), flags(0, 1, 1, 1), {(1, 0), (1, 1)}),
        (NAMED, {"a": flags(0, 1), "b": flags(0, 1, 1)}, {(1, 1), (1, 2)}),
        (NAMED, {"b": flags(0, 0, 1)}, {(0, 2), (1, 2)}),
        (NAMED, flags(1, 0, 0, 0, 1), {(0, 2)}),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (flags(0, 1), flags(1, 0)), {(1, 0)}),
    ],
)
def test_random_actions_are_all_the_legal_ones(space, mask, legal, place):
    envs = [Masked(space, mask, place) for _ in range(2)]
    rollout(iter(envs).__next__, 20, num_envs=2, seed=0)
    assert taken(envs[0]) == taken(envs[1]) == legal
    assert all(action in space for action in envs[0].actions)


def test_legal_actions_are_equally_likely_and_a_seed_repeats_them():
    def run(seed):
        env = Masked(spaces.Discrete(4), flags(1, 0, 1, 1), "info")
        return rollout(env, 600, seed=seed)["action"].flatten()

    assert ((run(0).bincount() - torch.tensor([200, 0, 200, 200])).abs() < 45).all()
    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


class Turning(gymnasium.Env):
    """Its one legal action is its observation, which moves on at each step and each reset."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(5)

    def __init__(self, length):
        self.length, self.turn, self.mask = length, 0, np.zeros(5, np.int8)

    def shown(self, over):
        self.turn += 1
        self.mask[:] = (np.arange(5) == self.turn % 5) & (not over)
        return self.turn % 5, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.shown(False)

    def step(self, action):
        self.steps += 1
        seen, info = self.shown(over := self.steps == self.length)
        return seen, 0.0, over, False, info


TURNING = [lambda: Turning(2), lambda: Turning(3)]
BATCHES = {
    "singles": lambda: {"env": iter([make() for make in TURNING]).__next__, "num_envs": 2},
    "next step": lambda: {"env": SyncVectorEnv(TURNING)},
    "same step": lambda: {"env": SyncVectorEnv(TURNING, autoreset_mode="SameStep")},
    "processes": lambda: {"env": lambda: AsyncVectorEnv(TURNING)},
    "idling": lambda: {"env": gymnasium.vector.VectorWrapper(SyncVectorEnv(TURNING))},
    "lists": lambda: {"env": gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv(TURNING))},
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_the_mask_is_that_of_the_state_that_the_action_is_taken_in(batch):
    def policy(data):
        return {"action": data["info", "action_mask"].int().argmax(1)}

    options = {"frames_per_batch": 6, "total_frames": 36, "init_random_frames": 18}
    info = {"action_mask": np.ones(5, bool)}
    data = joined(Collector(**batch(), policy=policy, info=info, **options))
    assert torch.equal(data["action"], data["observation"])
    assert torch.equal(
        data["info", "action_mask"], data["observation"][..., None] == torch.arange(5)
    )
    following = data["next", "observation"][..., None] == torch.arange(5)
    assert torch.equal(data["next", "info", "action_mask"], following & ~data["next", "terminated"])


@pytest.mark.parametrize("batch", ["singles", "next step", "same step"])
def test_a_mask_is_obeyed_where_none_is_kept(batch):
    steps = rollout(**BATCHES[batch](), n_steps=9)
    assert torch.equal(steps["action"], steps["observation"])


def test_a_mask_that_isnt_asked_for_is_obeyed_but_not_stored():
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    steps, taxi = rollout(name, 60, num_envs=2, seed=0), gymnasium.make(name).unwrapped
    pairs = zip(steps["observation"].flatten().tolist(), steps["action"].flatten(), strict=True)
    assert all(taxi.action_mask(state)[action] for state, action in pairs)
    assert not any("info" in key for key in steps.keys())  # noqa: SIM118


def test_the_choices_beyond_a_ragged_mask_are_illegal():
    env = Masked(spaces.Discrete(9), flags(0, 1, 1), "observation")
    env.observation_space["action_mask"] = spaces.Sequence(
        spaces.Box(0, 1, (), np.int8), stack=True
    )
    rollout(env, 20, seed=0)
    assert taken(env) == {(1,), (2,)}


@places
def test_a_mask_is_ignored_where_no_action_is_discrete(place):
    assert rollout(Masked(spaces.Box(0, 1, (2,)), flags(1, 0, 0), place), 2).time_size() == 2


@places
@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), flags(1, 0), 'has 2 values, but "action" has 3 choices'),
        (PAIR, flags(1, 0), 'has 2 values, but "action" has 5 choices'),
        (NAMED, flags(1, 0), 'has 2 values, but "action" has 5 choices'),
        (NAMED, {"z": flags(1, 0)}, 'has the keys "z"'),
        (spaces.Discrete(2), flags(0, -np.inf, dtype=np.float32), "has the value -inf"),
    ],
)
def test_a_mask_that_doesnt_fit_the_actions_is_refused(space, mask, message, place):
    with pytest.raises(errors.Error, match=f'"action_mask" {message}'):
        rollout(Masked(space, mask, place), 1)


def test_one_action_can_be_drawn_alone():
    masks = Masks(layout_of(NAMED, ("action",)), 0)
    mask = mask_in(np.zeros(2), {"action_mask": {"b": [0, 0, 1]}})
    action = masks.sample(mask, {"a": 1, "b": 0, "c": flags(0.5, dtype=np.float32)})
    assert (action["a"], action["b"], action["c"].tolist()) == (1, 2, [0.5])
    assert Masks(layout_of(PAIR, ("action",)), 0).sample([0, 1, 0, 1, 0]).tolist() == [1, 1]

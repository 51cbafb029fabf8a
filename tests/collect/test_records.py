"""Observations and actions that are dataclasses."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rlstore import rollout
from tests.collect.support import Counting
from tests.collect.tensors.support import Lab


@dataclasses.dataclass
class View:
    state: object
    step: object


class Views(spaces.Space):
    def sample(self, mask=None):
        return View(np.ones(2), 1)

    def __eq__(self, other):
        return type(other) is Views


class Viewing(Counting):
    """It changes one record in place."""

    def __init__(self, space=None):
        super().__init__(in_place=True)
        self.observation_space, self.view = space or Views(), View(self.state, 0)

    def seen(self):
        self.view.step = int(self.state[1])
        return self.view


AS_DICT = spaces.Dict(state=Counting.observation_space, step=spaces.Discrete(9))
ENVS = {
    "custom": lambda: {"env": Viewing, "num_envs": 2},
    "dict": lambda: {"env": lambda: Viewing(AS_DICT), "num_envs": 2},
    "vector": lambda: {"env": SyncVectorEnv([Viewing] * 2)},
    "same step": lambda: {"env": SyncVectorEnv([Viewing] * 2, autoreset_mode="SameStep")},
}


@pytest.mark.parametrize("options", ENVS.values(), ids=ENVS)
def test_an_observation_is_stored_by_field(options):
    steps, plain = rollout(**options(), n_steps=7), rollout(Counting, 7, num_envs=2)
    for key in (("observation",), ("next", "observation")):
        assert torch.equal(steps[*key, "state"], plain[key])
        assert torch.equal(steps[*key, "step"], plain[key][..., 1].long())


def test_a_simulators_is_too():
    class Shown(Lab):
        def shown(self, tensor):
            return View(tensor, tensor[:, 1])

    steps = rollout(Shown(), 2)
    assert steps["observation", "step"][:, 0].tolist() == [0, 1]
    assert torch.equal(steps["observation", "state"][..., 1], steps["observation", "step"])


def test_an_action_reaches_the_environment_as_its_record():
    class Acting(Counting):
        action_space = Views()

        def step(self, action):
            return super().step(action.step)

    def policy(step):
        return {"action": {"state": torch.zeros(1, 2), "step": torch.tensor([10])}}

    assert rollout(Acting, 2, policy)["next", "reward"].flatten().tolist() == [11, 12]
    assert rollout(Acting, 2)["next", "reward"].flatten().tolist() == [2, 3]

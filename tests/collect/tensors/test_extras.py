"""A simulator's action masks, kept infos and vectors of rewards."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlstore import Collector, errors, rollout
from tests.collect.support import by_step, joined
from tests.collect.tensors.support import Lab, Skill, Taking


class Masked(Taking):
    """Only action `step % 3` is legal, in each of two components."""

    def __init__(self, place, **options):
        self.place = place
        super().__init__(spaces.MultiDiscrete([3, 3], start=[0, 1]), **options)

    def shown(self, tensor):
        mask = (tensor[:, 1:] % 3 == torch.arange(3, device=self.device)).repeat(1, 2)
        if self.place == "observation":
            return {"x": tensor, "action_mask": mask}
        self.extras["action_mask"] = mask
        return {"x": tensor}


@pytest.mark.parametrize("place", ["observation", "info"])
def test_random_actions_obey_a_mask(place):
    data = joined(Collector(Masked(place), frames_per_batch=6, total_frames=24))
    assert torch.equal(
        data["action"], data["observation", "x"][..., 1:].long() % 3 + torch.arange(2)
    )


def test_a_policy_is_given_the_mask_of_the_info_that_it_asks_for():
    def policy(data):
        return {
            "action": data["info", "action_mask"].view(3, 2, 3).int().argmax(2) + torch.arange(2)
        }

    steps = rollout(Masked("info"), 7, policy, info={"action_mask": np.ones(6, bool)})
    assert torch.equal(steps["action"][..., 0], steps["observation", "x"][..., 1].long() % 3)
    assert torch.equal(steps["info", "action_mask"][1:], steps["next", "info", "action_mask"][:-1])


class Reporting(Skill):
    """As in ManiSkill, an ended step's info is under "final_info", and the rest is the reset's."""

    def step(self, actions):
        seen, reward, terminated, truncated, info = super().step(actions)
        info |= {"age": seen[:, 1], "log": {"mean": torch.tensor(0.5), "host": 2}}
        info |= {"odd": torch.full((3, 1), 0.5), "_odd": torch.tensor([False] * 3)}
        if "final_observation" in info:
            final = {"age": info["final_observation"][:, 1], "success": terminated}
            info["final_info"] = final | {"log": info["log"]}
        return seen, reward, terminated, truncated, info


KEPT = {"success": False, "age": 0, "odd": 7, "log": {"mean": 0.0, "host": 0}}


def test_infos_are_those_of_the_step():
    data = rollout(Reporting(), 7, info=KEPT).to_tensordict()["next"]
    assert torch.equal(data["info", "success"], data["terminated"][..., 0])
    assert torch.equal(data["info", "age"], data["step_count"][..., 0])
    assert (data["info", "odd"] == 7).all()
    assert (data["info", "log", "mean"] == 0.5).all() and (data["info", "log", "host"] == 2).all()


def test_masks_and_infos_are_never_read_on_the_host():
    steps = rollout(
        Masked("info", device="meta"), 4, info={"action_mask": np.ones(6, bool), "x": 0.0}
    )
    assert steps["action"].is_meta and steps["next", "info", "x"].dtype is torch.float32


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"age": [0, 0]}, r'\("info", "age"\) has shape \(3,\).*\nIn info='),
        ({"log": {"mean": 0}}, r'"mean"\) has the float32 value 0.5.*\nIn info='),
        ({"age": ""}, "must be dense tensors"),
    ],
)
def test_a_value_unlike_its_default_is_refused(info, message):
    with pytest.raises(errors.Error, match=message):
        rollout(Reporting(), 2, info=info)


@pytest.mark.parametrize("signs", [[1, -1], [1, -1, 2]])
def test_a_reward_may_be_a_vector(signs):
    class Several(Lab):
        def step(self, action):
            seen, reward, *rest = super().step(action)
            return seen, reward[:, None] * torch.tensor(signs), *rest

    data = joined(Collector(Several(), by_step, frames_per_batch=6, total_frames=24))
    plain = rollout(Lab(), 8, by_step)
    for key in ("reward", "episode_reward"):
        assert torch.equal(data["next", key], plain["next", key] * torch.tensor(signs))
    assert torch.equal(data["is_init"], plain["is_init"])


def test_a_one_of_is_no_action_space_for_a_simulator():
    with pytest.raises(errors.UnsupportedError, match="takes tensors of one shape"):
        rollout(Taking(spaces.OneOf([spaces.Discrete(2)] * 2)), 1)

"""Batches of `Counting` as tensors, behind the interfaces of Isaac Lab 3 and ManiSkill 3.

Their clocks are on the host, so they never wait for their device, and they run on "meta".
"""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from tests.collect.support import Counting

LENGTHS = (3, 2, 5)


def twins(lengths=LENGTHS):
    """The same environments, one by one. The second terminates, and the others time out."""
    return [Counting(length, terminates=row % 3 == 1) for row, length in enumerate(lengths)]


class Lab(gymnasium.Env):
    """Resets inside `step`, and returns the same tensors and the same `extras` each time.

    `finals` is how it writes extras["final_obs"], which then stays there: as a "new" tensor, "in
    place", "unseen" by torch, as an "alias" of the buffer that the reset overwrites, or None.
    """

    single_observation_space, single_action_space = Counting.observation_space, spaces.Discrete(3)

    def __init__(self, finals="new", lengths=LENGTHS, device="cpu"):
        self.finals, self.lengths, self.device = finals, np.array(lengths), device
        self.num_envs = count = len(lengths)
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.clock = np.zeros((count, 2)) - [1, 0]
        self.seen, self.final = (torch.zeros(count, 2, device=device) for _ in range(2))
        self.reward = torch.zeros(count, device=device)
        self.flags = torch.zeros(2, count, dtype=torch.bool, device=device)
        self.extras, self.actions, self.closed = {}, [], 0

    def shown(self, tensor):
        return tensor

    def pay(self, action):
        assert action.device == self.seen.device and action.dtype is torch.int64
        self.reward.copy_(self.seen[:, 1] + action)
        action.fill_(-1)

    def restart(self, rows):
        self.clock[rows] = self.clock[rows] * [1, 0] + [1, 0]
        self.seen.copy_(torch.from_numpy(self.clock))
        return self.shown(self.seen)

    def reset(self, *, seed=None, options=None):
        self.clock[:, 0] = -1
        return self.restart(slice(None)), self.extras

    def step(self, action):
        self.clock[:, 1] += 1
        self.seen.copy_(torch.from_numpy(self.clock))
        self.pay(action)
        over, ends = self.clock[:, 1] == self.lengths, np.arange(self.num_envs) % 3 == 1
        self.flags.copy_(torch.from_numpy(np.stack([over & ends, over & ~ends])))
        if over.any() and self.finals:
            (self.final.data if self.finals == "unseen" else self.final).copy_(self.seen)
            final = {"new": self.seen.clone(), "alias": self.seen}.get(self.finals, self.final)
            self.extras["final_obs"] = self.shown(final)
        return self.restart(over), self.reward, *self.flags, self.extras

    def close(self):
        self.closed += 1


class Skill(VectorEnv):
    """A VectorEnv over a plain Env. Only a step that ends an episode has final observations."""

    def __init__(self, inner=None, declared=True, **options):
        self.inner = inner = inner or Lab(**options)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if declared else {}
        self.num_envs, self.device, self.action_space = (
            inner.num_envs,
            inner.device,
            inner.action_space,
        )
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)[0], {}

    def step(self, actions):
        seen, reward, terminated, truncated, extras = self.inner.step(actions)
        info = {}
        if "final_obs" in extras:
            info["final_observation"] = extras.pop("final_obs")
            info["_final_observation"] = terminated | truncated
        return seen, reward, terminated, truncated, info


class Grouped(Lab):
    """Nested observations, of which the space names only some, and with the wrong dtype."""

    single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))

    def shown(self, tensor):
        camera = tensor[:, 1, None, None].expand(-1, 2, 2).to(torch.uint8)
        return {"policy": tensor, "critic": {"rgb": camera, "half": tensor.bfloat16()}, "extra": {}}


class Taking(Lab):
    """Takes actions of any space, and logs them."""

    def __init__(self, space, **options):
        self.single_action_space = space
        super().__init__(**options)

    def pay(self, action):
        self.actions.append(action)

"""DQN on bit flipping, where only the exact goal pays. Without hindsight it finds no reward."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from common import Run, mlp
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from rlstore.losses import DQNLoss, SoftUpdate


@dataclass
class Flags:
    hindsight: bool = True
    bits: int = 16
    seed: int = 0
    out: Path | None = None  # by default runs/hindsight-SEED, or runs/no_hindsight-SEED
    steps: int = 80_000
    stop_at: float | None = None  # end once the curve reaches this share of goals
    evaluate_every: int = 8_000
    episodes: int = 50  # for each point of the curve
    final_episodes: int = 100
    num_envs: int = 16
    steps_per_batch: int = 160
    updates_per_batch: int = 16
    epsilon: float = 0.2
    batch_size: int = 128
    gamma: float = 0.8
    tau: float = 0.02
    learning_rate: float = 2e-3
    width: int = 256


class BitFlipping(gym.Env):
    """An action flips one bit. Matching the goal pays 1 and ends the episode.

    The task is from Andrychowicz et al. (2017). An episode has at most a step for each bit.
    """

    def __init__(self, bits: int) -> None:
        string = gym.spaces.Box(-1, 1, (bits,), np.float32)
        self.observation_space = gym.spaces.Dict(achieved_goal=string, desired_goal=string)
        self.action_space, self.bits = gym.spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.choice(np.float32([-1, 1]), (2, self.bits))
        self.steps = 0
        return self.observation(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        self.state[action] *= -1
        self.steps += 1
        success = bool(reached(self.state, self.goal))
        return self.observation(), float(success), success, self.steps >= self.bits, {}

    def observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def reached(achieved: Any, goal: Any) -> Any:
    """Whether the goal is met: for one step in NumPy, or for a batch of tensors."""
    return (achieved == goal).all(-1)


class ActionValues(nn.Module):
    def __init__(self, bits: int, width: int) -> None:
        super().__init__()
        self.layers = mlp(2 * bits, width, bits)

    def forward(self, state: Tensor, goal: Tensor) -> Tensor:
        return self.layers(torch.cat([state, goal], -1))


def main(flags: Flags) -> dict[str, Any]:
    run = Run("hindsight" if flags.hindsight else "no_hindsight", flags)
    env = partial(BitFlipping, flags.bits)
    inputs = [("observation", "achieved_goal"), ("observation", "desired_goal")]
    network = TensorDictModule(ActionValues(flags.bits, flags.width), inputs, ["action_value"])

    def greedy(step: TensorDict) -> TensorDict:
        return step.set("action", network.module(*map(step.get, inputs)).argmax(-1))

    def exploring(step: TensorDict) -> TensorDict:
        best = greedy(step)["action"]
        explore = torch.rand(best.shape) < flags.epsilon
        return step.set("action", torch.where(explore, torch.randint_like(best, flags.bits), best))

    loss = DQNLoss(network, gamma=flags.gamma, double_dqn=True)
    targets = SoftUpdate(loss, tau=flags.tau)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(flags.steps),
        batch_size=flags.batch_size,
        # Reaching a new goal pays and ends the episode, as reaching the true one does.
        hindsight=rlstore.Hindsight(reached, terminated_fn=reached) if flags.hindsight else None,
    )

    run.watch(env, greedy)
    with rlstore.Collector(
        env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        num_envs=flags.num_envs,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(steps)
            for _ in range(flags.updates_per_batch):
                optimizer.zero_grad()
                loss(buffer.sample())["loss"].backward()
                optimizer.step()
                targets.step()
            if not run.advance(flags.steps_per_batch):
                break

    torch.save(network.state_dict(), run.out / "policy.pt")
    return run.finish()


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

"""Recurrent DQN, trained on slices of episodes, on a CartPole whose velocities are hidden.

One observation doesn't show which way the pole is moving, so the task needs memory. --no-memory
trains the same network with its state wiped before every step. As in R2D2 (Kapturowski et al.,
2019), a slice starts from the state that was stored when its first step was collected.
"""

from dataclasses import dataclass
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
    memory: bool = True
    seed: int = 0
    out: Path | None = None  # by default runs/recurrent-SEED or runs/memoryless-SEED
    steps: int = 60_000
    stop_at: float | None = 400.0  # end once the curve reaches this return
    evaluate_every: int = 2_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    num_envs: int = 8
    steps_per_batch: int = 80
    updates_per_batch: int = 8
    random_steps: int = 1_000  # before the first update
    exploration_steps: int = 10_000  # over which epsilon falls from 1 to its last value
    epsilon: float = 0.05
    capacity: int = 20_000
    slices: int = 32  # in a batch
    slice_len: int = 8
    gamma: float = 0.97
    tau: float = 0.05
    learning_rate: float = 2e-3
    width: int = 64


def make_env() -> gym.Env:
    """The cart's position and the pole's angle, scaled to a few units."""
    scale = np.float32([2, 20])
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: x[::2] * scale, space
    )


class RecurrentQ(nn.Module):
    def __init__(self, width: int, memory: bool) -> None:
        super().__init__()
        self.memory = memory
        self.gru, self.head = nn.GRU(2, width, batch_first=True), mlp(width, width, 2)

    def forward(self, observation: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Action values, and the state after each step. All four tensors are `[slice, time, ...]`.

        A slice never crosses the end of an episode, so the state needs no reset within one.
        """
        if self.memory:
            states, _ = self.gru(observation, hidden[:, 0].unsqueeze(0).contiguous())
        else:  # each step is a sequence of its own, from a state of zeros
            states = self.gru(observation.reshape(-1, 1, 2))[0].reshape(hidden.shape)
        return self.head(states), states


def main(flags: Flags) -> dict[str, Any]:
    run = Run("recurrent" if flags.memory else "memoryless", flags)
    network = RecurrentQ(flags.width, flags.memory)

    # The collector carries ("next", "hidden") over to "hidden", and resets it with the episode.
    initial_state = {"hidden": torch.zeros(flags.width)}

    def greedy(step: TensorDict) -> TensorDict:
        values, states = network(step["observation"][:, None], step["hidden"][:, None])
        return step.set("action", values[:, 0].argmax(-1)).set(("next", "hidden"), states[:, 0])

    def exploring(step: TensorDict) -> TensorDict:
        epsilon = max(flags.epsilon, 1 - run.steps / flags.exploration_steps)
        best = greedy(step)["action"]
        explore = torch.rand(best.shape) < epsilon
        return step.set("action", torch.where(explore, torch.randint_like(best, 2), best))

    value = TensorDictModule(network, ["observation", "hidden"], ["action_value", "states"])
    loss = DQNLoss(value, gamma=flags.gamma, double_dqn=True)
    targets = SoftUpdate(loss, tau=flags.tau)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)
    # An episode shorter than a slice is padded, and the loss skips what "step_mask" marks so.
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(flags.capacity),
        sampler=rlstore.SliceSampler(slice_len=flags.slice_len, strict_length=False),
        batch_size=flags.slices,
    )

    run.watch(make_env, greedy, initial_state=initial_state)
    with rlstore.Collector(
        make_env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        num_envs=flags.num_envs,
        initial_state=initial_state,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(steps)
            for _ in range(flags.updates_per_batch if run.steps >= flags.random_steps else 0):
                optimizer.zero_grad()
                loss(buffer.sample())["loss"].backward()
                nn.utils.clip_grad_norm_(network.parameters(), 10.0)
                optimizer.step()
                targets.step()
            if not run.advance(flags.steps_per_batch):
                break

    torch.save(network.state_dict(), run.out / "policy.pt")
    return run.finish()


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

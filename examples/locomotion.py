"""TD3 on MuJoCo's HalfCheetah, through rlstore's replay buffer or Stable-Baselines3's.

Only the buffer differs between the two, and the script times it. The loop and the update are plain
Gymnasium and torch, so that neither buffer has to fit the other's library.
"""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from common import Run, mlp
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore


@dataclass
class Flags:
    buffer: Literal["rlstore", "sb3"] = "rlstore"
    env: str = "HalfCheetah-v5"  # with vector observations, and actions from -1 to 1
    seed: int = 0
    out: Path | None = None  # by default runs/locomotion-BUFFER-SEED
    steps: int = 1_000_000
    minutes: float | None = None  # end after so long, even if steps are left
    stop_at: float | None = None  # end once the curve reaches this return
    evaluate_every: int = 10_000
    episodes: int = 5  # for each point of the curve
    final_episodes: int = 100
    random_steps: int = 25_000  # before the first update
    actor_every: int = 2  # updates of the critics for each of the actor and the targets
    noise: float = 0.1  # of exploration
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    capacity: int = 1_000_000
    batch_size: int = 256
    gamma: float = 0.99
    tau: float = 0.005
    learning_rate: float = 3e-4
    width: int = 256


Step = tuple[np.ndarray, np.ndarray, float, np.ndarray, bool]
"""The observation, the action, the reward, the next observation, and whether the task ended.

A time limit doesn't end the task, so the update bootstraps through it with either buffer.
"""


class RlstoreBuffer:
    def __init__(self, env: gym.Env, flags: Flags) -> None:
        storage = rlstore.LazyTensorStorage(flags.capacity)
        self.buffer = rlstore.ReplayBuffer(storage=storage, batch_size=flags.batch_size)

    def add(self, step: Step) -> None:
        observation, action, reward, following, terminated = step
        after = {"observation": following, "reward": float(reward), "terminated": terminated}
        self.buffer.add({"observation": observation, "action": action, "next": after})

    def sample(self) -> tuple[Tensor, ...]:
        now = self.buffer.sample()
        after = now["next"]
        return (
            now["observation"],
            now["action"],
            after["reward"],
            after["observation"],
            after["terminated"],
        )


class Sb3Buffer:
    def __init__(self, env: gym.Env, flags: Flags) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        np.random.seed(flags.seed)  # it draws from NumPy's global generator
        spaces, self.batch_size = (env.observation_space, env.action_space), flags.batch_size
        # It is given `terminated` in place of `done`, which spares it its own work on time limits.
        self.buffer = ReplayBuffer(flags.capacity, *spaces, "cpu", handle_timeout_termination=False)

    def add(self, step: Step) -> None:
        observation, action, reward, following, terminated = step
        self.buffer.add(observation, following, action, reward, terminated, infos=[])

    def sample(self) -> tuple[Tensor, ...]:
        batch = self.buffer.sample(self.batch_size)
        return (
            batch.observations,
            batch.actions,
            batch.rewards,
            batch.next_observations,
            batch.dones,
        )


class TD3:
    """An actor and two critics, with their targets and optimizers."""

    def __init__(self, inputs: int, outputs: int, flags: Flags) -> None:
        hidden = flags.width, flags.width
        self.flags, self.updates = flags, 0
        self.actor = mlp(inputs, *hidden, outputs).append(nn.Tanh())
        self.critics = nn.ModuleList(mlp(inputs + outputs, *hidden, 1) for _ in range(2))
        self.target_actor, self.target_critics = copy.deepcopy((self.actor, self.critics))
        self.weights = [*self.actor.parameters(), *self.critics.parameters()]
        self.target_weights = [*self.target_actor.parameters(), *self.target_critics.parameters()]
        adam = partial(torch.optim.Adam, lr=flags.learning_rate, fused=True)
        self.actor_optimizer = adam(self.actor.parameters())
        self.critic_optimizer = adam(self.critics.parameters())

    @torch.no_grad()
    def explore(self, observation: np.ndarray) -> np.ndarray:
        action = self.actor(torch.from_numpy(observation))
        return (action + self.flags.noise * torch.randn_like(action)).clamp(-1, 1).numpy()

    def update(self, batch: tuple[Tensor, ...]) -> None:
        observation, action, reward, following, terminated = batch
        flags = self.flags
        with torch.no_grad():
            noise = flags.target_noise * torch.randn_like(action)
            noise = noise.clamp(-flags.target_noise_clip, flags.target_noise_clip)
            pair = torch.cat([following, (self.target_actor(following) + noise).clamp(-1, 1)], -1)
            future = torch.minimum(*(critic(pair) for critic in self.target_critics))
            wanted = reward.view(-1, 1) + flags.gamma * future * (terminated.view(-1, 1) == 0)
        pair = torch.cat([observation, action], -1)
        self.critic_optimizer.zero_grad()
        sum(nn.functional.mse_loss(critic(pair), wanted) for critic in self.critics).backward()
        self.critic_optimizer.step()

        self.updates += 1
        if self.updates % flags.actor_every == 0:
            value = self.critics[0](torch.cat([observation, self.actor(observation)], -1))
            self.actor_optimizer.zero_grad()
            (-value.mean()).backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
            with torch.no_grad():
                for target, weight in zip(self.target_weights, self.weights, strict=True):
                    target.lerp_(weight, flags.tau)


def make_env(name: str) -> gym.Env:
    """MuJoCo observes in float64. The networks take float32, so both buffers are given that."""
    env = gym.make(name)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32)
    return gym.wrappers.TransformObservation(env, np.float32, space)


def main(flags: Flags) -> dict[str, Any]:
    run = Run(f"locomotion-{flags.buffer}", flags, minutes=flags.minutes)
    env = make_env(flags.env)
    if (env.action_space.low != -1).any() or (env.action_space.high != 1).any():
        raise SystemExit(f"{flags.env}'s actions don't go from -1 to 1. Use off_policy.py for it.")
    agent = TD3(env.observation_space.shape[0], env.action_space.shape[0], flags)
    buffer = {"rlstore": RlstoreBuffer, "sb3": Sb3Buffer}[flags.buffer](env, flags)

    spent = run.figures = {"seconds": 0.0, "add_seconds": 0.0, "sample_seconds": 0.0}
    policy = TensorDictModule(agent.actor, ["observation"], ["action"])
    run.watch(partial(make_env, flags.env), policy)
    env.action_space.seed(run.seed)
    observation, _ = env.reset(seed=run.seed)
    began = perf_counter()
    while True:
        learning = run.steps >= flags.random_steps
        action = agent.explore(observation) if learning else env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)

        start = perf_counter()
        buffer.add((observation, action, reward, following, terminated))
        spent["add_seconds"] += perf_counter() - start
        observation = env.reset()[0] if terminated or truncated else following

        if learning:
            start = perf_counter()
            batch = buffer.sample()
            spent["sample_seconds"] += perf_counter() - start
            agent.update(batch)
        spent["seconds"] = perf_counter() - began
        if not run.advance(1):
            break

    env.close()
    torch.save(policy.state_dict(), run.out / "policy.pt")
    return run.finish(updates=agent.updates)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Adam's averages for idle units decay into slow, tiny floats
    main(tyro.cli(Flags, description=__doc__))

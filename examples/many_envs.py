"""TD3 with 3-step returns on 1,024 Pendulums that are stepped as one batch of tensors.

The simulator, the collector, the buffer and the networks are all on --device. The policy is judged
on Gymnasium's own Pendulum.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
import tyro
from common import Run, mlp, total_loss
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from rlstore.losses import SoftUpdate, TD3Loss

MAX_TORQUE, MAX_SPEED, EPISODE_STEPS = 2.0, 8.0, 200


@dataclass
class Flags:
    device: str = "cpu"
    num_envs: int = 1_024
    seed: int = 0
    out: Path | None = None  # by default runs/many_envs-SEED
    steps: int = 2_000_000  # of all environments together, as are the next counts of steps
    stop_at: float | None = -170.0  # end once the curve reaches this return
    evaluate_every: int = 102_400
    episodes: int = 50  # for each point of the curve
    final_episodes: int = 100
    random_steps: int = 32_768  # before the first update
    horizon: int = 4  # steps of each environment in a collected batch
    updates_per_batch: int = 32
    actor_every: int = 2  # updates of the critics for each of the actor
    noise: float = 0.3  # the deviation of the exploring torque
    capacity: int = 500_000
    batch_size: int = 256
    n_step: int = 3
    gamma: float = 0.98
    tau: float = 0.02
    learning_rate: float = 2e-3
    width: int = 64


class Pendulums(gym.Env):
    """Gymnasium's Pendulum-v1 in tensors. No step reads a value, so none waits for the device."""

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device = num_envs, device
        with gym.make("Pendulum-v1") as single:
            self.single_observation_space = single.observation_space
            self.single_action_space = single.action_space
        self.generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.angle, self.speed = self.starts()
        # The first episodes are cut to different lengths, so that a batch has all stages of one.
        self.age = torch.arange(self.num_envs, device=self.device) % EPISODE_STEPS
        return self.observation(), {}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        torque = action[:, 0].clamp(-MAX_TORQUE, MAX_TORQUE)
        from_top = (self.angle + math.pi) % math.tau - math.pi
        reward = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed += 0.05 * (15 * self.angle.sin() + 3 * torque)
        self.speed.clamp_(-MAX_SPEED, MAX_SPEED)
        self.angle += 0.05 * self.speed
        info = {"final_obs": self.observation()}

        self.age = (self.age + 1) % EPISODE_STEPS
        truncated = self.age == 0
        angle, speed = self.starts()
        self.angle = angle.where(truncated, self.angle)
        self.speed = speed.where(truncated, self.speed)
        return self.observation(), reward, torch.zeros_like(truncated), truncated, info

    def starts(self) -> tuple[Tensor, Tensor]:
        draws = torch.empty(2, self.num_envs, device=self.device)
        angle, speed = draws.uniform_(-1, 1, generator=self.generator)
        return math.pi * angle, speed

    def observation(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)


class Actor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(3, width, width, 1)

    def forward(self, observation: Tensor) -> Tensor:
        return MAX_TORQUE * self.layers(observation).tanh()


class Critic(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(4, width, width, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


def main(flags: Flags) -> dict[str, Any]:
    run = Run("many_envs", flags)
    frames = flags.horizon * flags.num_envs
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(flags.capacity, device=flags.device),
        batch_size=flags.batch_size,
        n_step=flags.n_step,
        gamma=flags.gamma,
    )
    env = Pendulums(flags.num_envs, flags.device)

    body = Actor(flags.width)
    actor = TensorDictModule(body, ["observation"], ["action"])
    critic = TensorDictModule(
        Critic(flags.width), ["observation", "action"], ["state_action_value"]
    )
    loss = TD3Loss(
        actor.to(flags.device),
        critic.to(flags.device),
        action_space=env.single_action_space,
        gamma=flags.gamma,
        loss_function="l2",
    )
    targets = SoftUpdate(loss, tau=flags.tau)
    trained = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, flags.learning_rate, fused=True)

    def exploring(step: TensorDict) -> TensorDict:
        action = body(step["observation"])
        noisy = action + flags.noise * torch.randn_like(action)
        return step.set("action", noisy.clamp(-MAX_TORQUE, MAX_TORQUE))

    run.watch("Pendulum-v1", actor)
    updates = 0
    with rlstore.Collector(
        env,
        exploring,
        frames_per_batch=frames,
        init_random_frames=flags.random_steps,
        seed=run.seed,
    ) as collector:
        for steps in collector:  # [horizon, num_envs], on the simulator's device
            buffer.extend(steps)
            if run.steps >= flags.random_steps:
                for _ in range(flags.updates_per_batch):
                    updates += 1
                    optimizer.zero_grad()
                    terms = loss(buffer.sample(), actor=updates % flags.actor_every == 0)
                    total_loss(terms).backward()
                    optimizer.step()
                    targets.step()
            if not run.advance(frames):
                break

    torch.save(actor.cpu().state_dict(), run.out / "policy.pt")
    return run.finish(updates=updates)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

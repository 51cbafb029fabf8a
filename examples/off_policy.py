"""SAC, TD3, DDPG or REDQ on Pendulum. It saves its buffer, which offline.py can learn from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import tyro
from common import Run, mlp, total_loss
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn

import rlstore
from rlstore.losses import DDPGLoss, REDQLoss, SACLoss, SoftUpdate, TanhNormal, TD3Loss

DEFAULTS = {
    "sac": {"updates_per_step": 1, "actor_every": 1},
    "td3": {"updates_per_step": 1, "actor_every": 2},
    "ddpg": {"updates_per_step": 1, "actor_every": 1},
    "redq": {"updates_per_step": 3, "actor_every": 3},  # the paper has 20 and 20
}


@dataclass
class Flags:
    """A flag left at None takes the algorithm's value."""

    algorithm: Literal["sac", "td3", "ddpg", "redq"] = "sac"
    env: str = "Pendulum-v1"  # with vector observations and bounded continuous actions
    seed: int = 0
    out: Path | None = None  # by default runs/ALGORITHM-SEED
    steps: int = 20_000
    stop_at: float | None = -170.0  # end once the curve reaches this return
    evaluate_every: int = 1_000
    episodes: int = 50  # for each point of the curve
    final_episodes: int = 100
    steps_per_batch: int = 50
    random_steps: int = 1_000  # before the first update
    updates_per_step: int | None = None
    actor_every: int | None = None  # updates of the critics for each of the actor
    noise: float = 0.1  # TD3's and DDPG's exploration, in half-widths of the action space
    capacity: int = 1_000_000
    batch_size: int = 128
    gamma: float = 0.98
    tau: float = 0.01
    learning_rate: float = 2e-3
    width: int = 64


class Critic(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layers = mlp(inputs, width, width, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


class Squash(nn.Module):
    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.middle + self.radius * x.tanh()


def main(flags: Flags) -> dict[str, Any]:
    defaults = DEFAULTS[flags.algorithm]
    flags = replace(flags, **{k: v for k, v in defaults.items() if getattr(flags, k) is None})
    run = Run(flags.algorithm, flags)
    with gym.make(flags.env) as env:
        inputs, space = env.observation_space.shape[0], env.action_space
    low, high, outputs = torch.tensor(space.low), torch.tensor(space.high), space.shape[0]
    sizes = inputs, flags.width, flags.width

    # A loss that needs several critics copies this one, with new weights.
    critic = TensorDictModule(
        Critic(inputs + outputs, flags.width), ["observation", "action"], ["state_action_value"]
    )
    shared = {"gamma": flags.gamma, "loss_function": "l2"}
    if flags.algorithm in ("sac", "redq"):
        body = mlp(*sizes, 2 * outputs).append(NormalParamExtractor())
        actor = exploring = ProbabilisticTensorDictSequential(
            TensorDictModule(body, ["observation"], ["loc", "scale"]),
            ProbabilisticTensorDictModule(
                ["loc", "scale"],
                ["action"],
                distribution_class=TanhNormal,
                distribution_kwargs={"low": low, "high": high},
            ),
        )
        kind = SACLoss if flags.algorithm == "sac" else REDQLoss
        loss = kind(actor, critic, action_space=space, alpha_init=0.2, min_alpha=None, **shared)
    else:
        body = mlp(*sizes, outputs).append(Squash(low, high))
        actor = TensorDictModule(body, ["observation"], ["action"])

        def exploring(step: TensorDict) -> TensorDict:
            action = body(step["observation"])
            noise = flags.noise * (high - low) / 2 * torch.randn_like(action)
            return step.set("action", (action + noise).clamp(low, high))

        if flags.algorithm == "td3":
            loss = TD3Loss(actor, critic, action_space=space, **shared)
        else:
            loss = DDPGLoss(actor, critic, delay_actor=True, **shared)
    targets = SoftUpdate(loss, tau=flags.tau)
    trained = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, flags.learning_rate, fused=True)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(min(flags.capacity, flags.steps)),
        batch_size=flags.batch_size,
    )

    run.watch(flags.env, actor)
    updates = 0
    with rlstore.Collector(
        flags.env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        init_random_frames=flags.random_steps,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(steps)
            if run.steps >= flags.random_steps:
                for _ in range(flags.updates_per_step * flags.steps_per_batch):
                    updates += 1
                    optimizer.zero_grad()
                    terms = loss(buffer.sample(), actor=updates % flags.actor_every == 0)
                    total_loss(terms).backward()
                    optimizer.step()
                    targets.step()
            if not run.advance(flags.steps_per_batch):
                break

    buffer.save(run.out / "buffer")
    torch.save(actor.state_dict(), run.out / "policy.pt")
    return run.finish()


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

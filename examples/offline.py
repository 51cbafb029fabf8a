"""CQL or IQL from recorded steps: a buffer that off_policy.py saved, or a local Minari dataset.

The environment only scores the policy. Nothing that happens in it is learned from.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import tyro
from common import Run, mlp, total_loss
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn

import rlstore
from rlstore.losses import CQLLoss, IQLLoss, SoftUpdate, TanhNormal

# IQL's actor copies actions by their advantage, a small difference of two large values, so its
# critics must be accurate. Smaller values and larger batches see to that.
DEFAULTS = {
    "cql": {"batch_size": 128, "reward_scale": 1.0, "tau": 0.01, "learning_rate": 2e-3},
    "iql": {"batch_size": 256, "reward_scale": 0.1, "tau": 0.05, "learning_rate": 5e-3},
}


@dataclass
class Flags:
    """A flag of learning that is left at None takes the algorithm's value."""

    algorithm: Literal["cql", "iql"] = "iql"
    buffer: Path | None = None  # a saved buffer, such as runs/sac-0/buffer
    dataset: str | None = None  # or the id of a local Minari dataset
    env: str = "Pendulum-v1"  # the one that the steps came from
    seed: int = 0
    out: Path | None = None  # by default runs/ALGORITHM-SEED
    steps: int = 5_000  # updates
    stop_at: float | None = None  # end once the curve reaches this return
    evaluate_every: int = 1_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    capacity: int = 1_000_000  # for the dataset's steps
    batch_size: int | None = None
    reward_scale: float | None = None  # rewards are multiplied by it for learning
    gamma: float = 0.98
    tau: float | None = None
    learning_rate: float | None = None
    width: int = 64
    min_q_weight: float = 1.0  # CQL's penalty on actions that the data doesn't have
    num_random: int = 3  # CQL's actions for that penalty, from each of its three sources
    expectile: float = 0.9  # IQL's
    temperature: float = 10.0  # IQL's, an inverse one


class Critic(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layers = mlp(inputs, width, width, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


def recorded_steps(flags: Flags) -> rlstore.ReplayBuffer:
    if (flags.buffer is None) == (flags.dataset is None):
        raise SystemExit("Pass one of --buffer and --dataset. off_policy.py saves a buffer.")
    if flags.buffer is not None:
        return rlstore.load(flags.buffer)
    from rlstore.datasets import from_minari

    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(flags.capacity))
    from_minari(flags.dataset, buffer)
    return buffer


def main(flags: Flags) -> dict[str, Any]:
    defaults = DEFAULTS[flags.algorithm]
    flags = replace(flags, **{k: v for k, v in defaults.items() if getattr(flags, k) is None})
    run = Run(flags.algorithm, flags, unit="update")
    buffer = recorded_steps(flags)
    with gym.make(flags.env) as env:
        inputs, space = env.observation_space.shape[0], env.action_space
    low, high, outputs = torch.tensor(space.low), torch.tensor(space.high), space.shape[0]
    sizes = inputs, flags.width, flags.width

    body = mlp(*sizes, 2 * outputs).append(NormalParamExtractor())
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["action"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": low, "high": high},
        ),
    )
    critic = TensorDictModule(
        Critic(inputs + outputs, flags.width), ["observation", "action"], ["state_action_value"]
    )
    if flags.algorithm == "cql":
        loss = CQLLoss(
            actor,
            critic,
            action_space=space,
            gamma=flags.gamma,
            min_q_weight=flags.min_q_weight,
            num_random=flags.num_random,
            alpha_init=0.2,
            loss_function="l2",
        )
    else:
        loss = IQLLoss(
            actor,
            critic,
            TensorDictModule(mlp(*sizes, 1), ["observation"], ["state_value"]),
            gamma=flags.gamma,
            expectile=flags.expectile,
            temperature=flags.temperature,
            loss_function="l2",
        )
    targets = SoftUpdate(loss, tau=flags.tau)
    trained = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, flags.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)

    run.watch(flags.env, actor)
    while True:
        batch = buffer.sample(flags.batch_size)
        batch["next", "reward"] *= flags.reward_scale
        terms = loss(batch)
        optimizer.zero_grad()
        total_loss(terms.exclude("loss_actor_bc")).backward()  # CQL's stand-in for "loss_actor"
        optimizer.step()
        schedule.step()
        targets.step()
        if not run.advance(1):
            break

    torch.save(actor.state_dict(), run.out / "policy.pt")
    return run.finish(recorded_steps=len(buffer))


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

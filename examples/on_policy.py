"""PPO, A2C or REINFORCE on CartPole, optionally with the environments in worker processes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import tyro
from common import Run, mlp, total_loss
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

import rlstore
from rlstore.losses import A2CLoss, ClipPPOLoss, ReinforceLoss

DEFAULTS = {
    "ppo": {"steps": 100_000, "horizon": 64, "epochs": 10, "minibatches": 4, "lmbda": 0.9},
    "a2c": {"steps": 500_000, "horizon": 16, "epochs": 1, "minibatches": 1, "lmbda": 0.95},
    # With lambda 1 the advantage is the return less a baseline. The critic also stands in for
    # the rest of an episode that the batch cuts off.
    "reinforce": {"steps": 500_000, "horizon": 250, "epochs": 1, "minibatches": 1, "lmbda": 1.0},
}
LEARNING_RATES = {"ppo": 1e-3, "a2c": 2e-3, "reinforce": 1e-2}


@dataclass
class Flags:
    """A flag left at None takes the algorithm's value."""

    algorithm: Literal["ppo", "a2c", "reinforce"] = "ppo"
    env: str = "CartPole-v1"  # with vector observations and discrete actions
    seed: int = 0
    out: Path | None = None  # by default runs/ALGORITHM-SEED
    steps: int | None = None
    stop_at: float | None = 495.0  # end once the curve reaches this return
    evaluate_every: int = 5_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    num_envs: int = 8
    workers: int = 0  # processes to split the environments among
    horizon: int | None = None  # steps of each environment in a batch
    epochs: int | None = None  # passes over a batch
    minibatches: int | None = None  # updates in a pass
    gamma: float = 0.98
    lmbda: float | None = None
    learning_rate: float | None = None
    width: int = 64


def main(flags: Flags) -> dict[str, Any]:
    defaults = DEFAULTS[flags.algorithm] | {"learning_rate": LEARNING_RATES[flags.algorithm]}
    flags = replace(flags, **{k: v for k, v in defaults.items() if getattr(flags, k) is None})
    run = Run(flags.algorithm, flags)
    with gym.make(flags.env) as env:
        sizes = env.observation_space.shape[0], flags.width, flags.width
        actions = int(env.action_space.n)

    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(mlp(*sizes, actions, activation=nn.Tanh), ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )
    critic = TensorDictModule(mlp(*sizes, 1), ["observation"], ["state_value"])
    if flags.algorithm == "ppo":
        loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    elif flags.algorithm == "a2c":
        loss = A2CLoss(actor, critic)
    else:
        loss = ReinforceLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), flags.learning_rate, fused=True)
    advantages = rlstore.GAE(gamma=flags.gamma, lmbda=flags.lmbda, value_network=critic)

    # The buffer holds exactly one batch, so each write replaces all of it.
    frames = flags.horizon * flags.num_envs
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(frames),
        sampler=rlstore.SamplerWithoutReplacement(),
        batch_size=frames // flags.minibatches,
    )

    run.watch(flags.env, actor)
    with rlstore.Collector(
        flags.env,
        actor,
        frames_per_batch=frames,
        num_envs=flags.num_envs,
        workers=flags.workers,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(advantages(steps))
            for _ in range(flags.epochs):
                for batch in buffer:
                    optimizer.zero_grad()
                    total_loss(loss(batch)).backward()
                    nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
                    optimizer.step()
            collector.update_policy_weights_()
            if not run.advance(frames):
                break

    torch.save(actor.state_dict(), run.out / "policy.pt")
    return run.finish()


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

"""MAPPO on MPE's Simple Spread, where three agents must cover three landmarks and not collide.

The agents share one actor, which has only their own observations. The critic also sees the state.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from common import FINAL_SEED, Run, evaluate, mlp, total_loss
from mpe2 import simple_spread_v4
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn

import rlstore
from rlstore.losses import ClipPPOLoss


@dataclass
class Flags:
    seed: int = 0
    out: Path | None = None  # by default runs/mappo-SEED
    steps: int = 48_000  # of the environments, in each of which all three agents act
    stop_at: float | None = None  # end once the curve reaches this return
    evaluate_every: int = 8_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    num_envs: int = 32
    workers: int = 0  # processes to split the environments among
    horizon: int = 25  # steps of each environment in a batch
    epochs: int = 8  # passes over a batch
    minibatches: int = 4  # updates in a pass
    gamma: float = 0.9
    lmbda: float = 0.8
    learning_rate: float = 1.5e-3
    width: int = 64


class Critic(nn.Module):
    """An agent's value, from its own observation and the state of the whole environment."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layers = mlp(inputs, width, width, 1)

    def forward(self, observation: Tensor, state: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, state], -1))


def main(flags: Flags) -> dict[str, Any]:
    run = Run("mappo", flags)
    make = simple_spread_v4.parallel_env
    env = make()
    seen, actions = env.observation_space("agent_0").shape[0], int(env.action_space("agent_0").n)

    network = mlp(seen, flags.width, flags.width, actions)
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(network, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )
    critic = TensorDictModule(
        Critic(seen + env.state_space.shape[0], flags.width),
        ["observation", "state"],
        ["state_value"],
    )
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), flags.learning_rate, fused=True)
    advantages = rlstore.GAE(gamma=flags.gamma, lmbda=flags.lmbda, value_network=critic)

    # The buffer holds exactly one batch, so each write replaces all of it.
    frames = flags.horizon * flags.num_envs
    capacity = frames * env.max_num_agents
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(capacity),
        sampler=rlstore.SamplerWithoutReplacement(),
        batch_size=capacity // flags.minibatches,
    )

    team = {"agent": actor}  # it acts for agent_0, agent_1 and agent_2
    run.watch(make, team)
    with rlstore.Collector(
        make,
        team,
        frames_per_batch=frames,
        num_envs=flags.num_envs,
        workers=flags.workers,
        state=True,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(advantages(rlstore.per_agent(steps)))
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
    random_return = evaluate(make, None, flags.final_episodes, FINAL_SEED)
    print(f"A random team's return is {random_return:.1f}")
    return run.finish(random_return=random_return)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

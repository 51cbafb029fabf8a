"""Ape-X (Horgan et al., 2018) on CartPole: collectors and replay shards in Ray actors.

Each environment explores with an epsilon of its own. The collectors give their steps first
priorities and write them straight to the shards, while this process only samples and learns.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import ray
import torch
import tyro
from common import Run, mlp
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlstore
from rlstore.distributed import RayCollector, RayReplayBuffer, init_local
from rlstore.losses import DQNLoss, HardUpdate


@dataclass
class Flags:
    env: str = "CartPole-v1"  # with vector observations and discrete actions
    seed: int = 0
    out: Path | None = None  # by default runs/apex-SEED
    address: str | None = None  # of a Ray cluster; by default Ray starts on this machine alone
    collectors: int = 2
    shards: int = 2
    steps: int = 150_000
    stop_at: float | None = 495.0  # end once the curve reaches this return
    evaluate_every: int = 2_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    num_envs: int = 4  # in each collector
    steps_per_batch: int = 100
    updates_per_batch: int = 25
    random_steps: int = 1_000  # before the first update
    epsilon: float = 0.4  # environment i of n has epsilon ** (1 + 3 * i / (n - 1))
    capacity: int = 100_000
    batch_size: int = 128
    n_step: int = 5
    gamma: float = 0.99
    learning_rate: float = 1e-3
    target_interval: int = 100  # updates
    width: int = 128


def train(flags: Flags) -> dict[str, Any]:
    run = Run("apex", flags)
    with gym.make(flags.env) as env:
        inputs, actions = env.observation_space.shape[0], env.action_space
    network = mlp(inputs, flags.width, flags.width, int(actions.n))
    epsilons = flags.epsilon ** torch.linspace(1, 4, flags.collectors * flags.num_envs)
    size, n_step, gamma = flags.capacity // flags.shards, flags.n_step, flags.gamma

    def make_shard() -> rlstore.ReplayBuffer:
        return rlstore.ReplayBuffer(
            storage=rlstore.LazyTensorStorage(size),
            sampler=rlstore.PrioritizedSampler(alpha=0.6, beta=0.4),
            n_step=n_step,
            gamma=gamma,
        )

    def greedy(step: TensorDict) -> TensorDict:
        return step.set("action", network(step["observation"]).argmax(-1))

    def exploring(step: TensorDict) -> TensorDict:
        best = greedy(step)["action"]
        explore = torch.rand(best.shape) < epsilons[step["stream"]]
        return step.set("action", torch.where(explore, torch.randint_like(best, actions.n), best))

    def with_priorities(workspace: rlstore.Workspace) -> TensorDict:
        """The one-step errors by the collector's copy of the network."""
        steps = workspace.to_tensordict()
        value = network(steps["observation"]).gather(-1, steps["action"][..., None])
        best = network(steps["next", "observation"]).amax(-1, keepdim=True)
        target = steps["next", "reward"] + gamma * best * ~steps["next", "terminated"]
        return steps.set("td_error", (target - value).abs()[..., 0])

    loss = DQNLoss(
        TensorDictModule(network, ["observation"], ["action_value"]),
        gamma=gamma,
        double_dqn=True,
        action_space=actions,
    )
    targets = HardUpdate(loss, value_network_update_interval=flags.target_interval)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)

    run.watch(flags.env, greedy)
    with (
        RayReplayBuffer(
            make_shard, flags.shards, batch_size=flags.batch_size, prefetch=1
        ) as buffer,
        RayCollector(
            flags.env,
            exploring,
            buffer=buffer,
            num_collectors=flags.collectors,
            frames_per_batch=flags.steps_per_batch,
            num_envs=flags.num_envs,
            init_random_frames=flags.random_steps // flags.collectors,
            seed=run.seed,
            postproc=with_priorities,
        ) as collector,
    ):
        lead = flags.collectors * flags.steps_per_batch
        while True:
            # Each collector may be a batch ahead, which fixes the updates for each step.
            collector.start(run.steps + flags.steps_per_batch + lead)
            collector.wait(run.steps + flags.steps_per_batch)
            buffer.sampler.beta = 0.4 + 0.6 * run.steps / flags.steps
            for _ in range(flags.updates_per_batch if run.steps >= flags.random_steps else 0):
                batch = buffer.sample()
                optimizer.zero_grad()
                loss(batch)["loss"].backward()  # the call also writes batch["td_error"]
                optimizer.step()
                targets.step()
                buffer.update_tensordict_priority(batch)
            collector.update_policy_weights_()
            if not run.advance(flags.steps_per_batch):
                break
        stored = len(buffer)

    torch.save(network.state_dict(), run.out / "policy.pt")
    return run.finish(stored=stored)


def main(flags: Flags) -> dict[str, Any]:
    if ray.is_initialized():
        context = nullcontext()
    else:
        context = init_local() if flags.address is None else ray.init(address=flags.address)
    with context:
        return train(flags)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

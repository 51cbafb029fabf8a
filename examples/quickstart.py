"""DQN on CartPole-v1: a Collector's workspaces go through a prioritized buffer into a learner.

    python examples/quickstart.py [--seed 1] [--plot curve.png]

It trains until the greedy policy is perfect on its validation episodes, saves the learning curve,
and then plays 100 new episodes. The exit status is 1 if their mean return is under the goal.
"""

import argparse
import copy
import sys
from dataclasses import dataclass, fields

import torch
from matplotlib.figure import Figure
from tensordict import TensorDict
from torch import Tensor, nn

import rlstore

ENV, MAX_RETURN = "CartPole-v1", 500
Curve = list[tuple[int, float]]  # frames so far, and a return


@dataclass
class Flags:
    seed: int = 0
    steps: int = 200_000  # at most
    steps_per_batch: int = 256
    updates_per_batch: int = 32
    validate_every: int = 20  # batches
    exploration_steps: int = 10_000
    n_step: int = 8
    gamma: float = 0.99
    learning_rate: float = 3e-3
    final_episodes: int = 100  # a validation has half as many
    goal: float = 475.0
    plot: str = "quickstart.png"


class Policy(nn.Module):
    """Takes the action of highest value or, with probability `epsilon`, a random one."""

    def __init__(self, q: nn.Module, epsilon: float = 0.0) -> None:
        super().__init__()
        self.q, self.epsilon = q, epsilon

    def forward(self, step: TensorDict) -> dict[str, Tensor]:
        best = self.q(step["observation"]).argmax(-1)
        explore = torch.rand(best.shape) < self.epsilon
        return {"action": torch.where(explore, torch.randint_like(best, 2), best)}


def evaluate(q: nn.Module, episodes: int, seed: int) -> float:
    """The mean return of the first episode in each of so many environments."""
    steps = rlstore.rollout(ENV, MAX_RETURN, Policy(q), num_envs=episodes, seed=seed)
    first_end = steps["next", "done"].int().argmax(0, keepdim=True)
    return steps["next", "episode_reward"].gather(0, first_end).mean().item()


def td_error(batch: TensorDict, q: nn.Module, target: nn.Module, gamma: float) -> Tensor:
    """Double DQN's. The buffer has summed the rewards of `steps_to_next_obs` steps."""
    after = batch["next"]
    with torch.no_grad():
        best = q(after["observation"]).argmax(-1, keepdim=True)
        future = target(after["observation"]).gather(-1, best) * ~after["terminated"]
        wanted = after["reward"] + gamma ** batch["steps_to_next_obs"] * future
    return (q(batch["observation"]).gather(-1, batch["action"][:, None]) - wanted).squeeze(-1)


def train(flags: Flags) -> tuple[nn.Module, Curve, Curve]:
    q = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, policy = copy.deepcopy(q), Policy(q, epsilon=1.0)
    optimizer = torch.optim.Adam(q.parameters(), flags.learning_rate, fused=True)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(100_000),
        sampler=rlstore.PrioritizedSampler(alpha=0.6, beta=0.4),
        batch_size=128,
        n_step=flags.n_step,
        gamma=flags.gamma,
    )
    collector = rlstore.Collector(
        ENV,
        policy,
        frames_per_batch=flags.steps_per_batch,
        total_frames=flags.steps,
        num_envs=8,
        seed=flags.seed,
        progress=True,
    )
    explored, validated = [], []
    with collector:
        for number, steps in enumerate(collector, 1):  # a Workspace of [32, 8] steps
            buffer.extend(steps)
            for _ in range(flags.updates_per_batch):
                batch = buffer.sample()
                error = td_error(batch, q, target, flags.gamma)
                loss = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
                optimizer.zero_grad()
                (batch["priority_weight"] * loss).mean().backward()
                optimizer.step()
                buffer.update_priority(batch["index"], error.detach().abs())
            target.load_state_dict(q.state_dict())

            frames = number * flags.steps_per_batch
            policy.epsilon = max(0.05, 1 - frames / flags.exploration_steps)
            finished = steps["next", "episode_reward"][steps["next", "done"]]
            explored += [(frames, value) for value in finished.tolist()]
            if number % flags.validate_every == 0:
                score = evaluate(q, max(flags.final_episodes // 2, 1), seed=10**6)
                validated.append((frames, score))
                if score == MAX_RETURN:
                    break
    return q, explored, validated


def plot(explored: Curve, validated: Curve, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*explored, strict=True), ".", alpha=0.3, label="training episodes")
    axes.plot(*zip(*validated, strict=True), "o-", label="greedy validation")
    axes.set(title=f"DQN on {ENV}", xlabel="frames", ylabel="return")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for flag in fields(Flags):
        name = "--" + flag.name.replace("_", "-")
        parser.add_argument(name, type=flag.type, default=flag.default, help="default: %(default)s")
    flags = Flags(**vars(parser.parse_args()))
    torch.manual_seed(flags.seed)
    torch.set_num_threads(1)  # the network is too small to gain from more

    q, explored, validated = train(flags)
    plot(explored, validated, flags.plot)
    score = evaluate(q, flags.final_episodes, seed=2 * 10**6)
    print(f"The learning curve is in {flags.plot}.")
    print(f"Mean return over {flags.final_episodes} new episodes: {score:.1f}")
    if score < flags.goal:
        sys.exit(f"That misses the goal of {flags.goal:g}.")


if __name__ == "__main__":
    main()

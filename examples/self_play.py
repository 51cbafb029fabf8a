"""Double DQN plays PettingZoo's tic-tac-toe against itself, and is judged against a random player.

A return is the mean result of a game, from -1 for a loss to 1 for a win, over both seats.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from common import FINAL_SEED, Run, mlp
from pettingzoo.classic.tictactoe import tictactoe
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from rlstore.losses import DQNLoss, HardUpdate

PLAYERS = ("player_1", "player_2")


@dataclass
class Flags:
    seed: int = 0
    out: Path | None = None  # by default runs/self_play-SEED
    steps: int = 80_000  # moves, by both players together
    stop_at: float | None = None  # end once the curve reaches this return
    evaluate_every: int = 10_000
    episodes: int = 100  # games in each seat, for each point of the curve
    final_episodes: int = 1000
    num_envs: int = 32
    steps_per_batch: int = 256
    updates_per_batch: int = 16
    batch_size: int = 128
    capacity: int = 50_000
    epsilon: float = 0.3
    gamma: float = 0.95
    target_interval: int = 200
    learning_rate: float = 1e-3
    width: int = 128


class Values(nn.Module):
    """The value of each move for the player whose turn it is, who sees its own marks first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(18, width, width, 9)

    def forward(self, board: Tensor) -> Tensor:
        return self.layers(board.flatten(-3).float())


def results(policy: Any, seat: int, games: int, seed: int) -> Tensor:
    """How `policy` fares in one seat against a random player: 1, 0 or -1 for each game."""
    players = dict.fromkeys(PLAYERS) | {PLAYERS[seat]: policy}
    found: list[float] = []
    with rlstore.Collector(
        tictactoe.env, players, frames_per_batch=10 * min(games, 100), num_envs=10, seed=seed
    ) as collector:
        while len(found) < games:
            ours = rlstore.per_agent(next(collector), PLAYERS[seat])["next"]
            found += ours["reward"][ours["done"]].tolist()
    return torch.tensor(found[:games])


def main(flags: Flags) -> dict[str, Any]:
    run = Run("self_play", flags)
    network = Values(flags.width)

    def best_legal(step: TensorDict, scores: Tensor) -> TensorDict:
        illegal = step["observation", "action_mask"] == 0
        return step.set("action", scores.masked_fill(illegal, -torch.inf).argmax(-1))

    def greedy(step: TensorDict) -> TensorDict:
        return best_legal(step, network(step["observation", "observation"]))

    def exploring(step: TensorDict) -> TensorDict:
        values = network(step["observation", "observation"])
        explore = torch.rand(len(values), 1) < flags.epsilon
        return best_legal(step, torch.where(explore, torch.rand_like(values), values))

    def both_seats(games: int, seed: int) -> Tensor:
        return torch.stack([results(greedy, seat, games, seed) for seat in (0, 1)])

    # The loss bootstraps only from the moves that the next "action_mask" allows.
    loss = DQNLoss(
        TensorDictModule(network, [("observation", "observation")], ["action_value"]),
        gamma=flags.gamma,
        double_dqn=True,
        action_space="categorical",
    )
    targets = HardUpdate(loss, value_network_update_interval=flags.target_interval)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(flags.capacity), batch_size=flags.batch_size
    )

    run.judge_by(lambda games, seed: both_seats(games, seed).mean().item())
    with rlstore.Collector(
        tictactoe.env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        num_envs=flags.num_envs,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(rlstore.per_agent(steps))
            for _ in range(flags.updates_per_batch):
                optimizer.zero_grad()
                loss(buffer.sample())["loss"].backward()
                optimizer.step()
                targets.step()
            if not run.advance(flags.steps_per_batch):
                break

    torch.save(network.state_dict(), run.out / "policy.pt")
    first, second = (both_seats(flags.final_episodes, FINAL_SEED) < 0).float().mean(1).tolist()
    print(f"It loses {first:.1%} of games as the first player, and {second:.1%} as the second")
    return run.finish(lost_first=first, lost_second=second)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

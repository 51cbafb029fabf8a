"""A graph network learns minimum vertex cover by DQN, on graphs of 10 to 100 nodes.

Each step puts one node in the cover and removes its edges, so the graph and the set of actions
shrink until nothing is left. Nothing is padded: not in the buffer, the network or the loss.
The task follows Dai et al. (2017), "Learning combinatorial optimization algorithms over graphs".
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from common import FINAL_SEED, Run, evaluate, mlp
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from rlstore.losses import DQNLoss, SoftUpdate
from rlstore.ragged import RaggedCategorical, batch_graphs, map_values

NODES, EDGES = ("observation", "nodes"), ("observation", "edge_index")


@dataclass
class Flags:
    seed: int = 0
    out: Path | None = None  # by default runs/vertex_cover-SEED
    steps: int = 12_000
    stop_at: float | None = None  # end once the curve reaches this return: minus a cover's size
    evaluate_every: int = 2_000
    episodes: int = 20  # graphs for each point of the curve
    final_episodes: int = 200
    min_nodes: int = 10
    max_nodes: int = 100
    num_envs: int = 16
    steps_per_batch: int = 80
    updates_per_batch: int = 10
    temperature: float = 0.1  # of the softmax over action values that explores
    capacity: int = 10_000
    batch_size: int = 32
    n_step: int = 3
    tau: float = 0.05
    learning_rate: float = 2e-3
    width: int = 32
    rounds: int = 2  # of message passing


class VertexCover(gym.Env):
    """Shows the edges that aren't covered yet, and their nodes. A node's feature is its degree."""

    def __init__(self, min_nodes: int, max_nodes: int) -> None:
        self.sizes = min_nodes, max_nodes + 1
        self.observation_space = Graph(Box(0, max_nodes, (1,)), edge_space=None)
        self.action_space = Discrete(max_nodes)  # an index among the nodes shown

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        """A new graph, in which each node has picked two other nodes to link to."""
        super().reset(seed=seed)
        count = self.np_random.integers(*self.sizes)
        starts = np.arange(count).repeat(2)
        ends = (starts + self.np_random.integers(1, count, len(starts))) % count
        return self._keep(np.unique(np.sort(np.stack([starts, ends], 1)), axis=0)), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        graph = self._keep(self.links[(self.links != action).all(1)])
        return graph, -1.0, len(self.links) == 0, False, {}

    def _keep(self, links: np.ndarray) -> GraphInstance:
        _, renumbered, degrees = np.unique(links, return_inverse=True, return_counts=True)
        self.links = renumbered.reshape(-1, 2)
        return GraphInstance(degrees[:, None].astype(np.float32), None, self.links)


class GraphQ(nn.Module):
    """Q(graph, node) = the node's advantage − the sum of a cost for each node of the graph."""

    def __init__(self, width: int, rounds: int) -> None:
        super().__init__()
        self.embed, self.head = mlp(2, width, width), mlp(width, width, 2)
        self.rounds = nn.ModuleList(mlp(2 * width, width, width) for _ in range(rounds))

    def forward(self, nodes: Tensor, edge_index: Tensor) -> Tensor:
        degree, links, graph = batch_graphs(nodes, edge_index)
        senders, receivers = links.flatten(), links.flip(0).flatten()  # both ways along each edge
        x = self.embed(torch.cat([degree / 4, 1 / degree], -1))
        for update in self.rounds:
            received = torch.zeros_like(x).index_add(0, receivers, x.index_select(0, senders))
            x = x + update(torch.cat([x, received / 4], -1))
        advantage, cost = self.head(x).unbind(-1)
        costs = cost.new_zeros(len(nodes)).index_add(0, graph, cost.sigmoid())
        return map_values(lambda _: advantage - costs[graph], nodes)  # a row for each graph


def highest_degree(step: TensorDict) -> TensorDict:
    """The greedy heuristic."""
    return step.set("action", RaggedCategorical(step[NODES]).mode)


def any_node(step: TensorDict) -> TensorDict:
    return step.set("action", RaggedCategorical(torch.zeros_like(step[NODES])).sample())


def padded_bytes(buffer: rlstore.ReplayBuffer) -> int:
    """What the stored steps would take, were each entry padded to its largest and had no mask."""
    stored = buffer[torch.arange(len(buffer))]
    largest = (max(row.nbytes for row in entry.unbind()) for entry in stored.values(True, True))
    return len(buffer) * sum(largest)


def main(flags: Flags) -> dict[str, Any]:
    run = Run("vertex_cover", flags)
    env = partial(VertexCover, flags.min_nodes, flags.max_nodes)
    network = GraphQ(flags.width, flags.rounds)

    def best(step: TensorDict) -> TensorDict:
        return step.set("action", RaggedCategorical(network(step[NODES], step[EDGES])).mode)

    def exploring(step: TensorDict) -> TensorDict:
        logits = network(step[NODES], step[EDGES]) / flags.temperature
        return step.set("action", RaggedCategorical(logits).sample())

    value = TensorDictModule(network, [NODES, EDGES], ["action_value"])
    loss = DQNLoss(value, gamma=1.0, double_dqn=True, loss_function="smooth_l1")
    targets = SoftUpdate(loss, tau=flags.tau)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)
    updates = flags.updates_per_batch * -(-flags.steps // flags.steps_per_batch)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(min(flags.capacity, flags.steps)),
        batch_size=flags.batch_size,
        n_step=flags.n_step,
        gamma=1.0,
    )

    run.watch(env, best)
    with rlstore.Collector(
        env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        num_envs=flags.num_envs,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(steps)
            for _ in range(flags.updates_per_batch):
                optimizer.zero_grad()
                loss(buffer.sample())["loss"].backward()
                optimizer.step()
                schedule.step()
                targets.step()
            if not run.advance(flags.steps_per_batch):
                break

    torch.save(network.state_dict(), run.out / "policy.pt")
    result = run.finish(
        greedy_return=evaluate(env, highest_degree, flags.final_episodes, FINAL_SEED),
        random_return=evaluate(env, any_node, flags.final_episodes, FINAL_SEED),
        buffer_bytes=buffer.nbytes,
        padded_bytes=padded_bytes(buffer),
    )
    print(
        f"Mean cover of {flags.final_episodes} unseen graphs: {-result['return']:.2f} nodes; "
        f"greedy {-result['greedy_return']:.2f}; random {-result['random_return']:.2f}\n"
        f"The buffer holds {len(buffer):,} steps in {result['buffer_bytes'] / 1e6:.1f} MB, slack "
        f"included. Padded, they would take {result['padded_bytes'] / 1e6:.1f} MB."
    )
    return result


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))

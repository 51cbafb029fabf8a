"""Graphs of many sizes, through a Workspace and a memmap buffer, into a small graph network.

The network learns to predict a graph's mean degree. Nothing is padded on the way.

python examples/variable_sizes.py
"""

import argparse

import torch
from tensordict import TensorDict
from torch import Tensor, nn

import rlstore
from rlstore.ragged import batch_graphs, lengths, map_values, segment_mean

FEATURES, WIDTH, SOURCES = 8, 32, 16


def random_graphs() -> dict[str, list[Tensor]]:
    """Node features `[n, 8]` and edges `[2, E]`. Most graphs are small, and a few are large."""
    sizes = (5 * 40 ** (torch.rand(SOURCES) ** 2)).int().tolist()
    edges = [torch.randint(n, (2, int(n * 4 * torch.rand(())))) for n in sizes]
    return {"nodes": [torch.randn(n, FEATURES) for n in sizes], "edge_index": edges}


class GraphNetwork(nn.Module):
    """One round of messages along the edges, then a mean over each graph's nodes."""

    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU())
        self.readout = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, graphs: TensorDict) -> Tensor:
        x, (source, target), _ = batch_graphs(graphs["nodes"], graphs["edge_index"])
        received = x.new_zeros(len(x), WIDTH).index_add(0, target, self.message(x)[source])
        return self.readout(segment_mean(map_values(lambda _: received, graphs["nodes"])))


def main(argv: list[str] | None = None) -> float:
    """Train, and return the share of the variance that is left unexplained on unseen graphs."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100, help="time steps of 16 graphs each")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args(argv)
    torch.manual_seed(flags.seed)

    ws = rlstore.Workspace(ragged={"nodes": 0, "edge_index": 1})
    for t in range(flags.steps + 1):
        ws[t] = random_graphs()
    ws["degree"] = (lengths(ws["edge_index"]) / lengths(ws["nodes"])).unsqueeze(-1)
    print(ws)

    storage = rlstore.LazyMemmapStorage(flags.steps * SOURCES)
    with rlstore.ReplayBuffer(storage=storage, batch_size=64) as rb:
        rb.extend(ws[:-1])
        padded = sum(ws[key].padded()[0].nbytes for key in ("nodes", "edge_index"))
        print(f"The buffer holds {rb.nbytes:,} bytes. Padded, the graphs would take {padded:,}.")

        network = GraphNetwork()
        optimizer = torch.optim.Adam(network.parameters(), 3e-3)
        for _ in range(flags.updates):
            batch = rb.sample()
            optimizer.zero_grad()
            nn.functional.mse_loss(network(batch), batch["degree"]).backward()
            optimizer.step()

    degree = ws[-1]["degree"]
    unexplained = (nn.functional.mse_loss(network(ws[-1]), degree) / degree.var()).item()
    print(f"On unseen graphs, the network explains {1 - unexplained:.1%} of the variance.")
    return unexplained


if __name__ == "__main__":
    main()

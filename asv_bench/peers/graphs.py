"""Graphs of many sizes, sampled as jagged tensors."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import Operation, graphs
from asv_bench.workloads.buffers import BATCH


def stored(device: str = "cpu") -> list[dict[str, torch.Tensor]]:
    """Every graph in memory of its own, with edges as [3n, 2]: peers vary only dimension 0."""
    return [
        {"nodes": graph["nodes"].clone(), "edge_index": graph["edge_index"].T.contiguous()}
        for graph in graphs.items(device=device) * (graphs.SIZE // graphs.CHUNK)
    ]


def torchrl_sample(device: str = "cpu") -> Operation:
    data = _torchrl.data()
    buffer = data.ReplayBuffer(storage=data.LazyStackStorage(graphs.SIZE), batch_size=BATCH)
    buffer.extend([TensorDict(graph, []) for graph in stored(device)])
    return lambda: buffer.sample().densify(layout=torch.jagged)


def bare_sample() -> Operation:
    """The values of both entries, gathered from packed pools; no jagged tensor is built."""
    items, rng, pools = stored(), np.random.default_rng(0), []
    for key in graphs.RAGGED:
        lengths = np.array([len(graph[key]) for graph in items])
        values = torch.cat([graph[key] for graph in items]).numpy()
        pools.append((values, lengths.cumsum() - lengths, lengths))

    def run() -> list[torch.Tensor]:
        index, batch = rng.integers(graphs.SIZE, size=BATCH), []
        for values, starts, lengths in pools:
            counts = lengths.take(index)
            ends = counts.cumsum()
            rows = (starts.take(index) - ends + counts).repeat(counts) + np.arange(ends[-1])
            batch.append(torch.from_numpy(values.take(rows, 0)))
        return batch

    return run


def rows(device: str) -> Iterator[Row]:
    contenders = {"rlstore": graphs.sample, "TorchRL": torchrl_sample, "bare": bare_sample}
    yield Race("sample as jagged tensors", contenders, [Faster(10, "TorchRL")])

"""Ragged batches on their way into networks: layers, attention, PyG and a DataLoader."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import rlstore
from asv_bench.workloads import Operation, buffers, graphs, segments
from rlstore import ragged

WIDTH, SETS, HEADS, HEAD = 64, 512, 4, 16
SIZES = ["1 to 32", "one of 512"]


def with_backward(call: Callable[[], Tensor], leaves: list[Tensor]) -> Operation:
    seed = torch.randn_like(call())
    return lambda: torch.autograd.grad(call(), leaves, seed)


def mlp(device: str = "cpu", flat: bool = False) -> Operation:
    """Three layers of 64 units on the nodes of 256 graphs, and the backward pass."""
    values, counts = segments.inputs("sum", "forward", device, segments.ROWS, False)
    layers = nn.Linear(values.shape[1], WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).to(device)
    x = segments.in_form("Ragged", values, counts)
    call = (lambda: network(values)) if flat else (lambda: network(x).values())
    return with_backward(call, list(network.parameters()))


def sets(sizes: str, device: str) -> tuple[list[Tensor], Tensor]:
    """Flat queries, keys and values, and the size of each set."""
    counts = torch.randint(1, 33, (SETS,), generator=torch.Generator().manual_seed(0))
    if sizes == "one of 512":
        counts[0] = 512
    shape = int(counts.sum()), HEADS, HEAD
    return [torch.randn(shape, device=device).requires_grad_() for _ in "qkv"], counts.to(device)


def attention(sizes: str, device: str = "cpu") -> Operation:
    """Attention of 4 heads of 16 within each of 512 sets, and the backward pass."""
    leaves, counts = sets(sizes, device)
    q, k, v = (segments.in_form("Ragged", leaf, counts) for leaf in leaves)
    return with_backward(lambda: ragged.segment_attention(q, k, v).values(), leaves)


def stored(items: Any) -> Any:
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(graphs.CHUNK))
    buffer.extend(items)
    return buffer


def pyg() -> Any:
    if not importlib.util.find_spec("torch_geometric"):
        raise NotImplementedError("torch_geometric isn't installed")
    return importlib.import_module("torch_geometric")


def geometric() -> list[Any]:
    data = pyg().data.Data
    return [data(item["nodes"], item["edge_index"]) for item in graphs.items()]


def to_pyg() -> Operation:
    """Sample 256 graphs as a `Batch` of PyTorch Geometric."""
    buffer = stored(geometric())
    return lambda: ragged.to_pyg(buffer.sample(buffers.BATCH))


def from_pyg() -> Operation:
    """Write a `Batch` of 256 graphs."""
    items = geometric()
    buffer, batch = stored(items), pyg().data.Batch.from_data_list(items[: buffers.BATCH])
    return lambda: buffer.extend(batch)


def loader() -> Operation:
    """A shuffled pass of a `DataLoader` over 2,000 graphs, in batches of 256."""
    batches = DataLoader(stored(graphs.items()), batch_size=buffers.BATCH, shuffle=True)
    return lambda: list(batches)

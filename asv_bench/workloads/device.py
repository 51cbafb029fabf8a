"""Getting batches to a learner's device, and the memory that a buffer takes there."""

import resource
import sys

import torch

import rlstore
from asv_bench.workloads import Operation, buffers, control, graphs, pixels

ROUTES = {
    "direct": {},
    "pinned": {"pin_memory": True},
    "prefetched": {"pin_memory": True, "prefetch": 2},
}
BUFFERS = {
    "control": lambda device: control.full("prioritized", device),
    "graphs": lambda device: graphs.full("tensor", device),
}


def feed(route: str, device: str) -> Operation:
    """Sample images from a CPU storage onto `device`, and put them through a layer there."""
    options = dict(ROUTES[route])
    if device == "cpu" and options.pop("pin_memory", False) and not options:
        raise NotImplementedError("only a card has use for pinned memory")
    size = pixels.SIZES["tensor"]
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(size), batch_size=buffers.BATCH, device=device, **options
    )
    buffer.extend(pixels.items(size))
    weights = torch.randn(3 * 32 * 32, 16, device=device)
    return lambda: buffer.sample()["b", "c"].flatten(1).float() @ weights


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_growth(data: str, device: str) -> int:
    """By how much this process's peak on `device` rises when it fills a buffer and samples."""
    before = peak_bytes(device)
    BUFFERS[data](device).sample()
    return peak_bytes(device) - before

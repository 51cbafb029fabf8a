"""The workloads at a multiple of their size: that of the buffer, and that of the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers, control, graphs, peaks, pixels

SKEWED = "graphs with one 10,000 times the others"
DATA = {"pixels": 10_000, "control": control.SIZE, "graphs": graphs.SIZE, SKEWED: graphs.SIZE}
HUGE = 325_000  # nodes


def chunk(data: str) -> TensorDict:
    if data == "pixels":
        return pixels.items(2_500)
    if data == "control":
        return control.steps()
    columns = {key: [graph[key] for graph in graphs.items()] for key in graphs.RAGGED}
    ragged = {k: rlstore.Ragged.from_list(columns[k], dims=d) for k, d in graphs.RAGGED.items()}
    return TensorDict(ragged, [graphs.CHUNK])


def huge() -> dict[str, np.ndarray]:
    return {
        "nodes": np.ones((HUGE, 16), np.float32),
        "edge_index": np.ones((2, 3 * HUGE), np.int64),
    }


def payload(data: str, times: int) -> int:
    if data in ("pixels", "control"):
        return chunk(data).bytes() * (times * DATA[data] // len(chunk(data)))
    usual = sum(leaf.nbytes for graph in graphs.items() for leaf in graph.values())
    extra = sum(leaf.nbytes for leaf in huge().values()) * (data == SKEWED and times > 1)
    return usual * (times * DATA[data] // graphs.CHUNK) + extra


def filler(data: str, times: int, sampler: str = "random") -> Callable[[], Any]:
    """Only the larger form of the skewed data has the huge graph, which is its last item."""
    size, items = times * DATA[data], chunk(data)
    last = huge() if data == SKEWED and times > 1 else None

    def fill() -> Any:
        buffer = rlstore.ReplayBuffer(
            storage=rlstore.LazyTensorStorage(size),
            sampler=buffers.sampler(rlstore, sampler, size, control.ALPHA, control.BETA),
            batch_size=times * buffers.BATCH,
        )
        for _ in range(size // len(items)):
            buffer.extend(items)
        if last:
            buffer.add(last)
        return buffer

    return fill


def sample(data: str, sampler: str, times: int) -> Operation:
    return filler(data, times, sampler)().sample


def read_skewed(times: int) -> Operation:
    """A batch whose first graph is the huge one, in the larger form."""
    buffer = filler(SKEWED, times)()
    slots = torch.randint(len(buffer), (times * buffers.BATCH,)).index_fill(0, torch.tensor(0), 0)
    return lambda: buffer[slots]


def gae(times: int) -> Operation:
    values, done = torch.randn(3, 300 * times, 500, 1), torch.rand(300 * times, 500, 1) < 0.1
    estimate = rlstore.returns.generalized_advantage_estimate
    return partial(estimate, 0.99, 0.95, *values, done, time_dim=-2)


JOBS: dict[str, Callable[[int], Operation]] = {
    "sample pixels, an item": partial(sample, "pixels", "random"),
    "sample control, an item": partial(sample, "control", "random"),
    "prioritized sample of control, an item": partial(sample, "control", "prioritized"),
    "sample graphs, an item": partial(sample, "graphs", "random"),
    f"read {SKEWED}, 1,000 nodes": read_skewed,
    "fill with graphs, an item": partial(filler, "graphs"),
    "GAE, a row": gae,
}


def work(job: str, times: int) -> int:
    """The number of the units that the job's name ends in."""
    if job.startswith("read"):
        return round((times * buffers.BATCH * 32.5 + HUGE * (times > 1)) / 1000)
    return times * {"fill": graphs.SIZE, "GAE,": 300}.get(job.split()[0], buffers.BATCH)


def bytes_per_byte(data: str, times: int) -> float:
    """The peak of resident memory while a buffer is filled, over its payload."""
    filler(data, 1)()  # loads the compiled loops
    return peaks.resident(filler(data, times))[1] / payload(data, times)

"""Control steps in episodes of 1,000, drawn as slices, whole episodes and n-step transitions."""

from functools import cache
from itertools import cycle
from typing import Any

import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers, control

EPISODE, WRITE, SLICES, LENGTH = 1_000, 8, 32, 32
DRAWS = ["slices", "prioritized slices", "episodes", "n-step"]


@cache
def steps(device: str = "cpu", episode: int = EPISODE) -> TensorDict:
    """One stream that ends with an episode, so that it can be written over and over."""
    data = control.steps(device).clone()
    data["next", "observation"] = data["observation"].roll(-1, 0)
    done = torch.arange(1, len(data) + 1, device=device) % episode == 0
    done[-1] = True
    return data.set(("next", "done"), done[:, None])


def filled(buffer: Any, size: int, data: TensorDict) -> Any:
    for _ in range(size // len(data)):
        buffer.extend(data)
    return buffer


def write_then_sample(buffer: Any, data: TensorDict) -> Operation:
    writes = cycle(data[: 2 * EPISODE].split(WRITE))

    def run() -> object:
        buffer.extend(next(writes))
        return buffer.sample()

    return run


def empty(draw: str, size: int, device: str) -> Any:
    if draw == "n-step":
        options = {"n_step": 3, "gamma": 0.99, "batch_size": buffers.BATCH}
    elif draw == "episodes":
        options = {"sampler": rlstore.EpisodeSampler(), "batch_size": 1}
    else:
        sampler = rlstore.SliceSampler if draw == "slices" else rlstore.PrioritizedSliceSampler
        options = {"sampler": sampler(slice_len=LENGTH), "batch_size": SLICES}
    return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(size, device=device), **options)


def write_and_sample(draw: str, device: str = "cpu", size: int = control.SIZE) -> Operation:
    """Write 8 steps into a full ring, then draw a batch."""
    data = steps(device)
    return write_then_sample(filled(empty(draw, size, device), size, data), data)


def rare_windows() -> Operation:
    """The same, where only one episode in every 50,000 steps is long enough for a slice."""
    data = steps(episode=10).clone()
    data["next", "done"][-LENGTH:-1] = False
    return write_then_sample(filled(empty("slices", control.SIZE, "cpu"), control.SIZE, data), data)


def first_sample(length: int) -> Operation:
    """What the first sample of slices does after a million steps: it finds every window."""
    sampler = rlstore.SliceSampler(slice_len=length)
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(control.SIZE), sampler=sampler)
    filled(buffer, control.SIZE, steps(episode=10 * EPISODE))

    def run() -> object:
        buffer._core.forget()
        return buffer.sample(1)

    return run

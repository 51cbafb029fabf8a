"""Atari steps whose frames are stored with `compress=`: real ones from Pong, or random bytes."""

from functools import cache
from itertools import cycle
from typing import Any

import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, frames

SOURCES = ["Pong", "noise"]
LAYOUTS = ["plain", "frame_stack"]


@cache
def episode(source: str) -> TensorDict:
    """1,000 steps that end with one that is done, so that they can be written over and over."""
    if source == "noise":
        return frames.episode()
    buffer = frames.empty("plain", size=frames.EPISODE)
    buffer.extend(list(frames.pong(frames.EPISODE)))
    steps = buffer[:]
    steps["next", "done"][-1] = True
    return steps


def empty(layout: str, compress: bool, size: int) -> Any:
    options = {**frames.LAYOUTS[layout], **({"compress": ["observation"]} if compress else {})}
    return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(size, **options))


def full(source: str, layout: str, compress: bool, size: int = frames.SIZE) -> Any:
    buffer = empty(layout, compress, size)
    for _ in range(size // frames.EPISODE + 1):
        buffer.extend(episode(source))
    return buffer


def sample(source: str, layout: str, compress: bool = True) -> Operation:
    buffer = full(source, layout, compress)
    # Until malloc has freed so large a block, it may unmap each batch, which slows a plain sample.
    torch.empty(30 << 20, dtype=torch.uint8)
    return lambda: buffer.sample(256)


def extend(source: str, layout: str, compress: bool = True) -> Operation:
    """Write 8 steps into a full ring."""
    buffer = full(source, layout, compress, 2 * frames.EPISODE)
    writes = cycle(episode(source).split(8))
    return lambda: buffer.extend(next(writes))


def stacked_last() -> Operation:
    """Sample 256 uncompressed steps whose frames are stacked as `[84, 84, 4]`."""
    steps, declared = frames.episode().clone(), {"observation": (frames.DEPTH, -1)}
    for key in ("observation", ("next", "observation")):
        steps[key] = torch.movedim(steps[key], 1, -1).contiguous()
    storage = rlstore.LazyTensorStorage(frames.SIZE, frame_stack=declared)
    buffer = rlstore.ReplayBuffer(storage=storage)
    for _ in range(frames.SIZE // frames.EPISODE):
        buffer.extend(steps)
    return lambda: buffer.sample(256)


def pong_bytes(size: int = 4_000) -> float:
    """The most bytes a step that the buffer holds, from when it is full until a lap later."""
    buffer, most = empty("frame_stack", True, size), 0
    for step in frames.pong(2 * size):
        buffer.add(step)
        if len(buffer) == size:
            most = max(most, buffer.nbytes)
    return most / size


def noise_ratio(layout: str) -> float:
    """The bytes that frames which don't compress take with `compress=`, over those without."""
    return full("noise", layout, True).nbytes / full("noise", layout, False).nbytes

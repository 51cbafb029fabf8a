"""Atari steps: a stack of four 84 × 84 frames and the next stack, 56,448 bytes if kept whole."""

from collections.abc import Iterator
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation

SIZE, EPISODE, DEPTH = 10_000, 1_000, 4
LAYOUTS = {
    "plain": {},
    "dedupe": {"dedupe": ["observation"]},
    "frame_stack": {"dedupe": ["observation"], "frame_stack": {"observation": DEPTH}},
}


@cache
def episode(device: str = "cpu") -> TensorDict:
    """Random frames, stacked as an environment would."""
    frames = np.random.default_rng(0).integers(0, 256, (EPISODE + DEPTH, 84, 84), np.uint8)
    stacks = torch.from_numpy(frames)[torch.arange(EPISODE + 1)[:, None] + torch.arange(DEPTH)]
    following = {
        "observation": stacks[1:],
        "reward": torch.zeros(EPISODE, 1),
        "done": torch.arange(1, EPISODE + 1)[:, None] == EPISODE,
    }
    action = torch.zeros(EPISODE, dtype=torch.int64)
    data = {"observation": stacks[:-1], "action": action, "next": following}
    return TensorDict(data, [EPISODE]).to(device)


def empty(layout: str, device: str = "cpu", size: int = SIZE) -> Any:
    storage = rlstore.LazyTensorStorage(size, device=device, **LAYOUTS[layout])
    return rlstore.ReplayBuffer(storage=storage)


def full(layout: str, device: str = "cpu", size: int = SIZE) -> Any:
    buffer = empty(layout, device, size)
    for _ in range(size // EPISODE + 1):
        buffer.extend(episode(device))
    return buffer


def sample(layout: str, device: str = "cpu", batch: int = 32) -> Operation:
    buffer = full(layout, device)
    return lambda: buffer.sample(batch)


def extend(layout: str, device: str = "cpu") -> Operation:
    """Write 8 steps into a full ring."""
    buffer, writes = full(layout, device, 2 * EPISODE), cycle(episode(device).split(8))
    return lambda: buffer.extend(next(writes))


def pong(count: int) -> Iterator[dict[str, Any]]:
    """Steps of random play, with the usual preprocessing."""
    import ale_py
    import gymnasium as gym

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    screens = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    with gym.wrappers.FrameStackObservation(screens, DEPTH) as env:
        env.action_space.seed(0)
        observation, _ = env.reset(seed=0)
        for _ in range(count):
            action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            flags = {"terminated": terminated, "truncated": truncated}
            done = terminated or truncated
            following = {"observation": after, "reward": reward, "done": done, **flags}
            yield {"observation": observation, "action": action, "next": following}
            observation = env.reset()[0] if done else after


def pong_bytes(size: int = 4_000) -> float:
    """The most bytes a step that the buffer holds, from when it is full until a lap later."""
    buffer, most = empty("frame_stack", size=size), 0
    for step in pong(2 * size):
        buffer.add(step)
        if len(buffer) == size:
            most = max(most, buffer.nbytes)
    return most / size

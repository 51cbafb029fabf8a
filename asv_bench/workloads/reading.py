"""Steps of a robot: with goals for hindsight, and with a camera for chunks of actions."""

from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers, control, episodes

GOAL_STEPS, GOAL_EPISODE = 1_000_000, 50
GOAL_SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
ACTIONS = 4
CAMERA_STEPS, CAMERA_EPISODE, CHUNK = 5_000, 250, 50
STRATEGIES = ["future", "final", "episode"]


def _steps(observed: TensorDict, actions: int, episode: int) -> TensorDict:
    """One stream of whole episodes, which can be written over and over."""
    count = len(observed)
    done = (torch.arange(1, count + 1) % episode == 0)[:, None]
    after = observed.apply(lambda values: values.roll(-1, 0))
    following = {"observation": after, "reward": -torch.ones(count, 1), "done": done}
    data = {"observation": observed, "action": torch.randn(count, actions), "next": following}
    return TensorDict(data, [count])


@cache
def goal_steps(episode: int = GOAL_EPISODE) -> TensorDict:
    observed = {name: torch.rand(50_000, size) / 10 for name, size in GOAL_SIZES.items()}
    return _steps(TensorDict(observed, [50_000]), ACTIONS, episode)


def compute_reward(achieved: np.ndarray, goal: np.ndarray, info: object) -> np.ndarray:
    """A sparse reward, in the form that a goal environment has it."""
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def hindsight(
    strategy: str | None, device: str = "cpu", size: int = GOAL_STEPS, episode: int = GOAL_EPISODE
) -> Operation:
    """Sample 256 steps, four in five with a new goal. With no strategy, they keep their own."""

    def reward(achieved: torch.Tensor, goal: torch.Tensor) -> np.ndarray:
        return compute_reward(achieved.cpu().numpy(), goal.cpu().numpy(), None)

    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(size, device=device),
        batch_size=buffers.BATCH,
        hindsight=rlstore.Hindsight(reward, strategy) if strategy else None,
    )
    return episodes.filled(buffer, size, goal_steps(episode).to(device)).sample


@cache
def camera_steps() -> TensorDict:
    count = 4 * CAMERA_EPISODE
    image = torch.randint(256, (count, 3, 96, 96), dtype=torch.uint8)
    observed = TensorDict(image=image, state=torch.randn(count, 7), batch_size=[count])
    return _steps(observed, 7, CAMERA_EPISODE).exclude(("next", "observation", "image"))


def chunks(read: str, device: str = "cpu", batch: int = buffers.BATCH) -> Operation:
    """Sample steps with a 96 × 96 image: with 50 actions each, as slices of 50, or plain."""
    options: dict[str, Any] = {
        "time_offsets": {"time_offsets": {"action": range(CHUNK)}},
        "slices": {"sampler": rlstore.SliceSampler(slice_len=CHUNK)},
        "plain": {},
    }[read]
    storage = rlstore.LazyTensorStorage(CAMERA_STEPS, device=device)
    buffer = rlstore.ReplayBuffer(storage=storage, batch_size=batch, **options)
    return episodes.filled(buffer, CAMERA_STEPS, camera_steps().to(device)).sample


def two_buffers(device: str = "cpu") -> dict[str, Any]:
    """Two buffers of 100,000 control steps."""
    made = {}
    for name in ("online", "offline"):
        buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(100_000, device=device))
        made[name] = episodes.filled(buffer, 100_000, control.steps(device))
    return made


def mixture(device: str = "cpu") -> Operation:
    """Sample 256 control steps, half from each of two buffers."""
    return rlstore.Mixture(two_buffers(device), batch_size=buffers.BATCH).sample

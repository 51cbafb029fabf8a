"""Hindsight beside Stable-Baselines3; chunks of actions and a mixture beside plain samples."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from asv_bench.rows import Faster, Race, Row, Within
from asv_bench.workloads import Operation, buffers, reading

SB3 = "Stable-Baselines3"


def sb3_hindsight(episode: int = reading.GOAL_EPISODE) -> Operation:
    import gymnasium as gym
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    def box(size: int) -> gym.Space:
        return gym.spaces.Box(-9, 9, (size,), np.float32)

    class Goals(gym.Env):
        observation_space = gym.spaces.Dict({k: box(n) for k, n in reading.GOAL_SIZES.items()})
        action_space = box(reading.ACTIONS)
        compute_reward = staticmethod(reading.compute_reward)

    size, steps = reading.GOAL_STEPS, reading.goal_steps(episode)
    spaces = Goals.observation_space, Goals.action_space
    buffer = HerReplayBuffer(size, *spaces, env=DummyVecEnv([Goals]), device="cpu")
    # Its `add` takes one step a call, so the arrays are filled as a million calls would leave them.
    columns = [(buffer.actions, "action"), (buffer.rewards, ("next", "reward"))]
    columns += [(buffer.dones, ("next", "done"))]
    for name in reading.GOAL_SIZES:
        columns += [(buffer.observations[name], ("observation", name))]
        columns += [(buffer.next_observations[name], ("next", "observation", name))]
    for column, key in columns:
        column.reshape(size // len(steps), *steps[key].shape)[:] = steps[key].numpy()
    buffer.ep_start[:, 0] = np.arange(size) // episode * episode
    buffer.ep_length[:], buffer.full = episode, True
    return partial(buffer.sample, buffers.BATCH)


def concatenated() -> Operation:
    both = reading.two_buffers().values()
    return lambda: torch.cat([buffer.sample(buffers.BATCH // 2) for buffer in both])


def rows(device: str) -> Iterator[Row]:
    for episode, targets in ((reading.GOAL_EPISODE, [Faster(6, SB3)]), (1_000, [])):
        contenders = {
            "rlstore": partial(reading.hindsight, "future", episode=episode),
            "plain": partial(reading.hindsight, None, episode=episode),
            SB3: partial(sb3_hindsight, episode),
        }
        yield Race(f"sample with hindsight, episodes of {episode:,}", contenders, targets)
    for batch in (256, 32):
        reads = {"rlstore": "time_offsets", "plain": "plain"}
        reads |= {"slices": "slices"} if batch == 32 else {}
        contenders = {n: partial(reading.chunks, read, batch=batch) for n, read in reads.items()}
        yield Race(f"sample {batch} images with 50 actions", contenders, [Within(1.3, "plain")])
    yield Race("sample from two buffers", {"rlstore": reading.mixture, "torch.cat": concatenated})

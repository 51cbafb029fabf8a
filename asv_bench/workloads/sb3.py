"""Steps as Stable-Baselines3's algorithms hand them to a buffer.

"control" has 17 observations and 6 actions. "atari" has stacks of four 84 × 84 frames, as views
of arrays whose channels are last, which is what `VecFrameStack` and `VecTransposeImage` give.
"cleanrl" has the same stacks with their channels first.
"""

from functools import cache
from itertools import cycle
from typing import Any

import numpy as np

from asv_bench.workloads import Operation

SIZES = {"control": 200_000, "atari": 4_000, "cleanrl": 4_000}
EPISODE = 250


@cache
def episode(data: str, envs: int) -> list[tuple[Any, ...]]:
    """The arguments of each `add`."""
    rng = np.random.default_rng(0)
    if data == "control":
        seen = list(rng.standard_normal((EPISODE + 1, envs, 17), np.float32))
        action = np.zeros((envs, 6), np.float32)
    else:
        # As in a game, most of a frame is like the one before, which slows comparisons.
        frames = np.zeros((EPISODE + 4, envs, 84, 84), np.uint8)
        frames[3:] = rng.integers(0, 256, (84, 84), np.uint8)
        frames[3:, :, 60] = rng.integers(0, 256, (EPISODE + 1, envs, 84), np.uint8)
        axis = -1 if data == "atari" else 1
        seen = [np.moveaxis(np.stack(frames[t : t + 4], axis), axis, 1) for t in range(EPISODE + 1)]
        action = np.zeros(envs, np.int64)
    reward, infos = np.zeros(envs, np.float32), [{"TimeLimit.truncated": False}] * envs
    return [
        (seen[t], seen[t + 1], action, reward, np.full(envs, t + 1 == EPISODE), infos)
        for t in range(EPISODE)
    ]


def full(data: str, envs: int, peer: bool, **settings: object) -> Any:
    """A full buffer: Stable-Baselines3's own if `peer`."""
    try:
        from gymnasium import spaces
        from stable_baselines3.common.buffers import ReplayBuffer

        if not peer:
            from rlstore.sb3 import ReplayBuffer
    except ImportError as error:
        raise NotImplementedError(str(error)) from None
    if data == "control":
        both = spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,))
    else:
        both = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)
    buffer, steps = ReplayBuffer(SIZES[data], *both, "cpu", envs, **settings), episode(data, envs)
    while not buffer.full:
        buffer.extend(*zip(*steps, strict=True))
    return buffer


def add(data: str, envs: int = 1, peer: bool = False, **settings: object) -> Operation:
    buffer, steps = full(data, envs, peer, **settings), cycle(episode(data, envs))
    return lambda: buffer.add(*next(steps))


def sample(data: str, batch: int, peer: bool = False, **settings: object) -> Operation:
    buffer = full(data, 8, peer, **settings)
    return lambda: buffer.sample(batch)


def pong_bytes(size: int = 2_000) -> float:
    """The bytes a step after two laps of random play, under Stable-Baselines3's own wrappers."""
    import ale_py
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    from rlstore.sb3 import ReplayBuffer

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    settings = {"buffer_size": size, "learning_starts": 2 * size, "seed": 0}
    model = DQN("CnnPolicy", env, replay_buffer_class=ReplayBuffer, **settings)
    return model.learn(2 * size).replay_buffer.nbytes / size

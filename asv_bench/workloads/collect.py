"""Rollouts and batches from Pendulum, HalfCheetah's states and Pong's pixels."""

import importlib.util
import math
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from asv_bench.workloads import Operation

IDS = {"halfcheetah": "HalfCheetah-v5", "pong": "ale_py:ALE/Pong-v5", "pendulum": "Pendulum-v1"}
NEEDS = {"halfcheetah": "mujoco", "pong": "ale_py", "pendulum": "gymnasium"}
TASKS = ["halfcheetah", "pong"]
ROLLOUTS = ["simple", "transformed", "serial", "parallel"]
COLLECTORS = {"single": {}, "sync": {"workers": 2}, "async": {"workers": 2, "sync": False}}
PENDULUM_STEPS = 200
TAXI_STEPS = 50
TAXI_INFOS = {
    "nothing": None,
    "mask and number": {"action_mask": [True] * 6, "prob": 0.0},
    "absent key": {"success": False},
}


class PixelPolicy(nn.Module):
    """An MLP on every 61st byte of the screen, so that the network doesn't hide the rest."""

    def __init__(self, shape: tuple[int, ...], actions: int) -> None:
        super().__init__()
        self.net = mlp(-(-math.prod(shape) // 61), actions)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels.flatten(1)[:, ::61] / 255).argmax(1)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs))


def make(task: str, transformed: bool = False) -> Any:
    if not importlib.util.find_spec(NEEDS[task]):
        raise NotImplementedError(f"{NEEDS[task]} isn't installed")
    import gymnasium
    from gymnasium import wrappers

    env = gymnasium.make(IDS[task])
    if not transformed:
        return env
    if task == "pong":
        return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)
    return wrappers.NormalizeObservation(wrappers.ClipAction(env))


def policy(env: Any, device: str = "cpu") -> TensorDictModule:
    shape, actions = env.observation_space.shape, env.action_space
    net = mlp(*shape, *actions.shape) if actions.shape else PixelPolicy(shape, int(actions.n))
    return TensorDictModule(net.to(device), ["observation"], ["action"])


def rollout(task: str, kind: str, device: str) -> Operation:
    """1,000 steps of one environment, or of two that step in turn or in processes of their own."""
    run, env = rlstore.rollout, make(task, kind == "transformed")
    actor = policy(env, device)
    if kind in ("serial", "parallel"):
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

        env = (SyncVectorEnv if kind == "serial" else AsyncVectorEnv)([lambda: make(task)] * 2)
    env.reset(seed=0)  # not in each call: to seed Pong is to load its ROM again
    return lambda: run(env, 1_000, actor)


def batch(task: str, kind: str, device: str) -> Operation:
    """100 frames from two environments."""
    return batches(task, 100, 2, device, **COLLECTORS[kind])


def batches(task: str, frames: int, num_envs: int, device: str = "cpu", **more: Any) -> Operation:
    actor = policy(make(task), device)
    options = {"frames_per_batch": frames, "num_envs": num_envs, "seed": 0, "device": device}
    return rlstore.Collector(IDS[task], actor, **options, **more).__next__


def function_pendulum() -> Operation:
    """Unlike a plain TensorDictModule, which is looked through, a function needs a TensorDict."""
    net = mlp(3, 1)

    def actor(step: Any) -> dict[str, Tensor]:
        return {"action": net(step["observation"])}

    return rlstore.Collector(IDS["pendulum"], actor, frames_per_batch=PENDULUM_STEPS).__next__


def taxi(kept: str) -> Operation:
    """Random steps of Taxi, which obey the mask in its info."""
    options = {"frames_per_batch": TAXI_STEPS, "seed": 0, "info": TAXI_INFOS[kept]}
    return rlstore.Collector("Taxi", **options).__next__


def bare_pendulum(num_envs: int) -> Operation:
    """The usual loop over a vector environment, which keeps each transition in arrays."""
    from gymnasium.vector import SyncVectorEnv

    env = SyncVectorEnv([lambda: make("pendulum")] * num_envs)
    net, latest = mlp(3, 1), [env.reset(seed=0)[0]]

    @torch.no_grad()
    def run() -> None:
        seen, size = latest[0], (PENDULUM_STEPS, num_envs)
        before, after, actions = (np.empty((*size, n), np.float32) for n in (3, 3, 1))
        rewards, ended, cut = np.empty(size, np.float32), np.empty(size, bool), np.empty(size, bool)
        for t in range(PENDULUM_STEPS):
            before[t] = seen
            actions[t] = action = net(torch.from_numpy(seen)).numpy()
            seen, rewards[t], ended[t], cut[t], _ = env.step(action)
            after[t] = seen
        latest[0] = seen

    return run

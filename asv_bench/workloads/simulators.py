"""Batches from a simulator whose step costs little, and from envpool's CartPole."""

import importlib.util
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from asv_bench.workloads import Operation

# The environments, and the numbers in an observation and in an action.
SIZES = {"narrow": (1_024, 3, 1), "wide": (4_096, 100, 29)}
POOL_SIZE, POOL_STEPS, EPISODE_STEPS = 64, 32, 200


def needs(package: str) -> Any:
    if not importlib.util.find_spec(package):
        raise NotImplementedError(f"{package} isn't installed")
    return importlib.import_module(package)


class Drift:
    """Points that the actions push, in buffers that it reuses. Some time out in every step."""

    def __init__(self, size: str, device: str) -> None:
        self.num_envs, self.inputs, self.outputs = SIZES[size]
        self.device = device
        self.place = torch.zeros(self.num_envs, self.inputs, device=device)
        self.age = torch.arange(self.num_envs, device=device)
        self.never = torch.zeros(self.num_envs, dtype=torch.bool, device=device)

    def reset(self, **_: Any) -> tuple[Tensor, dict[str, Tensor]]:
        return self.place.zero_(), {}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        final = torch.add(self.place, action[:, :1], alpha=0.01)
        truncated = self.age.add_(1) % EPISODE_STEPS == 0
        torch.mul(final, ~truncated[:, None], out=self.place)
        return self.place, final[:, 0], self.never, truncated, {"final_obs": final}


def policy(env: Drift) -> TensorDictModule:
    net = nn.Linear(env.inputs, env.outputs, device=env.device)
    return TensorDictModule(net, ["observation"], ["action"])


def batch(size: str, steps: int, device: str) -> Operation:
    """One batch from a `Collector`, with a linear policy."""
    gymnasium = needs("gymnasium")
    env = type("Simulator", (Drift, gymnasium.Env), {})(size, device)
    env.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (env.outputs,))
    return rlstore.Collector(env, policy(env), frames_per_batch=steps * env.num_envs).__next__


def bare_batch(size: str, steps: int, device: str) -> Operation:
    """The usual loop, which keeps transitions in tensors that it reuses, and no statistics."""
    env = Drift(size, device)
    net, latest, shape = policy(env).module, [env.reset()[0]], (steps, env.num_envs)
    widths = env.inputs, env.inputs, env.outputs
    before, after, actions = (torch.empty(*shape, n, device=device) for n in widths)
    rewards = torch.empty(shape, device=device)
    ended, cut = torch.empty(2, *shape, dtype=torch.bool, device=device)

    @torch.no_grad()
    def run() -> None:
        seen = latest[0]
        for t in range(steps):
            before[t] = seen
            actions[t] = action = net(seen)
            seen, rewards[t], ended[t], cut[t], info = env.step(action)
            after[t] = torch.where((ended[t] | cut[t])[:, None], info["final_obs"], seen)
        latest[0] = seen

    return run


class Greedy(nn.Linear):
    def forward(self, observation: Tensor) -> Tensor:
        return super().forward(observation).argmax(1)


def pool() -> Any:
    return needs("envpool").make_gymnasium("CartPole-v1", num_envs=POOL_SIZE, num_threads=1)


def pool_batch() -> Operation:
    """32 steps of a pool of 64 CartPoles, with a linear policy."""
    actor = TensorDictModule(Greedy(4, 2), ["observation"], ["action"])
    return rlstore.Collector(pool(), actor, frames_per_batch=POOL_STEPS * POOL_SIZE).__next__


def bare_pool_batch() -> Operation:
    """The usual loop, which also keeps the steps in which the pool only resets."""
    env, net, shape = pool(), Greedy(4, 2), (POOL_STEPS, POOL_SIZE)
    before, after = np.empty((2, *shape, 4), np.float32)
    actions, rewards = np.empty(shape, np.int64), np.empty(shape, np.float32)
    (ended, cut), latest = np.empty((2, *shape), bool), [env.reset()[0]]

    @torch.no_grad()
    def run() -> None:
        seen = latest[0]
        for t in range(POOL_STEPS):
            before[t] = seen
            actions[t] = action = net(torch.from_numpy(seen)).numpy()
            seen, rewards[t], ended[t], cut[t], _ = env.step(action)
            after[t] = seen
        latest[0] = seen

    return run

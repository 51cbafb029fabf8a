"""A step of a simulator of batched tensors, and of envpool, beside a bare loop and TorchRL."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import Operation, simulators


def torchrl(size: str, steps: int, device: str) -> Operation:
    """The simulator as TorchRL's own kind of environment, with no wrapper between."""
    data, drift = _torchrl.data(), simulators.Drift(size, device)
    envs, collectors = (importlib.import_module(f"torchrl.{n}") for n in ("envs", "collectors"))
    count = drift.num_envs

    class Native(envs.EnvBase):
        def __init__(self) -> None:
            super().__init__(device=device, batch_size=[count])
            observation = data.Unbounded((count, drift.inputs))
            self.observation_spec = data.Composite(observation=observation, shape=[count])
            self.action_spec = data.Unbounded((count, drift.outputs))
            self.reward_spec = data.Unbounded((count, 1))

        def _reset(self, _: Any) -> TensorDict:  # the simulator has reset those that ended
            return TensorDict({"observation": drift.place.clone()}, [count])

        def _step(self, step: TensorDict) -> TensorDict:
            _, reward, _, done, info = drift.step(step["action"])
            entries = {"reward": reward[:, None], "done": done[:, None]}
            return TensorDict({"observation": info["final_obs"], **entries}, [count])

        def _set_seed(self, seed: int) -> None:
            torch.manual_seed(seed)

    options = {"auto_register_policy_transforms": False, "track_traj_ids": False}
    actor = simulators.policy(drift)
    collector = collectors.Collector(Native(), actor, frames_per_batch=steps * count, **options)
    return iter(collector).__next__


def rows(device: str) -> Iterator[Row]:
    kinds = {"rlstore": simulators.batch, "bare": simulators.bare_batch, "TorchRL": torchrl}
    for size, (count, *_) in simulators.SIZES.items():
        for steps in (1, 16):
            contenders = {name: partial(kind, size, steps, device) for name, kind in kinds.items()}
            name = f"{count:,} {size} environments, batches of {steps}, a step"
            yield Race(name, contenders, [Faster(1, "TorchRL")], steps)
    contenders = {"rlstore": simulators.pool_batch, "bare": simulators.bare_pool_batch}
    yield Race("envpool, 64 CartPoles, a step", contenders, per=simulators.POOL_STEPS)

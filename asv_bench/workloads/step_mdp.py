"""One step of an environment, with flat keys or with nested ones."""

import importlib
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from asv_bench.workloads import Operation

LAYOUTS = ["flat", "nested"]
FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def step(layout: str, device: str = "cpu") -> tuple[TensorDict, dict[str, Any]]:
    """The step, and the arguments that name its reward, done and action."""
    prefix = ("agent",) if layout == "nested" else ()
    data = TensorDict({}, [], device=device)
    for root in ((), ("next",)):
        data[*root, *prefix, "observation"] = torch.randn(17)
        data[*root, *prefix, "reward"] = torch.randn(1)
        data[*root, *prefix, "done"] = torch.zeros(1, dtype=torch.bool)
    data[*prefix, "action"] = torch.randn(6)
    data["other"] = torch.randn(3)
    names = ("reward", "done", "action") if prefix else ()
    return data, {f"{name}_keys": (*prefix, name) for name in names}


def advance(
    layout: str, *flags: bool, device: str = "cpu", module: str = "rlstore.returns"
) -> Operation:
    data, keys = step(layout, device)
    function = importlib.import_module(module).step_mdp
    return partial(function, data, **dict(zip(FLAGS, flags, strict=True)), **keys)

"""The losses, beside TorchRL's in each of its ways to call networks, and beside the networks alone.

"networks alone" replays the calls that rlstore's loss makes of the user's modules, with the same
inputs and gradients, and computes no loss. It shows how much of the time is theirs.
"""

import importlib
import warnings
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from asv_bench.rows import Builder, Faster, Race, Row
from asv_bench.workloads import Operation, losses

_ENSEMBLE = [{"deactivate_vmap": False}, {"deactivate_vmap": True}]
_TEMPERED = [{"target_entropy": -4.0, **way} for way in _ENSEMBLE]
_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "dqn": [{"action_space": "categorical"}],
    "ddpg": [{}],
    "td3": [{"bounds": (-1.0, 1.0), **way} for way in _ENSEMBLE],
    "sac": _TEMPERED,
    "redq": _TEMPERED,
    "cql": _TEMPERED,
    "iql": _ENSEMBLE,
    "a2c": [{"functional": False}],
    "ppo": [{"functional": False, "log_explained_variance": False}],
    "reinforce": [{"functional": False}],
}


def torchrl(name: str, passes: str) -> list[Builder]:
    def build(settings: dict[str, Any]) -> Operation:
        objectives = importlib.import_module("torchrl.objectives")
        modules = importlib.import_module("torchrl.modules")
        networks = losses.networks(name, modules.TanhNormal)
        if name == "dqn":
            networks = [TensorDictSequential(*networks, modules.QValueModule("categorical"))]
        loss = getattr(objectives, losses.CLASSES[name])(*networks, **settings)
        if "functional" not in settings:
            objectives.SoftUpdate(loss, tau=0.005)  # or it warns at every call
        with warnings.catch_warnings(action="ignore"):
            operation = losses.update(name, passes, loss=loss)
            operation()
        return operation

    return [partial(build, settings) for settings in _SETTINGS[name]]


def networks_alone(name: str, passes: str) -> Operation:
    loss, calls = losses.build(name), []

    def record(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        inputs = tuple(x.detach().requires_grad_(x.requires_grad) for x in inputs)
        learns = torch.is_grad_enabled() and next(module.parameters()).requires_grad
        calls.append((module, inputs, torch.is_grad_enabled(), learns))

    wrappers = [module for module in loss.modules() if isinstance(module, TensorDictModule)]
    hooks = [wrapper.module.register_forward_pre_hook(record) for wrapper in wrappers]
    loss(losses.steps(name, "cpu"))
    for hook in hooks:
        hook.remove()
    replay = [
        (module if learns or not graph else deepcopy(module).requires_grad_(False), inputs, graph)
        for module, inputs, graph, learns in calls
    ]
    leaves = [*loss.parameters(), *(x for _, inputs, _ in replay for x in inputs)]

    def operation() -> None:
        results = []
        for module, inputs, graph in replay:
            with torch.set_grad_enabled(graph):
                output = module(*inputs)
            if graph:
                results += output if isinstance(output, tuple) else [output]
        if passes == "backward":
            for leaf in leaves:
                leaf.grad = None
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])

    return operation


def rows(device: str) -> Iterator[Row]:
    for name, title in losses.CLASSES.items():
        for passes, label in zip(losses.PASSES, ("forward", "with backward"), strict=True):
            contenders = {
                "rlstore": partial(losses.update, name, passes),
                "TorchRL": torchrl(name, passes),
                "networks alone": partial(networks_alone, name, passes),
            }
            yield Race(f"{title}, {label}", contenders, [Faster(1, "TorchRL")])

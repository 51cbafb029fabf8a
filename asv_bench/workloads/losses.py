"""The ten losses on 8 observations, 4 actions, MLPs of 3 × 128 and a batch of 128."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn

from asv_bench.workloads import Operation

OBSERVATIONS, ACTIONS, WIDTH, BATCH = 8, 4, 128, 128
CLASSES = {
    "dqn": "DQNLoss",
    "ddpg": "DDPGLoss",
    "td3": "TD3Loss",
    "sac": "SACLoss",
    "redq": "REDQLoss",
    "cql": "CQLLoss",
    "iql": "IQLLoss",
    "a2c": "A2CLoss",
    "ppo": "ClipPPOLoss",
    "reinforce": "ReinforceLoss",
}
PASSES = ["forward", "backward"]  # the second includes the first
PRECISIONS = ["float32", "bfloat16"]


def mlp(inputs: int, outputs: int, *last: nn.Module) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in (inputs, WIDTH, WIDTH):
        layers += [nn.Linear(size, WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs), *last)


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = mlp(OBSERVATIONS + ACTIONS, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


def networks(name: str, tanh_normal: type) -> list[nn.Module]:
    """The positional arguments of the loss `name`."""

    def observing(outputs: int, keys: list[str], *last: nn.Module) -> nn.Module:
        return TensorDictModule(mlp(OBSERVATIONS, outputs, *last), ["observation"], keys)

    if name == "dqn":
        return [observing(ACTIONS, ["action_value"])]
    q = TensorDictModule(Critic(), ["observation", "action"], ["state_action_value"])
    if name in ("ddpg", "td3"):
        return [observing(ACTIONS, ["action"], nn.Tanh()), q]
    actor = ProbabilisticTensorDictSequential(
        observing(2 * ACTIONS, ["loc", "scale"], NormalParamExtractor()),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=tanh_normal),
    )
    if name in ("sac", "redq", "cql"):
        return [actor, q]
    v = observing(1, ["state_value"])
    return [actor, q, v] if name == "iql" else [actor, v]


def steps(name: str, device: str) -> TensorDict:
    done = torch.rand(BATCH, 1) < 0.1
    continuous = torch.rand(BATCH, ACTIONS) * 1.8 - 0.9
    entries = {
        "observation": torch.randn(BATCH, OBSERVATIONS),
        "action": torch.randint(ACTIONS, (BATCH,)) if name == "dqn" else continuous,
        "next": {
            "observation": torch.randn(BATCH, OBSERVATIONS),
            "reward": torch.randn(BATCH, 1),
            "done": done,
            "terminated": done.clone(),
        },
    }
    if name in ("a2c", "ppo", "reinforce"):
        entries["advantage"], entries["value_target"] = torch.randn(2, BATCH, 1)
        entries["action_log_prob"] = torch.randn(BATCH) * 0.1 - 2.7
    return TensorDict(entries, [BATCH]).to(device)


def build(name: str) -> nn.Module:
    library = importlib.import_module("rlstore.losses")
    box = SimpleNamespace(low=-torch.ones(ACTIONS), high=torch.ones(ACTIONS))
    options = {"action_space": box} if name in ("td3", "sac", "redq", "cql") else {}
    return getattr(library, CLASSES[name])(*networks(name, library.TanhNormal), **options)


def update(name: str, passes: str, device: str = "cpu", loss: Any = None) -> Operation:
    """One call of `loss`, rlstore's unless given, and perhaps the gradient of its summed terms."""
    loss, batch = (build(name) if loss is None else loss).to(device), steps(name, device)
    parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]

    def forward() -> Any:
        return loss(batch)

    def backward() -> None:
        for parameter in parameters:
            parameter.grad = None
        terms = [term for key, term in loss(batch).items() if key.startswith("loss")]
        sum(terms[1:], terms[0]).backward()

    return forward if passes == "forward" else backward


def soft_update(precision: str, device: str = "cpu") -> Operation:
    loss = build("td3").to(device, getattr(torch, precision))
    return importlib.import_module("rlstore.losses").SoftUpdate(loss, tau=0.005).step

"""Target networks, and the two ways to move them towards the networks being trained."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlstore.arguments import flag, real, whole
from rlstore.errors import ArgumentError

_PREFIX = "target_"


def check_built(name: str, network: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise ArgumentError(f"{name} has lazy layers, so it can't be copied. Call it once first.")


def target_of(name: str, network: nn.Module, argument: str, delayed: bool) -> Any:
    """A frozen copy of `network`, or None if it isn't `delayed`."""
    if not flag(argument, delayed):
        return None
    check_built(name, network)
    return copy.deepcopy(network).requires_grad_(False)


class _Update:
    """Finds the pairs: a loss keeps the target of its `x` as `target_x`."""

    def __init__(self, loss_module: nn.Module) -> None:
        children = dict(loss_module.named_children()) if isinstance(loss_module, nn.Module) else {}
        self._pairs = [
            (children[name.removeprefix(_PREFIX)], target)
            for name, target in children.items()
            if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in children
        ]
        if not self._pairs:
            raise ArgumentError(
                f"{type(self).__name__} needs a loss with target networks, but this "
                f"{type(loss_module).__name__} has none. Is a delay_ argument False?"
            )
        # Places, not tensors: `loss.to(...)` and `load_state_dict(assign=True)` replace those.
        self._modules = [
            pair
            for source, target in self._pairs
            for pair in zip(source.modules(), target.modules(), strict=True)
            if pair[1]._parameters or pair[1]._buffers
        ]

    def _tensors(self, kind: str) -> tuple[list[Tensor], list[Tensor]]:
        """The targets' tensors of this kind, each once, and those that they follow."""
        found = {
            id(tensor): (tensor, getattr(source, kind)[name])
            for source, target in self._modules
            for name, tensor in getattr(target, kind).items()
            if tensor is not None
        }
        return [pair[0] for pair in found.values()], [pair[1] for pair in found.values()]

    @torch.no_grad()
    def _move(self, tau: float) -> None:
        """Move the parameters by `tau`. Buffers, such as running statistics, are copied."""
        targets, sources = self._tensors("_parameters")
        copies, originals = self._tensors("_buffers")
        if tau == 1:
            copies, originals = copies + targets, originals + sources
        elif targets:
            torch._foreach_lerp_(targets, sources, tau)
        if copies:
            torch._foreach_copy_(copies, originals)


class SoftUpdate(_Update):
    """`step()` sets θ′ ← (1 − τ)·θ′ + τ·θ. Give `tau`, or `eps` = 1 − τ."""

    def __init__(
        self, loss_module: nn.Module, *, tau: float | None = None, eps: float | None = None
    ) -> None:
        if (tau is None) == (eps is None):
            raise ArgumentError("SoftUpdate takes one of tau and eps, as in tau=0.005.")
        self.tau = real("tau", tau, 0, 1) if eps is None else 1 - real("eps", eps, 0, 1)
        super().__init__(loss_module)

    def step(self) -> None:
        self._move(self.tau)


class HardUpdate(_Update):
    """Every `value_network_update_interval`-th call of `step()` sets θ′ ← θ."""

    def __init__(
        self, loss_module: nn.Module, *, value_network_update_interval: int = 1000
    ) -> None:
        self.interval = whole("value_network_update_interval", value_network_update_interval)
        self.counter = 0
        super().__init__(loss_module)

    def step(self) -> None:
        self.counter += 1
        if self.counter >= self.interval:
            self._move(1)
            self.counter = 0

    def state_dict(self) -> dict[str, int]:
        return {"counter": self.counter}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.counter = whole("counter", state_dict.get("counter"), 0)

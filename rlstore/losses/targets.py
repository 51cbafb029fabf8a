"""Target networks, and the two ways to move them towards the networks being trained."""

import copy
from collections.abc import Mapping
from operator import attrgetter, is_

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rlstore.arguments import flag, real, whole
from rlstore.errors import ArgumentError, StateError
from rlstore.kernels.fused import capturing
from rlstore.losses.bootstrapping import with_statistics
from rlstore.losses.copies import true_copy

_PREFIX = "target_"
_SHAPE = attrgetter("shape")
Layers = list[tuple[nn.Module, nn.Module]]
"""Modules, each with its counterpart in a target."""


def target_of(name: str, network: nn.Module, argument: str, delayed: bool) -> nn.Module | None:
    """A frozen copy of `network`, or None if it isn't `delayed`."""
    if not flag(argument, delayed):
        return None
    for layer in network.modules():
        if isinstance(layer, _BatchNorm) and layer.running_mean is None:
            raise ArgumentError(
                f"{name} has a {type(layer).__name__} without running statistics, so a step's "
                "target would depend on the rest of its batch. Give it track_running_stats=True."
            )
    target = true_copy(name, network)
    for parameter in target.parameters():
        parameter.requires_grad_(False)
    hold_statistics(target)
    return target


def hold_statistics(target: nn.Module) -> None:
    """Put the modules that would gather statistics, such as BatchNorm, in evaluation mode."""
    for module in with_statistics(target):
        module.training = False


def pairs_of(loss: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Each network that has a target, with that target: a loss keeps that of `x` as `target_x`."""
    children = dict(loss.named_children())
    return [
        (children[name.removeprefix(_PREFIX)], target)
        for name, target in children.items()
        if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in children
    ]


def _uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returned, or `module` itself."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


class _Match:
    """The tensors of some networks, paired with those of their targets. A tied one comes once."""

    def __init__(self, pairs: Layers) -> None:
        targets: dict[int, Tensor] = {}
        sources: dict[int, Tensor] = {}
        self.stateful: Layers = []  # the layers that have more than parameters
        self._tables: list[Mapping[str, object]] = []  # in which each layer keeps its members
        waiting = list(pairs)
        while waiting:
            source, target = waiting.pop()
            self._tables += [source._modules, source._parameters, source._buffers]
            self._tables += [target._modules, target._parameters]
            if "_orig_mod" in source._modules or "_orig_mod" in target._modules:
                waiting.append((_uncompiled(source), _uncompiled(target)))
                continue
            children, parameters = source._modules, source._parameters
            if (
                children.keys() != target._modules.keys()
                or parameters.keys() != target._parameters.keys()
            ):
                raise _changed(source)
            for name, child in target._modules.items():
                if (followed := children[name]) is not None and child is not None:
                    waiting.append((followed, child))
            for name, tensor in target._parameters.items():
                if tensor is not None:
                    if (original := parameters[name]) is None or original.shape != tensor.shape:
                        raise _changed(source)
                    targets[id(tensor)], sources[id(tensor)] = tensor, original
            if source._buffers or type(source).get_extra_state is not nn.Module.get_extra_state:
                self.stateful.append((source, target))
        self.targets, self.sources = list(targets.values()), list(sources.values())
        self._members = self._members_now()

    def _members_now(self) -> list[object]:
        members: list[object] = []
        for table in filter(None, self._tables):
            members += table.values()
        return members

    def holds(self) -> bool:
        """Whether nothing has been added, removed, replaced or resized since this was made."""
        members = self._members_now()
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and [*map(_SHAPE, self.targets)] == [*map(_SHAPE, self.sources)]
        )


class _Update:
    """Moves a loss's targets. Layers are matched anew whenever one has changed."""

    _match: _Match | None = None

    def __init__(self, loss_module: nn.Module) -> None:
        is_module = isinstance(loss_module, nn.Module)
        self._pairs = pairs_of(_uncompiled(loss_module)) if is_module else []
        if not self._pairs:
            raise ArgumentError(
                f"{type(self).__name__} needs a loss with target networks, but this "
                f"{type(loss_module).__name__} has none. Is a delay_ argument False?"
            )
        self._matched()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_match"}

    def _matched(self) -> _Match:
        if torch.compiler.is_compiling():  # which has guards of its own
            return _Match(self._pairs)
        if not (self._match and self._match.holds()):
            self._match = _Match(self._pairs)
        return self._match

    @staticmethod
    def _copy_other_state(layers: Layers) -> None:
        """Copy what isn't a parameter: buffers, such as running statistics, and extra state."""
        targets, sources = [], []
        for source, target in layers:
            for name, buffer in source._buffers.items():
                if buffer is None:
                    continue
                held = target._buffers[name] if name in target._buffers else None  # noqa: SIM401
                if held is not None and held.shape == buffer.shape:
                    targets.append(held)
                    sources.append(buffer)
                elif name not in source._non_persistent_buffers_set:
                    target._buffers[name] = buffer.clone()
            if type(source).get_extra_state is not nn.Module.get_extra_state:
                target.set_extra_state(copy.deepcopy(source.get_extra_state()))
        if targets:
            torch._foreach_copy_(targets, sources)

    def _move(self, tau: float) -> None:
        match = self._matched()
        with torch.set_grad_enabled(False):
            if match.targets and tau == 1:
                torch._foreach_copy_(match.targets, match.sources)
            elif match.targets:
                self._blend(match.targets, match.sources, tau)
            if match.stateful:
                self._copy_other_state(match.stateful)

    def _blend(self, targets: list[Tensor], sources: list[Tensor], tau: float) -> None:
        raise NotImplementedError


def _changed(layer: nn.Module) -> StateError:
    return StateError(
        f"A {type(layer).__name__} no longer has the layers and parameters of its target, so the "
        "target can't follow it. Finish the network before you build the loss, or build a new loss."
    )


class SoftUpdate(_Update):
    """An updater that moves the target networks of `loss_module` a little toward their sources.

    `step()` sets θ′ ← (1 − τ)·θ′ + τ·θ. Give `tau`, or `eps` = 1 − τ.

    Half precision would round so small a move away. So the updater keeps such a target in float32
    too, and `state_dict()` holds those values.
    """

    def __init__(
        self, loss_module: nn.Module, *, tau: float | None = None, eps: float | None = None
    ) -> None:
        if (tau is None) == (eps is None):
            raise ArgumentError("SoftUpdate takes one of tau and eps, as in tau=0.005.")
        self.tau = real("tau", tau, 0, 1) if eps is None else 1 - real("eps", eps, 0, 1)
        # The parameters of each type and device, end to end, by the position of the first.
        self._unrounded: dict[int, Tensor] = {}
        super().__init__(loss_module)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"_unrounded": {}} | state)  # a pickle of 0.1 has no such entry

    def step(self) -> None:
        """Move the targets once. Call it after each step of the optimizer."""
        self._move(self.tau)

    def state_dict(self) -> dict[str, dict[int, Tensor]]:
        """The float32 values of the targets that are in half precision."""
        return {"unrounded": {i: values.clone() for i, values in self._unrounded.items()}}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[int, Tensor]]) -> None:
        """Take over what `state_dict` returned."""
        unrounded, targets = state_dict.get("unrounded"), self._matched().targets
        sizes = {kind[0]: sum(targets[i].numel() for i in kind) for kind in _kinds(targets)}
        if not isinstance(unrounded, Mapping) or not all(
            isinstance(values, Tensor) and values.shape == (sizes.get(i),)
            for i, values in unrounded.items()
        ):
            raise ArgumentError(
                "This isn't the state_dict() of a SoftUpdate for networks of these shapes."
            )
        self._unrounded = {i: _kept(values, targets[i].device) for i, values in unrounded.items()}

    def _blend(self, targets: list[Tensor], sources: list[Tensor], tau: float) -> None:
        if {target.dtype for target in targets} <= {torch.float32, torch.float64}:
            torch._foreach_lerp_(targets, sources, tau)
            return
        for kind in _kinds(targets):
            ours, theirs = [targets[i] for i in kind], [sources[i] for i in kind]
            if not (ours[0].is_floating_point() or ours[0].is_complex()):
                torch._foreach_copy_(ours, theirs)
            elif ours[0].itemsize >= 4:
                torch._foreach_lerp_(ours, theirs, tau)
            else:
                values = self._in_float32(kind[0], _joined(ours))
                values.lerp_(_joined(theirs).float(), tau)
                parts = values.to(ours[0].dtype).split([target.numel() for target in ours])
                shaped = [part.view_as(target) for part, target in zip(parts, ours, strict=True)]
                torch._foreach_copy_(ours, shaped)

    def _in_float32(self, first: int, rounded: Tensor) -> Tensor:
        """The values that `rounded` came from, or its own where it has been set since."""
        values = self._unrounded.get(first)
        if values is None or values.shape != rounded.shape:
            values = self._unrounded[first] = _kept(rounded, rounded.device)
        elif values.device != rounded.device:
            values = self._unrounded[first] = _kept(values, rounded.device)
        return values.copy_(values.where(values.to(rounded.dtype) == rounded, rounded))


def _kinds(tensors: list[Tensor]) -> list[list[int]]:
    """The positions of `tensors`, grouped by type and device."""
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for i, tensor in enumerate(tensors):
        kinds.setdefault((tensor.dtype, tensor.device), []).append(i)
    return list(kinds.values())


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _kept(values: Tensor, device: torch.device) -> Tensor:
    """A float32 copy of `values` that later steps can change in place."""
    if is_capturing():
        raise StateError(
            "Each replay of this CUDA graph would start from the rounded targets, which would then "
            "never move. Call SoftUpdate's step() once before the capture."
        )
    with torch.inference_mode(False):
        return values.detach().to(device, torch.float32, copy=True)


class HardUpdate(_Update):
    """An updater that now and then copies the networks of `loss_module` to their targets.

    Every `value_network_update_interval`-th call of `step()` sets θ′ ← θ.
    """

    def __init__(
        self, loss_module: nn.Module, *, value_network_update_interval: int = 1000
    ) -> None:
        self.interval = whole("value_network_update_interval", value_network_update_interval)
        self.counter = 0
        super().__init__(loss_module)

    def step(self) -> None:
        """Count a step of the optimizer, and copy the networks if it is time."""
        if self.interval > 1 and is_capturing():
            raise StateError(
                "HardUpdate counts its steps on the host, so a CUDA graph would copy the target "
                "always or never. Call step() after each replay, outside the graph."
            )
        if self.counter + 1 >= self.interval:
            self._move(1)
            self.counter = 0
        else:
            self.counter += 1

    def state_dict(self) -> dict[str, int]:
        """The number of steps since the last copy."""
        return {"counter": self.counter}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Take over what `state_dict` returned."""
        self.counter = whole("counter", state_dict.get("counter"), 0)


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that its replays will skip what the host does."""
    return not torch.compiler.is_compiling() and capturing()

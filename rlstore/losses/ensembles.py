"""Several critics Q(s, a), each with parameters of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlstore.arguments import whole
from rlstore.errors import ArgumentError
from rlstore.losses import networks
from rlstore.losses.batch import States
from rlstore.losses.copies import check_built, true_copy
from rlstore.ragged.operations import is_dense
from rlstore.schema.tensordicts import time_dim_of

_NAME, _KEY = "qvalue_network", "state_action_value"
_ROWS_A_CALL = 1024  # activations of more rows fall out of a core's cache


class Critics(nn.ModuleList):
    """An ensemble of critics Q(s, a).

    The members run in turn, not under `vmap`, so any module and any kind of input will do.
    """

    def values(
        self, states: States, action: object, members: Iterable[int] | None = None
    ) -> Tensor:
        """Qᵢ(s, a), as `[members, *batch]`."""
        return values_of(self if members is None else [self[i] for i in members], states, action)

    def constant_values(
        self, states: States, action: object, members: Iterable[int] | None = None
    ) -> Tensor:
        """`values`, with a gradient for the action but none for the critics."""
        with networks.held_constant(self):
            return self.values(states, action, members)

    def values_of_many(self, states: States, actions: Tensor) -> Tensor:
        """Qᵢ(s, aₖ) for the actions `[count, *batch, ...]`, as `[members, count, *batch]`.

        Dense states are repeated along their first dimension, unless that is time, so that few
        calls do. Other states take a call for each k. Either way, networks get the rank they know.
        """
        inputs: networks.Inputs = {}
        for critic in self:
            inputs |= networks.inputs_of(_NAME, critic, states, actions[0])
        data = networks.as_tensordict(inputs, states).exclude("action")
        dense = all(is_dense(data.get(key)) for key in data.keys(True, True, is_leaf=_is_leaf))
        if not dense or not states.shape or time_dim_of(data) == 0:
            return torch.stack([self.values(states, action) for action in actions], 1)
        size = max(1, _ROWS_A_CALL // states.shape.numel()) if actions.is_cpu else len(actions)
        repeated: dict[int, States] = {}
        results = []
        for some in actions.split(size):
            count = len(some)
            if count not in repeated:
                repeated[count] = States(torch.cat([data] * count))
            values = self.values(repeated[count], some.flatten(0, 1))
            results.append(values.unflatten(1, (count, -1)))
        return torch.cat(results, 1)


def values_of(critics: Iterable[nn.Module], states: States, action: object) -> Tensor:
    """Each critic's Q(s, a), as `[critics, *batch]`."""
    return torch.stack([networks.value(_NAME, q, _KEY, states, action) for q in critics])


def _is_leaf(kind: type) -> bool:
    """Unlike TensorDict's own test, this counts text, which can't be repeated as a tensor can."""
    return not hasattr(kind, "batch_dims") or getattr(kind, "_is_non_tensor", False)


def critics_from(given: Any, count: int | None, default: int, actor: nn.Module) -> Critics:
    """A list as it is, or one network followed by copies that are initialised afresh."""
    listed = isinstance(given, (Sequence, nn.ModuleList))
    members = list(given) if listed else [given]
    for member in members:
        check_built(_NAME, networks.check_network(_NAME, member, _KEY, reads="action"))
    if count is None:
        count = len(members) if listed else default
    count = whole("num_qvalue_nets", count)
    if not listed:
        members += [_afresh(given, actor) for _ in range(count - 1)]
    elif len(members) != count:
        raise ArgumentError(f"{_NAME} lists {len(members)} networks, but there must be {count}.")
    elif len(set(map(id, members))) != count:
        raise ArgumentError(f"{_NAME} lists one network twice. Build each anew, or pass just one.")
    return Critics(members)


def _afresh(network: nn.Module, actor: nn.Module) -> nn.Module:
    """A copy with new weights. Frozen ones are kept, and layers shared with the actor stay so."""
    shared = {id(part): part for part in (*actor.modules(), *actor.parameters())}
    result = true_copy(_NAME, network, shared.values())
    for module in result.modules():
        kept = [id(p) in shared or not p.requires_grad for p in module.parameters()]
        own = [p for p in module.parameters(False) if p.requires_grad and id(p) not in shared]
        if own and not any(kept) and hasattr(module, "reset_parameters"):
            before = [p.detach().clone() for p in own]
            module.reset_parameters()  # type: ignore[operator]
            # It misses what it doesn't know of: a subclass's parameters, or a weight norm's.
            own = [p for p, old in zip(own, before, strict=True) if _is_still(p, old)]
        for parameter in own:  # with no known initialiser, a shuffle keeps its distribution
            order = torch.randperm(parameter.numel(), device=parameter.device)
            parameter.data.copy_(parameter.data.flatten()[order].view_as(parameter))
    return result


def _is_still(parameter: Tensor, old: Tensor) -> bool:
    """Whether `parameter` kept its `old` values, and they aren't one constant."""
    return (
        not old.is_meta and torch.equal(parameter, old) and bool((old != old.flatten()[:1]).any())
    )

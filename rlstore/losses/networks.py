"""Calling the user's networks: on their own inputs only, and never on the caller's TensorDict."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    set_interaction_type,
)
from torch import Tensor, nn
from torch.distributions import Distribution

from rlstore.errors import ArgumentError, EntryError, Error, ShapeError
from rlstore.losses.batch import States, path_of, per_step
from rlstore.ragged.operations import describe, is_dense
from rlstore.returns import calling, layers
from rlstore.schema.keys import NestedKey, is_under, listed, show
from rlstore.schema.tensordicts import new_tensordict, time_dim_of

Inputs = dict[NestedKey, object]
_ABOUT_SHAPES = re.compile(r"\b(shapes?|sizes?|dimensions?)\b", re.IGNORECASE)


def check_network(
    name: str, network: TensorDictModuleBase, writes: str, reads: str | None = None
) -> TensorDictModuleBase:
    """Return `network`, if it is a tensordict module that gives `writes` and takes `reads`."""
    if not (issubclass(type(network), nn.Module) and hasattr(network, "in_keys")):
        inputs = ["observation", reads] if reads else ["observation"]
        raise ArgumentError(
            f"{name} must be a tensordict.nn module, but is a {type(network).__name__}. "
            f"Wrap it: TensorDictModule(network, {inputs}, {[writes]})."
        )
    outputs = list(network.out_keys)
    if writes not in outputs and (len(outputs) != 1 or writes == "action"):
        found = listed(map(path_of, outputs))
        raise EntryError(f'{name} must write "{writes}", but its out_keys are {found}.')
    if reads is not None and all(path_of(key)[0] != reads for key in network.in_keys):
        found = listed(map(path_of, network.in_keys))
        raise EntryError(f'{name} must read "{reads}", but its in_keys are {found}.')
    return network


def output(
    name: str, network: TensorDictModuleBase, key: str, states: States, action: object = None
) -> Any:
    """What `network` writes at `key`, or at its only out_key. `action` replaces the stored one."""
    inputs = inputs_of(name, network, states, action)
    try:
        if len(states.shape) == 1 and layers.is_plain(network) and len(network.out_keys) == 1:
            result = layers.call(layers.inner(network), *inputs.values())
            if isinstance(result, Tensor):
                return result
            return layers.written(network, result)[network.out_keys[0]]
        with set_interaction_type(InteractionType.DETERMINISTIC):
            written: Any = calling.forward(network, as_tensordict(inputs, states))
    except Exception as error:
        explain(error, name, inputs, states)
        raise
    key = key if key in network.out_keys else network.out_keys[0]
    if written.get(key, None) is None:
        raise EntryError(f"{name} has {key!r} in its out_keys, but didn't write it.")
    return written.get(key)


def value(
    name: str, network: TensorDictModuleBase, key: str, states: States, action: object = None
) -> Tensor:
    """`output`, as one number for each step."""
    result = output(name, network, key, states, action)
    return per_step(result, states.shape, lambda: f'{name}\'s "{key}"')


def plain_distribution(
    network: TensorDictModuleBase, inputs: Inputs
) -> tuple[Distribution, NestedKey] | None:
    """The distribution of a plain module with one head, and the key that it draws; or else None."""
    if not _is_plain_policy(network):
        return None
    body, head = layers.inner(network)
    written = layers.written(
        body, layers.call(layers.inner(body), *[inputs[key] for key in body.in_keys])
    )
    parameters = {
        path_of(argument)[-1]: written[key]
        for argument, key in zip(head.dist_keys, head.in_keys, strict=True)
    }
    distribution = head.distribution_class(**parameters, **head.distribution_kwargs)
    return distribution, head.dist_sample_keys[0]


@contextmanager
def held_constant(network: nn.Module) -> Iterator[None]:
    """Within this, gradients pass through `network` to its inputs, but not to its parameters."""
    swapped = []
    waiting = [network]
    while waiting:
        module = waiting.pop()
        waiting += [child for child in module._modules.values() if child is not None]
        table: dict[str, Any] = module._parameters
        for name, parameter in table.items():
            if parameter is not None and parameter.requires_grad:
                swapped.append((table, name, parameter))
    try:
        for table, name, parameter in swapped:
            table[name] = parameter.detach()
        yield
    finally:
        for table, name, parameter in swapped:
            table[name] = parameter


def inputs_of(
    name: str, network: TensorDictModuleBase, states: States, action: object = None
) -> Inputs:
    """What `network` reads of `states`. `action` replaces the stored one, with all its parts."""
    inputs = {}
    for key in network.in_keys:
        if action is not None and key == "action":
            inputs[key] = action
        elif action is not None and type(key) is tuple and key[0] == "action":
            inputs[key] = action.get(key[1:], None) if isinstance(action, TensorDictBase) else None
            if inputs[key] is None:
                raise EntryError(f"{name} reads {show(key)}, but the action has no such part.")
        elif (entry := states.find(key)) is not None:
            inputs[key] = states.filled(entry, key)
        elif not is_made_by(network, key):
            inputs[key] = states.get(key, f"{name} reads it.")  # which refuses
    return inputs


def is_made_by(network: TensorDictModuleBase, key: NestedKey) -> bool:
    """Whether `network` writes keys under `key`.

    A sequence lists "params" in its in_keys although its own parts write ("params", "loc").
    """
    path = path_of(key)
    return any(out != path and is_under(out, path) for out in map(path_of, network.out_keys))


def as_tensordict(inputs: Inputs, states: States) -> TensorDict:
    """A new TensorDict of `inputs`, which a network may write into at any depth."""
    data = states.data
    names = None if time_dim_of(data) is None else list(data.names)
    result = new_tensordict({}, states.shape, data.device, names)
    for key, entry in inputs.items():
        result.set(key, entry.copy() if isinstance(entry, TensorDictBase) else entry)
    return result


def _is_plain_policy(network: TensorDictModuleBase) -> bool:
    if type(network) is not ProbabilisticTensorDictSequential:
        return False
    parts = layers.inner(network)
    if type(parts) is not nn.ModuleList or len(parts) != 2:
        return False

    body, head = cast(Any, parts)
    return (
        type(head) is ProbabilisticTensorDictModule
        and layers.is_plain(body)
        and all(key in body.out_keys for key in head.in_keys)
    )


def explain(error: Exception, name: str, inputs: Inputs, states: States) -> None:
    """Say what the network was given. Torch's complaint about a shape becomes a ShapeError."""
    given = ", ".join(
        f"{states.name(key)} {tuple(entry.shape) if is_dense(entry) else describe(entry)}"
        for key, entry in inputs.items()
    )
    if type(error) is RuntimeError and _ABOUT_SHAPES.search(str(error)):
        raise ShapeError(f"{name} can't take {given}: {error}") from error
    if not isinstance(error, Error):
        error.add_note(f"{name} was given {given}.")

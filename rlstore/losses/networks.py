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
    TensorDictModule,
    TensorDictModuleBase,
    set_interaction_type,
)
from torch import Tensor, nn
from torch.distributions import Distribution

from rlstore.errors import ArgumentError, EntryError, Error, ShapeError
from rlstore.losses import layers
from rlstore.losses.batch import NestedKey, States, path_of, per_step
from rlstore.ragged.operations import describe, is_dense
from rlstore.schema.keys import listed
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
    if reads is not None and reads not in network.in_keys:
        found = listed(map(path_of, network.in_keys))
        raise EntryError(f'{name} must read "{reads}", but its in_keys are {found}.')
    return network


def check_policy(network: TensorDictModuleBase) -> TensorDictModuleBase:
    """Return `network`, if it gives a distribution over "action"."""
    if not hasattr(network, "get_dist"):
        raise ArgumentError(
            f"actor_network must have get_dist(), but is a {type(network).__name__}. Use a "
            "ProbabilisticTensorDictSequential that ends in a ProbabilisticTensorDictModule."
        )
    drawn = list(getattr(network, "dist_sample_keys", ["action"]))
    if drawn != ["action"] or getattr(network, "return_composite", False):
        raise EntryError(
            'actor_network must end in one distribution, over "action", but draws '
            f"{listed(map(path_of, drawn))}."
        )
    return check_network("actor_network", network, "action")


def output(
    name: str, network: TensorDictModuleBase, key: str, states: States, action: object = None
) -> Any:
    """What `network` writes at `key`, or at its only out_key. `action` replaces the stored one."""
    inputs = inputs_of(name, network, states, action)
    try:
        if _is_plain(network) and len(network.out_keys) == 1:
            result = layers.call(_inner(network), *inputs.values())
            if isinstance(result, Tensor):
                return result
            return _written(network, result)[network.out_keys[0]]
        with set_interaction_type(InteractionType.DETERMINISTIC):
            written = network(as_tensordict(inputs, states))
    except Exception as error:
        _explain(error, name, inputs, states)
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


def distribution(network: TensorDictModuleBase, states: States) -> Distribution:
    """π(·|s)."""
    inputs = inputs_of("actor_network", network, states)
    try:
        if not _is_plain_policy(network):
            return network.get_dist(as_tensordict(inputs, states))
        body, head = _inner(network)
        written = _written(body, layers.call(_inner(body), *[inputs[key] for key in body.in_keys]))
        parameters = {
            path_of(argument)[-1]: written[key]
            for argument, key in zip(head.dist_keys, head.in_keys, strict=True)
        }
        return head.distribution_class(**parameters, **head.distribution_kwargs)
    except Exception as error:
        _explain(error, "actor_network", inputs, states)
        raise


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
    fix = f"{name} reads it."
    return {
        key: action
        if key == "action" and action is not None
        else states.filled(states.get(key, fix))
        for key in network.in_keys
    }


def as_tensordict(inputs: Inputs, states: States) -> TensorDict:
    """A new TensorDict of `inputs`, which a network may write into at any depth."""
    data = states.data
    names = None if time_dim_of(data) is None else list(data.names)
    result = new_tensordict({}, states.shape, data.device, names)
    for key, entry in inputs.items():
        result.set(key, entry.copy() if isinstance(entry, TensorDictBase) else entry)
    return result


def _inner(network: TensorDictModuleBase) -> Any:
    """`network.module`, without two failed attribute look-ups on the way."""
    module = network._modules.get("module")
    return network.module if module is None else module


def _is_plain(network: TensorDictModuleBase) -> bool:
    """Whether calling `network` does no more than pass its inputs, in order, to `network.module`.

    Going round the TensorDict then saves a tenth of the time of a small MLP.
    """
    return (
        type(network) is TensorDictModule
        and network._kwargs is None
        and network.method is None
        and not (network.method_kwargs or network._get_kwargs)
        and network.out_keys == network.out_keys_source
        and len(set(network.in_keys)) == len(network.in_keys)
        and layers.is_ordinary(network)
        and not layers.are_all_hooked()
    )


def _is_plain_policy(network: TensorDictModuleBase) -> bool:
    if type(network) is not ProbabilisticTensorDictSequential:
        return False
    parts = _inner(network)
    if type(parts) is not nn.ModuleList or len(parts) != 2:
        return False

    body, head = cast(Any, parts)
    return (
        type(head) is ProbabilisticTensorDictModule
        and _is_plain(body)
        and all(key in body.out_keys for key in head.in_keys)
    )


def _written(network: TensorDictModuleBase, result: object) -> dict[NestedKey, object]:
    """The outputs of a plain network by key, from what its module returned."""
    keys = network.out_keys
    if isinstance(result, (dict, TensorDictBase)) and all(key in result for key in keys):
        return {key: result[key] for key in keys}
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(keys):
        raise EntryError(
            f"A network with the out_keys {listed(map(path_of, keys))} returned "
            f"{len(results)} values."
        )
    return dict(zip(keys, results, strict=True))


def _explain(error: Exception, name: str, inputs: Inputs, states: States) -> None:
    """Say what the network was given. Torch's complaint about a shape becomes a ShapeError."""
    given = ", ".join(
        f"{states.name(key)} {tuple(entry.shape) if is_dense(entry) else describe(entry)}"
        for key, entry in inputs.items()
    )
    if type(error) is RuntimeError and _ABOUT_SHAPES.search(str(error)):
        raise ShapeError(f"{name} can't take {given}: {error}") from error
    if not isinstance(error, Error):
        error.add_note(f"{name} was given {given}.")

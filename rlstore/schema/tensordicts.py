"""Makes and reads TensorDicts without their checks. All private tensordict calls are here."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_dynamo_compiling


def new_tensordict(
    entries: Mapping[str, object],
    batch_size: torch.Size,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """Wrap `entries` without checking them, in a small part of the public constructor's time.

    The values are tensors or TensorDicts that already have this batch size and device.
    """
    if is_dynamo_compiling():
        return TensorDict._new_unsafe(entries, batch_size, device, names, False, False, False)
    data = TensorDict.__new__(TensorDict)
    data._device, data._tensordict = device, dict(entries)
    data._batch_size, data._td_dim_names = batch_size, names
    return data


def nested_tensordict(entries: Mapping[str, object], batch_size: torch.Size) -> TensorDict:
    """`new_tensordict`, where each dict among `entries` becomes a TensorDict too."""
    children = {
        name: nested_tensordict(entry, batch_size) if type(entry) is dict else entry
        for name, entry in entries.items()
    }
    return new_tensordict(children, batch_size)


def entries_of(data: TensorDictBase) -> Mapping[str, object]:
    """The top level of `data`, for reading only. Non-tensor entries stay wrapped."""
    if type(data) is TensorDict:
        return data._tensordict
    return {name: data.get(name) for name in data.keys()}  # noqa: SIM118


def put_entries(data: TensorDict, entries: Mapping[str, object]) -> None:
    """Set entries of a TensorDict from `new_tensordict`, again without checking them."""
    data._tensordict.update(entries)


def entry_at(data: TensorDict, key: tuple[str, ...]) -> Any:
    """The entry at a path in a TensorDict from `new_tensordict`."""
    for name in key:
        data = data._tensordict[name]
    return data


def find_at(data: Any, key: tuple[str, ...]) -> Any:
    """The entry at a path in any TensorDict, or None."""
    for name in key:
        kind = type(data)  # asking an abstract class about its instances is slow
        if kind is TensorDict:
            data = data._tensordict.get(name)
        elif data is None or kind is torch.Tensor or not isinstance(data, TensorDictBase):
            return None
        else:
            data = entries_of(data).get(name)
    return data


def put_at(data: TensorDict, key: tuple[str, ...], entry: object) -> None:
    """`put_entries`, for one entry at a path. Missing groups on the way are made."""
    for name in key[:-1]:
        if name not in data._tensordict:
            data._tensordict[name] = tensordict_like(data, {})
        data = data._tensordict[name]
    data._tensordict[key[-1]] = entry


def time_dim_of(data: TensorDictBase) -> int | None:
    """The batch dimension named "time", if there is one."""
    if not data._has_names():
        return None
    names = data.names
    return names.index("time") if "time" in names else None


def tensordict_like(
    model: TensorDictBase, entries: Mapping[str, object], other: TensorDictBase | None = None
) -> TensorDict | None:
    """Wrap `entries`, taken from `model` and `other`, with `model`'s batch size, device and names.

    Return None if they would need checking: unless both are plain TensorDicts that agree.
    """
    if type(model) is not TensorDict:
        return None
    batch_size, device, names = model._batch_size, model._device, model._td_dim_names
    if other is not None and not (
        type(other) is TensorDict and other._batch_size == batch_size and other._device == device
    ):
        return None
    return new_tensordict(entries, batch_size, device, names and list(names))

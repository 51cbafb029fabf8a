"""A simulator's observations as columns, one for each tensor in them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.collect.entries import Entry
from rlstore.collect.tensors.alarms import Alarms
from rlstore.errors import DtypeError, EntryError, ShapeError
from rlstore.schema.arrays import NATIVE, from_user_array, torch_dtype
from rlstore.schema.keys import Key, listed, show


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary dense tensor."""
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def is_numeric(value: Any) -> bool:
    """Whether `value` is a NumPy array of numbers."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def leaves_of(value: Any, key: Key = ("observation",)) -> dict[Key, Any]:
    """What is inside nested dicts and tuples, by key."""
    if isinstance(value, Tensor) or not isinstance(value, (Mapping, TensorDictBase, tuple)):
        return {key: value}
    leaves: dict[Key, Any] = {}
    for name, member in enumerate(value) if isinstance(value, tuple) else value.items():
        leaves |= leaves_of(member, (*key, str(name)))
    return leaves


def device_of(observation: Any) -> torch.device | None:
    """The device of the tensors in an observation, a card before the CPU. None if it has none."""
    devices = [x.device for x in leaves_of(observation).values() if isinstance(x, Tensor)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


class Observations:
    """Holds every observation to the keys, shapes and dtypes of the `first`.

    The space isn't asked: Isaac Lab's calls everything float32, and may leave keys out.
    """

    def __init__(self, first: Any, count: int, device: torch.device, alarms: Alarms) -> None:
        self._device, self._alarms = device, alarms
        self.entries = []
        for key, leaf in leaves_of(first).items():
            column = self._tensor(key, leaf)
            if column.shape[:1] != (count,):
                raise ShapeError(
                    f"{show(key)} has shape {tuple(column.shape)}, but there are {count} "
                    "environment(s).\nGive one row for each, or leave it out of the observation."
                )
            dtype = NATIVE.get(column.dtype, np.dtype(np.float32))  # NumPy lacks the small floats
            self.entries.append(Entry(key, tuple(column.shape[1:]), dtype))
        self._forms = {e.key: ((count, *e.shape), torch_dtype(e.dtype)) for e in self.entries}

    def read(self, leaves: dict[Key, Any], what: str = "observation") -> list[Tensor]:
        """The columns, in the order of `entries`. They may be the simulator's own memory."""
        if leaves.keys() != self._forms.keys():
            raise EntryError(
                f"The simulator's {what} has {listed(leaves)}, but its first observation had "
                f"{listed(self._forms)}.\nGive the same keys in both, also in any wrapper."
            )
        columns = []
        for key, (shape, dtype) in self._forms.items():
            column = self._tensor(key, leaves[key])
            if column.shape != shape:
                raise ShapeError(
                    f"{show(key)} has shape {tuple(column.shape)} in the simulator's {what}, but "
                    f"had {shape} in its first observation.\nKeep that shape, with a row for every "
                    "environment, also in any wrapper."
                )
            columns.append(self._alarms.cast(key, column, dtype))
        return columns

    def _tensor(self, key: Key, leaf: Any) -> Tensor:
        if is_numeric(leaf):
            leaf = from_user_array(leaf)
        if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.layout is not torch.strided:
            raise DtypeError(
                f"{show(key)} is {leaf!r:.80}, but a simulator's observations must be dense "
                "tensors.\nConvert it, or leave it out of the observation."
            )
        return leaf if leaf.device == self._device else leaf.to(self._device)

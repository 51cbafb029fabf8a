"""A simulator's observations as bundles, one for each tensor in them."""

from collections.abc import Mapping
from typing import TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.collect.tensors.alarms import Alarms
from rlstore.errors import DtypeError, EntryError, ShapeError
from rlstore.schema.arrays import NATIVE, from_user_array
from rlstore.schema.field import Spec
from rlstore.schema.foreign import record_of
from rlstore.schema.keys import Key, listed, show


def is_numeric(value: object) -> TypeGuard[np.ndarray]:
    """Whether `value` is a NumPy array of numbers."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def leaves_of(value: object, key: Key = ("observation",)) -> dict[Key, object]:
    """What is inside nested dicts, tuples and records, by key."""
    if isinstance(value, Tensor):
        return {key: value}
    if not isinstance(value, (Mapping, TensorDictBase, tuple)):
        fields = record_of(value, 1)
        return {key: value} if fields is None else leaves_of(fields, key)
    leaves: dict[Key, object] = {}
    for name, member in enumerate(value) if isinstance(value, tuple) else value.items():
        leaves |= leaves_of(member, (*key, str(name)))
    return leaves


def device_of(observation: object) -> torch.device | None:
    """The device of the tensors in an observation, a card before the CPU. None if it has none."""
    devices = [x.device for x in leaves_of(observation).values() if isinstance(x, Tensor)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


class Observations:
    """Holds every observation to the keys, shapes and dtypes of the `first`.

    The space isn't asked: Isaac Lab's calls everything float32, and may leave keys out.
    """

    def __init__(self, first: object, count: int, device: torch.device, alarms: Alarms) -> None:
        self._device, self._alarms = device, alarms
        self.specs = []
        for key, leaf in leaves_of(first).items():
            bundle = self._tensor(key, leaf)
            if bundle.shape[:1] != (count,):
                raise ShapeError(
                    f"{show(key)} has shape {tuple(bundle.shape)}, but there are {count} "
                    "environment(s).\nGive one row for each, or leave it out of the observation."
                )
            # A track on the host is a NumPy array, so NumPy must have the dtype.
            dtype = bundle.dtype if bundle.dtype in NATIVE else torch.float32
            self.specs.append(Spec(key, "dense", dtype, tuple(bundle.shape[1:])))
        self._expected = {e.key: ((count, *e.shape), e.dtype) for e in self.specs}

    def read(self, leaves: Mapping[Key, object], what: str = "observation") -> list[Tensor]:
        """The bundles, in the order of `specs`. They may be the simulator's own memory."""
        if leaves.keys() != self._expected.keys():
            raise EntryError(
                f"The simulator's {what} has {listed(leaves)}, but its first observation had "
                f"{listed(self._expected)}.\nGive the same keys in both, also in any wrapper."
            )
        bundles = []
        for key, (shape, dtype) in self._expected.items():
            bundle = self._tensor(key, leaves[key])
            if bundle.shape != shape:
                raise ShapeError(
                    f"{show(key)} has shape {tuple(bundle.shape)} in the simulator's {what}, but "
                    f"had {shape} in its first observation.\nKeep that shape, with a row for every "
                    "environment, also in any wrapper."
                )
            bundles.append(self._alarms.cast(key, bundle, dtype))
        return bundles

    def _tensor(self, key: Key, leaf: object) -> Tensor:
        if is_numeric(leaf):
            leaf = from_user_array(leaf)
        if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.layout is not torch.strided:
            raise DtypeError(
                f"{show(key)} is {leaf!r:.80}, but a simulator's observations must be dense "
                "tensors.\nConvert it, or leave it out of the observation."
            )
        return leaf if leaf.device == self._device else leaf.to(self._device)

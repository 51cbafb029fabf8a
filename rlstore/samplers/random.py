"""A buffer's own random numbers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.disk.streams import Json
from rlstore.schema.arrays import Array

Position = tuple[Mapping[str, Any], Tensor | None]
"""The states of the host's generator and of the device's."""


class Random:
    """A buffer's random generators, seeded with `seed`.

    `host` always draws in NumPy. `integers` draws on `device`, unless that is None.
    """

    def __init__(self, seed: int, device: torch.device | None) -> None:
        self.seed, self.device = seed, device
        if self.device is not None:
            self._generator = torch.Generator(self.device)
            self._generator.manual_seed(int(np.random.PCG64([seed, 0, 1]).random_raw()))

    @cached_property
    def host(self) -> np.random.Generator:
        """Made at its first use: seeding it would be a quarter of the time to make a buffer."""
        return np.random.Generator(np.random.PCG64([self.seed, 0]))

    def integers(self, high: int, count: int, on_host: bool) -> Array:
        if on_host or self.device is None:
            # A third of the time of `integers`. The product never rounds up to `high`, and no
            # value's chance is off by more than 2**-53.
            numbers = self.host.random(count)
            numbers *= float(high)
            return numbers.astype(np.int64)
        return torch.randint(high, (count,), device=self.device, generator=self._generator)

    @cached_property
    def name(self) -> int:
        """64 bits that tell this stream from others, wherever it stands."""
        return int(self.host.bit_generator.state["state"]["inc"]) >> 64

    def same_stream(self, other: "Random") -> bool:
        """Whether both draw from one stream of numbers, wherever they stand in it."""
        return bool(self.state()["inc"] == other.state()["inc"])

    def position(self) -> Position:
        """Where the streams stand, for `rewind`. It costs less than `state`."""
        return (
            self.host.bit_generator.state,
            None if self.device is None else self._generator.get_state(),
        )

    def rewind(self, position: Position) -> None:
        self.host.bit_generator.state, on_device = position
        if on_device is not None:
            self._generator.set_state(on_device)

    def state(self) -> Json:
        """Where the streams stand, as JSON values."""
        host = self.host.bit_generator.state
        # Hexadecimal, since most JSON readers would round these 128-bit integers.
        state = {name: hex(value) for name, value in host["state"].items()}
        state |= {"has_uint32": host["has_uint32"], "uinteger": host["uinteger"]}
        if self.device is not None:
            state[self.device.type] = self._generator.get_state().numpy().tobytes().hex()
        return state

    def restore(self, state: Json) -> None:
        vars(self).pop("name", None)
        self.host.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int(state["state"], 16), "inc": int(state["inc"], 16)},
            "has_uint32": state["has_uint32"],
            "uinteger": state["uinteger"],
        }
        if self.device is not None and self.device.type in state:
            saved = bytearray.fromhex(state[self.device.type])
            try:
                self._generator.set_state(torch.frombuffer(saved, dtype=torch.uint8))
            except RuntimeError as error:
                raise ValueError("its random state is malformed") from error

"""A buffer's own random numbers."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from rlstore.schema.arrays import Array


class Random:
    """`integers` draws on `device`, or in NumPy if that is None. `host` always draws in NumPy."""

    def __init__(self, seed: int, device: torch.device | None) -> None:
        self.seed, self.device = seed, device
        self.host = np.random.Generator(np.random.PCG64([seed, 0]))
        if self.device is not None:
            self._generator = torch.Generator(self.device)
            self._generator.manual_seed(int(np.random.PCG64([seed, 0, 1]).random_raw()))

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

    def position(self) -> Any:
        """Where the streams stand, for `rewind`. It costs less than `state`."""
        return self.host.bit_generator.state, self.device and self._generator.get_state()

    def rewind(self, position: Any) -> None:
        self.host.bit_generator.state = position[0]
        if self.device is not None:
            self._generator.set_state(position[1])

    def state(self) -> dict[str, Any]:
        """Where the streams stand, as JSON values."""
        host = self.host.bit_generator.state
        # Hexadecimal, since most JSON readers would round these 128-bit integers.
        state = {name: hex(value) for name, value in host["state"].items()}
        state |= {"has_uint32": host["has_uint32"], "uinteger": host["uinteger"]}
        if self.device is not None:
            state[self.device.type] = self._generator.get_state().numpy().tobytes().hex()
        return state

    def restore(self, state: dict[str, Any]) -> None:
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

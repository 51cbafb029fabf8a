"""A tensor that grows along its first dimension, and never changes what it has lent."""

import math
import sys

import torch
from torch import Tensor

from rlstore.errors import CapacityError

_FIRST_BYTES = 1 << 16  # small tapes start with room to spare, which saves the early doublings
_FIRST_LENGTH = 256


class Tape:
    """Reads are views of `data`. Writes go through `alias`, the same memory under another
    version counter, so they never fail a pending backward pass through a read.

    That is sound because positions `low` to `high`, which cover all that was lent, are never
    written: `reserve` moves the tape to fresh memory first.
    """

    __slots__ = ("alias", "capacity", "data", "high", "length", "low")

    def __init__(self, data: Tensor) -> None:
        """Hold `data` without a copy. All of it counts as lent, so it is never written."""
        self.data = data if torch.is_grad_enabled() else data.detach()
        self.alias = data.detach()
        self.length = self.capacity = data.shape[0]
        self.low, self.high = 0, self.length

    def read(self, start: int, stop: int) -> Tensor:
        if start < self.low:
            self.low = start
        if stop > self.high:
            self.high = stop
        return self.data[start:stop]

    def read_one(self, position: int) -> Tensor:
        if position < self.low:
            self.low = position
        if position >= self.high:
            self.high = position + 1
        return self.data[position]

    def peek(self, start: int, stop: int) -> Tensor:
        """A view that a later write may change, so the caller must not keep it."""
        return self.alias[start:stop]

    def reserve(self, start: int, stop: int) -> None:
        """Make these positions writable. The contents stay the same, also if this raises."""
        if stop > self.capacity:
            first = min(_FIRST_BYTES // max(self.nbytes(1), 1), _FIRST_LENGTH)
            self._move(max(stop, 2 * self.capacity, first))
        elif start < self.high and stop > self.low:
            self._move(self.capacity)

    def write(self, start: int, values: Tensor, filler: Tensor | int = 0) -> None:
        """Write to reserved positions. Any before them that hold nothing yet get `filler`."""
        stop = start + values.shape[0]
        if start > self.length:
            self.alias[self.length : start] = filler
        if stop > start:
            self.alias[start:stop] = values
        self.length = max(self.length, stop)

    def nbytes(self, length: int) -> int:
        return length * math.prod(self.data.shape[1:]) * self.data.itemsize

    def _move(self, capacity: int) -> None:
        old = self.alias
        with torch.inference_mode(False):  # the tape outlives the caller's mode
            try:
                data = torch.empty(capacity, *old.shape[1:], dtype=old.dtype, device=old.device)
            except RuntimeError as error:
                raise CapacityError(
                    f"needs {self.nbytes(capacity):,} bytes on {old.device}, which can't be "
                    "allocated.\nCheck t, or split the rollout among several workspaces."
                ) from error
            if self.length:
                data[: self.length] = old[: self.length]
            self.data, self.alias = data, data.data
        self.capacity, self.low, self.high = capacity, sys.maxsize, 0

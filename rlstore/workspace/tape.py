"""The memory of a numeric variable."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.atomic import publish
from rlstore.errors import CapacityError
from rlstore.schema.arrays import to_numpy, to_tensor

_FIRST_BYTES = 1 << 16  # small tapes start with room to spare, which saves the early doublings
_FIRST_LENGTH = 256


class Tape:
    """A tensor that grows along its first dimension. A write never changes an earlier read.

    Reads are views of `data`. Writes go through `alias`, the same memory under another
    version counter, so they never fail a pending backward pass through a read.

    That is sound because positions `low` to `high`, which cover all that was read, are never
    written: `reserve` moves the tape to fresh memory first.

    Host memory that the tape allocated is also `array`, and each read of it has a storage object
    of its own. A plain view would pickle the whole tape. Worse, a torch.multiprocessing queue
    would move the tape to shared memory from another thread, and lose the writes made meanwhile.
    """

    __slots__ = ("address", "alias", "array", "capacity", "data", "high", "last", "length", "low")

    def __init__(self, data: Tensor) -> None:
        """Hold `data` without a copy. All of it counts as read, so it is never written."""
        self.data = data if torch.is_grad_enabled() else data.detach()
        self.alias = data.detach()
        self.array: Any = None
        self.address = 0
        self.last: tuple[int, int, Tensor] | None = None
        self.length = self.capacity = data.shape[0]
        self.low, self.high = 0, self.length

    def read(self, start: int, stop: int) -> Tensor:
        if start < self.low:
            self.low = start
        if stop > self.high:
            self.high = stop
        if self.array is None:
            return self.data[start:stop]
        # Torch only notices that `x[1:] = y[:-1]` overlaps if the two have one storage.
        last = self.last
        if last and last[1] == stop and last[0] == start and not last[2].is_shared():
            return self._as_view(last[2])
        host = self._wrap(self.array[start:stop])
        self.last = start, stop, host
        return self._as_view(host)

    def read_one(self, position: int) -> Tensor:
        if position < self.low:
            self.low = position
        if position >= self.high:
            self.high = position + 1
        if self.array is None:
            return self.data[position]
        return self._as_view(self._wrap(self.array[position]))

    def _wrap(self, array: np.ndarray) -> Tensor:
        if torch.is_inference_mode_enabled():  # a read may be learned from afterwards
            with torch.inference_mode(False):
                return self._wrap(array)
        return to_tensor(array, self.data.dtype)

    def _as_view(self, host: Tensor) -> Tensor:
        """`host` under the version counter of all reads, so autograd notices in-place edits."""
        view = self.data.detach()
        view.data = host
        return view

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
            publish(self._hold, data, data.data, to_numpy(data) if data.is_cpu else None)

    def _hold(self, data: Tensor, alias: Tensor, array: np.ndarray | None) -> None:
        self.data, self.alias, self.array, self.last = data, alias, array, None
        self.address = 0 if array is None else data.data_ptr()
        self.capacity, self.low, self.high = data.shape[0], sys.maxsize, 0

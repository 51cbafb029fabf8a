"""Memory: named arrays and a document that describes them, changed all at once or not at all."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rlstore.errors import CapacityError
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.system import require_posix

Shape = tuple[int, ...]


class Memory:
    """The process's own heap. A new kind of memory overrides the methods with an underscore."""

    device: torch.device | None = None  # where values live; None for NumPy arrays
    durable = False  # whether the arrays can outlive a writer that is killed
    is_shared = False
    is_mapped = False  # if so, a forked child would see and spoil its parent's arrays
    closed = False

    def __init__(self) -> None:
        self.blocks: dict[str, Array] = {}
        self.document: dict[str, Any] | None = None
        self.changes = 0
        self._changing = False

    def block(
        self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool = True, zeros: bool = True
    ) -> Array:
        """The array called `name`. During a change, one that doesn't exist is created."""
        if name not in self.blocks:
            if not self._changing:
                raise ValueError(f"it lacks the array {name!r}")
            return self.create(name, shape, dtype, on_host, zeros)
        array = self.blocks[name]
        if tuple(array.shape) != shape or array.dtype not in (dtype, numpy_dtype(dtype)):
            raise ValueError(f"the array {name!r} should be {dtype} {shape}")
        return array

    def create(
        self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool = True, zeros: bool = True
    ) -> Array:
        """A new array, in place of any other called `name`. Without `zeros`, it holds anything."""
        with self.change():
            self.blocks[name] = array = self._allocate(shape, dtype, on_host, zeros)
        return array

    @contextmanager
    def change(self) -> Iterator[None]:
        """Keep the edits to `blocks` and `document` only if the body succeeds."""
        if self._changing:
            yield
            return
        before = dict(self.blocks), self.document
        self._changing = True
        try:
            yield
            self._publish()
            self.changes += 1
        except BaseException:
            self.blocks, self.document = before
            self.refresh()  # an interrupt may have come just after the change was published
            raise
        finally:
            self._changing = False
            self._sweep()

    def check_room(self, nbytes: int) -> None:
        """Refuse at once what can never be held, rather than when the pages are touched."""
        limit = _machine_bytes()
        if nbytes > limit:
            raise CapacityError(
                f"This needs {nbytes:,} bytes, but the machine has {limit:,} bytes of memory. "
                "Nothing was written.\nLower max_size, or use a LazyMemmapStorage."
            )

    def write(self, array: Array, start: int, values: Array) -> None:
        """Set the rows of `array` from `start` on."""
        array[start : start + len(values)] = values

    def refresh(self) -> None:
        """Pick up the changes of other processes."""

    def shared(self) -> "Memory":
        """Memory of this kind that processes can share: this one, or a new and empty one."""
        from rlstore.columns.arena import Arena

        require_posix("A shared buffer", "Leave shared=True out, and use threads or Ray.")
        return Arena(on_disk=False).shared()

    def let_go(self) -> None:
        """Let others open this memory anew: the processes that share it won't use it again."""

    def close(self) -> None:
        self.blocks, self.closed = {}, True

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        Memory.check_room(self, nbytes)
        try:
            return (np.zeros if zeros else np.empty)(shape, numpy_dtype(dtype))
        except (MemoryError, ValueError):
            raise CapacityError(
                f"{nbytes:,} bytes can't be allocated. Nothing was written.\n"
                "Lower max_size, or use a LazyMemmapStorage."
            ) from None

    def _publish(self) -> None:
        """Make `blocks` and `document` what other processes find, in one step."""

    def _sweep(self) -> None:
        """Free what was allocated but isn't in `blocks`."""


class DeviceMemory(Memory):
    """Values as tensors on a device. Bookkeeping stays on the host."""

    device: torch.device

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def check_room(self, nbytes: int) -> None:
        """The device's allocator commits at once, so it refuses by itself."""

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        if on_host:
            return super()._allocate(shape, dtype, on_host, zeros)
        try:
            with torch.inference_mode(False):  # or later writes outside that mode would fail
                return torch.zeros(shape, dtype=dtype, device=self.device)
        except RuntimeError as error:
            raise CapacityError(
                f"{math.prod(shape) * dtype.itemsize:,} bytes can't be allocated on {self.device}. "
                "Nothing was written.\nLower max_size, or keep the storage on the CPU."
            ) from error


def _machine_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        return math.inf

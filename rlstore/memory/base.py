"""Memory: named arrays and a document that describes them, changed all at once or not at all."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from rlstore.atomic import always, publish
from rlstore.disk.streams import Json
from rlstore.errors import CapacityError
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.system.limits import machine_bytes, memory_left, memory_limit
from rlstore.system.pages import private_zeros

T = TypeVar("T")
Shape = tuple[int, ...]

_MARGIN = 128 << 20  # bytes kept free below a memory limit, so that the program can go on


class Memory:
    """Allocates a storage's named arrays, which are called blocks, and keeps its JSON `document`.

    This class uses the process's heap. A new kind of memory overrides the methods with an
    underscore.
    """

    device: torch.device | None = None  # where values live; None for NumPy arrays
    durable = False  # whether the arrays can outlive a writer that is killed
    in_ram = True  # whether values take memory as they are written, which only swap can relieve
    is_shared = False
    is_mapped = False  # if so, a forked child would see and spoil its parent's arrays
    closed = False

    def __init__(self) -> None:
        self.blocks: dict[str, np.ndarray] = {}  # `DeviceMemory` also has tensors here
        self.document: Json | None = None
        self.changes = 0
        self._changing = False

    @overload
    def block(self, name: str, shape: Shape, dtype: torch.dtype) -> np.ndarray: ...
    @overload
    def block(
        self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool = True
    ) -> Array: ...
    def block(
        self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool = True, zeros: bool = True
    ) -> Array:
        """The array called `name`. During a change, one that doesn't exist is created.

        Without `zeros`, a new one may hold anything.
        """
        if name not in self.blocks:
            if not self._changing:
                raise ValueError(f"it lacks the array {name!r}")
            return self._add(name, shape, dtype, on_host, zeros)
        array = self.blocks[name]
        if tuple(array.shape) != shape or array.dtype not in (dtype, numpy_dtype(dtype)):
            raise ValueError(f"the array {name!r} should be {dtype} {shape}")
        return array

    @overload
    def create(self, name: str, shape: Shape, dtype: torch.dtype) -> np.ndarray: ...
    @overload
    def create(self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool) -> Array: ...
    def create(self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool = True) -> Array:
        """A new array of zeros, in place of any other called `name`."""
        return self.change(partial(self._add, name, shape, dtype, on_host, zeros=True))

    def _add(
        self, name: str, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool
    ) -> Array:
        self.blocks[name] = array = self._allocate(shape, dtype, on_host, zeros)  # type: ignore[assignment]
        return array

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """`block`, for an array on the device of a memory that has one."""
        array = self.block(name, shape, dtype, on_host=False)
        assert isinstance(array, Tensor)
        return array

    def create_copy(self, name: str, integers: np.ndarray) -> np.ndarray:
        """`create`, for an array of int64 that no process may find before it has these values."""

        def fill() -> np.ndarray:
            array = self.create(name, integers.shape, torch.int64)
            array[...] = integers
            return array

        return self.change(fill)

    def change(self, prepare: Callable[[], T], adopt: Callable[[T], None] = lambda _: None) -> T:
        """Keep the edits of `prepare` to `blocks` and `document`, only if it succeeds.

        `adopt` gets its result, and is published with the edits.
        """
        if self._changing:
            adopt(result := prepare())
            return result
        before, count = (dict(self.blocks), self.document), self.changes + 1

        def store(result: T) -> T:
            if self.changes != count:
                self._publish()
                self.changes = count
            adopt(result)
            return result

        def attempt() -> T:
            self._changing = True
            with self.in_order():  # a pool that grows is copied whole
                result = prepare()
            return publish(store, result)

        def tidy() -> None:
            if self.changes != count:
                self.blocks, self.document = before
                self.refresh()  # `_publish` may have failed after the step that counts
            self._changing = False
            self._sweep()

        return always(attempt, tidy)

    def check_room(self, nbytes: int) -> None:
        """Refuse at once what can never be held, rather than when the pages are touched."""
        limit = machine_bytes()
        if nbytes > limit:
            raise CapacityError(
                f"This needs {nbytes:,} bytes, but the machine has {limit:,} bytes of memory. "
                "Nothing was written.\nLower max_size, or use a LazyMemmapStorage."
            )

    def fits(self, nbytes: int) -> bool:
        """Whether so many more bytes could be written under the process's memory limit."""
        return not self.in_ram or _spare(nbytes, 0) >= 0

    def claim(self, nbytes: int, held: int = 0) -> float:
        """Refuse to write to so many untouched bytes if the system would kill the process for it.

        Return how many more can be written without asking. `held` have been written before.
        """
        return claim_ram(nbytes, held) if self.in_ram else math.inf

    def write(self, array: Array, start: int, values: Array) -> None:
        """Set the rows of `array` from `start` on."""
        array[start : start + len(values)] = values  # type: ignore[assignment]

    def in_order(self) -> AbstractContextManager[None]:
        """A context in which whole arrays are read, so that a disk should read ahead."""
        return nullcontext()

    def refresh(self) -> None:
        """Pick up the changes of other processes."""

    def renew(self) -> None:
        """Start again if this memory was taken away before it had a document."""

    def let_go(self) -> None:
        """Let others open this memory anew: the processes that share it won't use it again."""

    def close(self) -> None:
        self.blocks, self.closed = {}, True

    def _allocate(self, shape: Shape, dtype: torch.dtype, on_host: bool, zeros: bool) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        Memory.check_room(self, nbytes)
        try:
            return (private_zeros if zeros else np.empty)(shape, numpy_dtype(dtype))
        except (MemoryError, OSError, ValueError):
            raise CapacityError(
                f"{nbytes:,} bytes can't be allocated. Nothing was written.\n"
                "Lower max_size, or use a LazyMemmapStorage."
            ) from None

    def _publish(self) -> None:
        """Make `blocks` and `document` what other processes find, in one step."""

    def _sweep(self) -> None:
        """Free what was allocated but isn't in `blocks`."""


class DeviceMemory(Memory):
    """Memory whose values are tensors on a device. Bookkeeping stays on the host."""

    device: torch.device
    in_ram = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._deferred: list[tuple[Tensor, int, Tensor]] | None = None

    def write(self, array: Array, start: int, values: Array) -> None:
        if self._deferred is None or isinstance(array, np.ndarray):
            super().write(array, start, values)
        else:
            self._deferred.append((array, start, values))  # type: ignore[arg-type]

    def deferring(self, function: Callable[[], None]) -> list[tuple[Tensor, int, Tensor]]:
        """Call `function`, and return its writes to the device for the caller to make together."""
        writes: list[tuple[Tensor, int, Tensor]] = []

        def collect() -> None:
            self._deferred = writes
            function()

        always(collect, lambda: setattr(self, "_deferred", None))
        return writes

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


def claim_ram(nbytes: int, held: int = 0) -> float:
    """`Memory.claim`, for bytes that are in RAM."""
    spare = _spare(nbytes, held)
    if spare < 0:
        raise CapacityError(
            f"This needs {nbytes:,} more bytes of memory, but only {int(max(nbytes + spare, 0)):,} "
            f"can be spared under this process's limit (cgroup) of {memory_limit():,}. Nothing was "
            "written.\nRaise the limit, lower max_size, or use a LazyMemmapStorage on a disk."
        )
    # Other buffers and processes draw on the same limit.
    return spare if spare == math.inf else min(spare / 4, _MARGIN / 2)


def _spare(nbytes: int, held: int) -> float:
    """The bytes left under the limit after `nbytes` more, at least. Negative if they don't fit."""
    limit = memory_limit()
    if limit == math.inf:
        return limit
    margin = min(_MARGIN, limit // 16)
    if not held and nbytes < margin // 4:  # too little to be worth reading the usage
        return margin // 4 - nbytes
    return memory_left(held) - margin - nbytes

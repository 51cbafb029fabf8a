"""Observations and next observations, stored so that what repeats is held once.

A *plane* is one channel of an image, or the whole of any other observation. Frames that were
stacked, or joined on the channels, are runs of planes, so their number needn't be declared.

A storage's `frame_stack` does this for steps of any stream in any order. Here the step before is
always in the row above, so a write is one compiled loop, and faster than two plain copies.
"""

import math
from typing import Any

import numpy as np

from rlstore import kernels
from rlstore.errors import UnsupportedError

Step = tuple[np.ndarray, np.ndarray]
"""The bytes of every environment's observation, and those of the next ones."""

_USED = 0  # as in `kernels.planes`, which mustn't be imported before a write
_BYTE = np.dtype(np.uint8)
_LEAST_PLANE = 256  # bytes below which a plane's bookkeeping would eat much of the saving
_MOST_PLANES = 64  # each new plane is compared with all the others of its step
_SLACK = 1.25  # costs only addresses: a page takes no memory until it is written


def channel_axis(shape: tuple[int, ...], itemsize: int) -> int | None:
    """0 or -1, whichever end of an image's shape is shorter. None if `shape` is no image's."""
    if len(shape) < 2:
        return None
    axis = 0 if shape[0] <= shape[-1] else -1
    fits = 0 < shape[axis] <= _MOST_PLANES
    return axis if fits and math.prod(shape) // shape[axis] * itemsize >= _LEAST_PLANE else None


class Planes:
    """A pool of planes, and a table of those that make up each observation and its next one.

    `shape` is `[rows, envs, *observation]`. A plane's place is reused once no row names it.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        rows, envs, item = shape[0], shape[1], shape[2:]
        axis = channel_axis(item, dtype.itemsize)
        self._depth = 1 if axis is None else item[axis]
        self._last = axis == -1 and self._depth > 1
        self._width = math.prod(item) // self._depth * dtype.itemsize
        self._fours = self._depth == 4 and dtype.itemsize == 1 and np.little_endian
        self._table = np.zeros((rows, envs, 2 * self._depth), np.uint32)
        self._counters = np.array([1, 0, 1], np.int64)
        self._step = 2 * envs * self._depth  # the most planes that one write can need
        first = np.zeros(self._width, np.uint8), np.zeros(1, np.uint32), np.zeros(1, np.uint32)
        self._arrays = first  # the pool, the uses of each plane, and a stack of the free ones
        self._grow(1)
        # Room for a step whose planes aren't one after another as it comes.
        ordered = (item[-1], *item[:-1]) if self._last else item
        self._sides = np.empty((2, envs, *ordered), dtype)

    @property
    def nbytes(self) -> int:
        """The bytes that have been written to, which are those that take memory."""
        return int(self._counters[_USED]) * (self._width + 8) + self._table.nbytes

    @property
    def least_bytes(self) -> int:
        """What a full buffer needs if each step brings one new plane."""
        return self.shape[0] * self.shape[1] * self._width

    def _grow(self, each: float) -> None:
        """Make room for `each` new planes in every step of a full buffer, and for one write."""
        (pool, uses, free), used = self._arrays, int(self._counters[_USED])
        wanted = max(self.shape[0] * self.shape[1] * each, used)
        size = min(math.ceil(wanted * _SLACK), self._table.size) + self._step + 1
        larger = np.empty(size * self._width, np.uint8), *np.zeros((2, size), np.uint32)
        larger[0][: used * self._width] = pool[: used * self._width]
        larger[1][:used], larger[2][:used] = uses[:used], free[:used]
        self._arrays = larger  # type: ignore[assignment]

    def prepare(self, observation: np.ndarray, following: np.ndarray, rows: int) -> Step:
        """Make room for one step of every environment, and lay it out. `rows` are in use."""
        used, free, _ = self._counters.tolist()
        if used - free + self._step > len(self._arrays[1]):
            # Growing copies the pool, so go straight to what a full buffer is likely to need.
            # Fewer planes than it has steps would mislead.
            telling = rows and used > self.shape[0] * self.shape[1]
            self._grow(used / (rows * self.shape[1]) if telling else 1)
        return self._in_planes(observation, 0), self._in_planes(following, 1)

    def _in_planes(self, given: np.ndarray, side: int) -> np.ndarray:
        """The bytes of `given`, one plane after another."""
        if self._last or not given.flags.carray or given.dtype != self.dtype:
            out = self._sides[side]
            # VecTransposeImage hands over views of images whose channels are last in memory.
            pixels = given if self._last else given.transpose(0, *range(2, given.ndim), 1)
            if self._fours and pixels.flags.carray and given.dtype == self.dtype:
                kernels.planes.split_fours(_byte_rows(pixels), _byte_rows(out))
            else:
                out[...] = np.moveaxis(given, -1, 1) if self._last else given
            given = out
        return given.ravel().view(_BYTE)

    def store(self, row: int, step: Step) -> None:
        """Write a prepared step to `row`. This is a step for `publish`."""
        kernels.planes.store(*self._arrays, self._counters, self._table, row, *step)

    def take(self, side: int, steps: np.ndarray) -> np.ndarray:
        """Observations (side 0) or next ones (1), for flat `steps`, each `row * envs + env`."""
        planes = self._table.reshape(-1, 2, self._depth)[steps, side]
        pool, item = self._arrays[0].reshape(-1, self._width), self.shape[2:]
        if self._last and self._fours:
            out = np.empty((len(steps), *item), self.dtype)
            kernels.planes.join_fours(pool, planes, _byte_rows(out))
            return out
        found = pool.take(planes, 0).view(self.dtype).reshape(len(steps), *self._sides.shape[2:])
        return np.ascontiguousarray(np.moveaxis(found, 1, -1)) if self._last else found

    def __getstate__(self) -> dict[str, object]:
        used = int(self._counters[_USED])
        pool, uses, free = self._arrays
        return {**vars(self), "_arrays": (pool[: used * self._width], uses[:used], free[:used])}


class Side:
    """The observations or the next observations in a `Planes`. It is read as an array is."""

    def __init__(self, planes: Planes, side: int) -> None:
        self.planes, self.side = planes, side
        self.shape, self.dtype, self.ndim = planes.shape, planes.dtype, len(planes.shape)

    @property
    def nbytes(self) -> int:
        """The bytes held. Both sides share them, and the first counts them."""
        return 0 if self.side else self.planes.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if type(index) is tuple else (index,)
        lead, rest = parts[:2], parts[2:]
        simple = all(type(part) is slice or np.ndim(part) == 0 for part in rest)
        if not simple or any(p is None or p is ... or _is_mask(p) for p in lead if len(parts) > 1):
            return np.asarray(self)[index]
        steps = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2])[lead]
        found = self.planes.take(self.side, steps.ravel()).reshape(*steps.shape, *self.shape[2:])
        return found[(*[slice(None)] * steps.ndim, *rest)]

    def __setitem__(self, index: object, value: object) -> None:
        raise UnsupportedError(
            "Steps share these observations, so they can't be assigned. Nothing was changed.\n"
            "Write steps with add(), or pass dedupe=False to keep observations in plain arrays."
        )

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _is_mask(part: object) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool and part.ndim > 1


def _byte_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), math.prod(array.shape[1:])).view(_BYTE)

"""Arrays on their way to a checkpoint, and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]
"""A JSON object that is saved. One that was read may hold anything: see `manifest.malformed`."""

CHUNK_BYTES = 4 << 20


class Chunked(NamedTuple):
    """An array that arrives as consecutive runs of rows, so that it never has to exist whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Iterable[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Chunked":
        return cls(array.shape, array.dtype, [array])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def collect(self) -> np.ndarray:
        """A copy of the whole array."""
        out, start = np.empty(self.shape, self.dtype), 0
        for chunk in self.chunks:
            out[start : start + len(chunk)] = chunk
            start += len(chunk)
        return out


class Source(ABC):
    """Saved arrays by name, and the JSON `content` that says what they are."""

    kind: str
    content: Json

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def dtype(self, name: str) -> np.dtype: ...

    @abstractmethod
    def _copy(self, name: str, out: np.ndarray) -> None: ...

    @property
    def nbytes(self) -> int:
        return sum(math.prod(self.shape(name)) * self.dtype(name).itemsize for name in self.names())

    def read_into(self, name: str, out: np.ndarray) -> None:
        """Fill the contiguous array `out`, which must have the saved shape and dtype."""
        if (out.shape, out.dtype) != (self.shape(name), self.dtype(name)):
            raise ValueError(f"the array {name!r} should be {out.dtype} {out.shape}")
        self._copy(name, out)

    def read(
        self,
        name: str,
        shape: tuple[int | None, ...] | None = None,
        dtype: np.dtype | type | None = None,
    ) -> np.ndarray:
        """The whole array. It must have `shape`, where None is any size, and `dtype`."""
        saved = self.shape(name)
        if shape is not None and (
            len(shape) != len(saved)
            or any(size not in (None, found) for size, found in zip(shape, saved, strict=True))
        ):
            raise ValueError(f"the array {name!r} has shape {saved}, not {shape}")
        out = np.empty(saved, self.dtype(name) if dtype is None else dtype)
        self.read_into(name, out)
        return out


class Arrays(Source):
    """A `Source` whose arrays are in memory, such as those of a state dict."""

    def __init__(self, kind: str, content: Json, arrays: dict[str, np.ndarray]) -> None:
        self.kind, self.content, self._arrays = kind, content, arrays

    def names(self) -> list[str]:
        return list(self._arrays)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def dtype(self, name: str) -> np.dtype:
        return self._arrays[name].dtype

    def _copy(self, name: str, out: np.ndarray) -> None:
        out[...] = self._arrays[name]


def raw(array: np.ndarray) -> memoryview:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data

"""What a storage asks of the rows of one part."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore.disk.streams import CHUNK_BYTES, Chunked, Source
from rlstore.schema.arrays import Array, to_numpy, to_tensor
from rlstore.schema.parts import PartData
from rlstore.slots.base import Runs, Slots, Stored
from rlstore.system.pages import Stretches

Given = TypeVar("Given")  # the rows that a column is asked to write
Many = TypeVar("Many")  # those rows once they are staged
One = TypeVar("One")  # the staged row of a single item


class Located(NamedTuple):
    """Where the rows of n slots lie in a pool, for a kernel that gathers them itself."""

    values: Array
    spans: np.ndarray  # [n, spans of a row, 1 + rank]: an address, then the extents
    shape: tuple[int, ...] | None  # of a row that is made of frames of one size


class Readable(ABC):
    """Anything that rows can be read from: a column, or one of two entries that share a column."""

    found_on_host = True  # whether `take` needs its slots on the host

    @abstractmethod
    def take(self, slots: np.ndarray) -> PartData:
        """A fresh copy of the rows at `slots`, which may be a tensor unless `found_on_host`."""

    def locate(self, slots: np.ndarray) -> Located | None:
        """Where the rows at `slots` lie, if that is in a pool on a device."""
        return None

    def footprint(self, slots: np.ndarray) -> Iterator[Stretches]:
        """The stretches of mapped arrays that `take` would read, to be fetched ahead of it.

        Working out a stretch may read the stretches that came before it.
        """
        return iter(())


class Column(Readable, Generic[Given, Many, One]):
    """The stored values of one part of an entry, with a row for each slot.

    A write has three steps: `make_room` if needed, `stage`, and the copy. The copy can't fail and
    may be repeated, so it can be a step for `atomic.publish`.
    """

    grows = False  # whether `fits` and `make_room` matter
    stages = False  # whether `stage` and `stage_one` do

    @abstractmethod
    def put(self, slot: int, row: One) -> None:
        """Write the part of one item."""

    @abstractmethod
    def write(self, start: int, rows: Many) -> None:
        """Write consecutive slots from `start`, going on at 0 after the last."""

    @abstractmethod
    def scatter(self, slots: np.ndarray, rows: Many) -> None:
        """Write distinct slots."""

    @abstractmethod
    def export(self, slots: Slots) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds for the stored rows."""

    @abstractmethod
    def restore(self, source: Source, slots: Slots) -> None:
        """Fill this new column from what `export` gave, or from a live folder."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes held, slack included."""

    def extents(self, slots: np.ndarray) -> np.ndarray:
        """The extents of the pooled rows at `slots`."""
        raise NotImplementedError

    def upcoming(self, start: int, count: int) -> Iterator[Stretches]:
        """About where `count` rows written from slot `start` on would go in mapped arrays."""
        return iter(())

    def fits(self, rows: Given) -> bool:
        """Whether `rows` can be written without `make_room`."""
        return True

    def make_room(self, rows: Given, kept: Stored, leaving: Runs) -> None:
        """Prepare to write `rows` once the slots `leaving` are given up. No row is changed."""

    def stage(self, rows: Given) -> Many:
        """Convert `rows` for `write` or `scatter`. That holds until the column next changes."""
        return rows  # type: ignore[return-value]

    def stage_one(self, row: Given) -> One:
        """Convert the row of one item for `put`."""
        return row  # type: ignore[return-value]

    def release(self, slots: np.ndarray) -> None:
        """Let go of the rows of items that have left, if `make_room` wouldn't find their space."""

    def rebind(self) -> None:
        """Pick up arrays that another process has replaced."""

    def check(self, slots: Slots) -> None:
        """Raise a ValueError if bookkeeping that came from disk is impossible."""


def chunked(array: Array, count: int) -> Chunked:
    """The first `count` rows of `array`, for a checkpoint."""
    rows = array[:count]
    if not isinstance(rows, Tensor):
        return Chunked.of(rows)

    def chunks() -> Iterator[np.ndarray]:
        for chunk in rows.split(rows_per_chunk(rows)):
            yield to_numpy(chunk)

    return Chunked(tuple(rows.shape), to_numpy(rows[:0]).dtype, chunks())


def fill_from(source: Source, name: str, array: Array, least: int) -> None:
    """Read the array `name`, which has at least `least` rows, into the first rows of `array`."""
    shape = source.shape(name)
    if not (shape and least <= shape[0] <= len(array) and shape[1:] == tuple(array.shape[1:])):
        raise ValueError(f"the array {name!r} has shape {shape}, which doesn't fit the entries")
    rows = array[: shape[0]]
    if not isinstance(rows, Tensor):
        source.read_into(name, rows)
        return
    host = np.empty(shape, to_numpy(rows[:0]).dtype)
    source.read_into(name, host)
    with torch.no_grad():
        rows.copy_(to_tensor(host, rows.dtype))


def rows_per_chunk(array: Array) -> int:
    return max(CHUNK_BYTES // max(array[:1].nbytes, 1), 1)

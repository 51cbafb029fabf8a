"""What a transfer does, and the plain way to do it: one column at a time."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rlstore.columns.column import Column, Readable
from rlstore.memory.base import Memory
from rlstore.schema.parts import Payload, blank, select

C = TypeVar("C", bound=Readable, covariant=True)


class Undrawn(NamedTuple):
    """Slots that are yet to be drawn uniformly, by the first kernel on the card that needs them."""

    out: Tensor  # int64 [n], where that kernel leaves the slots
    lottery: tuple[int, ...]  # see `kernels.fused.uniform`


Index = np.ndarray | Tensor | Undrawn
"""Flat slots that hold items. On a card with kernels, slot -1 in a tensor reads as zeros."""

Note = tuple[int, int, int]
"""An address on a card with kernels, and two integers that the launch of a write leaves there."""
NO_NOTE = (0, 0, 0)
StagedRows = list[Any]
"""For each column, what its `stage` or `stage_one` returned. The type is that column's own."""


class Transfer(Generic[C]):
    """Reads and writes the rows of several `columns` at once, here one column at a time.

    A payload has one part for each column, in their order. To be written to, the columns must be
    `Column`s, and each part must be where its column is and have been through its `stage`.
    """

    def __init__(self, memory: Memory, columns: Sequence[C]) -> None:
        self.memory, self.columns = memory, list(columns)

    def gather(self, slots: Index | list[Index], padding: np.ndarray | None = None) -> Payload:
        """Fresh copies of the rows at `slots`. A list has the slots of each column.

        Where the mask `padding` is set, the rows are zeros or empty.
        """
        rows = self._gather(slots)
        return rows if padding is None else [blank(part, padding) for part in rows]

    def expect_runs(self) -> None:
        """Take note that the slots of gathers will often be consecutive."""

    def _gather(self, slots: Any) -> Payload:
        return [c.take(s) for c, s in zip(self.columns, self._each(slots), strict=True)]

    def _each(self, slots: Any) -> list[Any]:
        return slots if type(slots) is list else [slots] * len(self.columns)

    def pick(self, payload: Payload, index: np.ndarray) -> Payload:
        """A copy of the rows at `index` of a payload that is where the columns are."""
        return [select(part, index) for part in payload]

    def put(self: "Transfer[Column]", slot: int, item: StagedRows) -> None:
        """Write one item, whose fixed parts have no batch dimension."""
        for column, row in zip(self.columns, item, strict=True):
            column.put(slot, row)

    def write(
        self: "Transfer[Column]", start: int, payload: StagedRows, count: int, note: Note = NO_NOTE
    ) -> None:
        """Write `count` consecutive slots from `start`, going on at 0 after the last."""
        for column, rows in zip(self.columns, payload, strict=True):
            column.write(start, rows)

    def scatter(self: "Transfer[Column]", slots: np.ndarray, payload: StagedRows) -> None:
        """Write distinct slots."""
        for column, rows in zip(self.columns, payload, strict=True):
            column.scatter(slots, rows)

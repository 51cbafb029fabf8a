"""A whole variable as plain data, and the ways to derive one from others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlstore.ragged.layout import Packed, concat, offsets_of, take_rows, take_units, units_of
from rlstore.schema.leaves import Leaf

# The bits of a step's mark.
DENSE = 1  # it was set as one dense tensor, and reads as one even if the variable is ragged
SKIPPED = 2  # some of its elements were never written, and hold filler
BLANK = 4  # all of them do
UNWRITTEN = SKIPPED | BLANK


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The unchanging contents of a variable: a leaf with batch `(T, B)`, and a mark a step."""

    leaf: Leaf
    marks: np.ndarray

    @staticmethod
    def of(leaf: Leaf) -> "Snapshot":
        """A leaf whose steps are all written."""
        return Snapshot(leaf, np.full(leaf.batch[0], mark_of(leaf), np.uint8))

    def take(self, times: np.ndarray, positions: np.ndarray) -> "Snapshot":
        """A copy whose element `[i, j]` is this one's `[times[i, j], positions[i, j]]`."""
        times, positions = np.broadcast_arrays(times, positions)
        rows = (times * self.leaf.batch[1] + positions).ravel()
        data = self.leaf.data
        if isinstance(data, Tensor):
            values = take_units(data.flatten(0, 1), torch.as_tensor(rows, device=data.device))
            data = values.reshape(*times.shape, *data.shape[2:])
        elif isinstance(data, Packed):
            starts = offsets_of(units_of(data.extents))
            data = take_rows(data, starts, torch.as_tensor(rows, device=starts.device))
        elif data is not None:
            data = [data[row] for row in rows.tolist()]
        return Snapshot(replace(self.leaf, data=data, batch=times.shape), _mix(self.marks[times]))

    def written(self) -> Leaf:
        """The steps that aren't blank."""
        times = np.flatnonzero(self.marks & BLANK == 0)
        if len(times) == len(self.marks):
            return self.leaf
        return self.take(times[:, None], np.arange(self.leaf.batch[1])).leaf

    def ragged_in(self, dims: tuple[int, ...], carried: bool) -> "Snapshot":
        """Strided steps as rows that vary in `dims`. Blank steps become empty rows."""
        packed = self.written().packed(dims)
        filled = np.repeat(self.marks & BLANK == 0, self.leaf.batch[1])
        if not filled.all():
            extents = packed.extents.new_zeros(len(filled), len(dims))
            extents[torch.as_tensor(filled, device=extents.device)] = packed.extents
            packed = replace(packed, extents=extents)
        return Snapshot(Leaf(packed, self.leaf.batch, carried=carried), self.marks)


def side_by_side(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Join snapshots of one length and one layout along the batch."""
    leaves = [snapshot.leaf for snapshot in snapshots]
    length, widths = leaves[0].batch[0], [leaf.batch[1] for leaf in leaves]
    parts: list = [leaf.data for leaf in leaves]
    marks = np.repeat(np.stack([snapshot.marks for snapshot in snapshots], 1), widths, 1)
    if isinstance(parts[0], Tensor):
        return Snapshot(Leaf(torch.cat(parts, 1), marks.shape), _mix(marks))
    # Lay all rows in one line, then pick them in their new order.
    data = concat(parts) if isinstance(parts[0], Packed) else [s for part in parts for s in part]
    line = Snapshot.of(replace(leaves[0], data=data, batch=(1, marks.size)))
    runs = np.split(np.arange(marks.size), np.cumsum(widths[:-1], dtype=np.int64) * length)
    order = np.hstack([run.reshape(length, width) for run, width in zip(runs, widths, strict=True)])
    return Snapshot(line.take(np.zeros_like(order), order).leaf, _mix(marks))


def mark_of(leaf: Leaf) -> int:
    return DENSE if isinstance(leaf.data, Tensor) else 0


def map_tensors(leaf: Leaf, function: Callable[[Tensor], Tensor]) -> Leaf:
    """Apply `function` to every tensor of a leaf."""
    data = leaf.data
    if isinstance(data, Tensor):
        data = function(data)
    elif isinstance(data, Packed):
        indices, shapes = (x if x is None else function(x) for x in (data.indices, data.shapes))
        data = Packed(function(data.values), function(data.extents), data.dims, indices, shapes)
    return replace(leaf, data=data)


def same_memory(a: Leaf, b: Leaf) -> bool:
    """Whether two leaves have the same sizes, and are one view of one memory."""
    return _compare(a, b, lambda x, y: (x.data_ptr(), x.stride()) == (y.data_ptr(), y.stride()))


def same_elements(a: Leaf, b: Leaf) -> bool:
    """Whether two leaves of one dtype and device are equal. NaN counts as equal to NaN."""
    if isinstance(a.data, list):
        return a.data == b.data
    return _compare(a, b, lambda x, y: bool(((x == y) | (x.isnan() & y.isnan())).all()))


def _compare(a: Leaf, b: Leaf, same: Callable[[Tensor, Tensor], bool]) -> bool:
    x, y = a.data, b.data
    if isinstance(x, Packed) and isinstance(y, Packed):
        if x.dims != y.dims or not torch.equal(x.extents, y.extents):
            return False
        x, y = x.values, y.values
    return isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape and same(x, y)


def _mix(marks: np.ndarray) -> np.ndarray:
    """The mark of each step, from those of the steps that its elements came from."""
    some, every = np.bitwise_or.reduce(marks, 1), np.bitwise_and.reduce(marks, 1)
    return (some & SKIPPED) | (some & every)

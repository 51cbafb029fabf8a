"""Entries whose consecutive steps repeat each other: each frame is stored once.

A frame is a whole value (`dedupe`) or one layer of a stack (`frame_stack`). A slot has a span for
each frame of the entry and of its twin under "next". A frame with the same bytes as the one it
would be in an unbroken stream shares that one's span. Any other is stored, so nothing is lost.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from rlstore.columns.column import Located, Readable
from rlstore.columns.packing import Packing, SharedRows
from rlstore.columns.pool import HEAD, Pool, Staged
from rlstore.kernels.rows import take_rows
from rlstore.memory.base import Memory
from rlstore.schema.arrays import Array
from rlstore.schema.judges import Judge
from rlstore.schema.parts import Part, PartData, Payload, Rows, beside, runs_of, select, sizes_of
from rlstore.slots.base import Both, Runs
from rlstore.system.pages import Stretches

_MOST_MOVED = 0.15


class FramePlan(NamedTuple):
    """How to write n steps. Frames are numbered as they lie in `[n, refs]`."""

    values: "Array | _Unpicked"  # the frames that are new: end to end, or `_Unpicked`
    extents: np.ndarray  # [new, rank]
    source: np.ndarray  # [n, refs]: a position among the new frames, then among the borrowed
    borrowed: np.ndarray  # the stored spans that are shared, as positions in [capacity * refs]


@final
class _Unpicked:
    """Frames of a large write, which are picked a run at a time as they are stored."""

    def __init__(
        self, sides: Payload, side: np.ndarray, position: np.ndarray, runs: list[slice]
    ) -> None:
        self._sides, self._side, self._position, self._runs = sides, side, position, runs

    def __len__(self) -> int:
        return len(self._side)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        for run in self._runs:
            yield run.start, _picked(self._sides, self._side[run], self._position[run])  # type: ignore[misc]


class FramePool(Pool):
    """A pool that stores each frame once, for an entry and perhaps its twin under "next".

    `sides` is 2 for an entry with a twin, else 1. `depth` is the number of frames in a stack, or
    None if the entry is no stack. `cut` is the `frames` of the entry's field.
    """

    def __init__(
        self,
        memory: Memory,
        name: str,
        capacity: int,
        part: Part,
        sides: int,
        depth: int | None,
        cut: Callable[[PartData], PartData],
    ) -> None:
        self.sides, self.depth, self.capacity = sides, depth or 1, capacity
        self.item_shape, self._cut = part.shape, cut if depth else None
        frame = part._replace(shape=part.shape[1:]) if depth else part
        if not part.rank:  # frames of one size turn over evenly, and need little slack
            self.growth, self.slack = 1.04, 0.01
        super().__init__(memory, name, capacity, frame, sides * self.depth)

    def extents(self, slots: np.ndarray) -> np.ndarray:
        """The extents of the frames at `slots`, for the entry and for its twin."""
        return self.spans[slots, :, 1:].reshape(-1, self.part.rank)

    def frames(self, spans: np.ndarray) -> PartData:
        """A copy of the frames with these spans."""
        if self.part.rank:
            return self.read(spans)
        return take_rows(self.values, beside(spans[:, 0] % len(self.values), self.values))

    def repeats(
        self, sides: Payload, earlier: np.ndarray, stored: np.ndarray, judge: Judge
    ) -> tuple[Payload, np.ndarray, np.ndarray]:
        """Find the repeats among the parts of n steps, and return the arguments of `plan`.

        The step before step i is step `earlier[i]` of these, or in slot `stored[i]`, or neither
        (both -1).
        """
        count, depth, refs = len(earlier), self.depth, self.spans.shape[1]
        if self._cut:
            sides = [self._cut(side) for side in sides]
        source = np.arange(count * refs).reshape(count, refs)
        steps = np.arange(count)

        def frames(rows: np.ndarray, ref: int) -> PartData:
            return select(sides[ref // depth], rows * depth + ref % depth)

        def same(
            rows: np.ndarray, ref: int, other: int, before: np.ndarray | None = None
        ) -> np.ndarray:
            """Those of `rows` whose frame `ref` is frame `other` of theirs, or of a step before."""

            def pair(run: slice) -> tuple[PartData, PartData]:
                some = rows[run]
                if before is stored:
                    return frames(some, ref), self.frames(self.spans[stored[some], other])
                return frames(some, ref), frames(some if before is None else before[some], other)

            name = self.name, ref, other, before is stored, before is None
            return rows[judge.same(name, rows, pair, False, sides[0])]

        # Where each frame of a step lay in the step before: in its twin, or one layer higher.
        shift = depth if self.sides == 2 else 1
        inside, outside = (earlier >= 0).nonzero()[0], (stored >= 0).nonzero()[0]
        borrowed = np.zeros(0, np.int64)
        for ref in range(min(depth, refs - shift)):
            if len(inside):
                rows = same(inside, ref, ref + shift, earlier)
                source[rows, ref] = earlier[rows] * refs + (ref + shift)
            if len(outside):
                rows = same(outside, ref, ref + shift, stored)
                source[rows, ref] = source.size + len(borrowed) + np.arange(len(rows))
                borrowed = np.concatenate([borrowed, stored[rows] * refs + (ref + shift)])
        for ref in range(1, depth):
            # An episode's first stack is padded with copies of one frame.
            rows = (source[:, ref] == steps * refs + ref).nonzero()[0]
            if len(rows):
                source[same(rows, ref, ref - 1), ref] -= 1
            if self.sides == 2:
                rows = same(steps, depth + ref - 1, ref)
                source[rows, depth + ref - 1] = rows * refs + ref
        return sides, source, borrowed

    def plan(self, sides: Payload, source: np.ndarray, borrowed: np.ndarray) -> FramePlan:
        """Follow each frame's chain of repeats to its end, and collect the frames that are new."""
        depth, refs = self.depth, source.shape[1]
        ends = np.concatenate([source.ravel(), source.size + np.arange(len(borrowed))])
        while ((further := ends[ends]) != ends).any():
            ends = further
        is_end = ends == np.arange(len(ends))
        new = is_end[: source.size].nonzero()[0]
        side, position = new % refs // depth, new // refs * depth + new % depth
        # In the order of the steps, which is the order in which frames will be freed.
        if type(sides[0]) is np.ndarray and len(runs := runs_of(len(new), sides[0])) > 1:
            joined: Any = _Unpicked(sides, side, position, runs)
        else:
            joined = _picked(sides, side, position)
        rows = joined if self.part.rank else Rows(joined, np.zeros((len(new), 0), np.int64))
        numbers = is_end.cumsum() - 1
        return FramePlan(
            rows[0], rows[1], numbers[ends[: source.size]].reshape(source.shape), borrowed
        )

    def _needing(self, rows: FramePlan, kept: Runs) -> Runs:  # type: ignore[override]
        return Both(kept, [np.unique(rows.borrowed // self.spans.shape[1])])

    def _packing(self, leaving: Runs, kept: Runs, needing: Runs) -> Packing:
        # Frames come in the order of their steps. So all are in use from the newest frame of the
        # oldest step on, and below it only those that were borrowed from steps that have left.
        base = self.ends[HEAD]
        if (slots := next(iter(kept), None)) is not None:
            spans = self.spans[slots[0]]
            used = spans[sizes_of(spans[:, 1:]) > 0, 0]
            base = int(used.max()) if len(used) else self._tail(kept)
        return SharedRows(self.spans, base, leaving, needing)

    def _pays(self, packing: Packing, tail: int) -> bool:
        # The frames that move are held twice meanwhile, and may be a good part of the pool.
        few = packing.base - packing.start <= _MOST_MOVED * len(self.values)
        return few and super()._pays(packing, tail)

    def _items_in(self, rows: FramePlan) -> int:  # type: ignore[override]
        return len(rows.source)

    def _size_for(self, units: int, items: int) -> int:
        if self.part.rank:
            return super()._size_for(units, items)
        # Growing copies everything, so go straight to what a full ring is likely to need. Each
        # stream's first step has several frames, so fewer steps than that would mislead.
        refs, each = self.spans.shape[1], units / items if units >= self.capacity and items else 1
        size = math.ceil(max(self.capacity * min(each, refs), units) * self.growth) + refs
        return max(size, len(self.values))

    def _append(self, address: int, values: Array | _Unpicked) -> None:
        for start, frames in values if type(values) is _Unpicked else [(0, values)]:
            super()._append(address + start, frames)

    def stage(self, rows: FramePlan) -> Staged:  # type: ignore[override]
        address, values, new = super().stage(rows)  # type: ignore[arg-type]
        borrowed = self.spans.reshape(-1, self.spans.shape[-1])[rows.borrowed]
        return address, values, np.concatenate([new[:, 0], borrowed])[rows.source]


class Side(Readable):
    """Reads one of the two entries in a `FramePool`: side 0 is the entry, and side 1 its twin."""

    def __init__(self, pool: FramePool, side: int) -> None:
        self._pool, self._refs = pool, slice(side * pool.depth, (side + 1) * pool.depth)

    def take(self, slots: np.ndarray) -> PartData:
        _, spans, shape = self._located(slots)
        frames = self._pool.frames(spans.reshape(-1, spans.shape[-1]))
        if not isinstance(frames, Rows):
            return frames.reshape(len(slots), *shape or ())
        if (depth := self._pool.depth) == 1:
            return frames
        return Rows(frames.values, frames.extents.reshape(-1, depth).sum(1, keepdims=True))

    def locate(self, slots: np.ndarray) -> Located | None:
        return None if self._pool.part.on_host else self._located(slots)

    def _located(self, slots: np.ndarray) -> Located:
        pool = self._pool
        spans = pool.spans.take(slots, 0)[:, self._refs]
        return Located(pool.values, spans, None if pool.part.rank else pool.item_shape)

    def footprint(self, slots: np.ndarray) -> Iterator[Stretches]:
        return self._pool.footprint(slots, self._refs)


def _picked(sides: Payload, side: np.ndarray, position: np.ndarray) -> PartData:
    """A copy of the frame at each `position` of its `side`."""
    if len(side) == 1 or (len(side) and (side == side[0]).all()):
        return select(sides[side[0]], position)
    parts = [select(part, position[side == number]) for number, part in enumerate(sides)]
    return select(_joined(parts), np.argsort(np.argsort(side, kind="stable")))


def _joined(parts: list[Any]) -> PartData:
    if isinstance(parts[0], Rows):
        return Rows(*(_joined(list(column)) for column in zip(*parts, strict=True)))  # type: ignore[arg-type]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)

"""Links each step, as it is written, to the step before it in its stream.

The column "links" has three integers for each slot: how many items back its predecessor is (or
`START` or `BROKEN`), its stream, and whether it ends its episode.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from rlstore.columns.ring import BACK, DONE, FAILED, STREAM, TRIED, Ring
from rlstore.errors import DtypeError, EntryError, ShapeError
from rlstore.schema.arrays import dtype_name
from rlstore.schema.field import Spec
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, show
from rlstore.schema.parts import Part, Payload, Rows, plainly_same, same_rows, select

START = 0  # the step begins an episode
BROKEN = -1  # what came before it is unknown
IDLE_STREAMS = 10_000  # so many unfinished streams are remembered after their steps have left
PART = Part((3,), torch.int64, on_host=True)

_FLAGS = [("next", "done"), ("next", "terminated"), ("next", "truncated")]
Readers = Sequence[Callable[[np.ndarray], Any]]


class Linked(NamedTuple):
    """The links of n steps that are about to be written."""

    rows: np.ndarray  # for the column
    latest: dict[int, int | None]  # each stream's last step; None if that ended an episode
    tried: int
    failed: int


def twins(schema: Schema, keys: Sequence[Key]) -> list[tuple[int, int]]:
    """The payload positions of the parts of `keys`, each with that of its twin under "next"."""
    pairs: list[tuple[int, int]] = []
    for key in keys:
        ours, theirs = schema.fields[key].spec, schema.fields["next", *key].spec
        if ours[1:] != theirs[1:]:
            raise ShapeError(
                f"{show(key)} is {_described(ours)}, but {show(theirs.key)} is "
                f"{_described(theirs)}, so no step could continue another. Nothing was written.\n"
                "Give both the same shape and dtype; dtypes= and ragged= cover both."
            )
        pairs += zip(schema.positions[key], schema.positions[theirs.key], strict=True)
    return pairs


def _described(spec: Spec) -> str:
    return f"{spec.kind} {dtype_name(spec.dtype)} {spec.shape_text}"


class Linker:
    """Knows the newest step of each unfinished episode."""

    def __init__(self, schema: Schema, ring: Ring) -> None:
        self._ring = ring
        self._flags = [p for key in _FLAGS if (p := _scalar(schema, key)) is not None]
        if not self._flags:
            raise EntryError(
                'Slices, episodes, n_step, dedupe and frame_stack need ("next", "done") to see '
                "where episodes end, and the item has none. Nothing was written.\n"
                'Add it, or ("next", "terminated") and ("next", "truncated").'
            )
        self._stream, self._is_init = _scalar(schema, ("stream",)), _scalar(schema, ("is_init",))
        if self._stream is not None:
            dtype = schema.parts[self._stream].dtype
            if dtype.is_floating_point or dtype.is_complex or dtype is torch.uint64:
                raise DtypeError(
                    f'"stream" must be an integer that fits int64, but is {dtype_name(dtype)}. '
                    'Nothing was written.\nConvert it, or pass dtypes={"stream": torch.int64}.'
                )
        guards = [
            k for k in schema.fields if k[0] == "observation" and ("next", *k) in schema.fields
        ]
        self._guards = twins(schema, guards)
        # The parts that links are made from.
        self.positions = {p for p in (*self._flags, self._stream, self._is_init) if p is not None}
        self.positions.update(*self._guards)
        self.tails: dict[int, int] = {}  # the number of each open stream's newest step
        self._most_tails = ring.capacity + IDLE_STREAMS
        self.seen = 0

    def catch_up(self, links: np.ndarray) -> None:
        """Learn of steps that this object didn't write: resumed ones, or another process's."""
        ring = self._ring
        if self.seen != ring.next:
            rows = links[ring.slots(self.seen)]
            steps = range(ring.next - len(rows), ring.next)
            latest = zip(rows[:, STREAM].tolist(), rows[:, DONE].tolist(), steps, strict=True)
            self._update({stream: None if done else step for stream, done, step in latest})

    def link(self, payload: Payload, number: int, columns: np.ndarray, readers: Readers) -> Linked:
        """Link steps numbered from `number`. `columns` are their streams if they name none."""
        streams = columns.tolist() if self._stream is None else _values(payload[self._stream])
        dones = _values(payload[self._flags[0]])
        for position in self._flags[1:]:
            dones = list(map(any, zip(dones, _values(payload[position]), strict=True)))
        starts = None if self._is_init is None else _values(payload[self._is_init])
        begins = starts and any(starts)
        if not begins and (run := self._run(payload, number, streams, dones, readers)):
            return run

        # Most writes are a few steps, for which this loop costs less than one pass in NumPy.
        tails, first, capacity = self.tails, self._ring.first, self._ring.capacity
        latest: dict[int, int | None] = {}
        backs, inside, earlier, outside, slots = [], [], [], [], []
        for i, stream in enumerate(streams):
            last = latest[stream] if stream in latest else tails.get(stream)
            latest[stream] = None if dones[i] else number + i
            if last is None if starts is None else starts[i]:
                backs.append(START)
            elif last is None or last < first:
                backs.append(BROKEN)
            else:
                backs.append(number + i - last)
                if last >= number:
                    inside.append(i)
                    earlier.append(last - number)
                else:
                    outside.append(i)
                    slots.append(last % capacity)

        broken: set[int] = set()
        for ours, theirs in self._guards:
            if inside:
                expected = _rows(payload[theirs], earlier)
                broken.update(_differing(payload[ours], inside, expected))
            if outside:
                broken.update(_differing(payload[ours], outside, readers[theirs](np.array(slots))))
        for i in broken:
            backs[i] = BROKEN
        rows = np.array([backs, streams, list(map(bool, dones))], np.int64).T
        return Linked(rows, latest, len(inside) + len(outside), len(broken))

    def _run(
        self, payload: Payload, number: int, streams: list[int], dones: list[Any], readers: Readers
    ) -> Linked | None:
        """`link` for the usual write: steps that plainly go on with one episode. Otherwise None."""
        count, ring = len(streams), self._ring
        last = self.tails.get(streams[0], -1) if count else -1
        if last < ring.first or streams.count(streams[0]) < count or any(dones):
            return None
        for ours, theirs in self._guards:
            found, following = payload[ours], payload[theirs]
            if type(found) is not np.ndarray or not plainly_same(found[1:], following[:-1]):
                return None
            if not plainly_same(found[:1], readers[theirs](np.array([last % ring.capacity]))):
                return None
        rows = np.empty((count, 3), np.int64)
        rows[:], rows[0, BACK] = (1, streams[0], 0), number - last
        return Linked(rows, {streams[0]: number + count - 1}, count, 0)

    def commit(self, linked: Linked) -> None:
        """Note that the steps have been written."""
        self._update(linked.latest)
        state = self._ring.state
        tried, failed = state[TRIED] + linked.tried, state[FAILED] + linked.failed
        # Old counts fade, so that a long good run can't hide links that have started to fail.
        while tried > max(self._ring.capacity, 1000):
            tried, failed = tried // 2, failed // 2
        state[TRIED], state[FAILED] = tried, failed

    def _update(self, latest: dict[int, int | None]) -> None:
        for stream, step in latest.items():
            if step is None:
                self.tails.pop(stream, None)
            else:
                self.tails[stream] = step
        self.seen = self._ring.next
        if len(self.tails) > 2 * self._most_tails:
            newest = heapq.nlargest(self._most_tails, self.tails.items(), itemgetter(1))
            self.tails = dict(newest)


def _scalar(schema: Schema, key: Key) -> int | None:
    """The payload position of an entry that has one value a step."""
    if key not in schema.fields:
        return None
    spec = schema.fields[key].spec
    if spec.kind != "dense" or math.prod(size or 0 for size in spec.shape) != 1:
        raise ShapeError(
            f"{show(key)} must have one value a step to link steps, but is {_described(spec)}. "
            "Nothing was written.\nKeep values for each agent under another key."
        )
    return schema.positions[key][0]


def predecessors(rows: np.ndarray, number: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """For steps numbered from `number`: the position among them of each one's predecessor, and
    the slot of one that came before them all. Both are -1 where there is none."""
    back = rows[:, BACK]
    position = np.arange(len(rows)) - back
    earlier = np.where((back > 0) & (position >= 0), position, -1)
    return earlier, np.where(position < 0, (number + position) % capacity, -1)


def _rows(part: Any, steps: list[int]) -> Any:
    start, stop = steps[0], steps[0] + len(steps)
    if type(part) is not Rows and steps == list(range(start, stop)):
        return part[start:stop]
    return select(part, np.array(steps))


def _differing(part: Any, steps: list[int], expected: Any) -> list[int]:
    found = _rows(part, steps)
    if plainly_same(found, expected):
        return []
    return np.array(steps)[~same_rows(found, expected)].tolist()


def _values(part: Any) -> list[Any]:
    return part.reshape(-1).tolist()

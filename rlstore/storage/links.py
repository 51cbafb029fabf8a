"""Links each step, as it is written, to the step before it in its stream.

The column "links" has three integers for each slot: how many items back its predecessor is (or
`START` or `BROKEN`), its stream, and whether it ends its episode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlstore.columns.ring import BACK, BASE, DONE, FAILED, STREAM, TRIED, Ring
from rlstore.errors import DtypeError, EntryError, ShapeError
from rlstore.schema.arrays import dtype_name
from rlstore.schema.field import Spec
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, show
from rlstore.schema.parts import Part, Payload, on_host, same_rows, select

START = 0  # the step begins an episode
BROKEN = -1  # what came before it is unknown
PART = Part((3,), torch.int64, on_host=True)

_FLAGS = [("next", "done"), ("next", "terminated"), ("next", "truncated")]


class Linked(NamedTuple):
    """The links of n steps that are about to be written."""

    rows: np.ndarray  # for the column
    earlier: np.ndarray  # the predecessor's position among these steps, or -1
    stored: np.ndarray  # the predecessor's slot, or -1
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
            if dtype.is_floating_point or dtype.is_complex:
                raise DtypeError(f'"stream" must be an integer, but is {dtype_name(dtype)}.')
        guards = [
            k for k in schema.fields if k[0] == "observation" and ("next", *k) in schema.fields
        ]
        self._guards = twins(schema, guards)
        # The parts that links are made from.
        self.positions = {p for p in (*self._flags, self._stream, self._is_init) if p is not None}
        self.positions.update(*self._guards)
        self.tails: dict[int, int] = {}  # the number of each open stream's newest step
        self.seen = 0

    def catch_up(self, links: np.ndarray) -> None:
        """Learn of steps that this object didn't write: resumed ones, or another process's."""
        ring = self._ring
        if self.seen != ring.next:
            rows = links[ring.slots(self.seen)]
            steps = range(ring.next - len(rows), ring.next)
            latest = zip(rows[:, STREAM].tolist(), rows[:, DONE].tolist(), steps, strict=True)
            self._update({stream: None if done else step for stream, done, step in latest})

    def link(
        self,
        payload: Payload,
        number: int,
        columns: np.ndarray,
        readers: Sequence[Callable[[np.ndarray], Any]],
    ) -> Linked:
        """Link steps numbered from `number`. `columns` are their streams if they name none."""
        ring, count = self._ring, len(columns)
        rows = np.zeros((count, 3), np.int64)
        rows[:, STREAM] = columns if self._stream is None else _vector(payload[self._stream])
        for position in self._flags:
            rows[:, DONE] |= _vector(payload[position]) != 0

        latest: dict[int, int | None] = {}
        before = []
        for step, (_, stream, done) in enumerate(rows.tolist(), number):
            last = latest[stream] if stream in latest else self.tails.get(stream)
            before.append(-1 if last is None else last)
            latest[stream] = None if done else step
        previous = np.array(before)

        starts = previous < ring.state[BASE]
        if self._is_init is not None:
            starts = _vector(payload[self._is_init]) != 0
        tried = (previous >= ring.first) & ~starts
        earlier = np.where(tried & (previous >= number), previous - number, -1)
        stored = np.where(tried & (previous < number), previous % ring.capacity, -1)
        for ours, theirs in self._guards:
            if len(steps := np.flatnonzero(earlier >= 0)):
                expected = select(payload[theirs], earlier[steps])
                earlier[steps[~same_rows(select(payload[ours], steps), expected)]] = -1
            if len(steps := np.flatnonzero(stored >= 0)):
                expected = readers[theirs](stored[steps])
                stored[steps[~same_rows(select(payload[ours], steps), expected)]] = -1

        linked = (earlier >= 0) | (stored >= 0)
        distance = np.arange(number, number + count) - previous
        rows[:, BACK] = np.where(linked, distance, np.where(starts, START, BROKEN))
        attempts = np.count_nonzero(tried)
        failed = attempts - np.count_nonzero(linked)
        return Linked(rows, earlier, stored, latest, int(attempts), int(failed))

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


def _vector(part: Any) -> np.ndarray:
    if isinstance(part, torch.Tensor) and part.is_floating_point():
        part = part.float()
    return on_host(part).reshape(-1)

"""Finds the trajectories in a storage as TorchRL does: by an id or a flag, and with no links.

A trajectory is a run of steps in the order of writing. If each write has a step of each of
`stride` environments in turn, the step after number n is number n + stride.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rlstore.disk.streams import Source
from rlstore.errors import EntryError, ShapeError, StateError, UnsupportedError
from rlstore.samplers.base import Binding
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, listed, show
from rlstore.schema.parts import on_host
from rlstore.slots.base import NO_SLOTS
from rlstore.storage.contents import Contents

UNKNOWN = -1  # a stride
_STRIDE, _REVISION = range(2)
_STREAM = ("stream",)  # steps of two streams are never one trajectory


class Runs(NamedTuple):
    """The stored trajectories: those of one environment, oldest first, and then the next one's."""

    starts: np.ndarray  # the number of each one's oldest stored step
    lengths: np.ndarray
    ranks: np.ndarray  # `Trajectories.rank` of the starts, which rises


class _Known(NamedTuple):
    """What one process has worked out, and the state of the buffer that this is true of."""

    revision: int
    first: int
    stop: int
    breaks: np.ndarray  # the numbers of the steps that don't continue a stored one before them
    runs: Runs


class Trajectories:
    """The trajectories of one buffer. Only new steps are read, unless stored ones have changed.

    The first of `ids` that the steps have tells them apart. With none, any of `ends` ends one.
    """

    def __init__(self, binding: Binding, ids: Sequence[Key], ends: Sequence[Key]) -> None:
        self._storage, self._slots = binding.storage, binding.slots
        self._ids, self._ends = ids, ends
        self._shared = binding.memory.block("trajectories", (2,), torch.int64).data
        self._known = _Known(-1, 0, 0, NO_SLOTS, Runs(NO_SLOTS, NO_SLOTS, NO_SLOTS))

    @property
    def stride(self) -> int:
        """How many environments take turns. It is `UNKNOWN` until a write has shown that."""
        return self._shared[_STRIDE] or 1

    @stride.setter
    def stride(self, stride: int) -> None:
        if stride != self.stride:
            self.forget()
            self._shared[_STRIDE] = stride

    def forget(self) -> None:
        """Have every process read all the steps again."""
        self._shared[_REVISION] += 1

    def has_ids(self, schema: Schema) -> bool:
        """Whether steps with these keys name their trajectories."""
        return any(key in schema.fields for key in self._ids)

    def runs(self) -> Runs:
        """The trajectories of a storage that has items."""
        known, slots, contents = self._known, self._slots, self._storage.contents
        revision, stride = self._shared[_REVISION], self.stride
        first, stop = slots.first, slots.next
        if not slots.in_turn:
            raise UnsupportedError("Items have left this buffer out of turn, so it has no slices.")
        if known[:3] == (revision, first, stop):
            return known.runs
        if stride == UNKNOWN:
            raise StateError(
                "These steps were resumed or copied, so it isn't known how many environments they "
                "are from. Write a batch first, or restore a checkpoint."
            )
        assert contents is not None
        seen, breaks = (known.stop, known.breaks) if known.revision == revision else (0, NO_SLOTS)
        low = max(seen - stride, first)
        found = self._breaks(contents, np.arange(low, stop) % slots.capacity, stride)
        breaks = np.concatenate(
            [breaks[breaks >= first + stride], low + stride + found.nonzero()[0]]
        )
        starts = np.concatenate([np.arange(first, min(first + stride, stop)), breaks])
        ranks = self.rank(starts)
        order = ranks.argsort(kind="stable")
        starts, ranks = starts[order], ranks[order]
        lengths = np.minimum(np.diff(ranks, append=2**62), -((starts - stop) // stride))
        self._known = _Known(revision, first, stop, breaks, runs := Runs(starts, lengths, ranks))
        return runs

    def rank(self, numbers: np.ndarray) -> np.ndarray:
        """Integers that order stored steps by environment, and then count their time."""
        time, environment = np.divmod(numbers - self._slots.first, self.stride)
        return environment * len(self._slots) + time

    def _breaks(self, contents: Contents, slots: np.ndarray, stride: int) -> np.ndarray:
        """For each of `slots` but the first `stride`, whether its step starts a trajectory."""
        fields = contents.schema.fields
        ids = [key for key in self._ids if key in fields][:1]
        ends = [] if ids else [key for key in self._ends if key in fields]
        if not (ids or ends):
            raise EntryError(
                "To tell trajectories apart, the steps need one of "
                f"{listed([*self._ids, *self._ends])}, but they have {listed(fields)}.\n"
                "Name their ids in traj_key=, or their ends in end_key=."
            )
        ids += [_STREAM] * (_STREAM in fields)
        found = [_values(contents, key, slots) for key in ids]
        breaks = [values[stride:] != values[:-stride] for values in found]
        return np.any(breaks + [_values(contents, key, slots[:-stride]) != 0 for key in ends], 0)


def saved_stride(source: Source) -> int:
    stride = int(source.read("stride", (1,), np.int64)[0])
    if stride < 1 and stride != UNKNOWN:
        raise ValueError("its number of environments is impossible")
    return stride


def _values(contents: Contents, key: Key, slots: np.ndarray) -> np.ndarray:
    spec = contents.schema.fields[key].spec
    if not spec.is_one_number:
        raise ShapeError(
            f"{show(key)} must have one number a step to tell trajectories apart, but is "
            f"{spec.kind} {spec.shape_text}.\nIf each write is [environments, time], give the "
            "storage ndim=2. Otherwise name another entry in traj_key= or end_key=."
        )
    return on_host(contents.read_fixed(contents.schema.positions[key][0], slots)).ravel()

"""The record of one batch, while it is collected."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore.collect.bundles import Bundle, packed
from rlstore.collect.dtypes import Dtypes, check_rounding, dtype_of
from rlstore.errors import CapacityError, Error, ShapeError
from rlstore.schema.arrays import NATIVE
from rlstore.schema.cast import exact_cast
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, listed, show, with_subject
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.schema.recycling import Recycler
from rlstore.workspace.core import Workspace
from rlstore.workspace.layouts import variable_of
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.variable import Variable

Track = np.ndarray | list[Bundle]
"""The bundle of one entry at each step: an array `[T, B, ...]` if it is dense, else a list."""

_T = TypeVar("_T", bound=Track | Tensor)

Cast = Callable[[Key, Tensor, torch.dtype], Tensor]
"""Gives the values of a key another dtype, and refuses those that would change."""

REWARD = Spec(("next", "reward"), "dense", torch.float64, (1,))
TOTAL = Spec(("next", "episode_reward"), "dense", torch.float64, (1,))
SIGNALS = [
    Spec(("is_init",), "dense", torch.bool, (1,)),
    REWARD,
    Spec(("next", "terminated"), "dense", torch.bool, (1,)),
    Spec(("next", "truncated"), "dense", torch.bool, (1,)),
    Spec(("next", "done"), "dense", torch.bool, (1,)),
    TOTAL,
    Spec(("next", "step_count"), "dense", torch.int64, (1,)),
]
STREAM = Spec(("stream",), "dense", torch.int64, ())
CUT = Spec(("next", "cut"), "dense", torch.bool, (1,))


def under_next(specs: Sequence[Spec]) -> list[Spec]:
    return [spec._replace(key=("next", *spec.key)) for spec in specs]


def reserved_keys(observations: Sequence[Spec]) -> list[Key]:
    """The keys that the collector fills in after the policy has run."""
    return [spec.key for spec in (*under_next(observations), *SIGNALS, STREAM, CUT)]


def check_width(outputs: Workspace, count: int) -> None:
    """Refuse a policy whose other outputs aren't one for each environment."""
    if outputs.keys() and outputs.batch_size() != count:
        raise ShapeError(
            f"The policy's {listed(outputs._variables.by_key)} has batch size "
            f"{outputs.batch_size()}, but there are {count} environment(s).\n"
            "Write one value for each environment."
        )


def cast_now(key: Key, values: Tensor, dtype: torch.dtype) -> Tensor:
    try:
        return exact_cast(values, dtype)
    except Error as error:
        raise with_subject(key, error) from None


class Tracks:
    """The memory of one batch: a track for each entry, of `steps` steps in `count` environments."""

    def __init__(self, steps: int, count: int, memory: Recycler) -> None:
        self._batch, self._memory = (steps, count), memory
        self._tracks: dict[Key, tuple[Spec, Track | Tensor]] = {}

    def add(self, spec: Spec) -> Track:
        """A new track in host memory. It takes the place of any other with its key."""
        if spec.kind == "dense":
            return self.array(spec)
        return self._new(spec, lambda shape: list[Bundle]([[]]) * shape[0])

    def array(self, spec: Spec) -> np.ndarray:
        """`add`, for a dense entry."""
        return self._new(
            spec, lambda shape: self._memory.empty(spec.key, shape, NATIVE[spec.dtype])
        )

    def tensor(self, spec: Spec, device: torch.device) -> Tensor:
        """A new track for a dense entry, on `device`."""
        if device.type == "cpu":
            return torch.from_numpy(self.array(spec))
        return self._new(spec, lambda shape: torch.empty(shape, dtype=spec.dtype, device=device))

    def _new(self, spec: Spec, make: Callable[[tuple[int, ...]], _T]) -> _T:
        try:
            track = make((*self._batch, *spec.unit))
        except (MemoryError, ValueError, OverflowError, torch.OutOfMemoryError):
            steps, count = self._batch
            raise CapacityError(
                f"There is no memory for {steps:,} steps of {show(spec.key)} in {count} "
                "environment(s).\nCollect smaller batches."
            ) from None
        self._tracks[spec.key] = spec, track
        return track

    def workspace(
        self, outputs: Workspace, steps: int, dtypes: Dtypes, cast: Cast = cast_now
    ) -> Workspace:
        """A workspace over the first `steps` of the tracks and the policy's other `outputs`."""
        variables: dict[Key, Variable] = {}
        for spec, track in self._tracks.values():
            leaf = _leaf(spec, track[:steps] if steps < len(track) else track, dtypes, cast)
            variables[spec.key] = variable_of(Snapshot.of(leaf))
        for key, variable in outputs._variables.by_key.items():
            if (dtype := dtypes.get(key)) and variable.spec.kind != "text":
                snapshot = variable.snapshot()
                try:
                    variable = variable_of(replace(snapshot, leaf=cast_leaf(snapshot.leaf, dtype)))
                except Error as error:
                    raise with_subject(key, error) from None
            variables[key] = variable
        dtypes.check_used(variables)
        return workspace_of(variables)


def dense_variable(values: Tensor) -> Variable:
    return variable_of(Snapshot.of(Leaf(values, tuple(values.shape[:2]))))


def workspace_of(variables: dict[Key, Variable]) -> Workspace:
    workspace = Workspace()
    workspace._variables.update(variables)
    return workspace


def _leaf(spec: Spec, track: Track | Tensor, dtypes: Dtypes, cast: Cast) -> Leaf:
    if not isinstance(track, list):
        values = track if isinstance(track, Tensor) else torch.from_numpy(track)
        check_rounding(spec.key, values, dtypes)
        return Leaf(cast(spec.key, values, dtype_of(spec, dtypes)), tuple(track.shape[:2]))
    batch, elements = (len(track), len(track[0])), [each for bundle in track for each in bundle]
    if spec.kind == "text":
        return Leaf(elements, batch)
    rows = packed(spec, elements)
    check_rounding(spec.key, rows.values, dtypes)
    rows = replace(rows, values=cast(spec.key, rows.values, dtype_of(spec, dtypes)))
    return Leaf(rows, batch, carried=True)

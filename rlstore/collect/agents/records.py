"""What is noted of the agents while a batch is collected, and the workspace made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from rlstore.collect.agents.groups import Outcome
from rlstore.collect.bundles import Bundle, SpaceLeaf, packed
from rlstore.collect.dtypes import Dtypes, check_rounding, dtype_of
from rlstore.collect.tracks import workspace_of
from rlstore.errors import Error
from rlstore.schema.field import Spec
from rlstore.schema.gate import Leaves
from rlstore.schema.keys import Key, with_subject
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.workspace.core import Workspace
from rlstore.workspace.layouts import variable_of
from rlstore.workspace.lines import join, take
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.specs import spec_of


class Log:
    """A growing list of rows, each of one agent at one step.

    They come a few at a time, as a bundle for each of `specs`, and are read as lines.
    """

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._specs, self.size = specs, 0
        self._new: list[Sequence[Bundle]] = []
        self._old: Leaves = {}

    def add(self, bundles: Sequence[Bundle], count: int) -> int:
        """Take `count` rows without copying them, and return the position of the first."""
        self._new.append(bundles)
        self.size += count
        return self.size - count

    def lines(self) -> Leaves:
        """All the rows, in memory of their own."""
        if self._new or not self._old:
            new = self._read_new()
            self._old = {key: self._joined(key, lines) for key, lines in new.items()}
            self._new = []
        return self._old

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, which are numbered anew from 0."""
        index = np.array(rows, np.int64)
        self._old = {key: take(line, index) for key, line in self.lines().items()}
        self.size = len(rows)

    def drain(self) -> Leaves:
        lines = self.lines()
        self.keep([])
        return lines

    def _read_new(self) -> dict[Key, list[Leaf]]:
        rounds = self._new or [[SpaceLeaf(spec).blank(0) for spec in self._specs]]
        columns = zip(self._specs, zip(*rounds, strict=True), strict=True)
        return {spec.key: [_line_of(spec, bundles)] for spec, bundles in columns}

    def _joined(self, key: Key, new: list[Leaf]) -> Leaf:
        lines = [self._old[key], *new] if self._old else new
        try:
            return join([line for line in lines if line.batch[0]] or lines[:1])
        except Error as error:
            raise with_subject(key, error) from None


class Written(Log):
    """A log of all else that a policy wrote, whose keys are known from its first call."""

    def __init__(self) -> None:
        super().__init__(())
        self._calls: list[Leaves] = []

    def note(self, lines: Leaves, count: int) -> None:
        self._calls.append(lines)
        self.add((), count)

    def _read_new(self) -> dict[Key, list[Leaf]]:
        calls, self._calls = self._calls, []
        return {key: [call[key] for call in calls] for key in (calls[0] if calls else ())}


def _line_of(spec: Spec, bundles: Sequence[Bundle]) -> Leaf:
    if spec.kind == "dense":
        return dense_line(np.concatenate(bundles))
    elements = [element for bundle in bundles for element in bundle]
    if spec.kind == "text":
        return Leaf(elements, (len(elements),))
    rows = packed(spec, elements or SpaceLeaf(spec).blank(1))
    return Leaf(
        replace(rows, extents=rows.extents[: len(elements)]), (len(elements),), carried=True
    )


def dense_line(values: np.ndarray) -> Leaf:
    return Leaf(torch.from_numpy(values), (len(values),))


def outcome_lines(outcomes: Sequence[Outcome]) -> Leaves:
    """The entries of some outcomes, by their keys under "next"."""
    columns = np.array(outcomes, np.float64).reshape(-1, 5).T.copy()[..., None]
    reward, terminated, truncated, total, steps = columns
    arrays = {
        "reward": reward,
        "terminated": terminated != 0,
        "truncated": truncated != 0,
        "done": terminated + truncated != 0,
        "episode_reward": total,
        "step_count": steps.astype(np.int64),
    }
    return {(name,): dense_line(array) for name, array in arrays.items()}


def prefixed(prefix: Key, lines: Mapping[Key, Leaf]) -> Leaves:
    return {(*prefix, *key): line for key, line in lines.items()}


def finished(ours: Leaves, written: Leaves, dtypes: Dtypes) -> Workspace:
    """A batch of the environments' entries and of those that the policy has `written`.

    Each leaf has the batch shape `(T, B)`. The policy's keep their dtypes unless one is declared.
    """
    variables = {}
    for key, leaf in (ours | written).items():
        spec = spec_of(leaf)._replace(key=key)
        dtype = dtypes.get(key) if key in written else dtype_of(spec, dtypes)
        if spec.kind != "text" and dtype not in (None, spec.dtype):
            if key not in written:
                check_rounding(key, leaf.numbers(), dtypes)
            try:
                leaf = cast_leaf(leaf, dtype)
            except Error as error:
                raise with_subject(key, error) from None
        variables[key] = variable_of(Snapshot.of(leaf))
    dtypes.check_used(variables)
    return workspace_of(variables)

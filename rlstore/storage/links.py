"""Links: each step, as it is written, is joined to the step before it in its stream.

The column "links" has three integers for each slot: how many items back its predecessor is (or
`START` or `BROKEN`), its stream, and whether it ends its episode. This module says what links are
made from. `host_linker` and `card_linker` make them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlstore.errors import DtypeError, EntryError, ShapeError, StateError
from rlstore.schema.arrays import Array, dtype_name
from rlstore.schema.field import Spec
from rlstore.schema.gate import Schema
from rlstore.schema.judges import AT_ONCE, Judge
from rlstore.schema.keys import END_FLAGS, Key, show
from rlstore.schema.parts import Payload
from rlstore.slots.base import FAILED, TRIED
from rlstore.slots.ring import BACK, Ring

START = 0  # the step begins an episode
BROKEN = -1  # what came before it is unknown
MIN_TRIED = 100  # links, before their failures are taken for a fault
MIN_COUNTED = 1000  # the counts of links are halved when they pass this and the capacity

# Under "next", an entry with one of these words in its name is about the move just made, or is
# what a network made of it. The following step needn't repeat it.
_NOT_STATE = {"reward", "info", "action", "value", "logit", "prob", "advantage"}
_NOT_STATE |= {"hidden", "recurrent"}
# So is one with one of these, if it has the form of a flag or a total: "is_init", not "init_pos".
_TALLIES = {"done", "terminated", "truncated", "cut", "init", "stream", "return"}
# Beside one of these, "value" means data, as in "pixel_values", and not a critic's estimate.
_OBSERVED = {"obs", "observation", "pixel", "image", "sensor", "input"}


class Basis:
    """The entries that links are made from, as positions in a payload.

    A step continues another only if its `guards` equal the other's twins under "next".
    """

    def __init__(self, schema: Schema) -> None:
        self.flags = [p for key in END_FLAGS if (p := _scalar(schema, key)) is not None]
        if not self.flags:
            raise EntryError(
                "Slices, episodes, n_step, time_offsets, hindsight, dedupe and frame_stack need "
                '("next", "done") to see where episodes end, and the item has none. '
                "Nothing was written.\n"
                'Add it, or ("next", "terminated") and ("next", "truncated").'
            )
        self.stream, self.is_init = _scalar(schema, ("stream",)), _scalar(schema, ("is_init",))
        if self.stream is not None:
            dtype = schema.parts[self.stream].dtype
            if dtype.is_floating_point or dtype.is_complex or dtype is torch.uint64:
                raise DtypeError(
                    f'"stream" must be an integer that fits int64, but is {dtype_name(dtype)}. '
                    'Nothing was written.\nConvert it, or pass dtypes={"stream": torch.int64}.'
                )
        self.marks = [p for p in (*self.flags, self.stream, self.is_init) if p is not None]
        twinned = [key for key in schema.fields if ("next", *key) in schema.fields]
        observed = [key for key in twinned if key[0] == "observation"]
        self.guarded = observed or [key for key in twinned if _is_state(schema, key)]
        self.guards = twins(schema, self.guarded)
        # Assignment can't change these. It has always been able to change the other guards.
        self.frozen = set(self.marks).union(*twins(schema, observed))


def _is_state(schema: Schema, key: Key) -> bool:
    """Whether an entry and its twin under "next" look like a state, which a next step repeats."""
    # OpenSpiel's "info_state" is an observation, and no part of an `info`.
    names = [name.lower().replace("info_state", "state") for name in key]
    words = {word for name in names for word in name.split("_")}
    words |= {word.removesuffix("s") for word in words}
    if words & _OBSERVED:
        words -= {"value", "values"}
    spec = schema.fields[key].spec
    if words & _TALLIES and (spec.dtype is torch.bool or spec.shape[-1:] in ((), (1,))):
        return False
    return _alike(spec, schema.fields["next", *key].spec) and not words & _NOT_STATE


class Linked(NamedTuple):
    """The links of n steps that are about to be written."""

    rows: Array  # [n, 3], for the column
    number: int  # of the first step
    outcome: Any  # what else the linker needs to commit them
    judge: Judge = AT_ONCE  # for further comparisons of these steps


Ask = Callable[[Linked], object]
"""Rehearses, on hoped-for links, the comparisons that a write will ask their judge for."""


class Linker(ABC):
    """Joins each step that is written to `ring` to its predecessor, and counts the failures."""

    nbytes = 0  # that it holds on a device, besides the column

    def __init__(self, basis: Basis, ring: Ring) -> None:
        self.basis, self.ring = basis, ring

    @abstractmethod
    def link(self, payload: Payload, number: int, streams: np.ndarray, ask: Ask) -> Linked:
        """Link steps numbered from `number`. `streams` is for steps without a "stream" entry.

        Before it waits for a device, a linker calls `ask` with the links that it hopes for.
        """

    @abstractmethod
    def commit(self, linked: Linked) -> None:
        """Note that the steps last linked have been written. A second call does no harm."""

    @abstractmethod
    def table(self) -> np.ndarray:
        """The column of links, on the host."""

    @abstractmethod
    def tails(self) -> np.ndarray:
        """`[n, 2]`: each stream whose episode is unfinished, and the number of its newest step."""

    @abstractmethod
    def resume(self, tails: np.ndarray | None) -> None:
        """Go on from restored steps, and from the `tails` that were saved with them, if any."""

    def counts(self) -> tuple[int, int]:
        """How many links were tried of late, and how many of those failed."""
        return self.ring.state[TRIED], self.ring.state[FAILED]

    def check(self) -> None:
        """Refuse to go on if most links have failed."""
        tried, failed = self.counts()
        if tried < MIN_TRIED or 2 * failed <= tried:
            return
        names = list(dict.fromkeys(key[:1] for key in self.basis.guarded)) or [("observation",)]
        raise StateError(
            f"{failed} of the last {tried} steps don't continue the step before them: their "
            f"{' or '.join(map(show, names))} isn't that step's "
            f"{' or '.join(show(('next', *name)) for name in names)}.\n"
            'If several environments write to this buffer, give each step an integer "stream" '
            'that says which one. Otherwise write steps in order, and set ("next", "done") on '
            "the last one before a reset."
        )


def twins(schema: Schema, keys: Sequence[Key]) -> list[tuple[int, int]]:
    """The payload positions of the parts of `keys`, each with that of its twin under "next"."""
    pairs: list[tuple[int, int]] = []
    for key in keys:
        ours, theirs = schema.fields[key].spec, schema.fields["next", *key].spec
        if not _alike(ours, theirs):
            raise ShapeError(
                f"{show(key)} is {_described(ours)}, but {show(theirs.key)} is "
                f"{_described(theirs)}, so no step could continue another. Nothing was written.\n"
                "Give both the same shape and dtype; dtypes= and ragged= cover both."
            )
        pairs += zip(schema.positions[key], schema.positions[theirs.key], strict=True)
    return pairs


def _alike(ours: Spec, theirs: Spec) -> bool:
    """Whether two entries are stored alike, whatever TensorDicts lie above them."""
    return ours._replace(key=theirs.key, branches=theirs.branches) == theirs


def _described(spec: Spec) -> str:
    return f"{spec.plain.kind} {dtype_name(spec.dtype)} {spec.shape_text}"


def _scalar(schema: Schema, key: Key) -> int | None:
    """The payload position of an entry that has one value a step."""
    if key not in schema.fields:
        return None
    spec = schema.fields[key].spec
    if not spec.is_one_number:
        raise ShapeError(
            f"{show(key)} must have one value a step to link steps, but is {_described(spec)}. "
            "Nothing was written.\nKeep values for each agent under another key."
        )
    return schema.positions[key][0]


def predecessors(rows: np.ndarray, number: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the predecessor of each step is, for steps that are numbered from `number`.

    Return its position among these steps, and its slot if it came before them all. Each is -1 where
    it doesn't apply.
    """
    back = rows[:, BACK]
    position = np.arange(len(rows)) - back
    earlier = np.where((back > 0) & (position >= 0), position, -1)
    return earlier, np.where(position < 0, (number + position) % capacity, -1)

"""What a shard says. Only numbers, strings and NumPy arrays travel, never a tensor."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rlstore.disk.streams import Json
from rlstore.schema.arrays import Array
from rlstore.schema.gate import Schema, restore_specs
from rlstore.schema.late import Late
from rlstore.schema.parts import PartData, Payload, Rows
from rlstore.schema.rules import Rules, schema_for


class Status(NamedTuple):
    """How a shard stands after a call. Every answer has one."""

    history: int  # see `Ledger`
    size: int
    dense: int  # each slot below this holds an item
    mass: float  # its share of the draws is in proportion to this
    least: float  # the least positive mass of an item, if it has priorities
    peak: tuple[int, float]  # how often the items were replaced, and the largest mass since
    seen: int  # the late keys that have had a value


class Piece(NamedTuple):
    """A shard's part of a batch. Each array has a row for each step, whatever the batch's shape."""

    payload: Payload
    info: Mapping[str, Array]  # with the shard's own slots, and masses in place of weights
    lengths: np.ndarray | None = None  # the rows of each draw, if it has several
    extras: Mapping[str, PartData] | None = None  # what the read stages found
    generations: Array | None = None

    @property
    def draw_bytes(self) -> float:
        """The mean size of a draw."""
        extras = (self.extras or {}).values()
        return nbytes_of([*self.payload, *self.info.values(), *extras]) / self.draws

    @property
    def draws(self) -> int:
        return len(self.info["index"] if self.lengths is None else self.lengths)


def nbytes_of(payload: Payload) -> int:
    return sum(a.nbytes for part in payload for a in (part if isinstance(part, Rows) else (part,)))


def text_of(schema: Schema) -> str:
    return json.dumps(schema.describe())


def schema_of(entries: str, rules: Rules) -> Schema:
    return schema_for(rules, restore_specs(json.loads(entries)), None)


def agree(some: list[Json], others: list[Json], late: Late) -> bool:
    """Whether two descriptions of entries are the same, but for late keys that one hasn't had."""
    both = restore_specs(some), restore_specs(others)
    shared = {0}.union(late.bit(s.key) for s in both[0]) & {0, *(late.bit(s.key) for s in both[1])}
    first, second = (
        [s._replace(branches=()) for s in specs if late.bit(s.key) in shared] for specs in both
    )
    return first == second

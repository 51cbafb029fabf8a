"""Read stages: what a batch gets beyond the rows of its items."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlstore.samplers.base import BaseSampler, Draw, Info
from rlstore.samplers.chains import Chains
from rlstore.samplers.random import Random
from rlstore.schema.arrays import Array
from rlstore.schema.field import Output
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, is_under
from rlstore.schema.parts import PartData
from rlstore.schema.tensordicts import entry_at
from rlstore.storage.contents import Contents
from rlstore.transfer.base import Index

Extras = dict[str, PartData]
"""What the stages have read, by name. Each has the same number of rows for every step of a batch.

Ray's shards send them along with the items.
"""


@dataclass(slots=True)
class Request:
    """The rows that a batch is about to read. A stage may change `slots` and `next_slots`."""

    schema: Schema  # of the keys that are read
    draw: Draw
    random: Random
    slots: Index
    next_slots: Index | None = None  # for the entries under "next", if they differ


def read_entries(
    contents: Contents,
    name: str,
    keys: tuple[Key, ...],
    slots: np.ndarray,
    padding: np.ndarray | None = None,
    runs: bool = False,
) -> Extras:
    """The entries `keys` of the items at `slots`, as extras that `Found.entry` decodes.

    `runs` says that the slots are often consecutive.
    """
    positions = contents.schema.only(keys)[1]
    if runs:
        contents.expect_runs(positions)
    payload = contents.read(slots, None, padding, positions)
    return {f"{name}.{position}": part for position, part in zip(positions, payload, strict=True)}


@dataclass(slots=True)
class Found:
    """What the stages have read for a batch, and all that they need to make tensors of it."""

    extras: Mapping[str, PartData]
    schema: Schema  # of the keys that are read
    stored: Schema  # of all keys
    draw: Draw
    output: Output

    def array(self, name: str) -> Array:
        """The extra `name`, whose rows have one shape."""
        return self.extras[name]  # type: ignore[return-value]

    def entry(self, name: str, key: Key, more: tuple[int, ...] = ()) -> Any:
        """An entry that `read_entries` has read, with the batch's dimensions and then `more`.

        A group has those of its entries that are in `schema`.
        """
        shape, positions = torch.Size(self.draw.shape + more), self.stored.positions
        if field := self.stored.fields.get(key):
            parts = (self.extras[f"{name}.{position}"] for position in positions[key])
            return field.decode(parts, shape, self.output)
        group = self.schema.only((key,))[0]
        payload = [self.extras[f"{name}.{p}"] for leaf in group.fields for p in positions[leaf]]
        names = self.draw.names and self.draw.names + [None] * len(more)
        return entry_at(group.decode(payload, shape, self.output, names), key)


class Stage(ABC):
    """A step in making a batch that needs more than the rows of its items, such as n-step sums.

    It reads further rows with the lock held, and finishes the batch once the lock is released. A
    new stage is a subclass, and a function in `intake.STAGES` that makes it from the options.
    """

    name = "a read stage"  # the argument that asks for it, as errors name it
    adds: tuple[str, ...] = ()  # the keys that `finish` gives a batch
    takes: tuple[Key, ...] = ()  # the entries that this reads and decodes in the buffer's place
    linked = False  # whether it follows the links between steps

    def check_sampler(self, sampler: BaseSampler) -> None:  # noqa: B027
        """Refuse a sampler whose batches this can't work on."""

    def check(self, schema: Schema) -> None:  # noqa: B027
        """Refuse items that this can't work on."""

    def check_update(self, given: object, schema: Schema) -> None:  # noqa: B027
        """Refuse to store the entries of `schema` from `given` if this stage has changed them."""

    def may_have_made(
        self, given: object, contents: Contents, chains: Chains | None, request: Request
    ) -> bool:
        """Whether the whole items `given` may be a sample that this stage has changed.

        If so, `check_update` decides whether they can be assigned to the requested slots.
        """
        return True

    @abstractmethod
    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        """Read what `finish` will need."""

    @abstractmethod
    def finish(self, batch: TensorDict, found: Found) -> Info:
        """Change the decoded `batch`, and return what both it and the sample's info gain."""

    def on_card(self, contents: Contents) -> "Stage | None":
        """A twin that can `read` slots that only the card knows, if there is one."""
        return None


@lru_cache(maxsize=256)
def keys_left(schema: Schema, taken: tuple[Key, ...]) -> tuple[Key, ...]:
    """The keys of `schema` that the buffer reads itself, when its stages have `taken` these."""
    return tuple(key for key in schema.fields if not any(is_under(key, top) for top in taken))

"""Read stages: what a batch gets beyond the rows of its items."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from rlstore.samplers.chains import Chains
from rlstore.schema.arrays import Array
from rlstore.schema.field import Output
from rlstore.schema.gate import Schema
from rlstore.storage.contents import Contents
from rlstore.transfer.base import Index

Info = dict[str, Tensor]
Extras = dict[str, Array]
"""Arrays with a row for each step of a batch. Ray's shards send them along with the items."""


@dataclass(slots=True)
class Request:
    """The rows that a batch is about to read. A stage may change them."""

    schema: Schema  # of the keys that are read
    slots: Index
    padding: np.ndarray | None
    next_slots: Index | None = None  # for the entries under "next", if they differ


class Stage(ABC):
    """A step in making a batch that needs more than the rows of its items, such as n-step sums.

    It reads further rows with the lock held, and finishes the batch once the lock is released. A
    new stage is a subclass, and a function in `intake.STAGES` that makes it from the options.
    """

    adds: tuple[str, ...] = ()  # the keys that `finish` returns
    linked = False  # whether it follows the links between steps

    def check(self, schema: Schema) -> None:  # noqa: B027
        """Refuse items that this can't work on."""

    def check_update(self, given: object, schema: Schema) -> None:  # noqa: B027
        """Refuse to store the entries of `schema` from `given` if this stage has changed them."""

    @abstractmethod
    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        """Read what `finish` will need."""

    @abstractmethod
    def finish(
        self,
        batch: TensorDict,
        extras: Extras,
        schema: Schema,
        shape: tuple[int, ...],
        output: Output,
    ) -> Info:
        """Change the decoded `batch`, which has `schema` and `shape`, and return what it gains."""

    def on_card(self, contents: Contents) -> "Stage | None":
        """A twin that can `read` slots that only the card knows, if there is one."""
        return None

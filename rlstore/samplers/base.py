"""What a buffer asks of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError
from rlstore.memory.base import Memory
from rlstore.samplers.random import Random
from rlstore.schema.arrays import Array
from rlstore.slots.base import Slots
from rlstore.storage.base import Storage
from rlstore.storage.eviction import Eviction
from rlstore.transfer.base import Index

if TYPE_CHECKING:
    from rlstore.samplers.chains import Chains
    from rlstore.samplers.priorities import Prioritized
    from rlstore.storage.among import Among


Info = dict[str, Tensor]
"""What a sample has besides its items, such as their slots and weights."""


class Draw(NamedTuple):
    """The slots of one batch."""

    slots: Index  # flat. A padding step has the slot of any stored item, or on a card -1
    shape: tuple[int, ...]
    info: Mapping[str, Array]  # what the sample gets besides the items, each of `shape`
    padding: np.ndarray | None = None  # flat, and None if there is none
    names: list[str | None] | None = None


class NoBatch(Enum):
    """Why a draw gave nothing."""

    NOT_YET = "too little is stored"
    END = "the pass is over"


class Binding(NamedTuple):
    """What a buffer gives its sampler."""

    storage: Storage
    slots: Slots
    memory: Memory  # for what processes must share. It is being changed, unless they have made it
    chains: "Chains | None"  # if the buffer follows links
    distinct: bool  # whether no item may come twice in a batch


class Drawer(ABC):
    """Chooses the slots of a buffer's batches. It is the sampler, or the sampler's twin on a card.

    A drawer isn't told of writes, and reads the slots when it is next used. That keeps `add` cheap,
    and serves items that were resumed or that another process wrote.
    """

    capturable = False  # whether a CUDA graph that replays a draw gets a new one
    nbytes = 0  # that it holds outside the buffer's memory

    def catch_up(self) -> None:  # noqa: B027
        """Take note of the writes since the last call."""

    @abstractmethod
    def shortage(self, count: int) -> Callable[[], str] | None:
        """None if a batch of `count` can be drawn, or else a function that explains why not.

        It is called only while the buffer has items.
        """

    @abstractmethod
    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        """Draw a batch."""

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """For a sampler with priorities: set these masses in order. Slot -1 is skipped."""
        raise NotImplementedError

    def export(self) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds."""
        return {}


class BaseSampler(Drawer):
    """A rule for which items a batch gets. A user's `Sampler` is wrapped in one."""

    name: str  # as checkpoints record it
    adds: tuple[str, ...] = ("index",)  # the keys of `Draw.info`
    linked = False  # whether it follows the links between steps
    waits = False  # whether `sample` waits for items, and needs `max_uses` to get past them
    in_passes = False  # whether it draws each item once in a pass, rather than independently
    window: int | None = None  # the steps in one draw, if it draws slices
    flat_slices = False  # whether it is a slice sampler of `rlstore.torchrl`, which counts steps
    marks: tuple[tuple[str, ...], ...] = ()  # the flags in which its batches mark their slices
    burn_in = 0  # how many of those come before the step that has the slice's mass
    version = 1  # the oldest format version that can hold it
    group_size: int | None = None  # the items in one draw, if it draws groups
    takes_late = False  # whether it keeps to `among`
    among: "Among | None" = None  # the items that have the late keys which the next draw reads
    bound = distinct = False
    slots: Slots

    @property
    def priorities(self) -> "Prioritized | None":
        """This sampler, if it has priorities."""
        return None

    @property
    def given(self) -> object:
        """The object that the user gave."""
        return self

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        """Refuse a buffer from which this could never draw."""
        if distinct and (batch_size or 0) > capacity:
            raise ArgumentError(
                f"With max_uses, no item comes twice in a batch, so a storage of {capacity} never "
                f"fills one of {batch_size}. Lower batch_size, or raise max_size."
            )

    def eviction(self, rule: Eviction) -> Eviction:
        """The rule by which items leave a buffer with this sampler, if the user chose `rule`."""
        return rule

    def bind(self, binding: Binding) -> None:
        """Serve a buffer. It is called again when the buffer's slots are replaced."""
        self.slots, self.distinct, self.bound = binding.slots, binding.distinct, True

    def has_added(self, names: Iterable[str]) -> None:
        """Note the keys of a draw's info, which a user's sampler doesn't declare."""
        self.adds += tuple(name for name in names if name not in self.adds)

    # Drawing.

    def shortage(self, count: int) -> Callable[[], str] | None:
        if not self.distinct or len(self.slots) >= count:
            return self.among.shortage(count if self.distinct else 1) if self.among else None
        return lambda: (
            f"The buffer has {len(self.slots)} items, and with max_uses a batch needs {count} "
            "different ones. Add more, or lower batch_size."
        )

    def would_draw(self, count: int, random: Random) -> bool:
        """Whether `draw` would give a batch, when there is no `shortage`. Nothing changes."""
        return True

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        """`draw`, with no slot twice. It need not leave out those `promised` to earlier batches."""
        return self.draw(count, random)

    def masses(self) -> tuple[float, float]:
        """The sum of the masses by which this draws, and the least positive one."""
        return float(len(self.slots)), 1.0

    # Passes.

    def begin_pass(self, random: Random) -> None:
        """Start a pass, if this sampler makes them."""

    def end_pass(self) -> None:
        pass

    position: Any = 0
    """How far the draws have come. Setting it back undoes them."""

    passes = 0
    """How many passes have begun."""

    # Items that leave, and checkpoints.

    def release(self, slots: np.ndarray) -> None:
        """The items in these slots have left, and no write has replaced them."""

    def rewritten(self) -> None:
        """Entries of stored items are about to change."""

    def reset(self) -> None:
        """Forget everything: the storage was emptied."""
        self.end_pass()

    def recover(self) -> None:
        """Repair shared state after a process died while changing it."""

    def arguments(self) -> Json:
        """The arguments that make a sampler like this one."""
        return {}

    def recipe(self) -> Callable[[], "BaseSampler"]:
        """What makes a sampler like this one in another process."""
        return partial(type(self), **self.arguments())

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        """Read and check the saved state. The result takes it over, once `slots` are restored."""
        return self.reset

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        module = "torchrl." if self.name.startswith("torchrl.") else ""  # the root has its namesake
        return f"{module}{type(self).__name__}({arguments})"


def first_others(slots: np.ndarray, count: int, promised: np.ndarray) -> Draw | NoBatch:
    """A draw of the first `count` of `slots` that aren't `promised`, if there are so many."""
    slots = slots[~np.isin(slots, promised)][:count] if len(promised) else slots
    return Draw(slots, (count,), {"index": slots}) if len(slots) == count else NoBatch.NOT_YET

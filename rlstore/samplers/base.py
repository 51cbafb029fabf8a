"""What a buffer asks of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlstore.columns.memory import Memory
from rlstore.columns.ring import Ring
from rlstore.disk.streams import Source, Stream
from rlstore.samplers.chains import Chains
from rlstore.samplers.random import Random
from rlstore.schema.arrays import Array


class Draw(NamedTuple):
    """The slots of one batch."""

    slots: Array  # flat. A padding step has the slot of any stored item, or on a card -1
    shape: tuple[int, ...]
    info: dict[str, Array]  # what the sample gets besides the items, each of `shape`
    padding: np.ndarray | None = None  # flat, and None if there is none
    names: list[str | None] | None = None


class Drawer(ABC):
    """What makes a buffer's draws: its sampler, or that sampler's twin on a card.

    It isn't told of writes, and reads the ring when it is next used. That keeps `add` cheap, and
    serves items that were resumed or that another process wrote.
    """

    capturable = False  # whether a CUDA graph that replays a draw gets a new one
    nbytes = 0  # that it holds outside the buffer's memory

    def catch_up(self) -> None:  # noqa: B027
        """Take note of the writes since the last call."""

    def ready(self, count: int) -> bool:
        """Whether a batch of `count` can be drawn from a ring that has items."""
        return True

    def shortage(self, count: int) -> str:
        """Why this isn't `ready`."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, count: int, random: Random) -> Draw | None:
        """Draw a batch, or return None at the end of a pass."""

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """For a sampler with priorities: set these masses in order. Slot -1 is skipped."""
        raise NotImplementedError

    def export(self) -> dict[str, Stream]:
        """The arrays that a checkpoint holds."""
        return {}


class Sampler(Drawer):
    """A rule for which items a batch gets, with the arguments that the user gave it."""

    name: str  # as checkpoints record it
    adds: tuple[str, ...] = ("index",)  # the keys of `Draw.info`
    linked = False  # whether it follows the links between steps
    ring: Ring
    bound = False

    def check(self, capacity: int, batch_size: int | None) -> None:
        """Refuse a buffer from which this could never draw."""

    def bind(self, ring: Ring, memory: Memory, chains: Chains | None) -> None:
        """Serve `ring`. What processes must share is kept in `memory`, which is being changed."""
        self.ring, self.bound = ring, True

    def begin_pass(self, random: Random) -> None:
        """Start a pass, if this sampler makes them."""

    def end_pass(self) -> None:
        pass

    position = 0
    """How far the pass has come. Setting it back undoes draws."""

    passes = 0
    """How many passes have begun."""

    def reset(self) -> None:
        """Forget everything: the ring was emptied."""
        self.end_pass()

    def recover(self) -> None:
        """Repair shared state after a process died while changing it."""

    def arguments(self) -> dict[str, Any]:
        """The arguments that make a sampler like this one."""
        return {}

    def read(self, source: Source, ring: Ring) -> Callable[[], None]:
        """Read and check the saved state. The result takes it over, once the ring is restored."""
        return self.reset

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"{type(self).__name__}({arguments})"

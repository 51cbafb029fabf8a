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

    slots: Array  # flat; a padding step has the slot of any stored item
    shape: tuple[int, ...]
    info: dict[str, Array]  # what the sample gets besides the items, each of `shape`
    padding: np.ndarray | None = None  # flat, and None if there is none
    names: list[str | None] | None = None


class Sampler(ABC):
    """Samplers aren't told of writes. They read the ring when they are next used.

    That keeps `add` cheap, and serves items that were resumed or that another process wrote.
    """

    name: str  # as checkpoints record it
    adds: tuple[str, ...] = ("index",)  # the keys of `Draw.info`
    linked = False  # whether it follows the links between steps
    ring: Ring
    bound = False

    def check(self, capacity: int, batch_size: int | None) -> None:  # noqa: B027
        """Refuse a buffer from which this could never draw."""

    def bind(self, ring: Ring, memory: Memory, chains: Chains | None) -> None:
        """Serve `ring`. What processes must share is kept in `memory`, which is being changed."""
        self.ring, self.bound = ring, True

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

    def begin_pass(self, random: Random) -> None:  # noqa: B027
        """Start a pass, if this sampler makes them."""

    def end_pass(self) -> None:  # noqa: B027
        pass

    position = 0
    """How far the pass has come. Setting it back undoes draws."""

    passes = 0
    """How many passes have begun."""

    def reset(self) -> None:
        """Forget everything: the ring was emptied."""
        self.end_pass()

    def recover(self) -> None:  # noqa: B027
        """Repair shared state after a process died while changing it."""

    def arguments(self) -> dict[str, Any]:
        """The arguments that make a sampler like this one."""
        return {}

    def export(self) -> dict[str, Stream]:
        """The arrays that a checkpoint holds."""
        return {}

    def read(self, source: Source, ring: Ring) -> Callable[[], None]:
        """Read and check the saved state. The result takes it over, once the ring is restored."""
        return self.reset

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"{type(self).__name__}({arguments})"

"""Prioritized sampling of single items (Schaul et al., 2016)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlstore.arguments import flag, whole
from rlstore.atomic import publish
from rlstore.columns.memory import Memory
from rlstore.columns.ring import Ring
from rlstore.disk.streams import Source
from rlstore.errors import ArgumentError
from rlstore.samplers.base import Draw
from rlstore.samplers.chains import Chains
from rlstore.samplers.priorities import VANISHED, Prioritized
from rlstore.samplers.random import Random
from rlstore.samplers.tree import MassTree


class PrioritizedSampler(Prioritized):
    """Draws item i with a chance in proportion to `q = (priority + eps) ** alpha`.

    Samples get `"priority_weight"`, which is `(q / q_min) ** -beta`, and `"index_generation"`.

    Args:
        max_capacity: if given, it must be at least the storage's `max_size`.
        alpha: 0 draws uniformly, 1 in proportion to the priority.
        beta: 0 gives weights of 1, and 1 corrects the bias in full.
        eps: added to each priority, so that every item can be drawn.
        reduction: how several errors of one item make its priority: `"max"`, `"mean"`, or a number
            η for η·max + (1−η)·mean.
        max_priority_within_buffer: a new item takes the largest priority that is stored now,
            rather than the largest ever seen.
    """

    name = "PrioritizedSampler"

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        reduction: str | float = "max",
        max_priority_within_buffer: bool = False,
    ) -> None:
        super().__init__(alpha, beta, eps, reduction)
        self._max_capacity = None if max_capacity is None else whole("max_capacity", max_capacity)
        self._within = flag("max_priority_within_buffer", max_priority_within_buffer)

    def check(self, capacity: int, batch_size: int | None) -> None:
        if self._max_capacity is not None and self._max_capacity < capacity:
            raise ArgumentError(
                f"max_capacity is {self._max_capacity}, but the storage holds {capacity} items. "
                "Leave max_capacity out."
            )

    def bind(self, ring: Ring, memory: Memory, chains: Chains | None) -> None:
        self.tree = MassTree(memory, ring.capacity)
        self._bind_peak(memory)
        # The range of item numbers that have a mass.
        self._seen = memoryview(memory.block("seen", (2,), torch.int64))
        super().bind(ring, memory, chains)

    def catch_up(self) -> None:
        ring, seen = self.ring, self._seen
        first, stop = ring.first, ring.next
        if seen[1] != stop or seen[0] != first:
            publish(self._admit, first, stop, self._new_mass())

    def _admit(self, first: int, stop: int, mass: float) -> None:
        ring, seen = self.ring, self._seen
        if len(ring) < ring.capacity and seen[0] < first:  # items left that none replaced
            gone = np.arange(seen[0], min(first, seen[1])) % ring.capacity
            self.tree.assign(gone, np.zeros(len(gone)))
        slots = ring.slots(seen[1])
        self.tree.assign(slots, np.full(len(slots), mass))
        seen[1], seen[0] = stop, first

    def new_mass_rule(self) -> tuple[float, bool]:
        return (self._first_mass, True) if self._within else super().new_mass_rule()

    def known(self) -> tuple[range, np.ndarray]:
        return range(*self._seen), self.tree.leaves

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        self.tree.assign(slots, masses)

    def ready(self, count: int) -> bool:
        return self.tree.total > 0

    def shortage(self, count: int) -> str:
        return VANISHED

    def draw(self, count: int, random: Random) -> Draw:
        slots = self.tree.draw(random.host.random(count))
        info = {
            "index": slots,
            "priority_weight": self._weights(slots),
            "index_generation": self.generations.of(slots),
        }
        return Draw(slots, (count,), info)

    def reset(self) -> None:
        self._peak[:] = 0
        self._seen[0] = self._seen[1] = self.ring.first
        self.tree.replace(np.zeros(0))

    def recover(self) -> None:
        self.tree.replace(self.tree.leaves[: self.ring.capacity].copy())

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "max_priority_within_buffer": self._within}

    def read(self, source: Source, ring: Ring) -> Callable[[], None]:
        def adopt(masses: np.ndarray) -> None:
            self.tree.replace(masses * ring.holds(np.arange(len(masses))))
            self._seen[0], self._seen[1] = ring.first, ring.next

        return self._read(source, ring, 0.0, adopt)

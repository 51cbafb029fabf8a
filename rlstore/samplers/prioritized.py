"""Prioritized sampling of single items (Schaul et al., 2016)."""

from collections.abc import Callable

import numpy as np
import torch

from rlstore.arguments import flag, whole
from rlstore.atomic import always, publish
from rlstore.disk.streams import Json, Source
from rlstore.errors import ArgumentError
from rlstore.samplers.base import Binding, Draw, NoBatch
from rlstore.samplers.priorities import VANISHED, Prioritized
from rlstore.samplers.random import Random
from rlstore.samplers.tree import MassTree
from rlstore.slots.base import FIRST, NEXT, Slots
from rlstore.storage.among import Among


class PrioritizedSampler(Prioritized):
    """A sampler that draws item i with a chance in proportion to `q = (priority + eps) ** alpha`.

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

    name, takes_late = "PrioritizedSampler", True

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

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        if self._max_capacity is not None and self._max_capacity < capacity:
            raise ArgumentError(
                f"max_capacity is {self._max_capacity}, but the storage holds {capacity} items. "
                "Leave max_capacity out."
            )
        super().check(capacity, batch_size, distinct)

    def bind(self, binding: Binding) -> None:
        self.tree = MassTree(binding.memory, binding.slots.capacity)
        self._bind_peak(binding.memory)
        # The range of item numbers that have a mass.
        self._seen = binding.memory.block("seen", (2,), torch.int64).data
        super().bind(binding)

    def catch_up(self) -> None:
        state, seen = self.slots.state, self._seen
        if seen[1] != state[NEXT] or seen[0] != state[FIRST]:
            publish(self._admit, self._new_mass())

    def _admit(self, mass: float) -> None:
        slots, seen = self.slots, self._seen
        self.release(slots.vacated(*seen))
        new = slots.by_age(seen[1])
        self.tree.assign(new, np.full(len(new), mass))
        seen[1], seen[0] = slots.next, slots.first

    def release(self, slots: np.ndarray) -> None:
        self.tree.assign(slots, np.zeros(len(slots)))

    def new_mass_rule(self) -> tuple[float, bool]:
        return (self._first_mass, True) if self._within else super().new_mass_rule()

    def known(self) -> tuple[range, np.ndarray]:
        return range(*self._seen), self.tree.leaves

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        self.tree.assign(slots, masses)

    def shortage(self, count: int) -> Callable[[], str] | None:
        if not self.tree.total > 0:
            return lambda: VANISHED
        if self.among:
            return self.among.weighted(self.tree.leaves).shortage(count if self.distinct else 1)
        if not self.distinct:
            return None
        may_be_zero = not (self._eps**self.alpha)
        if may_be_zero and np.count_nonzero(self.tree.leaves) < count <= len(self.slots):
            return lambda: (
                f"With max_uses a batch needs {count} different items, and fewer have a priority "
                "above 0. Set more, or make eps positive."
            )
        return super().shortage(count)

    def draw(self, count: int, random: Random) -> Draw:
        if self.among:
            return self._with_info(self._draw_among(self.among, count, random, None))
        return self._with_info(self.tree.draw(random.host.random(count)))

    def _draw_among(
        self, among: Among, count: int, random: Random, promised: np.ndarray | None
    ) -> np.ndarray:
        tree, generator = self.tree, random.host
        return among.weighted(tree.leaves).draw(
            lambda n: tree.draw(generator.random(n)), count, generator, promised
        )

    def _with_info(self, slots: np.ndarray) -> Draw:
        weights, generations = self._weights(slots), self.generations.of(slots)
        info = {"index": slots, "priority_weight": weights, "index_generation": generations}
        return Draw(slots, slots.shape, info)

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        """Each item is drawn in proportion to its mass, among those not yet drawn."""
        tree, hidden = self.tree, []

        def hide(slots: np.ndarray) -> None:
            hidden.append((slots, tree.leaves[slots]))
            self.release(slots)

        def drawn() -> np.ndarray:
            found, new = promised[:0], promised
            while len(found) < count:
                hide(new)
                if not tree.total > 0:
                    break
                new = tree.draw(random.host.random(count - len(found)))
                new = new[np.sort(np.unique(new, return_index=True)[1])]
                found = np.concatenate([found, new])
            return found

        def show() -> None:
            for each in hidden:
                tree.assign(*each)

        among = self.among
        slots = self._draw_among(among, count, random, promised) if among else always(drawn, show)
        return self._with_info(slots) if len(slots) == count else NoBatch.NOT_YET

    def reset(self) -> None:
        self._peak[:] = 0
        self._seen[0] = self._seen[1] = self.slots.first
        self.tree.replace(np.zeros(0))

    def recover(self) -> None:
        slots = np.arange(self.slots.capacity)
        masses = self.tree.leaves[slots]
        if self._eps**self.alpha:  # a mass of 0 was then hidden by `draw_distinct`
            masses[masses == 0] = self._new_mass()
        self.tree.replace(masses * self.slots.holds(slots))

    def arguments(self) -> Json:
        return {**super().arguments(), "max_priority_within_buffer": self._within}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        def adopt(masses: np.ndarray) -> None:
            self.tree.replace(masses * slots.holds(np.arange(len(masses))))
            self._seen[0], self._seen[1] = slots.first, slots.next

        return self._read(source, slots, 0.0, adopt)

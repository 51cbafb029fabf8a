"""Sampling in order of arrival."""

import numpy as np

from rlstore.errors import ArgumentError
from rlstore.samplers.base import BaseSampler, Draw, NoBatch, first_others
from rlstore.samplers.random import Random
from rlstore.slots.base import NO_SLOTS


class FifoSampler(BaseSampler):
    """A sampler that draws exactly the n oldest items, in order, and waits until there are so many.

    It needs the buffer's `max_uses`. With `max_uses=1` and `eviction="wait"`, that is a queue.
    """

    name, waits, takes_late = "FifoSampler", True, True

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        if not distinct:
            raise ArgumentError(
                "A FifoSampler would draw the same items for ever, unless they leave. Pass "
                "ReplayBuffer(max_uses=1)."
            )
        super().check(capacity, batch_size, distinct)

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        return self.draw_distinct(count, random, NO_SLOTS)

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        if self.among:
            return first_others(self.among.oldest(count + len(promised)), count, promised)
        positions = np.arange(min(count + len(promised), len(self.slots)))
        return first_others(self.slots.at(positions), count, promised)

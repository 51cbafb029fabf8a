"""Uniform sampling with replacement."""

from functools import partial

import numpy as np

from rlstore.samplers.base import BaseSampler, Draw, NoBatch, first_others
from rlstore.samplers.random import Random
from rlstore.schema.arrays import Array
from rlstore.slots.base import NO_SLOTS


class RandomSampler(BaseSampler):
    """A sampler that draws each item of a batch independently, with equal chances."""

    name, takes_late = "RandomSampler", True

    def draw(self, count: int, random: Random) -> Draw:
        slots = self.slots
        if self.among:
            drawn: Array = self.among.draw(partial(self._any, random), count, random.host, None)
        else:
            drawn = slots.any_at(random.integers(len(slots), count, on_host=not slots.in_turn))
        return Draw(drawn, (count,), {"index": drawn})

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        if self.among:
            slots = self.among.draw(partial(self._any, random), count, random.host, promised)
            return first_others(slots, count, NO_SLOTS)
        size = len(self.slots)
        integers = random.host.choice(size, min(count + len(promised), size), replace=False)
        return first_others(self.slots.any_at(integers), count, promised)

    def _any(self, random: Random, count: int) -> np.ndarray:
        return self.slots.any_at(random.host.integers(len(self.slots), size=count))

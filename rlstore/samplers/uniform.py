"""Uniform sampling with replacement."""

import numpy as np

from rlstore.samplers.base import BaseSampler, Draw, NoBatch, first_others
from rlstore.samplers.random import Random


class RandomSampler(BaseSampler):
    """Draws each item of a batch independently, with equal chances."""

    name = "RandomSampler"

    def draw(self, count: int, random: Random) -> Draw:
        slots = self.slots
        drawn = slots.any_at(random.integers(len(slots), count, on_host=not slots.in_turn))
        return Draw(drawn, (count,), {"index": drawn})

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        size = len(self.slots)
        integers = random.host.choice(size, min(count + len(promised), size), replace=False)
        return first_others(self.slots.any_at(integers), count, promised)

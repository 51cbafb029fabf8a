"""Uniform sampling with replacement."""

from rlstore.samplers.base import Draw, Sampler
from rlstore.samplers.random import Random


class RandomSampler(Sampler):
    """Draws each item of a batch independently, with equal chances."""

    name = "RandomSampler"

    def draw(self, count: int, random: Random) -> Draw:
        ring = self.ring
        size, oldest = len(ring), ring.first % ring.capacity
        slots = random.integers(size, count)
        if oldest and size < ring.capacity:  # a write was cut short, and left a gap
            slots = (slots + oldest) % ring.capacity
        return Draw(slots, (count,), {"index": slots})

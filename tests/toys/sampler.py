"""A built-in sampler: the newest items, newest first."""

import numpy as np

from rlstore.samplers.base import BaseSampler, Draw


class Newest(BaseSampler):
    name = "Newest"

    def draw(self, count, random):
        slots = self.slots.at(-(1 + np.arange(count)) % len(self.slots))
        return Draw(slots, (count,), {"index": slots})

"""Sampling of whole episodes."""

import numpy as np

from rlstore.samplers.base import Draw
from rlstore.samplers.chains import Change
from rlstore.samplers.random import Random
from rlstore.samplers.windows import STREAM_HINT, WindowSampler


class EpisodeSampler(WindowSampler):
    """A sampler that draws n finished, wholly stored episodes, uniformly and with replacement.

    They come end to end, with batch size `[total_steps]`, and `"episode"` counts them from 0.
    """

    name = "EpisodeSampler"
    adds = ("index", "episode")

    def _windows(self, change: Change) -> np.ndarray:
        return self.chains.episodes(change.new)

    def why_no_window(self) -> str:
        return (
            "No episode is stored whole, from its first step to one that is done: the longest "
            f"part of one has {self.chains.longest()} steps.\nAdd more, or raise max_size. "
            + STREAM_HINT
        )

    def draw(self, count: int, random: Random) -> Draw:
        slots, lengths = self.chains.unroll(self.tree.draw(random.host.random(count)))
        info = {"index": slots, "episode": np.arange(count).repeat(lengths)}
        return Draw(slots, slots.shape, info, None, ["time"])

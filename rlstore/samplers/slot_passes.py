"""The `SamplerWithoutReplacement` of `rlstore.torchrl`, whose passes are over slots."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rlstore.atomic import publish
from rlstore.disk.streams import Chunked, Source
from rlstore.samplers import passes
from rlstore.samplers.base import Draw, NoBatch
from rlstore.samplers.random import Random
from rlstore.slots.base import Slots


class SamplerWithoutReplacement(passes.SamplerWithoutReplacement):
    """A sampler that goes through the slots in use, in passes, whichever items they now hold.

    A pass starts again when the number of items changes, counting those that have the late keys
    which are read. Iterating goes on with one that was left.

    Args:
        drop_last: skip the last batch of a pass if it is short.
        shuffle: if False, go from the lowest slot to the highest.
    """

    name, version = "torchrl.SamplerWithoutReplacement", 2

    def begin_pass(self, random: Random) -> None:
        if self.position < len(self._places):
            self.passes += 1
        else:
            super().begin_pass(random)

    def _begin(
        self, generator: np.random.Generator, state: Mapping[str, object], number: int
    ) -> None:
        places, generator.bit_generator.state = self._drawable(), state
        if self._shuffle:
            generator.shuffle(places)
        self._follow(places, places, -1)
        self.passes = number

    def _drawable(self) -> np.ndarray:
        """The slots of the items that have the keys to be read, lowest first."""
        return self.among.by_slot() if self.among else np.sort(self.slots.by_age())

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        slots = self._places[self.position : self.position + count].copy()
        among, held = self.among, self.slots.holds(slots).all()
        size = len(among.by_slot()) if among else len(self.slots)
        if len(self._places) != size or not held or (among and not among.has(slots).all()):
            publish(self._begin, random.host, random.host.bit_generator.state, self.passes)
            slots = self._places[:count].copy()
        least, stop = count if self._drop_last else 1, self.position + len(slots)
        self.position = stop if len(self._places) - stop >= least else len(self._places)
        return Draw(slots, slots.shape, {"index": slots}) if len(slots) >= least else NoBatch.END

    def export(self) -> dict[str, Chunked]:
        return {"pass": Chunked.of(np.append(self._places, self.position))}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        saved = source.read("pass", (None,), np.int64)
        if not len(saved) or saved.min() < 0 or saved[:-1].max(initial=0) >= slots.capacity:
            raise ValueError("its pass names slots that it doesn't have")
        return partial(self._resume, saved[:-1], int(saved[-1]))

    def _resume(self, places: np.ndarray, position: int) -> None:
        self._follow(places, places, -1)
        self.position = position

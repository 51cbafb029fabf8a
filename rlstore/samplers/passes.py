"""Sampling without replacement."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rlstore.arguments import flag
from rlstore.atomic import publish
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError
from rlstore.samplers.base import BaseSampler, Draw, NoBatch
from rlstore.samplers.random import Random
from rlstore.slots.base import NO_SLOTS, Slots


class SamplerWithoutReplacement(BaseSampler):
    """A sampler that goes through the buffer in passes.

    A pass covers the items present at its start and still stored, each once. One that lacks a late
    key when its turn comes is left for the next pass.

    Args:
        drop_last: skip the last batch of a pass if it is short.
        shuffle: if False, go from the oldest item to the newest.
    """

    name, in_passes, takes_late = "SamplerWithoutReplacement", True, True
    _order, _places, _departed = NO_SLOTS, NO_SLOTS, -1  # no pass has begun

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self._drop_last, self._shuffle = flag("drop_last", drop_last), flag("shuffle", shuffle)

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        if self._drop_last and (batch_size or 0) > capacity:
            raise ArgumentError(
                f"With drop_last=True, a storage of {capacity} items never fills a batch of "
                f"{batch_size}. Lower batch_size, or raise max_size."
            )

    def shortage(self, count: int) -> Callable[[], str] | None:
        if not self._drop_last or len(self.slots) >= count:
            return self.among.shortage(count if self._drop_last else 1) if self.among else None
        return partial(too_few, len(self.slots), count)

    def begin_pass(self, random: Random) -> None:
        publish(self._begin, random.host, random.host.bit_generator.state, self.passes + 1)

    def _begin(
        self, generator: np.random.Generator, state: Mapping[str, object], number: int
    ) -> None:
        places, generator.bit_generator.state = self.slots.by_age(), state
        if self._shuffle:
            generator.shuffle(places)
        self._follow(self.slots.numbers(places), places, self.slots.departed)
        self.passes = number

    def end_pass(self) -> None:
        self._follow(NO_SLOTS, NO_SLOTS, -1)

    def _follow(self, order: np.ndarray, places: np.ndarray, departed: int) -> None:
        """Go through the items with the numbers `order`, which were in the slots `places`.

        All of them are still there for as long as the slots' count is `departed`.
        """
        self._order, self._places, self._departed, self.position = order, places, departed, 0

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        start, window = self.position, count
        slots = self._places[start : start + count].copy()
        used = len(slots)
        while self._departed != self.slots.departed or self.among:
            window *= 2
            ahead = self._places[start : start + window]
            stored = self.slots.has(ahead, self._order[start : start + window])
            found = (stored & self.among.has(ahead) if self.among else stored).nonzero()[0][:count]
            if len(found) == count or len(ahead) < window:
                slots, used = ahead[found], int(found.max(initial=-1)) + 1
                break
        if len(slots) < (count if self._drop_last else 1):
            return NoBatch.END
        self.position += used
        return Draw(slots, slots.shape, {"index": slots})

    def arguments(self) -> Json:
        return {"drop_last": self._drop_last, "shuffle": self._shuffle}

    def export(self) -> dict[str, Chunked]:
        return {"pass": Chunked.of(self._order[self.position :])}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        order = source.read("pass", (None,), np.int64)
        order = order[(order >= 0) & (order < slots.next)]
        return partial(self._follow, order, slots.find(order), -1)


def too_few(size: int, count: int) -> str:
    return (
        f"The buffer has {size} items, and drop_last=True drops any batch of fewer than {count}. "
        "Add more, or lower batch_size."
    )

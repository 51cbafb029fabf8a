"""Sampling without replacement."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlstore.arguments import flag
from rlstore.atomic import publish
from rlstore.columns.ring import Ring
from rlstore.disk.streams import Source, Stream
from rlstore.errors import ArgumentError
from rlstore.samplers.base import Draw, Sampler
from rlstore.samplers.random import Random


class SamplerWithoutReplacement(Sampler):
    """Goes through the buffer in passes.

    A pass covers the items present at its start and still stored, each once.

    Args:
        drop_last: skip the last batch of a pass if it is short.
        shuffle: if False, go from the oldest item to the newest.
    """

    name = "SamplerWithoutReplacement"

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self._drop_last, self._shuffle = flag("drop_last", drop_last), flag("shuffle", shuffle)
        self.end_pass()

    def check(self, capacity: int, batch_size: int | None) -> None:
        if self._drop_last and (batch_size or 0) > capacity:
            raise ArgumentError(
                f"With drop_last=True, a storage of {capacity} items never fills a batch of "
                f"{batch_size}. Lower batch_size, or raise max_size."
            )

    def ready(self, count: int) -> bool:
        return not self._drop_last or len(self.ring) >= count

    def shortage(self, count: int) -> str:
        return (
            f"The buffer has {len(self.ring)} items, and drop_last=True drops any batch of "
            f"fewer than {count}. Add more, or lower batch_size."
        )

    def begin_pass(self, random: Random) -> None:
        publish(self._begin, random.host, random.host.bit_generator.state, self.passes + 1)

    def _begin(self, generator: np.random.Generator, state: Any, number: int) -> None:
        order, generator.bit_generator.state = np.arange(self.ring.first, self.ring.next), state
        if self._shuffle:
            generator.shuffle(order)
        self._follow(order)
        self.passes = number

    def end_pass(self) -> None:
        self._follow(np.zeros(0, np.int64))

    def _follow(self, order: np.ndarray) -> None:
        # The order has the numbers of items, not slots, so an overwritten one is seen to be gone.
        span = (int(order.min()), int(order.max())) if len(order) else (0, 0)
        self._order, self.position, self._span = order, 0, span

    def draw(self, count: int, random: Random) -> Draw | None:
        first, stop = self.ring.first, self.ring.next
        numbers = self._order[self.position : self.position + count]
        used, window = len(numbers), count
        while not first <= self._span[0] <= self._span[1] < stop:
            window *= 2
            ahead = self._order[self.position : self.position + window]
            found = np.flatnonzero((ahead >= first) & (ahead < stop))[:count]
            if len(found) == count or len(ahead) < window:
                numbers, used = ahead[found], int(found.max(initial=-1)) + 1
                break
        if len(numbers) < (count if self._drop_last else 1):
            return None
        self.position += used
        slots = numbers % self.ring.capacity
        return Draw(slots, slots.shape, {"index": slots})

    def arguments(self) -> dict[str, Any]:
        return {"drop_last": self._drop_last, "shuffle": self._shuffle}

    def export(self) -> dict[str, Stream]:
        return {"pass": Stream.of(self._order[self.position :])}

    def read(self, source: Source, ring: Ring) -> Callable[[], None]:
        order = source.read("pass", (None,), np.int64)
        return lambda: self._follow(order)

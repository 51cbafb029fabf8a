"""Draws groups from several shards. All the members of a group are in one of them."""

import numpy as np

from rlstore.buffer.core import Drawn, Keys, Want
from rlstore.distributed.front import Front
from rlstore.distributed.ledger import new_id
from rlstore.distributed.merging import merged
from rlstore.errors import StateError
from rlstore.samplers.groups import too_few_groups
from rlstore.slots.base import NO_SLOTS


class Grouped:
    """Draws whole groups from all the shards as if they were one buffer, in two rounds of calls.

    `offers` has the shards' side.
    """

    passes = 0

    def __init__(self, front: Front, size: int) -> None:
        self._front, self._fleet, self._size = front, front.fleet, size
        self._reader, self._draw_bytes = new_id(), 0.0

    def shortage(self, count: int, keys: Keys = None) -> str | None:
        stocks = self._fleet.ask_all("stock", self._reader, keys)
        if (ready := sum(stock.ready for stock in stocks)) >= count:
            return None
        faults = [fault for stock in stocks for fault in stock.faults]
        return too_few_groups(count, self._size, ready, faults)

    def end_pass(self) -> None:
        pass

    def draw(self, want: Want, renew: bool = True) -> Drawn | None:
        front, fleet, random = self._front, self._fleet, self._front.random.host
        front.sampler.check(int(front.offsets[-1]), want.size, True)
        seeds = random.bit_generator.random_raw(len(fleet)).tolist()
        owners = NO_SLOTS
        try:
            offers = fleet.ask("offer", {i: (self._reader, want, s) for i, s in enumerate(seeds)})
            ready, stamps = zip(*offers.values(), strict=True)
            owners = self._owners(ready, stamps, want.size)
        finally:  # whatever has happened, the shards give up what isn't taken
            counts = np.bincount(owners, minlength=len(fleet)).tolist()
            calls = {i: (self._reader, count, any(counts)) for i, count in enumerate(counts)}
            tickets = fleet.send("hand_over", calls, dict(enumerate(self._bytes_of(counts))))
        pieces = {shard: piece for shard, (_, piece) in fleet.outcomes(tickets).items()}
        lost = [shard for shard, count in enumerate(counts) if count and pieces[shard] is None]
        given = sum(counts) - sum(counts[shard] for shard in lost)
        if lost and given and front.options.max_uses and want.keys is None:
            raise StateError(
                f"The shards {lost} restarted, or waited too long for this process, in the middle "
                f"of a sample. The {given} groups from the others count as used.\nSample again."
            )
        if lost or not given:
            return None
        self._draw_bytes = pieces[int(owners[0])].draw_bytes
        return merged(front, owners, pieces, want.keys)

    def _bytes_of(self, counts: list[int]) -> list[float]:
        return [count * self._draw_bytes for count in counts]

    def _owners(
        self, ready: tuple[int, ...], stamps: tuple[np.ndarray, ...], count: int
    ) -> np.ndarray:
        """The shard of each group of a batch of `count`, or of none if there are too few."""
        sizes, shards, random = list(map(len, stamps)), np.arange(len(stamps)), self._front.random
        if sum(sizes) < count:
            return NO_SLOTS
        if not self._front.sampler.waits:
            shares = random.host.multivariate_hypergeometric(ready, count)
            return random.host.permutation(shards.repeat(shares))
        turns = np.concatenate(list(map(np.arange, sizes)))  # among groups that have no stamps
        return shards.repeat(sizes)[np.lexsort((turns, np.concatenate(stamps)))[:count]]

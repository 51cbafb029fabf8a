"""A shard's side of a draw of groups from several shards.

A reader first has every shard set some groups aside, and then takes the share of each that makes up
a batch. Only then are uses counted, so a reader that finds too few groups, or dies, loses none.
"""

import time
from typing import NamedTuple

import numpy as np

from rlstore.buffer.core import Bill, Core, Drawn, Keys, Want
from rlstore.samplers.base import Draw
from rlstore.samplers.groups import GroupSampler
from rlstore.schema.parts import PartData, Rows, sizes_of
from rlstore.slots.base import NO_SLOTS

LEASE = 30.0  # seconds for which a reader that has died keeps its groups from the others


class Stock(NamedTuple):
    """How a shard's groups stand for one reader."""

    ready: int  # the groups that it could draw
    faults: list[str]  # what some of the others lack
    room: int  # free slots
    wanted: int  # the size of the batch that a reader waits for, or 0
    busy: bool  # whether a reader is about to take groups


class _Offer(NamedTuple):
    """The groups that are set aside for one reader, and the time at which its lease ends."""

    drawn: Drawn
    expires: float


class Offers:
    """The groups that one shard has set aside, as a copy for each reader that is drawing.

    `stamps` has the time at which each item was written, by its writer's clock. It is 0 for one
    that was loaded or resumed.
    """

    def __init__(self, core: Core, sampler: GroupSampler) -> None:
        self._core, self._sampler = core, sampler
        self._offers: dict[int, _Offer] = {}
        self.stamps = np.zeros(core.slots.capacity, np.int64)

    def _others(self, reader: int) -> np.ndarray:
        """The slots that are set aside for other readers, whose uses will be counted."""
        now, core, found = time.monotonic(), self._core, [NO_SLOTS]
        self._offers = {key: offer for key, offer in self._offers.items() if offer.expires > now}
        for key, (drawn, _) in self._offers.items():
            if key != reader and (bill := drawn.bill) and bill.epoch == core.epoch[0]:
                found.append(bill.slots[core.slots.has(bill.slots, bill.numbers)])
        return np.concatenate(found)

    def _ready(self, reader: int, keys: Keys) -> tuple[int, int, np.ndarray]:
        """The late keys that `keys` need, the groups that have them, and the slots to leave out."""
        bits = self._core.storage.late.needed(keys)
        others = self._others(reader)
        return bits, self._sampler.groups.count(bits), others if keys is None else NO_SLOTS

    def stock(self, reader: int, keys: Keys) -> Stock:
        core, (bits, ready, others) = self._core, self._ready(reader, keys)
        faults, room = self._sampler.groups.faults(bits, ready), core.slots.capacity - core.size()
        free = max(ready - len(others) // self._sampler.group_size, 0)
        return Stock(free, faults, room, core.wanted[0], bool(self._offers))

    def make(self, reader: int, want: Want) -> tuple[int, np.ndarray]:
        """Set aside up to a batch of groups. Return how many are ready, and the stamps of those."""
        core, sampler, contents = self._core, self._sampler, self._core.storage.contents
        self._offers.pop(reader, None)
        core.wanted[0] = want.size
        chosen = contents.schema.only(want.keys) if contents and want.keys is not None else None
        if not (contents and core.ready(1, want.keys)):
            return 0, NO_SLOTS
        _, ready, others = self._ready(reader, want.keys)
        if not len(slots := sampler.some(want.size, core.random, others)):
            return 0, NO_SLOTS
        drawn = core.fetch(
            contents, Draw(slots.ravel(), slots.shape, {"index": slots}), want, chosen
        )
        self._offers[reader] = _Offer(drawn, time.monotonic() + LEASE)
        free = ready - len(others) // sampler.group_size if len(slots) == want.size else 0
        return max(free, len(slots)), self.stamps[slots[:, 0]]

    def take(self, reader: int, count: int, served: bool) -> Drawn | None:
        """The first `count` groups that were set aside, or None if they no longer are.

        The others are given up. `served` says whether the reader gets a batch.
        """
        core, offer = self._core, self._offers.pop(reader, None)
        core.wanted[0] *= not served
        if not (offer and count):
            return None
        drawn, rows = offer.drawn, count * self._sampler.group_size
        index = drawn.draw.info["index"][:count]
        payload = [_first(part, rows) for part in drawn.payload]
        extras = {name: _first(part, rows) for name, part in (drawn.extras or {}).items()}
        if bill := drawn.bill:  # a group that has left since is drawn as it was then
            stored = core.slots.has(bill.slots[:rows], bill.numbers[:rows]).nonzero()[0]
            bill = Bill(bill.slots[stored], bill.numbers[stored], bill.epoch)
        generations = None if drawn.generations is None else drawn.generations[:count]
        draw = Draw(index.ravel(), tuple(index.shape), {"index": index})
        return Drawn(drawn.schema, payload, draw, extras, generations, bill, drawn.stored)


def _first(part: PartData, count: int) -> PartData:
    if isinstance(part, Rows):
        return Rows(part.values[: sizes_of(part.extents[:count]).sum()], part.extents[:count])
    return part[:count]

"""Draws from all the shards as if they were one buffer."""

import math
from itertools import accumulate
from operator import sub
from typing import Any

import numpy as np

from rlstore.buffer.core import Drawn
from rlstore.distributed.front import Front
from rlstore.distributed.merging import merged
from rlstore.samplers.passes import SamplerWithoutReplacement

_DRIFT_MEMORY = 0.9


class Proportional:
    """Each draw picks a shard in proportion to its mass, and then the shard picks the item.

    Asking for the masses first would double the time. So shards are asked for what their last known
    masses call for, and the batch is then composed by the masses that came with the answers. Spare
    draws are dropped, and a shard that gave too few is asked again. The stale masses thus decide
    only the cost, never the distribution.
    """

    passes = 0

    def __init__(self, front: Front) -> None:
        self._front, self._fleet = front, front.fleet
        self._draw_bytes = 0.0
        self._spare = 0.0  # draws to ask each shard for beyond the guess: as many as it was off by

    def shortage(self, count: int) -> str | None:
        """Why no batch can be drawn, if none can."""
        reasons = self._fleet.ask_all("shortage", count)
        sizes = [status.size for status in self._fleet.statuses]
        return reasons[sizes.index(max(sizes))] if all(reasons) else None

    def end_pass(self) -> None:
        pass

    def draw(self, count: int) -> Drawn | None:
        fleet, random = self._fleet, self._front.random.host
        uniforms, seeds = random.random(count), random.bit_generator.random_raw(len(fleet)).tolist()
        statuses, pieces = list(fleet.statuses), {}
        masses = [status.mass for status in statuses]
        owners, counts = _owners(masses, uniforms)
        guess = counts
        asked = {i: min(n + math.ceil(self._spare - 0.1), count) for i, n in enumerate(guess)}
        while asked:
            calls = {shard: (wanted, seeds[shard]) for shard, wanted in asked.items()}
            tickets = fleet.send("draw", calls, {i: n * self._draw_bytes for i, n in asked.items()})
            fleet.settle()
            for shard, outcome in fleet.receive(tickets).items():
                statuses[shard], pieces[shard] = outcome
            if masses != (masses := [status.mass for status in statuses]):
                owners, counts = _owners(masses, uniforms)
            off = max(map(sub, counts, guess)) if any(guess) else 0
            self._spare = max(self._spare * _DRIFT_MEMORY, min(off, count // len(fleet) // 8 + 1))
            # A shard that is asked again gives more than is needed, or its mass could change anew.
            asked = {
                shard: min(2 * needed, count)
                for shard, needed in enumerate(counts)
                if needed > (pieces[shard].draws if pieces[shard] else 0)
            }
        if not any(counts):
            return None
        self._draw_bytes = pieces[counts.index(max(counts))].draw_bytes
        least = min(status.least for status in statuses if status.mass > 0)
        return merged(self._front, owners, pieces, least)


def _owners(masses: list[float], uniforms: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The shard of each draw, and the number of draws of each shard. It has none without mass."""
    bounds = list(accumulate(masses))
    if not bounds[-1] > 0:
        return np.zeros(0, np.int64), [0] * len(bounds)
    owners = np.array([bound / bounds[-1] for bound in bounds]).searchsorted(uniforms, "right")
    return owners, np.bincount(owners, minlength=len(bounds)).tolist()


class Passes:
    """Sampling without replacement. The order of a pass is kept here, as items' numbers."""

    def __init__(self, front: Front) -> None:
        self._front, self._fleet = front, front.fleet
        arguments = front.sampler.arguments()
        self._drop_last, self._shuffle = arguments["drop_last"], arguments["shuffle"]
        self.passes, self._draw_bytes = 0, 0.0
        self.end_pass()

    def shortage(self, count: int) -> str | None:
        self._fleet.ask_all("status")
        size = self._front.count()
        if not size:
            return self._fleet.ask("shortage", {0: (1,)})[0]
        if self._drop_last and size < count:
            return (
                f"The buffer has {size} items, and drop_last=True drops any batch of fewer than "
                f"{count}. Add more, or lower batch_size."
            )
        return None

    def end_pass(self) -> None:
        self._owners = self._numbers = np.zeros(0, np.int64)

    def draw(self, count: int) -> Drawn | None:
        """A batch from this pass, or else from a new one."""
        drawn = self._next(count)
        if drawn is None:
            self._begin()
            drawn = self._next(count)
        return drawn

    def _begin(self) -> None:
        self._fleet.ask_all("status")
        numbers = [np.arange(status.first, status.next) for status in list(self._fleet.statuses)]
        owners = np.arange(len(numbers)).repeat([len(each) for each in numbers])
        if self._shuffle:
            order = self._front.random.host.permutation(len(owners))
        else:  # the shards in turn, as items are dealt
            order = np.concatenate([np.arange(len(each)) for each in numbers]).argsort(
                kind="stable"
            )
        self._owners, self._numbers = owners[order], np.concatenate(numbers)[order]
        self.passes += 1

    def _next(self, count: int) -> Drawn | None:
        while len(self._owners) >= (count if self._drop_last else 1):
            owners, numbers = self._owners[:count], self._numbers[:count]
            groups = self._front.grouped(owners)
            calls = {shard: (numbers[rows],) for shard, rows in groups.items()}
            nbytes = {shard: len(rows) * self._draw_bytes for shard, rows in groups.items()}
            outcomes = self._fleet.receive(self._fleet.send("fetch", calls, nbytes))
            answers = {shard: answer for shard, (_, answer) in outcomes.items()}
            if all(stored.all() for stored, _ in answers.values()):
                self._draw_bytes = answers[int(owners[0])][1].draw_bytes
                self._owners, self._numbers = self._owners[count:], self._numbers[count:]
                return merged(self._front, owners, {i: piece for i, (_, piece) in answers.items()})
            self._skip_evicted(groups, answers, count)
        return None

    def _skip_evicted(self, groups: dict[int, Any], answers: dict[int, Any], count: int) -> None:
        """Drop what is known to be gone from the next stretch of the pass."""
        firsts = np.array([status.first for status in self._fleet.statuses])
        stretch = min(16 * count, len(self._owners))
        kept = self._numbers[:stretch] >= firsts[self._owners[:stretch]]
        for shard, rows in groups.items():
            kept[rows] = answers[shard][0]
        start = stretch - np.count_nonzero(kept)
        for order in (self._owners, self._numbers):
            order[start:stretch] = order[:stretch][kept]
        self._owners, self._numbers = self._owners[start:], self._numbers[start:]


def drawer_for(front: Front) -> Proportional | Passes:
    return (Passes if isinstance(front.sampler, SamplerWithoutReplacement) else Proportional)(front)

"""Draws from all the shards as if they were one buffer."""

import math
from itertools import accumulate
from operator import sub

import numpy as np

from rlstore.buffer.core import Drawn, Keys, Want
from rlstore.distributed.front import Front
from rlstore.distributed.grouping import Grouped
from rlstore.distributed.merging import merged
from rlstore.samplers.passes import too_few

_DRIFT_MEMORY = 0.9


class Proportional:
    """Draws independently from all the shards: a shard by its mass, and then an item in that shard.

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

    def shortage(self, count: int, keys: Keys = None) -> str | None:
        """Why no batch can be drawn, if none can."""
        reasons = self._fleet.ask_all("shortage", count, keys)
        sizes = [status.size for status in self._fleet.statuses]
        return reasons[sizes.index(max(sizes))] if all(reasons) else None

    def end_pass(self) -> None:
        pass

    def draw(self, want: Want, renew: bool = True) -> Drawn | None:
        count = want.size
        if self._front.single:  # its shard has its own rules, which spare draws would upset
            piece = self._fleet.ask("take", {0: (want,)})[0]
            if piece is None:
                return None
            self._front.sampler.has_added(piece.info)
            owners, least = np.zeros(piece.draws, np.int64), self._fleet.statuses[0].least
            return merged(self._front, owners, {0: piece}, want.keys, least)
        fleet, random = self._fleet, self._front.random.host
        uniforms, seeds = random.random(count), random.bit_generator.random_raw(len(fleet)).tolist()
        statuses, pieces = list(fleet.statuses), {}
        masses = [status.mass for status in statuses]
        owners, counts = _owners(masses, uniforms)
        guess = counts
        asked = {i: min(n + math.ceil(self._spare - 0.1), count) for i, n in enumerate(guess)}
        while asked:
            calls = {i: (n, want.keys, want.generations, seeds[i]) for i, n in asked.items()}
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
        return merged(self._front, owners, pieces, want.keys, least)


def _owners(masses: list[float], uniforms: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The shard of each draw, and the number of draws of each shard. It has none without mass."""
    bounds = list(accumulate(masses))
    if not bounds[-1] > 0:
        return np.zeros(0, np.int64), [0] * len(bounds)
    owners = np.array([bound / bounds[-1] for bound in bounds]).searchsorted(uniforms, "right")
    return owners, np.bincount(owners, minlength=len(bounds)).tolist()


class Passes:
    """Draws from all the shards without replacement, in an order that this process keeps."""

    def __init__(self, front: Front) -> None:
        self._front, self._fleet = front, front.fleet
        arguments = front.sampler.arguments()
        self._drop_last, self._shuffle = arguments["drop_last"], arguments["shuffle"]
        self.passes, self._draw_bytes = 0, 0.0
        self.end_pass()

    def shortage(self, count: int, keys: Keys = None) -> str | None:
        self._fleet.ask_all("status")
        size = self._front.count()
        if not size:
            return self._fleet.ask("shortage", {0: (1, keys)})[0]
        if self._drop_last and size < count:
            return too_few(size, count)
        needed = count if self._drop_last else 1
        if (bits := self._front.rules.late.needed(keys)) and (
            self._front.by_age(True, bits).shape[1] < needed
        ):
            return Proportional(self._front).shortage(needed, keys)
        return None

    def end_pass(self) -> None:
        self._order = np.zeros((3, 0), np.int64)

    def draw(self, want: Want, renew: bool = True) -> Drawn | None:
        """A batch from this pass, or else with `renew` from a new one."""
        drawn = self._next(want)
        if drawn is None and renew:
            self._begin(want.keys)
            drawn = self._next(want)
        return drawn

    def _begin(self, keys: Keys) -> None:
        order = self._front.by_age(self._shuffle, self._front.rules.late.needed(keys))
        if self._shuffle:
            order = order[:, self._front.random.host.permutation(order.shape[1])]
        self._order = order
        self.passes += 1

    def _next(self, want: Want) -> Drawn | None:
        count = want.size
        while self._order.shape[1] >= (count if self._drop_last else 1):
            owners, slots, numbers = self._order[:, :count]
            groups = self._front.grouped(owners)
            calls = {shard: (want, slots[rows], numbers[rows]) for shard, rows in groups.items()}
            nbytes = {shard: len(rows) * self._draw_bytes for shard, rows in groups.items()}
            outcomes = self._fleet.receive(self._fleet.send("fetch", calls, nbytes))
            answers = {shard: answer for shard, (_, answer) in outcomes.items()}
            if all(stored.all() for stored, _ in answers.values()):
                self._draw_bytes = answers[int(owners[0])][1].draw_bytes
                self._order = self._order[:, count:]
                pieces = {shard: piece for shard, (_, piece) in answers.items()}
                return merged(self._front, owners, pieces, want.keys)
            self._skip_departed(count, want.keys)
        return None

    def _skip_departed(self, count: int, keys: Keys) -> None:
        """Drop the items that have left, or that lack `keys`, from the next stretch of the pass."""
        owners, slots, numbers = stretch = self._order[:, : 16 * count]
        kept = self._front.asked("has", owners, slots, numbers, more=(keys,))
        start = len(kept) - np.count_nonzero(kept)
        stretch[:, start:] = stretch[:, kept]
        self._order = self._order[:, start:]


def drawer_for(front: Front) -> Proportional | Passes | Grouped:
    if (size := front.sampler.group_size) and not front.single:
        return Grouped(front, size)
    return (Passes if front.sampler.in_passes else Proportional)(front)

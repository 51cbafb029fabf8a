"""Divides the places of a batch among sources, so that every first part of it has their shares.

Source i's m-th item may stand at place j, counted from 1, only if `m - 1 < j * share[i]`, and must
have come once `j * share[i] >= m`. That keeps every count within one of its share. Giving each
place to the item that is due first finds such an order whenever there is one.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

Parts = tuple[int, ...]
"""The shares as whole numbers, so that no count depends on how a float rounds."""


def as_parts(weights: Sequence[float]) -> Parts:
    exact = [Fraction(repr(weight)) for weight in weights]  # so 0.1 is a tenth
    unit = math.lcm(*(weight.denominator for weight in exact))
    return tuple(int(weight * unit) for weight in exact)


def divided(parts: Parts, size: int, owed: Sequence[float]) -> tuple[list[int], list[float]]:
    """Divide a batch of `size` among the sources.

    Return how many items each gives, and the fraction of an item that each is `owed` afterwards.
    Each gives the whole part of its share. The rest go to those that are owed the most, as far as
    an `order` can still be found.
    """
    total = sum(parts)
    counts = [size * part // total for part in parts]
    owed = [debt + size * part % total / total for debt, part in zip(owed, parts, strict=True)]
    if sum(counts) < size:
        room = _room(parts, size).copy()
        for source in sorted(range(len(parts)), key=lambda source: -owed[source]):
            if size * parts[source] % total:
                before = room[: counts[source] * total // parts[source] + 1]
                if before.all():
                    before -= 1
                    counts[source] += 1
                    owed[source] -= 1
    return counts, owed


@lru_cache(maxsize=16)
def _room(parts: Parts, size: int) -> np.ndarray:
    """How many places from each one on are left over by the whole parts of the shares."""
    total = sum(parts)
    firsts = [m * total // part for part in parts for m in range(size * part // total)]
    return (1 - np.bincount(np.array(firsts, np.int64), minlength=size))[::-1].cumsum()[::-1]


@lru_cache(maxsize=64)
def order(parts: Parts, counts: tuple[int, ...]) -> np.ndarray:
    """The source of each place, for `counts` that `divided` has given. Don't change the result."""
    total = sum(parts)
    items = sorted(
        (m * total // part, -(-(m + 1) * total // part), source)
        for source, (part, count) in enumerate(zip(parts, counts, strict=True))
        for m in range(count)
    )
    allowed: list[tuple[int, int]] = []
    sources, position = np.empty(len(items), np.int64), 0
    for place in range(len(items)):
        while position < len(items) and items[position][0] <= place:
            heapq.heappush(allowed, items[position][1:])
            position += 1
        sources[place] = heapq.heappop(allowed)[1]
    return sources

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

Quotas = tuple[int, ...]
"""The shares as whole numbers, so that no count depends on how a float rounds."""


def as_quotas(weights: Sequence[float]) -> Quotas:
    exact = [Fraction(repr(weight)) for weight in weights]  # so 0.1 is a tenth
    unit = math.lcm(*(weight.denominator for weight in exact))
    return tuple(int(weight * unit) for weight in exact)


def divided(quotas: Quotas, size: int, owed: Sequence[float]) -> tuple[list[int], list[float]]:
    """Divide a batch of `size` among the sources.

    Return how many items each gives, and the fraction of an item that each is `owed` afterwards.
    Each gives the whole part of its share. The rest go to those that are owed the most, as far as
    an `order` can still be found.
    """
    total = sum(quotas)
    counts = [size * quota // total for quota in quotas]
    owed = [debt + size * quota % total / total for debt, quota in zip(owed, quotas, strict=True)]
    if sum(counts) < size:
        room = _room(quotas, size).copy()
        for source in sorted(range(len(quotas)), key=lambda source: -owed[source]):
            if size * quotas[source] % total:
                before = room[: counts[source] * total // quotas[source] + 1]
                if before.all():
                    before -= 1
                    counts[source] += 1
                    owed[source] -= 1
    return counts, owed


@lru_cache(maxsize=16)
def _room(quotas: Quotas, size: int) -> np.ndarray:
    """How many places from each one on are left over by the whole parts of the shares."""
    total = sum(quotas)
    firsts = [m * total // quota for quota in quotas for m in range(size * quota // total)]
    return (1 - np.bincount(np.array(firsts, np.int64), minlength=size))[::-1].cumsum()[::-1]


@lru_cache(maxsize=64)
def order(quotas: Quotas, counts: tuple[int, ...]) -> np.ndarray:
    """The source of each place, for `counts` that `divided` has given. Don't change the result."""
    total = sum(quotas)
    items = sorted(
        (m * total // quota, -(-(m + 1) * total // quota), source)
        for source, (quota, count) in enumerate(zip(quotas, counts, strict=True))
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

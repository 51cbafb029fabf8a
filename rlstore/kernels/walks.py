"""Compiled walks from given steps, forward or back within their episodes.

`links` and `after` are as in `kernels.chains`, and `oldest` is the slot of the oldest stored step.
The walks of a batch take turns, so that their cache misses overlap.
"""

import numpy as np

from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled

_FAR = 2**62  # links, so that a walk ends at the edge of its episode
_BLOCK = 32  # rows whose part of a result stays in the nearest cache
_ROWS_AHEAD, _STEPS_AHEAD, _LINE = 4, 48, 8  # to prefetch, and the links in a cache line


@compiled
def walk(
    links: np.ndarray, after: np.ndarray, oldest: int, slots: np.ndarray, distances: np.ndarray
) -> None:
    """Move each of `slots` by its distance in links, which is negative for a way back.

    A walk stops at the edge of what is stored of its episode. `distances` keeps what was left.
    """
    capacity, going = len(after), np.arange(len(slots))
    count = len(going)
    while count:
        still = 0
        for j in range(count):
            i = going[j]
            slot, left = slots[i], distances[i]
            if j + _ROWS_AHEAD < count and left > 1:
                for at in range(0, min(left, _STEPS_AHEAD), _LINE):
                    prefetch(after, slots[going[j + _ROWS_AHEAD]] + at)
            if left > 0 and after[slot] > 0:
                stride = after[slot]
                # While links are alike, the processor needn't wait for one to load the next.
                while left > 0 and after[slot] == stride:
                    slot, left = slot + stride, left - 1
                    if slot >= capacity:
                        slot -= capacity
                        break
            elif left < 0:
                stride, age = links[slot, 0], slot - oldest + capacity * (slot < oldest)
                if not 0 < stride <= age:
                    continue
                while left < 0 and stride <= age and links[slot, 0] == stride:
                    slot, left, age = slot - stride, left + 1, age - stride
                    if slot < 0:
                        slot += capacity
                        break
            else:
                continue
            slots[i], distances[i], going[still] = slot, left, i
            still += left != 0
        count = still


@compiled
def pick(
    links: np.ndarray,
    after: np.ndarray,
    oldest: int,
    slots: np.ndarray,
    chosen: np.ndarray,
    uniforms: np.ndarray,
    from_start: bool,
) -> None:
    """Move each `chosen` slot toward the end of its episode, by its share of the way in `uniforms`.

    With `from_start`, the way begins at the episode's first stored step. A share of 1 is the end,
    and uniform ones below 1 give each step on the way the same chance.
    """
    if from_start:
        walk(links, after, oldest, slots, chosen * -_FAR)
    left = chosen * _FAR
    walk(links, after, oldest, slots.copy(), left)
    for i in range(len(slots)):
        left[i] = int(uniforms[i] * (chosen[i] * _FAR - left[i] + 1)) * chosen[i]
    walk(links, after, oldest, slots, left)


@compiled
def _around_evenly(
    links: np.ndarray,
    after: np.ndarray,
    oldest: int,
    starts: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    beyond: np.ndarray,
) -> np.ndarray:
    """`around`, for the rows whose links are alike, as when streams take turns. Return the rest."""
    capacity, ahead, back = len(after), 0, 0
    for offset in offsets:
        ahead, back = max(ahead, offset), max(back, -offset)
    uneven, count = np.empty(len(starts), np.int64), 0
    for i in range(len(starts)):
        if i + _ROWS_AHEAD < len(starts):
            for at in range(0, min(ahead + 1, _STEPS_AHEAD), _LINE):
                prefetch(after, starts[i + _ROWS_AHEAD] + at)
        start = slot = starts[i]
        stride, most = after[start], 0
        while most < ahead and 0 < stride < capacity - slot and after[np.uint64(slot)] == stride:
            slot, most = slot + stride, most + 1
        even = most == ahead or after[slot] == 0
        slot, age = start, start - oldest + capacity * (start < oldest)
        link, least = links[start, 0] if back else 0, 0
        while -least < back and 0 < link <= min(age, slot) and links[slot, 0] == link:
            slot, age, least = slot - link, age - link, least - 1
        even = even and (-least == back or not 0 < links[slot, 0] <= age)
        for k in range(len(offsets)):
            steps = min(max(offsets[k], least), most)
            out[i, k] = start + steps * (stride if steps > 0 else link)
            beyond[i, k] = steps != offsets[k]
        uneven[count] = i
        count += not even
    return uneven[:count]


@compiled
def around(
    links: np.ndarray,
    after: np.ndarray,
    oldest: int,
    starts: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
    beyond: np.ndarray,
) -> None:
    """Put in `out[i, k]` the slot that a walk of `offsets[k]` from `starts[i]` ends at.

    `beyond[i, k]` says whether it stopped short. `order` sorts the offsets by their size.
    """
    capacity, slots, short = len(after), np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.bool_)
    uneven = _around_evenly(links, after, oldest, starts, offsets, out, beyond)
    for first in range(0, len(uneven), _BLOCK):
        rows = uneven[first : first + _BLOCK]
        count = len(rows)
        for backward in (False, True):
            reached, going = 0, count
            for i in range(count):
                slots[i], short[i] = starts[rows[i]], False
            for k in order:
                if (offsets[k] < 0) != backward:
                    continue
                while going and reached < abs(offsets[k]):
                    reached, going = reached + 1, 0
                    for i in range(count):
                        slot = slots[i]
                        if backward:
                            link, age = links[slot, 0], slot - oldest + capacity * (slot < oldest)
                            slot -= link * (0 < link <= age)
                            slot += capacity * (slot < 0)
                        else:
                            slot += after[slot]
                            slot -= capacity * (slot >= capacity)
                        going += slot != slots[i]
                        slots[i], short[i] = slot, slot == slots[i]
                for i in range(count):
                    out[rows[i], k], beyond[rows[i], k] = slots[i], short[i]

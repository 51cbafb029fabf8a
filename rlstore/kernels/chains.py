"""Compiled walks along the links between steps. A link is a positive distance in items."""

import numpy as np

from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled

_DEPTH_BITS = 24  # enough for the links in the longest slice


@compiled
def advance(
    links: np.ndarray,
    after: np.ndarray,
    old_first: int,
    old_stop: int,
    first: int,
    stop: int,
    heads: np.ndarray,
) -> int:
    """Bring `after` from the steps `old_first..old_stop` up to the steps `first..stop`.

    Put the steps that newly have no stored predecessor in `heads`, and return their number.
    """
    capacity, found = len(after), 0
    for number in range(old_first, min(first, old_stop)):
        successor = number + after[number % capacity]
        if successor >= first:
            heads[found] = successor
            found += 1
    for number in range(max(old_stop, first), stop):
        slot = number % capacity
        back, after[slot] = links[slot, 0], 0
        if 0 < back <= number - first:
            after[slot - back if slot >= back else slot - back + capacity] = back
        else:
            heads[found] = number
            found += 1
    return found


@compiled
def windows(
    links: np.ndarray,
    after: np.ndarray,
    reach: np.ndarray,
    first: int,
    new: int,
    steps: int,
    out: np.ndarray,
) -> int:
    """Put in `out` the slots that lie `steps` links before the steps from `new` on.

    `out` has room for one for each of these. Return how many there are. `reach` keeps how far back
    each step's window goes, in items and in links, so that the next step needn't walk it again.
    """
    capacity, found, slot = len(after), 0, new % len(after)
    for last in range(new, new + len(out)):
        back, items, depth = links[slot, 0], 0, 0
        if steps > 0 and 0 < back <= last - first:
            known = reach[_before(slot, back, capacity)]
            items, depth = back + (known >> _DEPTH_BITS), 1 + known % (1 << _DEPTH_BITS)
            if items > last - first:  # where it began has left the ring
                items, depth = 0, 0
                while depth < steps and 0 < back <= last - first - items:
                    items, depth = items + back, depth + 1
                    back = links[_before(slot, items, capacity), 0]
            elif depth > steps:
                items, depth = items - after[_before(slot, items, capacity)], steps
        reach[slot] = items << _DEPTH_BITS | depth
        if depth == steps:
            out[found] = _before(slot, items, capacity)
            found += 1
        slot = slot + 1 if slot + 1 < capacity else 0
    return found


@compiled
def _before(slot: int, items: int, capacity: int) -> int:
    return slot - items if slot >= items else slot - items + capacity


@compiled
def episodes(links: np.ndarray, first: int, new: int, out: np.ndarray) -> int:
    """`windows`, for the first steps of the wholly stored episodes that the new steps end.

    A row of `links` begins with the link to the step's predecessor, which is 0 at the start of an
    episode, and ends with whether it is done.
    """
    found = 0
    for last in range(new, new + len(out)):
        number, slot = last, last % len(links)
        if links[slot, -1]:
            while 0 < links[slot, 0] <= number - first:
                number, slot = number - links[slot, 0], _before(slot, links[slot, 0], len(links))
            if links[slot, 0] == 0:
                out[found] = slot
                found += 1
    return found


@compiled
def follow(after: np.ndarray, starts: np.ndarray, column: int, out: np.ndarray) -> None:
    """Fill row i of `out` from `column` on with the slots from `starts[i]` on, then with -1."""
    for i in range(len(starts)):
        out[i, column] = starts[i]
        for step in range(0, min(out.shape[1], 64), 8):  # most chains run straight on
            prefetch(after, starts[i] + step)
    for step in range(column + 1, out.shape[1]):  # across the batch, so that cache misses overlap
        for i in range(len(starts)):
            slot = out[i, np.uint64(step - 1)]  # unsigned, or Numba would allow for a negative one
            if slot >= 0 and after[slot] > 0:
                slot += after[slot]
                out[i, np.uint64(step)] = slot - len(after) if slot >= len(after) else slot
            else:
                out[i, np.uint64(step)] = -1


@compiled
def precede(links: np.ndarray, first: int, column: int, out: np.ndarray) -> None:
    """Fill each row of `out` before `column` with the stored steps that lead up to it, or -1."""
    capacity, oldest = len(links), first % len(links)
    for step in range(column - 1, -1, -1):
        for i in range(len(out)):
            slot, out[i, step] = out[i, step + 1], -1
            if slot >= 0 and 0 < links[slot, 0] <= _before(slot, oldest, capacity):
                out[i, step] = _before(slot, links[slot, 0], capacity)


@compiled
def look_ahead(after: np.ndarray, starts: np.ndarray, out: np.ndarray, counts: np.ndarray) -> None:
    """`follow` into the columns of `out`, repeating a chain's last slot. Count the real steps."""
    for i in range(len(starts)):
        out[0, i], counts[i] = starts[i], 1
    for step in range(1, len(out)):
        for i in range(len(starts)):
            slot = out[step - 1, i]
            if after[slot] > 0:
                slot += after[slot]
                counts[i] += 1
            out[step, i] = slot - len(after) if slot >= len(after) else slot


@compiled
def add_up(rewards: np.ndarray, discounts: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    """Put in `out[i]` the discounted sum of the first `counts[i]` of `rewards[:, i]`, in float64.

    A NaN that has no weight isn't added.
    """
    for i in range(len(counts)):
        for j in range(out.shape[1]):
            total = 0.0
            for step in range(counts[i]):
                if discounts[step] > 0:
                    total += discounts[step] * rewards[step, i, j]
            out[i, j] = total


@compiled
def unroll(after: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Count the steps from each of `starts` on. Their slots go to `out`, as far as they fit."""
    position = 0
    for i in range(len(starts)):
        slot, begun = starts[i], position
        while True:
            first, stride, count = slot, after[slot], 1
            # While links are alike, the processor needn't wait for one to load the next.
            while 0 < stride < len(after) - slot and after[np.uint64(slot)] == stride:
                slot, count = slot + stride, count + 1
            for step in range(min(count, len(out) - position)):
                out[np.uint64(position + step)] = first + step * stride
            position += count
            if after[slot] <= 0:
                break
            slot += after[slot]
            slot -= len(after) * (slot >= len(after))
        lengths[i] = position - begun

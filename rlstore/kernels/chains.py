"""Compiled walks along the links between steps. A link is a positive distance in items."""

import numpy as np

from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled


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
    capacity: int,
    first: int,
    gone: int,
    closed: int,
    new: int,
    steps: int,
    out: np.ndarray,
) -> int:
    """Put in `out` the slots of `closed` steps from `gone` on, then those of new windows' starts.

    The rest of `out` has room for one for each step from `new` on: the stored step `steps` links
    before it. If `steps` is negative, that is the start of the episode that it ends. Return how
    many slots there are. A row of `links` begins with the link to the step's predecessor, which is
    0 at the start of an episode, and ends with whether it is done.
    """
    for i in range(closed):
        out[i] = (gone + i) % capacity
    found = closed
    for last in range(new, new + len(out) - closed):
        number, slot, left = last, last % capacity, steps
        if steps < 0 and not links[slot, -1]:
            continue
        while left != 0:
            back = links[slot, 0]
            if back <= 0 or back > number - first:
                break
            number, slot, left = number - back, slot - back, left - 1
            if slot < 0:
                slot += capacity
        if left == 0 or (left < 0 and links[slot, 0] == 0):
            out[found] = slot
            found += 1
    return found


@compiled
def follow(after: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Fill row i of `out` with the slots of the steps from `starts[i]` on, then with -1."""
    for i in range(len(starts)):
        out[i, 0] = starts[i]
        for step in range(0, min(out.shape[1], 64), 8):  # most chains run straight on
            prefetch(after, starts[i] + step)
    for step in range(1, out.shape[1]):  # across the batch, so that cache misses overlap
        for i in range(len(starts)):
            slot = out[i, step - 1]
            if slot >= 0 and after[slot] > 0:
                slot += after[slot]
                out[i, step] = slot - len(after) if slot >= len(after) else slot
            else:
                out[i, step] = -1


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
def unroll(after: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Count the steps from each of `starts` on. Their slots go to `out`, as far as they fit."""
    position = 0
    for i in range(len(starts)):
        slot, length = starts[i], 0
        while True:
            if position < len(out):
                out[position] = slot
            position, length = position + 1, length + 1
            if after[slot] <= 0:
                break
            slot += after[slot]
            if slot >= len(after):
                slot -= len(after)
        lengths[i] = length

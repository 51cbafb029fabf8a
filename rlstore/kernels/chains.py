"""Compiled walks along the links between steps. A link is a positive distance in items."""

import numpy as np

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
def walk_back(links: np.ndarray, first: int, numbers: np.ndarray, steps: int) -> None:
    """Replace each of `numbers` with the step `steps` links before it, or -1 if none is stored.

    If `steps` is negative, go back to the start of the episode. Column 0 of `links` has each slot's
    link to its predecessor, which is 0 at the start of an episode.
    """
    capacity = len(links)
    for i in range(len(numbers)):
        number, left = numbers[i], steps
        slot = number % capacity
        while left != 0:
            back = links[slot, 0]
            if back <= 0 or back > number - first:
                if not (left < 0 and back == 0):
                    number = -1
                break
            number, slot, left = number - back, slot - back, left - 1
            if slot < 0:
                slot += capacity
        numbers[i] = number


@compiled
def follow(after: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Fill row i of `out` with the slots of the steps from `starts[i]` on, then with -1."""
    for i in range(len(starts)):
        out[i, 0] = starts[i]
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

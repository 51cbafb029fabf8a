"""The compiled sum tree.

`leaves` has a mass for each slot. Each column of `nodes` has the sum, the least positive mass and
the largest mass of 16 children; level k has the columns from `levels[k]`, and the last is the root.
Each level is padded to whole groups of children.
A node is always recomputed from its children, so rounding errors never build up.
"""

import numpy as np

from rlstore.kernels import lanes
from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled

FANOUT = lanes.LANES


@compiled
def assign(
    leaves: np.ndarray, nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, masses: np.ndarray
) -> None:
    """Set leaves in order, so that the last of duplicates wins. Negative slots are skipped."""
    for i in range(len(slots)):
        if slots[i] >= 0:
            leaves[slots[i]] = masses[i]
    for level in range(len(levels) - 1):
        first = levels[level]
        width = (len(leaves) if level == 0 else first - levels[level - 1]) // FANOUT
        # A narrow level is cheaper to redo whole than once for each slot.
        whole = width <= len(slots)
        sums, least, most = leaves, leaves, leaves
        if level:
            below = levels[level - 1]
            sums, least, most = nodes[0, below:], nodes[1, below:], nodes[2, below:]
        previous = -1
        for i in range(width if whole else len(slots)):
            node = i if whole else slots[i] >> (4 * level + 4)
            if not whole and i + 6 < len(slots):
                ahead = (slots[i + 6] >> (4 * level + 4)) * FANOUT
                for offset in (0, FANOUT // 2, FANOUT - 1):
                    prefetch(sums, ahead + offset)
                    prefetch(least, ahead + offset)
                    prefetch(most, ahead + offset)
                for row in range(3):
                    prefetch(nodes[row], first + ahead // FANOUT)
            if node < 0 or node == previous:
                continue
            previous = node
            nodes[0, first + node] = lanes.total(sums, node * FANOUT)
            nodes[1, first + node] = lanes.least_positive(least, node * FANOUT)
            nodes[2, first + node] = lanes.largest(most, node * FANOUT)


@compiled
def descend(
    leaves: np.ndarray, sums: np.ndarray, levels: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    """For each of `targets` in [0, total], find the leaf with positive mass that covers it.

    `out` starts as zeros. The whole batch goes down one level at a time, without branches, so
    that its cache misses overlap.
    """
    for level in range(len(levels) - 2, -1, -1):
        children = leaves if level == 0 else sums[levels[level - 1] : levels[level]]
        for i in range(len(out)):
            if i + 8 < len(out):
                for offset in (0, FANOUT // 2, FANOUT - 1):
                    prefetch(children, out[i + 8] * FANOUT + offset)
            start, target = out[i] * FANOUT, targets[i]
            chosen, skipped = lanes.covering(children, start, target)
            if chosen == FANOUT:  # rounding took the target past the last child with mass
                chosen, skipped = FANOUT - 1, 0.0
                while chosen and not children[start + chosen] > 0.0:
                    chosen -= 1
            out[i], targets[i] = start + chosen, target - skipped


@compiled
def _offset(eras: np.ndarray, count: int, number: int) -> int:
    """The offset of the last of the first `count` eras that starts at or before item `number`."""
    low = 0
    while count > 1:
        half = count // 2
        low += half if eras[low + half, 0] <= number else 0
        count -= half
    return eras[low, 1]


@compiled
def generations(
    slots: np.ndarray, eras: np.ndarray, count: int, stop: int, capacity: int, out: np.ndarray
) -> None:
    """The generation of each slot of a ring whose items end at `stop`, or -1 for slot -1."""
    newest, end = (stop - 1) // capacity, (stop - 1) % capacity
    for i in range(len(slots)):
        lap = newest if slots[i] <= end else newest - 1
        out[i] = -1 if slots[i] < 0 else lap + _offset(eras, count, lap * capacity + slots[i])


@compiled
def screen(
    slots: np.ndarray,
    priorities: np.ndarray,
    generations: np.ndarray,
    eras: np.ndarray,
    count: int,
    limit: float,
    first: int,
    stop: int,
    capacity: int,
    out: np.ndarray,
) -> int:
    """Check an update of the items `first..stop`. Return the position of its first fault, or -1.

    `out` gets the slots, with -1 for those whose item is gone. That is a fault if `generations`
    is empty.
    """
    newest, end = (stop - 1) // capacity, (stop - 1) % capacity
    for i in range(len(slots)):
        slot = out[i] = slots[i]
        if not (0.0 <= priorities[i] <= limit and -1 <= slot < capacity):
            return i
        lap = newest if slot <= end else newest - 1
        number = lap * capacity + slot
        held = number >= first
        if len(generations):
            if not (held and generations[i] == lap + _offset(eras, count, number)):
                out[i] = -1
        elif slot >= 0 and not held:
            return i
    return -1


@compiled
def raise_peak(peak: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    """Raise `peak[0]` to the largest of the masses whose slots aren't negative."""
    for i in range(len(slots)):
        if slots[i] >= 0 and masses[i] > peak[0]:
            peak[0] = masses[i]

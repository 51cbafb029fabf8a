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
def in_range(slots: np.ndarray, priorities: np.ndarray, limit: float, capacity: int) -> bool:
    """Whether each slot is from -1 up to `capacity`, and each priority from 0 to `limit`."""
    valid = True
    for i in range(len(slots)):
        valid &= (0.0 <= priorities[i] <= limit) & (-1 <= slots[i] < capacity)
    return valid


@compiled
def raise_peak(peak: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    """Raise `peak[0]` to the largest of the masses whose slots aren't negative."""
    for i in range(len(slots)):
        if slots[i] >= 0 and masses[i] > peak[0]:
            peak[0] = masses[i]

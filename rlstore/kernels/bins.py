"""The compiled loops that share rows of different lengths among bins.

`sizes` has the rows' lengths, longest first, and `bins` has the bin of each row.
"""

import heapq

import numpy as np

from rlstore.kernels.jit import compiled


@compiled
def first_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Put each row in the first bin that has room for it."""
    leaves = 1
    while leaves < len(sizes):
        leaves *= 2
    room = np.full(2 * leaves, capacity)  # a binary tree: each node has the most room beneath it
    bins = np.empty(len(sizes), np.int64)
    for row, size in enumerate(sizes):
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < size)
        bins[row] = node - leaves
        room[node] -= size
        while node > 1:
            node //= 2
            room[node] = max(room[2 * node], room[2 * node + 1])
    return bins


@compiled
def lightest_first(sizes: np.ndarray, count: int) -> np.ndarray:
    """Give each of `count` bins a row, and put each further row in the lightest bin."""
    bins = np.arange(len(sizes))
    loads = [(sizes[row], row) for row in range(count)]
    heapq.heapify(loads)
    for row in range(count, len(sizes)):
        load, bins[row] = loads[0]
        heapq.heapreplace(loads, (load + sizes[row], bins[row]))
    return bins


@compiled
def exchange(
    sizes: np.ndarray, bins: np.ndarray, loads: np.ndarray, order: np.ndarray, capacity: int
) -> None:
    """Bring the loads of `order[0]` and `order[1]` closer, then those of the next two, and so on.

    In each pair, the heavier bin gives one row for one of the other's or for none. If that would
    leave it over `capacity`, either bin may give two rows that are next in length instead. No bin
    is emptied, and the heavier one never gains.
    """
    # Chain the rows of each bin, shortest first. -1 ends a chain, and weighs nothing.
    first, following = np.full(len(loads), -1), np.empty(len(sizes), np.int64)
    weights = np.zeros((2, len(sizes) + 1), np.int64)  # of each row: alone, and with the next
    for row in range(len(sizes)):
        following[row], first[bins[row]] = first[bins[row]], row
        weights[0, row], weights[1, row] = sizes[row], sizes[row] + weights[0, following[row]]
    for pair in range(len(order) // 2):
        heavy, light = order[2 * pair], order[2 * pair + 1]
        gap = least = loads[heavy] - loads[light]
        best = (-1, -1, 0, 0, 0)
        for gives_two, takes_two in ((0, 0), (1, 0), (0, 1)):
            given, taken, upcoming = first[heavy], -1, first[light]
            while given >= 0:
                moved = weights[gives_two, given] - weights[takes_two, taken]
                if abs(gap - 2 * moved) < least:
                    least, best = abs(gap - 2 * moved), (given, taken, gives_two, takes_two, moved)
                if 2 * moved <= gap:
                    given = following[given]
                elif upcoming >= 0:
                    taken, upcoming = upcoming, following[upcoming]
                else:
                    break
            if loads[heavy] + loads[light] + least <= 2 * capacity:
                break
        given, taken, gives_two, takes_two, moved = best
        for row, two, target in ((given, gives_two, light), (taken, takes_two, heavy)):
            if row >= 0:
                bins[row] = target
                if two and following[row] >= 0:
                    bins[following[row]] = target
        loads[heavy] -= moved
        loads[light] += moved

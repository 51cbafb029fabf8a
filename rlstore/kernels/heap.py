"""The compiled heap of a storage's items, with the lowest score on top.

A row of `heap` has an item's score, its number and its slot, and rows compare in that order. Row r
has the four children from `4 * r + 1`. `rows` has 1 + the row of each slot, or 0.
"""

from heapq import heappop, heappush

import numpy as np

from rlstore.kernels.jit import compiled

SCORE, NUMBER, SLOT = range(3)


@compiled
def _settle(
    heap: np.ndarray, rows: np.ndarray, size: int, row: int, score: int, number: int, slot: int
) -> None:
    """Put an item in the hole at `row`, or wherever above or below that it belongs."""
    while True:
        other = (row - 1) // 4
        if row == 0 or (heap[other, SCORE], heap[other, NUMBER]) < (score, number):
            other, least = row, (score, number)
            for child in range(4 * row + 1, min(4 * row + 5, size)):
                if (heap[child, SCORE], heap[child, NUMBER]) < least:
                    other, least = child, (heap[child, SCORE], heap[child, NUMBER])
            if other == row:
                break
        for column in range(3):
            heap[row, column] = heap[other, column]
        rows[heap[row, SLOT]], row = row + 1, other
    heap[row, SCORE], heap[row, NUMBER], heap[row, SLOT] = score, number, slot
    rows[slot] = row + 1


@compiled
def put(
    heap: np.ndarray,
    rows: np.ndarray,
    size: int,
    slots: np.ndarray,
    scores: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Set the items in `slots`, and take out those whose number is -1. Return the new size."""
    for i in range(len(slots)):
        row = rows[slots[i]] - 1
        if numbers[i] >= 0:
            if row < 0:
                row, size = size, size + 1
            _settle(heap, rows, size, row, scores[i], numbers[i], slots[i])
        elif row >= 0:
            rows[slots[i]], size = 0, size - 1
            if row < size:
                last = heap[size]
                _settle(heap, rows, size, row, last[SCORE], last[NUMBER], last[SLOT])
    return size


@compiled
def lowest(heap: np.ndarray, size: int, most: int, out: np.ndarray) -> int:
    """Fill `out` with the lowest rows, in order, while their scores are up to `most`.

    Return how many there are. The heap doesn't change.
    """
    found, frontier = 0, [(heap[0, SCORE], heap[0, NUMBER], 0)]
    while found < min(len(out), size):
        score, _, row = heappop(frontier)
        if score > most:
            break
        out[found], found = row, found + 1
        for child in range(4 * row + 1, min(4 * row + 5, size)):
            heappush(frontier, (heap[child, SCORE], heap[child, NUMBER], child))
    return found

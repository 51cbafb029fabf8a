"""The compiled heap of a storage's items, with the lowest score on top.

A row of `heap` has an item's score, its number and its slot, and rows compare in that order. Row r
has the four children from `4 * r + 1`. `current` has the score and the number of each slot's item.
A row that disagrees with it is out of date, and is dropped when it comes to the top.
"""

import numpy as np

from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled

SCORE, NUMBER, SLOT = range(3)
_MOST_LEVELS = 32  # no two items that are sinking are on the same one


@compiled
def _is_before(score: int, number: int, other_score: int, other_number: int) -> bool:
    return (score < other_score) | ((score == other_score) & (number < other_number))


@compiled
def _is_above(heap: np.ndarray, row: int, other: int) -> bool:
    """Whether `row` belongs nearer the top than `other`."""
    a, b = np.uint64(row), np.uint64(other)
    return _is_before(heap[a, SCORE], heap[a, NUMBER], heap[b, SCORE], heap[b, NUMBER])


@compiled
def _sink(heap: np.ndarray, size: int, rows: np.ndarray, count: int) -> int:
    """Move the items in the first `count` of `rows` one level down, unless they are in place.

    `rows` then has those that moved, and their number is returned. The deepest must come first, so
    that each finds its children settled. As several sink at once, their cache misses overlap.
    """
    moved, last = 0, size - 1
    for i in range(count):
        row, first = rows[i], 4 * rows[i] + 1
        if first > last:
            continue
        # The least child, found by sums: a branch here would be mispredicted half the time.
        third = min(first + 2, last)
        left = first + _is_above(heap, min(first + 1, last), first)
        right = third + _is_above(heap, min(third + 1, last), third)
        least = left + (right - left) * _is_above(heap, right, left)
        if _is_above(heap, least, row):
            upper, lower = np.uint64(row), np.uint64(least)
            for column in range(3):
                heap[upper, column], heap[lower, column] = heap[lower, column], heap[upper, column]
            for word in (0, 6, 11):  # its next children
                prefetch(heap, 3 * (4 * least + 1) + word)
            rows[moved], moved = least, moved + 1
    return moved


@compiled
def put(
    heap: np.ndarray,
    current: np.ndarray,
    size: int,
    slots: np.ndarray,
    scores: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Note the items in `slots`, where the number -1 is none, and return the heap's new size."""
    for i in range(len(slots)):
        current[slots[i], SCORE], current[slots[i], NUMBER] = scores[i], numbers[i]
        if numbers[i] < 0:
            continue
        row, size = size, size + 1
        while row > 0:
            parent = (row - 1) // 4
            if not _is_before(scores[i], numbers[i], heap[parent, SCORE], heap[parent, NUMBER]):
                break
            for column in range(3):
                heap[row, column] = heap[parent, column]
            row = parent
        heap[row, SCORE], heap[row, NUMBER], heap[row, SLOT] = scores[i], numbers[i], slots[i]
    return size


@compiled
def offer(
    heap: np.ndarray,
    current: np.ndarray,
    size: int,
    free: np.ndarray,
    scores: np.ndarray,
    number: int,
    offered: np.ndarray,
) -> int:
    """Fill `offered` with the slot of each new item, or -1, and return the heap's new size.

    The items are numbered from `number`. The first take the `free` slots, and each other that of
    the lowest item, unless it is lower still.
    """
    size = put(heap, current, size, free, scores, np.arange(number, number + len(free)))
    sinking, count = np.empty(_MOST_LEVELS, np.int64), 0
    for i in range(len(scores)):
        if i < len(free):
            offered[i] = free[i]
            continue
        while True:
            score, oldest, slot = heap[0, SCORE], heap[0, NUMBER], heap[0, SLOT]
            if current[slot, SCORE] == score and current[slot, NUMBER] == oldest:
                break
            size, sinking[count] = size - 1, 0
            for column in range(3):
                heap[0, column] = heap[size, column]
            count = _sink(heap, size, sinking, count + 1)
        offered[i] = -1
        if scores[i] >= score:
            if oldest >= number:
                offered[oldest - number] = -1
            offered[i], current[slot, SCORE], current[slot, NUMBER] = slot, scores[i], number + i
            for child in range(1, min(5, size)):  # one of these is the next on top
                prefetch(current, 2 * heap[child, SLOT])
            heap[0, SCORE], heap[0, NUMBER], sinking[count] = scores[i], number + i, 0
            count = _sink(heap, size, sinking, count + 1)
    while count:
        count = _sink(heap, size, sinking, count)
    return size


@compiled
def rank(values: np.ndarray, out: np.ndarray) -> int:
    """Fill `out` with integers in the order of the float64 `values`. NaN comes lowest.

    Return the position of a NaN, or -1.
    """
    unordered = -1
    for i in range(len(values)):
        if values[i] != values[i]:
            unordered, values[i] = i, -np.inf
        bits = np.float64(values[i] + 0.0).view(np.int64)  # -0.0 becomes 0.0
        out[i] = bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)
    return unordered

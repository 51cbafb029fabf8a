"""The compiled heap of a storage's items, with the lowest score on top.

A row of `heap` has an item's score, its number and its slot, and rows compare in that order. Row r
has the four children from `4 * r + 1`. `current` has the score and the number of each slot's item.
A row that disagrees with it is out of date, and is dropped when it comes to the top.
"""

import numpy as np

from rlstore.kernels.intrinsics import prefetch
from rlstore.kernels.jit import compiled

SCORE, NUMBER, SLOT = range(3)
_CACHED = 256  # rows at the top, whose children stay in the cache


@compiled
def _is_before(score: int, number: int, other_score: int, other_number: int) -> bool:
    return (score < other_score) | ((score == other_score) & (number < other_number))


@compiled
def _sink(heap: np.ndarray, size: int, score: int, number: int, slot: int) -> None:
    """Put an item in the place of the top row."""
    row = 0
    while 4 * row + 1 < size:
        least = first = 4 * row + 1
        if first > _CACHED:
            for line in range(7):  # the grandchildren
                prefetch(heap, 3 * (4 * first + 1) + 8 * line)
        its_score, its_number = heap[first, SCORE], heap[first, NUMBER]
        for child in range(first + 1, min(first + 4, size)):
            other = heap[np.uint64(child), SCORE], heap[np.uint64(child), NUMBER]
            lower = -np.int64(_is_before(other[0], other[1], its_score, its_number))  # no branch
            least ^= (least ^ child) & lower  # type: ignore[assignment]
            its_score ^= (its_score ^ other[0]) & lower
            its_number ^= (its_number ^ other[1]) & lower
        if _is_before(score, number, its_score, its_number):
            break
        heap[row, SCORE], heap[row, NUMBER] = its_score, its_number
        heap[row, SLOT], row = heap[least, SLOT], least
    heap[row, SCORE], heap[row, NUMBER], heap[row, SLOT] = score, number, slot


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
    for i in range(len(scores)):
        if i < len(free):
            offered[i] = free[i]
            continue
        while True:
            score, oldest, slot = heap[0, SCORE], heap[0, NUMBER], heap[0, SLOT]
            if current[slot, SCORE] == score and current[slot, NUMBER] == oldest:
                break
            size -= 1
            _sink(heap, size, heap[size, SCORE], heap[size, NUMBER], heap[size, SLOT])
        offered[i] = -1
        if scores[i] >= score:
            if oldest >= number:
                offered[oldest - number] = -1
            offered[i], current[slot, SCORE], current[slot, NUMBER] = slot, scores[i], number + i
            for child in range(1, min(5, size)):  # one of these is the next on top
                prefetch(current, 2 * heap[child, SLOT])
            _sink(heap, size, scores[i], number + i, slot)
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

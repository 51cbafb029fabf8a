"""The compiled loops that keep a roster's items in order.

`queue` has the slots in the order in which their items came, with gaps where items have left.
`places` has each slot's place in it. `counts` has the number of items, then the queue's length.

`queued` marks the places that aren't gaps, and `used` the slots that hold items. Marks are a power
of two of 64-bit words, and then a Fenwick tree of their counts, so the k-th mark is quickly found.
"""

import numpy as np

from rlstore.kernels.intrinsics import count_bits, prefetch
from rlstore.kernels.jit import compiled

_SIZE, _LENGTH = range(2)


@compiled
def _flip(marks: np.ndarray, place: int, change: int) -> None:
    words = len(marks) // 2
    marks[place >> 6] ^= 1 << (place & 63)
    node = (place >> 6) + 1
    while node < words:
        marks[np.uint64(words + node)] += change
        node += node & -node


@compiled
def select(marks: np.ndarray, ranks: np.ndarray, marked: bool) -> np.ndarray:
    """For each k of `ranks`, the k-th place that is marked, or else that isn't."""
    words = len(marks) // 2
    found, left = np.zeros(len(ranks), np.int64), np.empty(len(ranks), np.int64)
    for i in range(len(ranks)):
        left[i] = ranks[i]
    step = words >> 1
    while step:  # across the batch and without branches, so that the loads overlap
        for i in range(len(ranks)):
            count = marks[words + found[i] + step]
            count = count if marked else 64 * step - count
            passed = count <= left[i]
            found[i], left[i] = found[i] + step * passed, left[i] - count * passed
        step >>= 1
    for i in range(len(ranks)):
        word, bit = marks[found[i]] if marked else ~marks[found[i]], 0
        for width in (32, 16, 8, 4, 2, 1):
            count = count_bits((word >> bit) & ((1 << width) - 1))
            passed = count <= left[i]
            bit, left[i] = bit + width * passed, left[i] - count * passed
        found[i] = 64 * found[i] + bit
    return found


@compiled
def leave(
    numbers: np.ndarray,
    counts: np.ndarray,
    queue: np.ndarray,
    places: np.ndarray,
    queued: np.ndarray,
    used: np.ndarray,
    state: np.ndarray,
    flag: int,
    slots: np.ndarray,
) -> None:
    """Free those of `slots` that hold an item. `state[flag]` is set once they are all marked."""
    for slot in slots:
        prefetch(numbers, slot)
        prefetch(places, slot)
    for slot in slots:
        numbers[slot] = -abs(numbers[slot])
    state[flag] = 1
    for slot in slots:
        if numbers[slot]:
            numbers[slot], counts[_SIZE] = 0, counts[_SIZE] - 1
            _flip(queued, places[slot], -1)
            _flip(used, slot, -1)
    state[flag] = 0


@compiled
def enter(
    numbers: np.ndarray,
    counts: np.ndarray,
    queue: np.ndarray,
    places: np.ndarray,
    queued: np.ndarray,
    used: np.ndarray,
    slots: np.ndarray,
    new: np.ndarray,
) -> None:
    """Give the free `slots` items with the rising numbers `new`."""
    if counts[_LENGTH] + len(slots) > len(queue):
        length = 0
        for place in range(counts[_LENGTH]):
            if queued[place >> 6] >> (place & 63) & 1:
                queue[length], length = queue[place], length + 1
        rebuild(numbers, counts, queue, places, queued, used, queue[:length])
    for i in range(len(slots)):
        numbers[slots[i]] = new[i] + 1
        _append(counts, queue, places, queued, used, slots[i])


@compiled
def _append(
    counts: np.ndarray,
    queue: np.ndarray,
    places: np.ndarray,
    queued: np.ndarray,
    used: np.ndarray,
    slot: int,
) -> None:
    place = counts[_LENGTH]
    queue[place], places[slot] = slot, place
    counts[_SIZE], counts[_LENGTH] = counts[_SIZE] + 1, place + 1
    _flip(queued, place, 1)
    _flip(used, slot, 1)


@compiled
def rebuild(
    numbers: np.ndarray,
    counts: np.ndarray,
    queue: np.ndarray,
    places: np.ndarray,
    queued: np.ndarray,
    used: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Start the queue again, with no gaps, from all the `slots` in use, oldest first."""
    for array in (counts, queued, used):
        for i in range(len(array)):
            array[i] = 0
    for i in range(len(slots)):
        _append(counts, queue, places, queued, used, slots[i])


@compiled
def older(
    numbers: np.ndarray,
    counts: np.ndarray,
    queue: np.ndarray,
    places: np.ndarray,
    queued: np.ndarray,
    used: np.ndarray,
    number: int,
) -> int:
    """How many stored items have a number below `number`."""
    low, high, middle = 0, counts[_SIZE], np.zeros(1, np.int64)
    while low < high:
        middle[0] = (low + high) // 2
        if numbers[queue[min(select(queued, middle, True)[0], len(queue) - 1)]] <= number:
            low = middle[0] + 1
        else:
            high = middle[0]
    return low


@compiled
def lottery(
    free: np.ndarray, count: int, number: int, base: int, capacity: int, salt: int
) -> np.ndarray:
    """A reservoir's slot, or -1, for each of `count` items that are numbered from `number`.

    The first take the `free` slots. Of items that draw one slot, the last gets it.
    """
    offered, taken = np.full(count, -1, np.int64), {-1}
    for i in range(count - 1, -1, -1):
        z = np.uint64(salt) + np.uint64(number + i) * np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
        z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        bits = np.int64((z ^ z >> np.uint64(31)) >> np.uint64(1))
        slot = free[i] if i < len(free) else bits % (number + i - base + 1)
        if slot < capacity and slot not in taken:
            offered[i] = slot
            taken.add(int(slot))
    return offered

"""The compiled loops that link steps.

`cells` is a hash table with a row for each stream: its name, its tail, and the tail that it would
have after the write that is being linked. A tail is the number of the stream's newest step, or
`CLOSED`. A last row counts the rows in use, of which there are never more than half.
"""

import numpy as np

from rlstore.kernels.intrinsics import same_bytes
from rlstore.kernels.jit import compiled

NAME, TAIL, PENDING = range(3)
CLOSED, UNUSED = -1, -2
_BACK, _STREAM, _DONE = range(3)
_START, _BROKEN = 0, -1


@compiled
def _cell(cells: np.ndarray, stream: int) -> int:
    """The row of `stream`, which gets one if it has none. It is -1 if the table is too full."""
    size = len(cells) - 1  # a power of two
    mixed = np.uint64(stream) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(24)
    cell = int(np.int64(mixed)) & (size - 1)
    while cells[cell, TAIL] != UNUSED:
        if cells[cell, NAME] == stream:
            return cell
        cell = (cell + 1) & (size - 1)
    if 2 * cells[size, NAME] >= size:
        return -1
    cells[size, NAME] += 1
    cells[cell, NAME], cells[cell, TAIL] = stream, CLOSED
    return cell


@compiled
def set_tails(cells: np.ndarray, tails: np.ndarray) -> bool:
    """Store each pair of a stream and its tail, in order. Return whether all of them fitted."""
    for i in range(len(tails)):
        cell = _cell(cells, tails[i, 0])
        if cell < 0:
            return False
        cells[cell, TAIL] = tails[i, 1]
    return True


@compiled
def link(
    cells: np.ndarray, rows: np.ndarray, number: int, first: int, capacity: int, out: np.ndarray
) -> tuple[int, int]:
    """Fill in how far back the predecessors are of steps that are numbered from `number`.

    That column of `rows` comes with whether the step begins an episode, or -1 if it doesn't say.
    The five rows of `out` get: each step's cell; the steps whose predecessor is among these, and
    its position; the steps whose predecessor is stored, and its slot. Return how many there are of
    these two kinds, or -1 twice if the table is too full.
    """
    for i in range(len(rows)):
        out[0, i] = cell = _cell(cells, rows[i, _STREAM])
        if cell < 0:
            return -1, -1
        cells[cell, PENDING] = cells[cell, TAIL]
    inside, outside = 0, 0
    for i in range(len(rows)):
        last, begins = cells[out[0, i], PENDING], rows[i, _BACK]
        cells[out[0, i], PENDING] = CLOSED if rows[i, _DONE] else number + i
        if begins > 0 or (begins < 0 and last == CLOSED):
            rows[i, _BACK] = _START
        elif last < first:
            rows[i, _BACK] = _BROKEN
        else:
            rows[i, _BACK] = number + i - last
            if last >= number:
                out[1, inside], out[2, inside] = i, last - number
                inside += 1
            else:
                out[3, outside], out[4, outside] = i, last % capacity
                outside += 1
    return inside, outside


@compiled
def break_differing(
    rows: np.ndarray,
    found: np.ndarray,
    inside: int,
    outside: int,
    ours: np.ndarray,
    theirs: np.ndarray,
    stored: np.ndarray,
) -> int:
    """Break the links that `link` has `found` where a step's row of `ours` isn't its predecessor's
    row of `theirs` or of `stored`. These are flat bytes. Return how many more are broken."""
    width, broken = len(ours) // len(rows), 0
    for i in range(inside + outside):
        if i < inside:
            step = found[1, i]
            same = same_bytes(ours, step * width, theirs, found[2, i] * width, width)
        else:
            step = found[3, i - inside]
            same = same_bytes(ours, step * width, stored, found[4, i - inside] * width, width)
        if not same and rows[step, _BACK] != _BROKEN:
            rows[step, _BACK] = _BROKEN
            broken += 1
    return broken


@compiled
def commit(cells: np.ndarray, found: np.ndarray) -> None:
    """Give the streams that `link` has `found` their new tails."""
    for cell in found[0]:
        cells[cell, TAIL] = cells[cell, PENDING]

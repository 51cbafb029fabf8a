"""The compiled ragged gather."""

import numpy as np

from rlstore.kernels.intrinsics import copy_bytes, prefetch
from rlstore.kernels.jit import compiled

_ROWS_AHEAD, _BYTES_AHEAD, _LINE = 2, 1024, 64


@compiled
def copy_spans(
    pool: np.ndarray, starts: np.ndarray, sizes: np.ndarray, width: int, out: np.ndarray
) -> None:
    """Copy rows of `sizes` units of `width` bytes from a circular pool to `out`, end to end."""
    units, to = len(pool) // width, 0
    for row in range(len(starts)):
        # Rows are scattered, so the processor can't guess where the next one begins.
        ahead = row + _ROWS_AHEAD
        if ahead < len(starts):
            start = starts[ahead] % units * width
            for at in range(start, start + min(sizes[ahead] * width, _BYTES_AHEAD), _LINE):
                prefetch(pool, at)
        start, count = starts[row] % units * width, sizes[row] * width
        if count < 0 or count > len(pool) or count > len(out) - to:
            raise IndexError("a span lies outside its pool")
        before_end = min(count, len(pool) - start)
        copy_bytes(out, to, pool, start, before_end)
        copy_bytes(out, to + before_end, pool, 0, count - before_end)
        to += count

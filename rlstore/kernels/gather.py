"""The compiled ragged gather."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rlstore.kernels.jit import compiled


@intrinsic
def _copy(context: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]` for bytes, as one memcpy."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointer(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            return builder.gep(data, [arguments[position + 1]])

        cgutils.raw_memcpy(builder, pointer(0), pointer(2), arguments[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@compiled
def copy_spans(
    pool: np.ndarray, starts: np.ndarray, sizes: np.ndarray, width: int, out: np.ndarray
) -> None:
    """Copy rows of `sizes` units of `width` bytes from a circular pool to `out`, end to end."""
    units, to = len(pool) // width, 0
    for row in range(len(starts)):
        start, count = starts[row] % units * width, sizes[row] * width
        if count < 0 or count > len(pool) or count > len(out) - to:
            raise IndexError("a span lies outside its pool")
        before_end = min(count, len(pool) - start)
        _copy(out, to, pool, start, before_end)
        _copy(out, to + before_end, pool, 0, count - before_end)
        to += count

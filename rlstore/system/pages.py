"""Arrays that are mapped from files, and their pages."""

import math
import mmap
from contextlib import suppress

import numpy as np


def map_array(descriptor: int, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The array that lies at `offset` in a file."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.zeros(shape, dtype)
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(descriptor, offset - start + nbytes, offset=start)
    array = np.ndarray(shape, dtype, mapping, offset - start)
    # Samples are scattered, so reading ahead would only push useful pages out of memory.
    read_ahead(array, False)
    return array


def read_ahead(array: np.ndarray, wanted: bool) -> None:
    """Say whether touching a page that is on disk should also read the pages after it."""
    if isinstance(array.base, mmap.mmap):
        with suppress(OSError):  # it is only advice
            array.base.madvise(mmap.MADV_NORMAL if wanted else mmap.MADV_RANDOM)


def discard(array: np.ndarray) -> bool:
    """Give a mapped array's pages back to the system, which leaves zeros. Only Linux can."""
    if not (isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_REMOVE")):
        return False
    try:
        array.base.madvise(mmap.MADV_REMOVE)
    except OSError:
        return False
    return True

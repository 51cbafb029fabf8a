"""Arrays that are mapped from files, and their pages."""

import math
import mmap
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlstore.lazy import Deferred

if TYPE_CHECKING:
    import resource
else:
    resource = Deferred("resource")  # which Windows lacks

# Bytes from which an array gets a mapping to itself. For a smaller one, the allocator can often
# reuse freed memory, which is faster than new pages. A higher limit raises a growing pool's peak.
OWN_PAGES = 1 << 23
_BLOCK = 512  # bytes, in which Linux counts what it reads
_LARGEST_REQUEST = 128 << 10  # Linux drops what is beyond the disk's read-ahead, by default this


class Stretches(NamedTuple):
    """The `counts` rows from each of `starts` in an array. Row i lies at `i % len(array)`."""

    array: np.ndarray
    starts: np.ndarray
    counts: np.ndarray | int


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


def read_so_far() -> int:
    """How much this process has read from disks, in the system's own unit."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def missed_so_far() -> int:
    """About how many pages this process has wanted that weren't in the page cache."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock * _BLOCK // mmap.PAGESIZE


def touch(array: np.ndarray, starts: np.ndarray, counts: np.ndarray | int) -> None:
    """Read one value of the last stretch, and so wait for its page if that is on disk."""
    if len(starts) and array.size:
        # Not the first value, whose page is shared with the row before.
        rows = counts if isinstance(counts, int) else counts.item(-1)
        width = array.size // len(array)
        array.item((starts.item(-1) * width + rows * width // 2) % array.size)


def request(array: np.ndarray, starts: np.ndarray, counts: np.ndarray | int) -> None:
    """Have the disk start on the pages of these stretches, without waiting for them."""
    mapping = array.base
    if not isinstance(mapping, mmap.mmap):
        return
    width, offset = array.nbytes // len(array), len(mapping) - array.nbytes
    starts = starts % len(array)
    stops = starts + counts
    # Of the stretches that go on at row 0, the longest covers the others.
    starts = np.append(starts, 0)
    stops = np.append(stops, stops.max(initial=0) - len(array)).clip(max=len(array))
    filled = starts < stops
    runs = _page_runs(offset + starts[filled] * width, offset + stops[filled] * width)
    with suppress(OSError):  # it is only advice
        for first, stop in runs:
            for at in range(first, stop, _LARGEST_REQUEST):
                mapping.madvise(mmap.MADV_WILLNEED, at, min(stop - at, _LARGEST_REQUEST))


def _page_runs(starts: np.ndarray, stops: np.ndarray) -> list[list[int]]:
    """Ranges of bytes, widened to whole pages, sorted, and joined where they touch."""
    if not len(starts):
        return []
    starts, stops = np.sort(starts) & -mmap.PAGESIZE, -(-np.sort(stops) & -mmap.PAGESIZE)
    gaps = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, gaps)], stops[np.append(gaps, True)]], 1).tolist()


def private_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.zeros`, but a large array has pages of its own, which `release` can give back."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < OWN_PAGES or not hasattr(mmap, "MADV_DONTNEED"):
        return np.zeros(shape, dtype)
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # NumPy asks for these too, as they speed up gathers
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, mapping)


def release(array: np.ndarray, start: int, count: int, shared: bool) -> None:
    """Give back the whole pages of `count` rows, which then hold anything.

    `array` comes from `private_zeros`, or if `shared` is mapped from a file in RAM.
    """
    if isinstance(mapping := array.base, mmap.mmap):
        first = len(mapping) - array[start:].nbytes
        stop = (first + count * array[:1].nbytes) & -mmap.PAGESIZE
        first = -(-first & -mmap.PAGESIZE)
        if first < stop:
            with suppress(AttributeError, OSError):
                advice = mmap.MADV_REMOVE if shared else mmap.MADV_DONTNEED
                mapping.madvise(advice, first, stop - first)


def discard(array: np.ndarray) -> bool:
    """Give a mapped array's pages back to the system, which leaves zeros. Only Linux can."""
    if not (isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_REMOVE")):
        return False
    try:
        array.base.madvise(mmap.MADV_REMOVE)
    except OSError:
        return False
    return True

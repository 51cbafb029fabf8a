"""The compiled copies: of ragged rows, and of the rows of a table."""

import numpy as np
from llvmlite.binding import get_host_cpu_name

from rlstore.kernels.intrinsics import copy_bytes, fence, prefetch, stream_line
from rlstore.kernels.jit import compiled

_ROWS_AHEAD, _LINE = 2, 64
_BYTES_AHEAD, _LINES_AHEAD = 1024, 96  # to prefetch: bytes of a row, and cache lines in all
# `stream_rows` beats `copy_rows` on a Xeon, and takes 1.4 times as long on AMD's Zen 5.
STREAMING_PAYS = not get_host_cpu_name().startswith("znver")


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


@compiled
def place_spans(
    rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray, width: int, out: np.ndarray
) -> None:
    """Copy `rows` of `sizes` units of `width` bytes, which lie end to end, to `starts` in `out`."""
    at = 0
    for row in range(len(starts)):
        to, count = starts[row] * width, sizes[row] * width
        if min(to, count) < 0 or count > len(rows) - at or count > len(out) - to:
            raise IndexError("a span lies outside its pool")
        copy_bytes(out, to, rows, at, count)
        at += count


@compiled
def copy_rows(table: np.ndarray, slots: np.ndarray, width: int, out: np.ndarray) -> None:
    """Copy the rows of `width` bytes at `slots` to `out`, with one copy for consecutive slots."""
    reach = min(width, _BYTES_AHEAD)
    rows_ahead = _LINES_AHEAD // (reach // _LINE + 1)
    row, fetched = 0, 0
    while row < len(slots):
        start, count = slots[row], 1
        while row + count < len(slots) and slots[np.uint64(row + count)] == start + count:
            count += 1
        if start < 0 or (start + count) * width > len(table) or (row + count) * width > len(out):
            raise IndexError("a slot lies outside its table")
        fetched = max(fetched, row + count)
        while fetched < min(row + count + rows_ahead, len(slots)):
            first = slots[np.uint64(fetched)] * width
            for at in range(first, first + reach, _LINE):
                prefetch(table, at)
            prefetch(table, first + reach - 1)
            fetched += 1
        copy_bytes(out, row * width, table, start * width, count * width)
        row += count


@compiled
def stream_rows(table: np.ndarray, slots: np.ndarray, width: int, out: np.ndarray) -> None:
    """`copy_rows` for long rows and a batch that no cache would hold.

    Stores that pass the cache needn't first read what they replace, and three parts of a row at a
    time keep more loads in flight than memcpy does.
    """
    for row in range(len(slots)):
        start, to = slots[row] * width, row * width
        if start < 0 or start + width > len(table) or to + width > len(out):
            raise IndexError("a slot lies outside its table")
        head = min(int(-(np.int64(out.ctypes.data) + to) % _LINE), width)
        part = (width - head) // (3 * _LINE) * _LINE
        copy_bytes(out, to, table, start, head)
        for at in range(head, head + part, _LINE):
            for offset in (at, at + part, at + 2 * part):
                stream_line(out, to + offset, table, start + offset)
        done = head + 3 * part
        copy_bytes(out, to + done, table, start + done, width - done)
    fence()


@compiled
def scatter_rows(table: np.ndarray, slots: np.ndarray, width: int, rows: np.ndarray) -> None:
    """Copy `rows` of `width` bytes to `slots`."""
    reach = min(width, _BYTES_AHEAD)
    rows_ahead = _LINES_AHEAD // (reach // _LINE + 1)
    for row in range(-rows_ahead, len(slots)):
        if row + rows_ahead < len(slots):
            first = slots[row + rows_ahead] * width
            for at in range(first, first + reach, _LINE):
                prefetch(table, at)
            prefetch(table, first + reach - 1)
        if row >= 0:
            to = slots[row] * width
            if to < 0 or to + width > len(table) or (row + 1) * width > len(rows):
                raise IndexError("a slot lies outside its table")
            copy_bytes(table, to, rows, row * width, width)

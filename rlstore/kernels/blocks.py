"""The compiled loops around LZ4: they cut bytes into blocks, check blocks, and move them.

A stored block is a header and a body. The header has the size of the body and the length of what it
stands for, 16 bits each, and a checksum of 64 bits. The body is an LZ4 block, or if the size equals
the length, the bytes themselves.

A table has a row for each block: where its body is `AT` and its `SIZE`, where its bytes go `TO` and
their `LENGTH`, and its checksum.
"""

import numpy as np

from rlstore.kernels.intrinsics import copy_bytes, same_bytes
from rlstore.kernels.jit import compiled

HEADER, BLOCK = 12, 60 << 10
AT, SIZE, TO, LENGTH, SUM = range(5)
_WEIGHTS = (np.arange(1, BLOCK // 4 + 2, dtype=np.uint32) ** 3 * np.uint32(0x9E3779B1)) | 1


@compiled
def _copy_body(out: np.ndarray, to: int, data: np.ndarray, at: int, size: int, length: int) -> int:
    """Copy a body of `size` bytes, and return its checksum.

    That is a weighted sum of 32-bit words, which keeps up with the copy as a CRC wouldn't. The
    weights are odd and the sum has 64 bits, so any change within one word changes it.
    """
    count, rest = size // 4, size % 4
    words, copy = (
        data[at : at + 4 * count].view(np.uint32),
        out[to : to + 4 * count].view(np.uint32),
    )
    total = np.uint64(size | length << 16)
    for i in range(np.uint64(count)):
        copy[i] = word = words[i]
        total += np.uint64(word) * np.uint64(_WEIGHTS[i])
    last = _number(data, at + size - rest, rest)
    _put_number(out, to + size - rest, rest, last)
    return int(np.int64(total) + last * _WEIGHTS[count])


@compiled
def _number(data: np.ndarray, at: int, width: int) -> int:
    number = 0
    for i in range(width):
        number |= int(np.int64(data[at + i])) << 8 * i
    return number


@compiled
def _put_number(data: np.ndarray, at: int, width: int, number: int) -> None:
    for i in range(width):
        data[at + i] = number >> 8 * i & 255


@compiled
def _put_row(row: np.ndarray, values: tuple[int, int, int, int, int]) -> None:
    for i in range(5):  # assigning a whole row takes Numba a second to compile
        row[i] = values[i]


@compiled
def split(data: np.ndarray, lengths: np.ndarray, table: np.ndarray) -> None:
    """Fill the `table` of `data`, which has frames of these `lengths`, before it is compressed."""
    block, at, scratch = 0, 0, np.empty(BLOCK, np.uint8)
    for length in lengths:
        for done in range(0, length, BLOCK):
            size = min(length - done, BLOCK)
            total = _copy_body(scratch, np.int64(0), data, at, size, size)
            _put_row(table[block], (at, size, at, size, total))
            block, at = block + 1, at + size


@compiled
def seal(
    data: np.ndarray,
    table: np.ndarray,
    bodies: np.ndarray,
    spans: np.ndarray,
    lengths: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """The stored form of the blocks that `split` found. `sizes` gets that of each of its frames.

    `spans` has the start and size of each block's LZ4 in `bodies`; a size of 0 keeps its bytes.
    """
    stored = 0
    for block in range(len(table)):
        stored += HEADER + (spans[block, 1] or table[block, SIZE])
    out, block, to = np.empty(stored, np.uint8), 0, 0
    for frame in range(len(lengths)):
        start = to
        for _ in range(0, lengths[frame], BLOCK):
            size, length = spans[block, 1] or table[block, SIZE], table[block, LENGTH]
            source, at = (bodies, spans[block, 0]) if size < length else (data, table[block, AT])
            total = _copy_body(out, to + HEADER, source, at, size, length)
            _put_number(out, to, 4, size | length << 16)
            _put_number(out, to + 4, 8, total)
            block, to = block + 1, to + HEADER + size
        sizes[frame] = to - start
    return out


@compiled
def find(data: np.ndarray, sizes: np.ndarray, lengths: np.ndarray, table: np.ndarray) -> int:
    """Fill `table` from stored rows of these `sizes`, and return the number of blocks.

    It is -1 unless each row that isn't empty stands for as many bytes as `lengths` says.
    """
    block, at, to = 0, 0, 0
    for row in range(len(sizes)):
        stop, end = at + sizes[row], to + lengths[row]
        if not (at <= stop <= len(data) and to <= end):
            return -1
        while at < stop:
            if at + HEADER > stop or block == len(table):
                return -1
            size, length = _number(data, at, 2), _number(data, at + 2, 2)
            if not 0 < size <= length <= BLOCK:
                return -1
            _put_row(table[block], (at + HEADER, size, to, length, _number(data, at + 4, 8)))
            block, at, to = block + 1, at + HEADER + size, to + length
        if at != stop or (to != end and sizes[row]):
            return -1
        to = end
    return block


@compiled
def match(
    data: np.ndarray, table: np.ndarray, others: np.ndarray, theirs: np.ndarray, raw_too: bool
) -> np.ndarray:
    """For each block of `table`, an equal one in `theirs`, or -1. It is the first with its sum.

    Blocks that aren't compressed are only matched if `raw_too`.
    """
    found, cells = np.empty(len(table), np.int64), np.empty(2 * len(theirs) + 1, np.int64)
    found[:], cells[:] = -1, -1
    for block in range(len(theirs) - 1, -1, -1):
        cells[_cell(cells, theirs, theirs[block, SUM])] = block
    for block in range(len(table)):
        at, size, _, length, total = table[block]
        other = cells[_cell(cells, theirs, total)] if raw_too or size < length else -1
        alike = other >= 0 and theirs[other, SIZE] == size and theirs[other, LENGTH] == length
        if alike and same_bytes(data, at, others, theirs[other, AT], size):
            found[block] = other
    return found


@compiled
def _cell(cells: np.ndarray, table: np.ndarray, total: int) -> int:
    cell = total % len(cells)
    while cells[cell] >= 0 and table[cells[cell], SUM] != total:
        cell = cell + 1 if cell + 1 < len(cells) else 0
    return cell


@compiled
def open_blocks(data: np.ndarray, table: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, int]:
    """Check these blocks, and copy those that aren't compressed to `out`, which may be `data`.

    Return the others as they would lie in an LZ4 frame, and their length; or -1 if one is damaged.
    """
    room = 0
    for _, size, _, length, _ in table:
        room += 4 + size if size < length else 0
    stream, end, expected = np.empty(room, np.uint8), 0, 0
    for at, size, to, length, total in table:
        target, start = (out, to) if size == length else (stream, end + 4)
        if _copy_body(target, start, data, at, size, length) != total:
            return stream, -1
        if size < length:
            _put_number(stream, end, 4, size)
            end, expected = end + 4 + size, expected + length
    return stream, expected


@compiled
def place(unpacked: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Copy what LZ4 made of the stream of `open_blocks` to its places in `out`."""
    start = 0
    for _, size, to, length, _ in table:
        if size < length:
            copy_bytes(out, to, unpacked, start, length)
            start += length


@compiled
def repeat(
    table: np.ndarray, found: np.ndarray, theirs: np.ndarray, source: np.ndarray, out: np.ndarray
) -> None:
    """Copy to `out` each block for which `match` has `found` one that is in `source` already."""
    for block in range(len(table)):
        if found[block] >= 0:
            start = theirs[found[block], TO]
            copy_bytes(out, table[block, TO], source, start, table[block, LENGTH])

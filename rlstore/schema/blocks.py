"""Bytes to checked LZ4 blocks and back, on as many threads as torch may use.

`kernels.blocks` has the stored form. A block that comes twice in a call is worked on once, as most
do in stacks of frames.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from rlstore import kernels
from rlstore.extras import require
from rlstore.jobs import spread
from rlstore.schema.parts import starts_of

_JOB = 384 << 10  # bytes that a thread takes at a time, and that stay in its cache meanwhile
_WORTH = 0.9  # a block that LZ4 leaves larger than this share is faster to read as it is


class Damaged(Exception):
    """The stored bytes aren't blocks that `packed` made."""


class Unpacked(NamedTuple):
    """Stored blocks, their table, and the bytes that they stand for."""

    data: np.ndarray
    table: np.ndarray
    values: np.ndarray


@cache
def library(name: str) -> ModuleType:
    """A module of the package lz4."""
    return require(f"lz4.{name}", "lz4", "compress=")


def most_bytes(length: int) -> int:
    """The size of the blocks of `length` bytes that don't compress."""
    return length + kernels.blocks.HEADER * -(-length // kernels.blocks.BLOCK)


def packed(data: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blocks of `data`, which has frames of these `lengths`, and the size of each frame's."""
    loops, compress = kernels.blocks, library("block").compress
    table = np.empty((-(-lengths // loops.BLOCK).sum(), 5), np.int64)
    loops.split(data, lengths, table)
    source = loops.match(data, table, data, table, True)
    every = np.arange(len(table))
    source = np.where(source < 0, every, source)
    distinct, bodies = np.flatnonzero(source == every), [b""] * len(table)
    view, places = data.data, table[:, : loops.TO].tolist()

    def job(blocks: np.ndarray) -> None:
        for block in blocks.tolist():
            at, size = places[block]
            if len(body := compress(view[at : at + size], store_size=False)) < _WORTH * size:
                bodies[block] = body

    spread(partial(job, distinct[run]) for run in _runs(table, len(distinct)))
    shrunk, sizes = np.fromiter(map(len, bodies), np.int64), np.empty_like(lengths)
    spans = np.array([starts_of(shrunk), shrunk]).T.take(source, 0)
    joined = np.frombuffer(bytearray().join(bodies), np.uint8)
    return loops.seal(data, table, joined, spans, lengths, sizes), sizes


def table_of(data: np.ndarray, sizes: np.ndarray, lengths: np.ndarray, frames: int) -> np.ndarray:
    """The table of stored rows of these `sizes`. Each is `frames` frames, of `lengths` in all."""
    loops = kernels.blocks
    most = min(len(sizes) * frames + int(lengths.sum()) // loops.BLOCK, len(data) // loops.HEADER)
    table = np.empty((max(most, 0), 5), np.int64)
    if (count := loops.find(data, sizes, lengths, table)) < 0:
        raise Damaged
    return table[:count]


def unpacked(
    data: np.ndarray,
    table: np.ndarray,
    length: int,
    allocate: Callable[[int], np.ndarray],
    twin: Unpacked | None,
) -> Unpacked:
    """Undo `packed`, into `length` bytes. Blocks that `twin` has too are copied from it.

    Bytes that no block stands for are padding, and are zeros. `data` may be overwritten.
    """
    loops = kernels.blocks
    stored, covered = table[:, loops.SIZE].sum(), table[:, loops.LENGTH].sum()
    if stored == length == covered:  # nothing is compressed, so only the headers must go
        _unpack(data, table, data)
        return Unpacked(data, table[:0], data[:length])
    out = allocate(length) if covered == length else np.zeros(length, np.uint8)
    earlier = loops.match(data, table, data, table, False)
    earlier[earlier == np.arange(len(table))] = -1
    new = earlier < 0
    copies = [(earlier, table, out)]
    if twin:
        theirs = loops.match(data, table, twin.data, twin.table, False)
        earlier[theirs >= 0], new = -1, new & (theirs < 0)
        copies.append((theirs, twin.table, twin.values))
    fresh = table[new]
    spread(partial(_unpack, data, fresh[run], out) for run in _runs(table, len(fresh)))
    spread(
        partial(loops.repeat, table[run], found[run], *source, out)
        for found, *source in copies
        for run in _runs(table, len(table) if found.max(initial=-1) >= 0 else 0, 4 * _JOB)
    )
    return Unpacked(data, table, out)


def _unpack(data: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    # As one LZ4 frame, many blocks cost one call, and give up the GIL once.
    stream, length = kernels.blocks.open_blocks(data, table, out)
    if length < 0:
        raise Damaged
    if length:
        lz4 = library("frame")
        lz4.decompress_chunk(context := lz4.create_decompression_context(), _frame_header())
        try:  # with room for a whole further block, LZ4 doesn't go through a buffer of its own
            values, *_ = lz4.decompress_chunk(context, stream, length + (64 << 10))
        except RuntimeError:
            raise Damaged from None
        if len(values) != length:
            raise Damaged
        kernels.blocks.place(np.frombuffer(values, np.uint8), table, out)


@cache
def _frame_header() -> bytes:
    """The start of an LZ4 frame of independent blocks of up to 64 KiB, without checksums."""
    lz4 = library("frame")
    return lz4.compress_begin(
        lz4.create_compression_context(), block_size=lz4.BLOCKSIZE_MAX64KB, block_linked=False
    )


def _runs(table: np.ndarray, count: int, nbytes: int = _JOB) -> Iterator[slice]:
    """`count` blocks like those of `table`, cut into jobs."""
    step = max(nbytes // int(table[:, kernels.blocks.LENGTH].max(initial=1)), 1)
    return (slice(start, start + step) for start in range(0, count, step))

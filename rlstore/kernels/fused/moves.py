"""One kernel that copies the rows of many arrays at once: every gather and scatter on a card.

Each move is five integers among the launch's arguments, so nothing is uploaded to describe it.
Rows are copied in the widest words, up to 16 bytes, that their size and addresses allow.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlstore.kernels.fused.launch import launch
from rlstore.kernels.fused.uniform import drawn_slots
from rlstore.kernels.rows import send

# How row r of a move finds its source and its target. Unless said otherwise, both are row r.
COPY = tl.constexpr(0)
GATHER = tl.constexpr(1)  # from row `extra[r]`; -1 gives zeros
SCATTER = tl.constexpr(2)  # to row `extra[r]`
AROUND = tl.constexpr(3)  # from rows `extra` bytes apart, to consecutive slots of a ring
SPANS = tl.constexpr(4)  # from the unit that the `span_table` at `extra` names
TRANSPOSE = tl.constexpr(5)  # the source is [n, extra] rows, and the target [extra, n]
DRAWN = tl.constexpr(6)  # from the slot that the lottery draws
SLOTS = tl.constexpr(7)  # not a copy: the target gets that slot, as an int64

TILE = tl.constexpr(1024)  # words that a program copies at a time
MOST_PROGRAMS = 2048  # for one move. Beyond that, each takes several tiles
# A kernel is compiled for each of these numbers of moves. The last fills CUDA's 4 kB of arguments.
SIZES = (8, 32, 96)
_MOST_NUMBERS = 5 * SIZES[-1]
# For each number of moves, the zeros that fill up the smallest launch that takes them.
_FILLERS = [(0,) * 5 * (min(s for s in SIZES if s >= n) - n) for n in range(SIZES[-1] + 1)]
_NO_LOTTERY = (0, 1, 0, 0, 0)


class Moves:
    """Copies to be made together. Their arrays must stay alive until `run` returns."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._most_words = 0
        self._kept: list[Tensor] = []

    def keep(self, tensor: Tensor) -> int:
        """Keep `tensor` alive, and return its address."""
        self._kept.append(tensor)
        return tensor.data_ptr()

    def send(self, arrays: list[np.ndarray], device: torch.device) -> list[int]:
        """Upload `arrays` in one copy, keep them alive, and return their addresses."""
        sent, starts = send(arrays, device)
        address = self.keep(sent)
        return [address + start for start in starts]

    def add(
        self, how: tl.constexpr, source: int, target: int, rows: int, width: int, extra: int = 0
    ) -> None:
        """Plan to copy `rows` rows of `width` bytes between two addresses."""
        if rows and width:
            bits = source | target | width | 16 | (extra if how is AROUND else 0)
            word = bits & -bits
            words = width // word
            self._numbers += (source, target, rows, words << 8 | how.value << 5 | word, extra)
            if rows * words > self._most_words:
                self._most_words = rows * words

    def run(
        self,
        device: torch.device,
        lottery: tuple[int, ...] = _NO_LOTTERY,
        ring: tuple[int, int] = (0, 1),
        note: tuple[int, int, int] = (0, 0, 0),
    ) -> None:
        """Launch. `ring` is the first slot and the capacity for `AROUND`. `note` is an address on
        the card, and two integers to leave there."""
        numbers = self._numbers or ([0, 0, 0, 1 << 8 | 1, 0] if note[0] else [])
        while numbers:
            some, numbers = numbers[:_MOST_NUMBERS], numbers[_MOST_NUMBERS:]
            programs = min(-(-self._most_words // TILE.value) or 1, MOST_PROGRAMS)
            grid = programs, len(some) // 5, 1
            launch(move, grid, device, (*some, *_FILLERS[grid[1]]), lottery, ring, note)


def strided_rows(rows: Tensor, width: int) -> tuple[Tensor, int]:
    """`rows` of `width` bytes, copied only if a row's own bytes lie apart; and their stride."""
    if rows.is_contiguous():
        return rows, width
    if rows[:1].is_contiguous():
        return rows, rows.stride(0) * rows.itemsize
    return rows.contiguous(), width


def span_table(starts: np.ndarray, sizes: np.ndarray, size: int) -> np.ndarray:
    """What `SPANS` needs to read `sizes` units from each of `starts`, in a pool of `size` units."""
    stops, count = sizes.cumsum(), len(sizes)
    return np.concatenate(
        [[count, 1 << count.bit_length() >> 1, size], stops, starts - stops + sizes]
    )


@triton.jit
def move(moves: tl.tensor, lottery: tl.tensor, ring: tl.tensor, note: tl.tensor) -> None:
    """Program (i, j) copies tile i of move j."""
    source, target, rows, layout, extra = moves[0], moves[1], moves[2], moves[3], moves[4]
    for j in tl.static_range(1, len(moves) // 5):
        if tl.program_id(1) == j:
            source, target, rows = moves[5 * j], moves[5 * j + 1], moves[5 * j + 2]
            layout, extra = moves[5 * j + 3], moves[5 * j + 4]
    if (note[0] != 0) & (tl.program_id(0) + tl.program_id(1) == 0):
        tl.store(note[0].to(tl.pointer_type(tl.int64)), note[1])
        tl.store(note[0].to(tl.pointer_type(tl.int64)) + 1, note[2])
    word, how, words = layout & 31, (layout >> 5) & 7, layout >> 8
    width = words * word
    done = tl.program_id(0).to(tl.int64) * TILE
    while done < rows * words:
        position = done + tl.arange(0, TILE)
        row = position // words
        real = row < rows
        taken, given, stride = row, row, width
        if how == GATHER:
            taken = tl.load(extra.to(tl.pointer_type(tl.int64)) + row, real, other=0)
        elif how == SCATTER:
            given = tl.load(extra.to(tl.pointer_type(tl.int64)) + row, real, other=0)
        elif how == AROUND:
            given, stride = row + ring[0], extra
            given = tl.where(given >= ring[1], given - ring[1], given)
        elif how == SPANS:
            taken = _unit(extra.to(tl.pointer_type(tl.int64)), row, real)
        elif how == TRANSPOSE:
            taken = row % (rows // extra) * extra + row // (rows // extra)
        elif how >= DRAWN:
            taken = drawn_slots(lottery, row)
        within = (position - row * words) * word
        origin, place = source + taken * stride + within, target + given * width + within
        found = real & (taken >= 0)
        if how == SLOTS:
            tl.store((target + row * 8).to(tl.pointer_type(tl.int64)), taken, real)
        elif word == 16:
            pair = tl.arange(0, 2)[None, :]
            origins = tl.multiple_of(origin.to(tl.pointer_type(tl.int64))[:, None] + pair, [16, 16])
            places = tl.multiple_of(place.to(tl.pointer_type(tl.int64))[:, None] + pair, [16, 16])
            tl.store(places, tl.load(origins, found[:, None], other=0), real[:, None])
        elif word == 8:
            _copy(origin, place, found, real, tl.int64)
        elif word == 4:
            _copy(origin, place, found, real, tl.int32)
        elif word == 2:
            _copy(origin, place, found, real, tl.int16)
        else:
            _copy(origin, place, found, real, tl.int8)
        done += tl.num_programs(0).to(tl.int64) * TILE


@triton.jit
def _copy(
    origin: tl.tensor, place: tl.tensor, found: tl.tensor, real: tl.tensor, word: tl.constexpr
) -> None:
    values = tl.load(origin.to(tl.pointer_type(word)), found, other=0)
    tl.store(place.to(tl.pointer_type(word)), values, real)


@triton.jit
def _unit(table: tl.tensor, position: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Where in its pool the unit lies that has this `position` among the spans, end to end."""
    count, step, size = tl.load(table), tl.load(table + 1), tl.load(table + 2)
    stops = table + 3
    span = 0 * position  # becomes the number of spans that stop at or before the position
    while step > 0:
        inside = real & (span + step <= count)
        passed = inside & (tl.load(stops + span + step - 1, inside, other=0) <= position)
        span = tl.where(passed, span + step, span)
        step = step // 2
    unit = position + tl.load(stops + count + span, real, other=0)
    return tl.where(unit >= size, unit - size, unit)

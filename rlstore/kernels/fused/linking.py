"""Links steps on a card: `link` before they are written, and `commit` after.

`tails` has two integers for each of `CELLS` cells: twice (1 + the number of the newest step whose
stream falls in that cell), plus 1 if it ended its episode; and that stream. Streams that share a
cell cost a search through the stored links.

`after[number % (2 * capacity)]` is how many items later a step's successor came, or 0. Two laps are
kept, so that a sampler can still find the successor of a step that has left.
"""

import triton
import triton.language as tl

CELLS = tl.constexpr(65521)  # a prime, so that streams with a regular spacing don't collide
STEPS = tl.constexpr(32)  # that a program of `link` has
SEARCHED = tl.constexpr(256)  # steps, or words of a row, that it looks at at once
BLOCK = tl.constexpr(1024)  # steps that `commit` takes at once

# The columns of `rows`. The first three are those of the stored links.
BACK, STREAM, DONE, OUTCOME = map(tl.constexpr, range(4))
UNTRIED, HELD, FAILED = map(tl.constexpr, range(3))
START, BROKEN, CLOSED = map(tl.constexpr, (0, -1, -1))


@triton.jit
def link(
    rows: tl.tensor,
    links: tl.tensor,
    tails: tl.tensor,
    ring: tl.tensor,
    marks: tl.tensor,
    guards: tl.tensor,
) -> None:
    """Fill `rows`, `[count, 4]`, for steps that are about to be written.

    `ring` is the count, the number of the first of them, that of the oldest stored step, and the
    capacity. `marks` is what `_mark` takes for the stream, for `is_init` and for three done flags.
    `guards` is what `_differ` takes for each guard.
    """
    count, number, first, capacity = ring[0], ring[1], ring[2], ring[3]
    steps = tl.program_id(0).to(tl.int64) * STEPS + tl.arange(0, STEPS)
    real = steps < count
    stream, begins = _mark(marks, 0, steps, real), _mark(marks, 1, steps, real) != 0
    wanted = real & ~begins
    earlier = _earlier(marks, stream, steps, wanted)
    inside = wanted & (earlier >= 0)
    last = _tail(tails, links, stream, wanted & ~inside, first, capacity)
    last = tl.where(inside & ~_done(marks, earlier, inside), number + earlier, last)

    tried = last >= first
    failed, guard = steps < 0, 0 * count
    while guard < len(guards) // 6:  # unrolled, each guard would take a second to compile
        failed |= _differ(guards, guard, steps, last - number, last % capacity, tried)
        guard += 1
    said = marks[6] != 0  # whether there is an `is_init`
    back = tl.where(begins | (~said & (last == CLOSED)), START, BROKEN)
    row = rows + 4 * steps
    tl.store(row + BACK, tl.where(tried & ~failed, number + steps - last, back), real)
    tl.store(row + STREAM, stream, real)
    tl.store(row + DONE, _done(marks, steps, real).to(tl.int64), real)
    tl.store(row + OUTCOME, tried.to(tl.int64) + failed.to(tl.int64), real)


@triton.jit
def _mark(marks: tl.tensor, which: tl.constexpr, steps: tl.tensor, real: tl.tensor) -> tl.tensor:
    """An entry with one value a step, given as its address, stride, size and the bits that count.

    Size 0 stands for no entry: the values then count up to the stride, again and again.
    """
    stride, size = marks[4 * which + 1], marks[4 * which + 2]
    at = marks[4 * which] + steps * stride
    if size == 8:
        values = tl.load(at.to(tl.pointer_type(tl.int64)), real, other=0)
    elif size == 4:
        values = tl.load(at.to(tl.pointer_type(tl.int32)), real, other=0).to(tl.int64)
    elif size == 2:
        values = tl.load(at.to(tl.pointer_type(tl.int16)), real, other=0).to(tl.int64)
    elif size == 1:
        values = tl.load(at.to(tl.pointer_type(tl.int8)), real, other=0).to(tl.int64)
    else:
        values = steps % stride
    return values & marks[4 * which + 3]


@triton.jit
def _done(marks: tl.tensor, steps: tl.tensor, real: tl.tensor) -> tl.tensor:
    flags = _mark(marks, 2, steps, real) | _mark(marks, 3, steps, real)
    return (flags | _mark(marks, 4, steps, real)) != 0


@triton.jit
def _earlier(marks: tl.tensor, stream: tl.tensor, steps: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Which of the new steps comes before each in its stream. It is negative if none does."""
    if marks[2] == 0:
        found = steps - marks[1]
    else:
        found = 0 * steps - 1
        stop = tl.max(tl.where(wanted, steps, 0))
        while stop > 0:
            others = stop - SEARCHED + tl.arange(0, SEARCHED)
            same = stream[:, None] == _mark(marks, 0, others, others >= 0)[None, :]
            before = same & (others[None, :] < steps[:, None])
            found = tl.maximum(found, tl.max(tl.where(before, others[None, :], -1), 1))
            stop = tl.max(tl.where(wanted & (found < 0), stop - SEARCHED, 0))
    return found


@triton.jit
def _cell(tails: tl.tensor, stream: tl.tensor) -> tl.tensor:
    return tails + 2 * (stream.to(tl.uint64) % CELLS).to(tl.int64)


@triton.jit
def _tail(
    tails: tl.tensor,
    links: tl.tensor,
    stream: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
) -> tl.tensor:
    """The number of each stream's newest step before this write, or `CLOSED`."""
    cell = _cell(tails, stream)
    newest = tl.load(cell, wanted, other=0)
    ours = tl.load(cell + 1, wanted, other=0) == stream
    found = tl.where(ours, newest, 0)
    stop = tl.max(tl.where(ours, 0, newest // 2 - 1))
    while stop > first:
        numbers = stop - SEARCHED + tl.arange(0, SEARCHED)
        row, stored = links + 3 * (numbers % capacity), numbers >= first
        entries = tl.where(stored, 2 * numbers + 2 + tl.load(row + DONE, stored, other=0), 0)
        same = stream[:, None] == tl.load(row + STREAM, stored, other=0)[None, :]
        found = tl.maximum(found, tl.max(tl.where(same, entries[None, :], 0), 1))
        stop = tl.max(tl.where((newest > 0) & (found == 0), stop - SEARCHED, 0))
    return tl.where(wanted & (found % 2 == 0), found // 2 - 1, CLOSED)


@triton.jit
def _differ(
    guards: tl.tensor,
    which: tl.tensor,
    steps: tl.tensor,
    earlier: tl.tensor,
    slots: tl.tensor,
    tried: tl.tensor,
) -> tl.tensor:
    """Whether each step's guard isn't the twin in the new step `earlier`, or else in `slots`.

    A guard is given as the address and stride of its new rows, the same for its twin, the address
    of the twin's column, and the bytes in a row.
    """
    ours, stride, theirs = guards[0], guards[1], guards[2]
    their_stride, column, width = guards[3], guards[4], guards[5]
    for j in tl.static_range(1, len(guards) // 6):
        if which == j:
            ours, stride, theirs = guards[6 * j], guards[6 * j + 1], guards[6 * j + 2]
            their_stride, column, width = guards[6 * j + 3], guards[6 * j + 4], guards[6 * j + 5]
    bits = ours | stride | theirs | their_stride | column | width
    one = ours + steps * stride
    other = tl.where(earlier >= 0, theirs + earlier * their_stride, column + slots * width)
    if bits % 8 == 0:
        differ = _rows_differ(one, other, width // 8, tried, tl.int64)
    elif bits % 4 == 0:
        differ = _rows_differ(one, other, width // 4, tried, tl.int32)
    else:
        differ = _rows_differ(one, other, width, tried, tl.int8)
    return differ


@triton.jit
def _rows_differ(
    one: tl.tensor, other: tl.tensor, words: tl.tensor, tried: tl.tensor, word: tl.constexpr
) -> tl.tensor:
    differ, done = tl.zeros([STEPS], tl.int32), 0 * words
    while done < words:
        at = done + tl.arange(0, SEARCHED // 4)[None, :]
        used = tried[:, None] & (at < words)
        ours = tl.load(one.to(tl.pointer_type(word))[:, None] + at, used, other=0)
        theirs = tl.load(other.to(tl.pointer_type(word))[:, None] + at, used, other=0)
        differ |= tl.max((ours != theirs).to(tl.int32), 1)
        done += SEARCHED // 4
    return differ != 0


@triton.jit
def commit(
    rows: tl.tensor,
    after: tl.tensor,
    tails: tl.tensor,
    counts: tl.tensor,
    ring: tl.tensor,
    most: tl.tensor,
) -> None:
    """Take note of written steps, in one program. A second launch changes nothing.

    `ring` is as for `link`, with the oldest step that is stored now. `counts` has the links tried,
    those failed, and the number up to which they are counted. They are halved above `most`.
    """
    count, number, first, laps = ring[0], ring[1], ring[2], 2 * ring[3]
    tried, failed, counted = tl.load(counts), tl.load(counts + 1), tl.load(counts + 2)
    done = 0 * count
    while done < count:
        steps = done + tl.arange(0, BLOCK)
        real, numbers, row = steps < count, number + steps, rows + 4 * steps
        back, stream = tl.load(row + BACK, real, other=0), tl.load(row + STREAM, real, other=0)
        cell, entry = _cell(tails, stream), 2 * numbers + 2 + tl.load(row + DONE, real, other=0)
        outcome = tl.load(row + OUTCOME, real & (numbers >= counted), other=0)
        tried += tl.sum((outcome != UNTRIED).to(tl.int64))
        failed += tl.sum((outcome == FAILED).to(tl.int64))
        tl.store(after + numbers % laps, 0, real & (numbers >= first))
        tl.atomic_max(cell, entry, real)
        tl.debug_barrier()
        tl.store(after + (numbers - back) % laps, back, (back > 0) & (numbers - back >= first))
        tl.store(cell + 1, stream, tl.load(cell, real, other=0, volatile=True) == entry)
        tl.debug_barrier()
        done += BLOCK
    while tried > most:
        tried, failed = tried // 2, failed // 2
    tl.store(counts, tried)
    tl.store(counts + 1, failed)
    tl.store(counts + 2, number + count)


@triton.jit
def number_of(slot: tl.tensor, first: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """The number of the item in `slot`, when the oldest has the number `first`."""
    return first + (slot + capacity - first % capacity) % capacity

"""The sum tree on a card. It has the host's groups of 16, so a number draws the same slot.

`tree` is one float64 array. It has the leaves, then the sums of each level in turn, with the root
last; then for each of those nodes the least positive mass below it; then the largest. A level
is padded to whole groups. `shape` is the capacity, the number of leaves, and the number of nodes.

A tree of prioritized windows has `gates`, which is otherwise 0: the address of a float64 for each
slot with the mass that it was given, or -1; and then of another, which is 1 while a window starts
there. Only such a slot's leaf has its mass.

The kernels that change a tree run as one program, since each level reads the one below it.
"""

import triton
import triton.language as tl

from rlstore.kernels.fused.linking import number_of

FANOUT = tl.constexpr(16)
BLOCK = tl.constexpr(1024)  # leaves that are set at once
GROUPS = tl.constexpr(256)  # that are summed at once
DRAWS = tl.constexpr(64)  # that a program makes
UNSET = tl.constexpr(-1.0)


@triton.jit
def renew(
    tree: tl.tensor,
    shape: tl.tensor,
    gates: tl.tensor,
    positive: tl.tensor,
    closed: tl.tensor,
    unset: tl.tensor,
    opened: tl.tensor,
    mass: tl.tensor,
    largest: tl.tensor,
) -> None:
    """Clear the leaves `closed`, forget the given masses of `unset`, and open the leaves `opened`.

    Each of these is what `_slots` takes. An opened leaf that has no given mass gets `mass`, or with
    `largest` the largest in the tree if there is one.
    """
    capacity, given = shape[0], gates.to(tl.pointer_type(tl.float64))
    most = tl.load(tree + shape[1] + 3 * shape[2] - 1)
    mass = tl.where((largest != 0) & (most > 0), most, mass)
    done = 0 * capacity
    while (done < closed[2]) | (done < unset[2]):
        slots = _slots(closed, capacity, done + tl.arange(0, BLOCK))
        tl.store(tree + slots, 0.0, slots >= 0)
        tl.store(given + capacity + slots, 0.0, (slots >= 0) & (gates != 0))
        slots = _slots(unset, capacity, done + tl.arange(0, BLOCK))
        tl.store(given + slots, UNSET, slots >= 0)
        done += BLOCK
    done = 0 * capacity
    while done < opened[2]:
        tl.debug_barrier()
        slots = _slots(opened, capacity, done + tl.arange(0, BLOCK))
        gated = (slots >= 0) & (gates != 0)
        masses = tl.load(given + slots, gated, other=UNSET)
        masses = tl.where(masses < 0, mass, masses)
        tl.debug_barrier()
        tl.store(tree + slots, masses, slots >= 0)
        tl.store(given + slots, masses, gated)
        tl.store(given + capacity + slots, 1.0, gated)
        done += BLOCK
    _repair(tree, shape, positive, closed, opened)


@triton.jit
def assign(
    tree: tl.tensor,
    shape: tl.tensor,
    gates: tl.tensor,
    positive: tl.tensor,
    chosen: tl.tensor,
    masses: tl.tensor,
) -> None:
    """Give the masses at an address to the distinct slots `chosen`, as `_slots` takes them."""
    masses = masses.to(tl.pointer_type(tl.float64))
    capacity, given = shape[0], gates.to(tl.pointer_type(tl.float64))
    done = 0 * capacity
    while done < chosen[2]:
        positions = done + tl.arange(0, BLOCK)
        slots = _slots(chosen, capacity, positions)
        values, gated = tl.load(masses + positions, slots >= 0), (slots >= 0) & (gates != 0)
        is_open = tl.load(given + capacity + slots, gated, other=1.0) > 0
        tl.store(given + slots, values, gated)
        tl.store(tree + slots, values, (slots >= 0) & is_open)
        done += BLOCK
    _repair(tree, shape, positive, chosen, (chosen[0], chosen[1], 0 * capacity))


@triton.jit
def _slots(some: tl.tensor, capacity: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Slots, with -1 past their end. They are given as an address, a number and a count: they lie
    at that address, or if it is 0, are those of the items from that number on."""
    real = positions < some[2]
    listed = real & (some[0] != 0)
    slots = tl.load(some[0].to(tl.pointer_type(tl.int64)) + positions, listed, other=-1)
    return tl.where(real & ~listed, (some[1] + positions) % capacity, slots)


@triton.jit
def _repair(
    tree: tl.tensor, shape: tl.tensor, positive: tl.tensor, some: tl.tensor, more: tl.tensor
) -> None:
    """Redo the nodes above these slots. `positive` gets a least count of the masses above 0."""
    capacity, nodes = shape[0], shape[2]
    root, count = shape[1] + nodes - 1, some[2] + more[2]
    start, shift = 0 * capacity, 0 * capacity + 4
    while start < root:
        tl.debug_barrier()
        groups, apart = (capacity >> shift) + 1, tl.where(start > 0, nodes, 0)
        done = 0 * capacity
        while done < tl.minimum(count, groups):
            group = done + tl.arange(0, GROUPS)
            if count < groups:  # a narrow level is cheaper to redo whole
                slots = _slots(some, capacity, group)
                others = _slots(more, capacity, tl.where(group < some[2], count, group - some[2]))
                group = tl.maximum(slots, others) >> shift
            real = (group >= 0) & (group < groups)
            children = tree + start + group[:, None] * FANOUT + tl.arange(0, FANOUT)[None, :]
            total = tl.sum(tl.load(children, real[:, None], other=0.0), 1)
            least = tl.load(children + apart, real[:, None], other=0.0)
            most = tl.max(tl.load(children + 2 * apart, real[:, None], other=0.0), 1)
            parent = tree + start + groups * FANOUT + group
            tl.store(parent, total, real)
            tl.store(parent + nodes, tl.min(tl.where(least > 0, least, most[:, None]), 1), real)
            tl.store(parent + 2 * nodes, most, real)
            done += GROUPS
        start, shift = start + groups * FANOUT, shift + 4
    tl.debug_barrier()
    whole, heaviest = tl.load(tree + root), tl.load(tree + root + 2 * nodes)
    tl.store(positive, tl.where(whole > 0, tl.maximum(whole / heaviest, 1), 0).to(tl.int64))


@triton.jit
def find_windows(
    starts: tl.tensor, links: tl.tensor, after: tl.tensor, ring: tl.tensor, change: tl.tensor
) -> None:
    """Fill the rows of `starts` with the slots at which a window now starts, and with -1.

    `ring` is the number of the oldest step, the capacity, the links in a window, and whether a
    shorter one counts if nothing is stored before it. `change` is the first number and the count of
    the steps that are gone, and of those that are new. `starts` has a value for each new step, and
    if short windows count, another for each, and one for each that is gone.
    """
    first, capacity = ring[0], ring[1]
    position = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    is_new, number = position < change[3], change[2] + position
    if ring[3] != 0:
        back = tl.load(links + 3 * (number % capacity), is_new, other=0)
        head = (back <= 0) | (number - back < first)
        tl.store(starts + change[3] + position, tl.where(head, number % capacity, -1), is_new)
        is_gone, heir = position < change[1], change[0] + position
        heir += tl.load(after + heir % (2 * capacity), is_gone, other=0)
        heir = tl.where(heir >= first, heir % capacity, -1)
        tl.store(starts + 2 * change[3] + position, heir, is_gone)
    going, left = is_new, ring[2]
    while left > 0:
        link = tl.load(links + 3 * (number % capacity), going, other=0)
        number -= link
        going = (link > 0) & (number >= first)
        left = tl.max(tl.where(going, left - 1, 0))
    tl.store(starts + position, tl.where(going, number % capacity, -1), is_new)


@triton.jit
def draw(
    tree: tl.tensor,
    shape: tl.tensor,
    uniforms: tl.tensor,
    sizes: tl.tensor,
    outputs: tl.tensor,
    eras: tl.tensor,
    beta: tl.tensor,
) -> None:
    """Draw a slot for each number at the address `uniforms`, and follow the steps from it.

    `sizes` is their count, the steps to follow, the number of the oldest, and the address of
    `after`. `outputs` are the addresses, or 0, of the index, its mask, the weights and the
    generations. `eras` is the address of their table, and its rows.
    """
    capacity, root, length = shape[0], shape[1] + shape[2] - 1, sizes[1]
    row = tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)
    real, uniforms = row < sizes[0], uniforms.to(tl.pointer_type(tl.float64))
    slot = _descend(tree, shape, tl.load(uniforms + row, real, other=0.0) * tl.load(tree + root))
    ratio = tl.log(tl.load(tree + root + shape[2])) - tl.log(tl.load(tree + slot))
    weight = tl.exp(beta * ratio).to(tl.float32)
    number, going, step = number_of(slot, sizes[2], capacity), real, 0 * length
    while step < length:
        at = row * length + step
        slots = tl.where(going, number % capacity, -1)
        tl.store(outputs[0].to(tl.pointer_type(tl.int64)) + at, slots, real)
        if outputs[1] != 0:
            tl.store(outputs[1].to(tl.pointer_type(tl.int8)) + at, going.to(tl.int8), real)
        if outputs[2] != 0:
            tl.store(outputs[2].to(tl.pointer_type(tl.float32)) + at, weight, real)
            generation = tl.where(going, number // capacity + _offset(eras, number), -1)
            tl.store(outputs[3].to(tl.pointer_type(tl.int64)) + at, generation, real)
        step += 1
        place = sizes[3].to(tl.pointer_type(tl.int64)) + number % (2 * capacity)
        onward = tl.load(place, going & (step < length), other=0)
        number, going = number + onward, onward > 0


@triton.jit
def _descend(tree: tl.tensor, shape: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The leaf with positive mass that covers each `target`."""
    capacity, start = shape[0], shape[1] + shape[2] - 1
    shift = 0 * capacity + 4
    while (capacity >> shift) > 0:
        shift += 4
    node, child = tl.zeros([DRAWS], tl.int64), tl.arange(0, FANOUT)[None, :]
    while start > 0:
        start -= ((capacity >> shift) + 1) * FANOUT
        masses = tl.load(tree + start + node[:, None] * FANOUT + child)
        totals = tl.cumsum(masses, 1)
        covering = tl.min(tl.where((masses > 0) & (totals > target[:, None]), child, FANOUT), 1)
        # Rounding can take a target past the last child with mass.
        chosen = tl.minimum(covering, tl.max(tl.where(masses > 0, child, 0), 1))
        target -= tl.sum(tl.where(child == chosen[:, None] - 1, totals, 0.0), 1)
        node, shift = node * FANOUT + chosen, shift - 4
    return node


@triton.jit
def _offset(eras: tl.tensor, number: tl.tensor) -> tl.tensor:
    """That of the last era which starts at or before each item."""
    table, low, count = eras[0].to(tl.pointer_type(tl.int64)), 0 * number, eras[1]
    while count > 1:
        half = count // 2
        low += tl.where(tl.load(table + 2 * (low + half)) <= number, half, 0)
        count -= half
    return tl.load(table + 2 * low + 1)

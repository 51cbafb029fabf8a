"""The uniform draw, as a function that kernels call wherever they need a row's slot.

Row r of draw number c gets SplitMix64's output for (key, c, r). No state changes, so every
program that needs the slot works it out for itself.

A lottery is a tuple of five integers:

0. the address, on the card, of the ring's `first` and `next`;
1. the ring's capacity;
2. the key;
3. the number of the draw;
4. the address of a count that is taken from that number, or 0.
"""

import triton
import triton.language as tl

_GOLDEN = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
GOLDEN, FIRST, SECOND = map(tl.constexpr, (_GOLDEN, _FIRST, _SECOND))


@triton.jit
def _mixed(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * FIRST
    z = (z ^ (z >> 27)) * SECOND
    return z ^ (z >> 31)


@triton.jit
def drawn_slots(lottery: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The slot of a stored item for each of `row`, or -1 if there is none."""
    first = tl.load(lottery[0].to(tl.pointer_type(tl.int64)))
    size = tl.load(lottery[0].to(tl.pointer_type(tl.int64)) + 1) - first
    number = lottery[3]
    if lottery[4] != 0:
        number -= tl.load(lottery[4].to(tl.pointer_type(tl.int64)))
    state = _mixed(lottery[2].to(tl.uint64) + number.to(tl.uint64) * GOLDEN)
    bits = _mixed(state + (row + 1).to(tl.uint64) * GOLDEN)
    slot = first % lottery[1] + tl.umulhi(bits, (size + 0 * row).to(tl.uint64)).to(tl.int64)
    slot = tl.where(slot >= lottery[1], slot - lottery[1], slot)
    return tl.where(size > 0, slot, -1)


def expected_slots(
    first: int, stop: int, capacity: int, key: int, number: int, count: int
) -> list[int]:
    """The twin of `drawn_slots`, in Python's integers."""

    def mixed(z: int) -> int:
        z %= 2**64
        z = (z ^ z >> 30) * _FIRST % 2**64
        z = (z ^ z >> 27) * _SECOND % 2**64
        return z ^ z >> 31

    state = mixed(key + number * _GOLDEN)
    bits = (mixed(state + (row + 1) * _GOLDEN) for row in range(count))
    return [(first + (z * (stop - first) >> 64)) % capacity for z in bits]

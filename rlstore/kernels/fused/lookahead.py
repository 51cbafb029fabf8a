"""The n-step sums of a batch on a card, with the uniform draw if its slots are still undrawn."""

import triton
import triton.language as tl

from rlstore.kernels.fused.linking import number_of
from rlstore.kernels.fused.uniform import drawn_slots

BLOCK = tl.constexpr(256)


@triton.jit
def look_ahead(
    index: tl.tensor,
    after: tl.tensor,
    rewards: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    lasts: tl.tensor,
    lottery: tl.tensor,
    sizes: tl.tensor,
    gamma: tl.tensor,
) -> None:
    """Follow up to n steps from each slot of `index`. Slot -1 has none.

    `sizes` is the batch's, the values in a reward, n, and whether to fill `index` by the lottery
    first. `sums` and `steps` get a value for each of a reward's, and `lasts` the last step's slot.
    If `sums` is int16, it and `rewards` hold the bits of bfloat16.
    """
    count, width, capacity = sizes[0], sizes[1], lottery[1]
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, within = position // width, position % width
    real = row < count
    if sizes[3] != 0:
        slot = drawn_slots(lottery, row)
        tl.store(index + row, slot, real & (within == 0))
    else:
        slot = tl.load(index + row, real, other=-1)
    number = number_of(slot, tl.load(lottery[0].to(tl.pointer_type(tl.int64))), capacity)
    going, taken = real & (slot >= 0), 0 * slot
    total, weight = tl.zeros([BLOCK], tl.float64), tl.full([BLOCK], 1, tl.float64)
    left = sizes[2]
    while left > 0:
        slot = tl.where(going, number % capacity, slot)
        reward = tl.load(rewards + slot * width + within, going & (weight > 0), other=0)
        if sums.dtype.element_ty == tl.int16:
            reward = (reward.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        total += reward.to(tl.float64) * weight
        taken += going.to(tl.int64)
        onward = tl.load(after + number % (2 * capacity), going, other=0)
        number, going, weight = number + onward, onward > 0, weight * gamma
        left = tl.max(tl.where(going, left - 1, 0))
    if sums.dtype.element_ty == tl.int16:
        tl.store(sums + position, _as_bfloat16(total.to(tl.float32)), real)
    else:
        tl.store(sums + position, total.to(sums.dtype.element_ty), real)
    tl.store(steps + position, taken, real)
    tl.store(lasts + row, slot, real & (within == 0))


@triton.jit
def _as_bfloat16(values: tl.tensor) -> tl.tensor:
    """The bits of the nearest bfloat16. The interpreter's own cast would round toward zero."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(values == values, rounded, 0x7FC0).to(tl.int16)

"""Operations on a node's 16 children at once, in vector instructions.

Sums are made in a fixed order, so every processor gets the same bits.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rlstore.kernels.intrinsics import Call, Lowering, address

LANES = 16
_MASSES = ir.VectorType(ir.DoubleType(), LANES)


def _loaded(call: Call) -> ir.Value:
    """`array[start : start + 16]`, where these are the first two arguments."""
    return call[1].load(call[1].bitcast(address(call, 0), _MASSES.as_pointer()), align=8)


def _all(value: float) -> ir.Value:
    return ir.Constant(_MASSES, [value] * LANES)


def _shuffled(builder: ir.IRBuilder, values: ir.Value, lanes: list[int]) -> ir.Value:
    """The values in these lanes. Lane 16 has 0."""
    order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes)
    return builder.shuffle_vector(values, _all(0.0), order)


def _folded(builder: ir.IRBuilder, values: ir.Value, how: str) -> ir.Value:
    """The sum for "+", the least for "<", or the largest for ">"."""
    for step in (8, 4, 2, 1):
        others = _shuffled(builder, values, [lane ^ step for lane in range(LANES)])
        if how == "+":
            values = builder.fadd(values, others)
        else:
            values = builder.select(builder.fcmp_ordered(how, values, others), values, others)
    return builder.extract_element(values, ir.IntType(32)(0))


def _reduction(how: str) -> Callable[[np.ndarray, int], float]:
    @intrinsic
    def reduce(context: object, array: types.Type, start: types.Type) -> Lowering:
        def generate(*call: *Call) -> ir.Value:
            builder, values = call[1], _loaded(call)
            if how == "<":
                positive = builder.fcmp_ordered(">", values, _all(0.0))
                values = builder.select(positive, values, _all(float("inf")))
            return _folded(builder, values, how)

        return types.float64(array, types.int64), generate

    return reduce


total, least_positive, largest = map(_reduction, "+<>")


@intrinsic
def covering(context: object, array: types.Type, start: types.Type, target: types.Type) -> Lowering:
    """The first child with mass at which the running sum passes `target`, or else 16; and the sum
    of those before it."""

    def generate(*call: *Call) -> ir.Value:
        builder, masses, word = call[1], _loaded(call), ir.IntType(64)
        sums = masses
        for step in (1, 2, 4, 8):
            lower = [lane - step if lane >= step else LANES for lane in range(LANES)]
            sums = builder.fadd(sums, _shuffled(builder, sums, lower))
        target = builder.insert_element(_all(0.0), call[3][2], ir.IntType(32)(0))
        passed = builder.fcmp_ordered(">", sums, _shuffled(builder, target, [0] * LANES))
        found = builder.and_(passed, builder.fcmp_ordered(">", masses, _all(0.0)))
        child = builder.cttz(builder.bitcast(found, ir.IntType(LANES)), ir.IntType(1)(0))
        before = _folded(builder, builder.select(passed, _all(0.0), sums), ">")
        return call[0].make_tuple(builder, call[2].return_type, [builder.zext(child, word), before])

    result = types.Tuple((types.int64, types.float64))
    return result(array, types.int64, types.float64), generate

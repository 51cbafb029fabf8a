"""Machine operations that Numba has no word for."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

Call = tuple[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]]
"""The arguments with which Numba calls the function that generates an intrinsic's code."""
Lowering = tuple[Signature, Callable[..., ir.Value | None]]
"""What an intrinsic returns: its signature, and the function that generates its code."""


def address(call: Call, position: int) -> ir.Value:
    """The address of `array[index]`, which are the arguments at `position` and the next."""
    context, builder, signature, arguments = call
    array = context.make_array(signature.args[position])(context, builder, arguments[position])
    return builder.gep(array.data, [arguments[position + 1]])


@intrinsic
def copy_bytes(
    context: object,
    target: types.Type,
    to: types.Type,
    source: types.Type,
    start: types.Type,
    count: types.Type,
) -> Lowering:
    """`target[to : to + count] = source[start : start + count]` for bytes, as one memcpy."""

    def generate(*call: *Call) -> None:
        cgutils.raw_memcpy(call[1], address(call, 0), address(call, 2), call[3][4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@intrinsic
def same_bytes(
    context: object,
    one: types.Type,
    start: types.Type,
    other: types.Type,
    its_start: types.Type,
    count: types.Type,
) -> Lowering:
    """Whether `count` bytes of two arrays are equal, from a start in each, as one memcmp."""

    def generate(*call: *Call) -> ir.Value:
        builder, word = call[1], ir.IntType(32)
        kind = ir.FunctionType(word, [cgutils.voidptr_t, cgutils.voidptr_t, cgutils.intp_t])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        order = builder.call(function, [address(call, 0), address(call, 2), call[3][4]])
        return builder.icmp_signed("==", order, word(0))

    return types.boolean(one, types.int64, other, types.int64, types.int64), generate


@intrinsic
def prefetch(context: object, array: types.Type, index: types.Type) -> Lowering:
    """Start fetching `array.flat[index]` into the cache. An index out of range does no harm."""

    def generate(*call: *Call) -> None:
        builder, word = call[1], ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        place = builder.bitcast(address(call, 0), cgutils.voidptr_t)
        builder.call(function, [place, word(0), word(3), word(1)])  # read, keep, data

    return types.void(array, types.int64), generate


@intrinsic
def stream_line(
    context: object, target: types.Type, to: types.Type, source: types.Type, start: types.Type
) -> Lowering:
    """Copy 64 bytes to a whole cache line, past the cache. Call `fence` after the last."""

    def generate(*call: *Call) -> None:
        builder, line = call[1], ir.VectorType(ir.IntType(64), 8).as_pointer()
        values = builder.load(builder.bitcast(address(call, 2), line), align=1)
        store = builder.store(values, builder.bitcast(address(call, 0), line), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, types.int64, source, types.int64), generate


@intrinsic
def fence(context: object) -> Lowering:
    """Finish the stores so far, so that other threads see them."""

    def generate(*call: *Call) -> None:
        call[1].fence("seq_cst")

    return types.void(), generate


@intrinsic
def count_bits(context: object, word: types.Type) -> Lowering:
    """How many bits of an int64 are set."""
    return types.int64(types.int64), lambda *call: call[1].ctpop(call[3][0])

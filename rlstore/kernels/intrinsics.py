"""Two machine operations that Numba has no word for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _address(call: tuple[Any, ...], position: int) -> Any:
    """That of `array[index]`, where these are the arguments at `position` and the next."""
    context, builder, signature, arguments = call
    array = context.make_array(signature.args[position])(context, builder, arguments[position])
    return builder.gep(array.data, [arguments[position + 1]])


@intrinsic
def copy_bytes(context: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]` for bytes, as one memcpy."""

    def generate(*call: Any) -> None:
        cgutils.raw_memcpy(call[1], _address(call, 0), _address(call, 2), call[3][4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` into the cache. An index out of range does no harm."""

    def generate(*call: Any) -> None:
        builder, word = call[1], ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(call, 0), cgutils.voidptr_t)
        builder.call(function, [address, word(0), word(3), word(1)])  # read, keep, data

    return types.void(array, types.int64), generate

"""Runs a kernel on CPU tensors, in Triton's interpreter.

Triton's own switch, `TRITON_INTERPRET`, must be set before Triton is imported, and then holds for
every kernel of the process. This interprets one launch, with the types that it has on a card.
All calls into Triton's private parts are here.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as engine

from rlstore.kernels.fused.launch import OPTIONS, Argument, Grid, signature

Tiles: TypeAlias = tl.tensor | tuple[tl.tensor, ...]
_patching = threading.Lock()  # the interpreter replaces the functions of `triton.language`


def run(kernel: JITFunction, grid: Grid, arguments: tuple[Argument, ...], warps: int) -> None:
    """Run the programs one after another. `warps` has no effect here."""
    types = signature(kernel, arguments).values()
    with _patching, np.errstate(all="ignore"):
        # The first of these has `tl` among its globals, and the second `tl.core`.
        scope = engine._patch_lang(kernel.fn)
        inner = engine._patch_lang(tl.standard.sum.fn)
        try:
            inner.set_attr(JITFunction, "__call__", _call)
            inner.set_attr(tl, "associative_scan", _scan)
            for name, value in _AS_ON_A_CARD.items():
                inner.set_attr(engine.interpreter_builder, name, value)
            values = list(map(_wrapped, arguments, types))
            engine.interpreter_builder.set_grid_dim(*grid)
            for program in programs(grid):
                engine.interpreter_builder.set_grid_idx(*program)
                _call(kernel, *values)
        finally:
            inner.restore()
            scope.restore()


def programs(grid: Grid) -> Iterable[tuple[int, ...]]:
    """The programs of a launch, in the order in which they run. A card keeps no order."""
    return itertools.product(*map(range, grid))


def _call(function: JITFunction, *arguments: object, **named: object) -> Tiles:
    return _rewritten(function.fn)(*arguments, **named)


@cache
def _rewritten(function: Callable[..., object]) -> Callable[..., Tiles]:
    return engine.InterpretedFunction(function).rewrite()


def _scan(
    values: Tiles,
    axis: int,
    combine: JITFunction,
    reverse: bool = False,
) -> Tiles:
    """`tl.associative_scan` as a tree, as on a card. Triton's own calls Python for each element."""
    tiles = values if isinstance(values, tuple) else (values,)
    arrays = [x.handle.data.copy() for x in tiles]
    views = [np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in arrays]

    def wrapped(parts: list[np.ndarray]) -> list[tl.tensor]:
        return [
            tl.tensor(engine.TensorHandle(part, x.dtype), tl.block_type(x.dtype, list(part.shape)))
            for part, x in zip(parts, tiles, strict=True)
        ]

    for level in range((len(views[0]) - 1).bit_length()):
        # Rolling keeps the shape a power of two, as Triton's types demand.
        before = [np.roll(view, 1 << level, 0) for view in views]
        joined = _call(combine, *wrapped(before), *wrapped([view.copy() for view in views]))
        for view, x in zip(views, joined if isinstance(joined, tuple) else [joined], strict=True):
            view[1 << level :] = x.handle.data[1 << level :]
    return tuple(wrapped(arrays)) if isinstance(values, tuple) else wrapped(arrays)[0]


def _assert(condition: engine.TensorHandle, message: str) -> None:
    if not condition.data.all():
        raise RuntimeError(message)


def _narrowed(values: engine.TensorHandle, kind: tl.dtype) -> engine.TensorHandle:
    """A cast to a smaller float. Triton's own cuts bfloat16 off, where a card rounds it."""
    if not kind.scalar.is_bf16():
        return engine.interpreter_builder.cast_impl(values, kind)
    bits = values.data.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isnan(values.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return engine.TensorHandle(rounded.astype(np.uint16), kind.scalar)


def _spread(kind: tl.dtype, scalar: engine.TensorHandle) -> engine.TensorHandle:
    """A tile of one scalar. Triton's own gives a comparison's result the type of its operands."""
    if scalar.data.dtype == np.bool_:
        scalar = engine.TensorHandle(scalar.data, tl.int1)
    return engine.InterpreterBuilder.create_splat(engine.interpreter_builder, kind, scalar)


_AS_ON_A_CARD = {
    "options": dataclasses.replace(
        engine.interpreter_builder.options,
        debug=OPTIONS["debug"],
        sanitize_overflow=OPTIONS["sanitize_overflow"],
    ),
    "create_assert": _assert,
    "create_fp_trunc": _narrowed,
    "create_splat": _spread,
}


def _wrapped(value: Any, name: Any) -> Any:
    if name == "constexpr":
        return value
    if isinstance(name, tuple):
        return tuple(map(_wrapped, value, name))
    kind = tl.str_to_ty(name, None)
    if name.startswith("*"):
        data = np.array([value.data_ptr()], np.uint64)
    else:
        data = np.array([value], np.float64 if name == "fp64" else np.int64)
    return tl.tensor(engine.TensorHandle(data, kind), kind)

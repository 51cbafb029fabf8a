"""Runs a kernel on CPU tensors, in Triton's interpreter.

Triton's own switch, `TRITON_INTERPRET`, must be set before Triton is imported, and then holds for
every kernel of the process. This interprets one launch, with the types that it has on a card.
All calls into Triton's private parts are here.
"""

import itertools
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as engine

from rlstore.kernels.fused.launch import Grid, signature

_patching = threading.Lock()  # the interpreter replaces the functions of `triton.language`


def run(kernel: JITFunction, grid: Grid, arguments: tuple[Any, ...], warps: int) -> None:
    """Run the programs one after another. `warps` has no effect here."""
    types = signature(kernel, arguments).values()
    with _patching, np.errstate(all="ignore"):
        # The first of these has `tl` among its globals, and the second `tl.core`.
        scope = engine._patch_lang(kernel.fn)
        inner = engine._patch_lang(tl.standard.sum.fn)
        try:
            inner.set_attr(JITFunction, "__call__", _call)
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


def _call(function: JITFunction, *arguments: Any, **named: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **named)


@cache
def _rewritten(function: Any) -> Any:
    return engine.InterpretedFunction(function).rewrite()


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

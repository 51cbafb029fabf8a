"""Compiles and launches a kernel.

A kernel is compiled once for the types of its arguments and its `tl.constexpr` values. Triton's
own launcher also looks at each integer's size and divisibility, so a kernel that takes addresses
and counts would be compiled again and again, in the middle of a run and without its self-check.

| Argument | Type in the kernel |
|---|---|
| `int` or `bool` | int64 |
| `float` | float64 |
| a tensor with a dtype in `POINTERS` | a pointer, which promises no alignment. bool is uint8 |
| a tuple of one of these, followed by any number of `int` | a tuple of their types |

Write loops with `while`: the interpreter of Triton 3.6 can't run `range` over an argument.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import JITFunction

Grid = tuple[int, int, int]
Argument = int | float | str | Tensor | tuple[int | float | Tensor, ...]
Signature = dict[str, str | tuple[str, ...]]

POINTERS = {
    torch.bool: "*u8",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
OPTIONS = {
    "enable_fp_fusion": False,  # it rounds once where the host and the interpreter round twice
    "debug": True,  # or `tl.device_assert` would do nothing
    "sanitize_overflow": False,  # or `debug` would check each sum of 32-bit integers too
}
_built: dict[tuple[object, ...], CompiledKernel] = {}


def launch(
    kernel: JITFunction, grid: Grid, device: torch.device, *arguments: Argument, warps: int = 4
) -> None:
    """Queue `kernel` on the current stream of `device`. On the CPU, interpret it."""
    if 0 in grid:
        return
    if device.type == "cpu":
        from rlstore.kernels.fused import interpreter

        interpreter.run(kernel, grid, arguments, warps)
    elif (card := device.index) != torch._C._cuda_getDevice():
        with torch.cuda.device(card):
            launch(kernel, grid, device, *arguments, warps=warps)
    else:
        key = card, variant(kernel, arguments, warps)
        built = _built.get(key) or _built.setdefault(key, build(kernel, arguments, warps))
        # As torch.compile's kernels are launched. `built[grid]` would take twice as long.
        run, stream = built.run, torch._C._cuda_getCurrentRawStream(card)
        run(*grid, stream, built.function, built.packed_metadata, None, None, None, *arguments)


def variant(kernel: JITFunction, arguments: tuple[Any, ...], warps: int) -> tuple[object, ...]:
    """All that the compiled code depends on. This costs a fraction of `signature`."""
    kinds = [
        (len(value), getattr(value[0], "dtype", type(value[0]) is float))
        if kind is tuple
        else getattr(value, "dtype", kind)
        for value in arguments
        for kind in [type(value)]
    ]
    return (kernel.fn, warps, *kinds, *[arguments[i] for i in kernel.constexprs])


def signature(kernel: JITFunction, arguments: tuple[Argument, ...]) -> Signature:
    """Triton's name for the type of each argument."""
    pairs = zip(kernel.params, arguments, strict=True)
    return {p.name: "constexpr" if p.is_constexpr else _type_of(value) for p, value in pairs}


def _type_of(value: Argument) -> str | tuple[str, ...]:
    if isinstance(value, Tensor):
        return POINTERS[value.dtype]
    if isinstance(value, tuple):
        return (str(_type_of(value[0])), *["i64"] * (len(value) - 1))
    return "fp64" if isinstance(value, float) else "i64"


def build(
    kernel: JITFunction,
    arguments: tuple[Argument, ...],
    warps: int,
    target: GPUTarget | None = None,
) -> CompiledKernel:
    """Compile `kernel` for arguments like these, and for `target` or else the current card."""
    constants = {kernel.arg_names[i]: arguments[i] for i in kernel.constexprs}
    source = ASTSource(kernel, signature(kernel, arguments), constants)
    return triton.compile(source, target, {"num_warps": warps, **OPTIONS})

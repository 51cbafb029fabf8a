"""Calls the loops of `scan`. They read raw memory, so all that makes that safe is checked here."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from rlstore import kernels
from rlstore.kernels.fused import mode

_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0)}
_BLOCK = 32_768  # elements a call, so that a loop's later passes read from the cache
_PER_THREAD = 500_000  # elements that are worth starting a thread for


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `torch.jit` follows each operation."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def is_watched() -> bool:
    """Whether anything records torch's operations, and so would miss work done outside them."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or is_transformed()
    )


def is_traced() -> bool:
    """Whether torch's operations are being made into a graph or transformed, and not just seen."""
    if torch.compiler.is_compiling() or is_transformed():
        return True
    modes = range(torch._C._len_torch_dispatch_stack())
    return any(torch._C._get_dispatch_stack_at(i).is_infra_mode() for i in modes)


def plain(x: Tensor) -> Tensor:
    """The values of `x` in the form that `launch` takes, copied only if they must be."""
    return (x.detach() if x.requires_grad else x).contiguous()


@cache
def _loop(name: str) -> Callable[..., bool]:
    return getattr(kernels.scan, name)


def launch(
    name: str, inputs: tuple[object, ...], kinds: str, like: object, dim: int | None, outputs: int
) -> list[Tensor] | None:
    """Run the loop `name` along `dim`, or return None if the inputs don't suit it.

    `kinds` has a letter for each input: "t" for a float tensor, "f" for a boolean one, and "n" for
    a float tensor or a float from 0 to 1. The tensors must be plain, contiguous and on the CPU,
    with the shape of `like`, which is one of the "t". `dim` is None if there is no scan.
    """
    if type(like) is not Tensor or is_watched() or mode() == "interpret":
        return None
    arguments: list[float] = []
    dtype, previous, previous_kind = like.dtype, None, ""
    try:
        shape = like.shape
        for x, kind in zip(inputs, kinds):  # noqa: B905
            if type(x) is float and kind == "n" and 0.0 <= x <= 1.0:
                arguments.append(x)
            elif x is previous and kind == previous_kind:
                arguments.append(arguments[-1])
            elif (
                type(x) is Tensor
                and x.is_cpu
                and x.dtype is (torch.bool if kind == "f" else dtype)
                and (x is like or x.shape == shape)
                and not (x.requires_grad or x.is_neg())
                and x.is_contiguous()
                and (address := x.data_ptr())
            ):
                arguments.append(address)
            else:
                return None
            previous, previous_kind = x, kind
    except RuntimeError:  # a sparse or nested tensor has no such shape, strides or address
        return None
    zero, size = _ZEROS.get(dtype), like.numel()
    if zero is None or not size:
        return None
    steps = width = 1
    if dim is not None:
        if not -len(shape) <= dim < len(shape):
            return None
        steps, *features = tuple(shape)[dim:]
        width = math.prod(features)

    results = []
    for _ in range(outputs):
        result = torch.empty_like(like)
        results.append(result)
        arguments.append(result.data_ptr())
    if size <= _BLOCK:
        valid = _loop(name)(zero, 0, size, steps, width, *arguments)
    else:
        valid = _run_blocks(_loop(name), zero, size, steps, width, arguments)
    return results if valid else None


def _run_blocks(
    loop: Callable[..., bool],
    zero: object,
    size: int,
    steps: int,
    width: int,
    arguments: list[float],
) -> bool:
    group = 4 * steps * width  # the scan takes four rows at a time
    block = max(1, _BLOCK // group) * group

    def run(starts: range) -> bool:
        return all(loop(zero, i, min(block, size - i), steps, width, *arguments) for i in starts)

    starts = range(0, size, block)
    threads = min(torch.get_num_threads(), size // _PER_THREAD, len(starts))
    if threads < 2:
        return run(starts)
    share = -(-len(starts) // threads)
    # A pool that lasts for one call is safe to fork around.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, [starts[i : i + share] for i in range(share, len(starts), share)])
        return run(starts[:share]) and all(others)

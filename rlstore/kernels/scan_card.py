"""Calls the kernel of `fused.scan`. It reads raw memory, so what makes that safe is checked here.

The kernel is compiled for each estimator, set of input types and shape of tile. Each such variant
is held against its twin before its first use, so only those in use are ever compiled.
"""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rlstore.kernels import fused
from rlstore.kernels.scan_launch import is_traced

Inputs = Mapping[str, Tensor | float]
"""Some of `NAMES`, each with a tensor or with one number for all steps."""
Strides = tuple[int, ...]

NAMES = (
    *("gamma", "lmbda", "rho_thresh", "c_thresh"),
    *("done", "terminated", "truncated", "step_mask", "stream"),
    *("reward", "next_state_value", "state_value", "log_pi", "log_mu"),
)
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_READABLE = _FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN = (Tensor, torch.nn.Parameter)
TILE = 1024  # elements that a program takes at a time
_ENOUGH_PROGRAMS = 256  # to fill a card. With fewer tiles of sequences, time is split too
_SHORTEST_SPAN = 4  # in tiles: each span reads at least one tile of the next
_failed: set[torch.device] = set()


class Variant(NamedTuple):
    """All that the compiled kernel depends on."""

    loop: str
    columns: int  # of a tile
    result: torch.dtype
    inputs: tuple[tuple[str, torch.dtype | None], ...]  # None stands for a number


class Tiling(NamedTuple):
    """A call's tensors seen as `[steps, rows, width]`, and how programs share them."""

    strides: list[Strides]  # of each tensor, then of the results
    sizes: tuple[int, int, int, int]  # the steps, rows and width, and the steps of a program
    columns: int
    grid: tuple[int, int, int]


def is_on_card(tensor: Tensor) -> bool:
    """Whether a kernel might run on `tensor`: it is on a card, and no graph is being traced."""
    if torch.compiler.is_compiling():
        return False
    mode = fused.mode()
    return (tensor.is_cuda if mode == "auto" else mode == "interpret") and not is_traced()


def estimate(loop: str, inputs: Inputs, dim: int | None, dtype: torch.dtype) -> list[Tensor] | None:
    """The results of `loop` along `dim` in one launch, or None if the kernel can't give them.

    The values of tensors are checked on the card. `dim` is None for "td0".
    """
    like = inputs["reward"]
    assert isinstance(like, Tensor)
    shape, device, tracks = like.shape, like.device, torch.is_grad_enabled()
    if dtype not in _FLOATS or device in _failed:
        return None
    types: list[tuple[str, torch.dtype | None]] = []
    strides = []
    for name, x in inputs.items():
        if not isinstance(x, Tensor):
            types.append((name, None))
        elif (
            type(x) in _PLAIN
            and x.layout is torch.strided
            and x.dtype in _READABLE
            and (x is like or (x.device == device and x.shape == shape))
            and not ((tracks and x.requires_grad) or x.is_neg())
            and _has_memory(x)
        ):
            types.append((name, x.dtype))
            strides.append(x.stride())
        else:
            return None
    plan = plan_for(shape, dim, tuple(strides))
    if plan is None:
        packed = {k: x.contiguous() if isinstance(x, Tensor) else x for k, x in inputs.items()}
        return estimate(loop, packed, dim, dtype)
    if not fused.usable(_check_of(Variant(loop, plan.columns, dtype, tuple(types))), device):
        return None
    return run(loop, inputs, plan, shape, dtype, device)


def _has_memory(x: Tensor) -> bool:
    try:
        return x.data_ptr() != 0
    except RuntimeError:  # the gradients of a vectorised Jacobian have no address
        return False


@lru_cache(256)
def plan_for(
    shape: tuple[int, ...],
    dim: int | None,
    strides: tuple[Strides, ...],
    columns: int | None = None,
) -> Tiling | None:
    """The plan for tensors with these `strides`, or None if they need more than three axes."""
    strides += (torch.empty(shape, device="meta").stride(),)
    axes: list[tuple[int, Strides]] = []  # each with its size, and its stride in every tensor
    for d, size in enumerate(shape):
        if d != dim and size > 1:
            along = tuple(each[d] for each in strides)
            if axes and axes[-1][1] == tuple(stride * size for stride in along):
                size *= axes.pop()[0]
            axes.append((size, along))
    time = [] if dim is None else [(shape[dim], tuple(each[dim] for each in strides))]
    if len(time + axes) > 3:
        return None
    axes = time + [(1, (0,) * len(strides))] * (3 - len(time + axes)) + axes
    (steps, rows, width), apart = zip(*axes, strict=True)

    if columns is None:
        is_time_innermost = dim is not None and apart[0][-1] == 1
        columns = TILE if dim is None else _columns(steps, rows * width, is_time_innermost)
    tiles, depth = -(-rows * width // columns), TILE // columns
    span = depth * max(-(-steps // depth // max(_ENOUGH_PROGRAMS // tiles, 1)), _SHORTEST_SPAN)
    grid = (tiles, -(-steps // span), 1)
    return Tiling(list(zip(*apart, strict=True)), (steps, rows, width, span), columns, grid)


def _columns(steps: int, sequences: int, is_time_innermost: bool) -> int:
    """How many sequences a tile takes. More give wider reads, and fewer give more programs."""
    if steps <= 32 or (sequences >= 2048 and not is_time_innermost):
        return 32
    return 8 if steps <= 128 or (sequences >= 4 and not is_time_innermost) else 1


def run(
    loop: str,
    inputs: Inputs,
    plan: Tiling,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """Launch the kernel, whether or not it has been checked."""
    from rlstore.kernels.fused import launch, scan

    arguments: dict[str, tuple[Tensor | float, ...]] = dict.fromkeys(NAMES, (0.0,))
    strides = iter(plan.strides)
    for name, x in inputs.items():
        arguments[name] = (x, *next(strides)) if isinstance(x, Tensor) else (x,)
    count = 2 if loop in ("gae", "vtrace") else 1
    results = [torch.empty(shape, dtype=dtype, device=device) for _ in range(count)]
    outputs: list[launch.Argument] = [(results[i], *plan.strides[-1]) for i in (0, -1)]
    constants = loop, TILE // plan.columns, plan.columns
    everything: tuple[launch.Argument, ...] = (
        *arguments.values(),
        *outputs,
        plan.sizes,
        *constants,
    )
    launch.launch(scan.estimate, plan.grid, device, *everything, warps=8)
    return results


@cache
def _check_of(variant: Variant) -> fused.Check:
    def check(device: torch.device) -> bool:
        from rlstore.kernels.scan_check import agrees

        # A failure rules out all variants, or each would have a warning of its own.
        try:
            if agrees(variant, device):
                return True
        except Exception:
            _failed.add(device)
            raise
        _failed.add(device)
        return False

    return check

"""Checks of the estimators' arguments. None of them waits for an accelerator."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from rlstore.arguments import flag
from rlstore.errors import ArgumentError, DtypeError, ShapeError, UnsupportedError
from rlstore.kernels.scan_launch import is_transformed, is_watched
from rlstore.kernels.scan_torch import Rate


def holds(condition: Tensor, message: str) -> bool:
    """Whether all of `condition` is true, where the answer is at hand.

    On an accelerator or in a compiled graph it isn't: there this queues an assertion with
    `message`, as torch does for an index out of range, and returns True.
    """
    if condition.is_cpu and not is_watched():
        return bool(condition.all())
    if not torch.compiler.is_compiling() and is_transformed():
        condition = torch.func.debug_unwrap(condition)  # `vmap` has no rule for the assertion
    torch._assert_async(condition.all(), message)
    return True


def listing(inputs: Mapping[str, Any], describe: Callable[[Any], object]) -> str:
    """Each input's name with its description, for an error that must give them all."""
    return ", ".join(f"{name} {describe(value)}" for name, value in inputs.items())


def check_alike(inputs: Mapping[str, Tensor]) -> None:
    """Refuse all but dense tensors of one shape on one device."""
    reward = inputs["reward"]
    shape, device = reward.shape, reward.device
    for name, tensor in inputs.items():
        if tensor.shape != shape:
            shared = tensor.dtype is torch.bool and tensor.shape == (*shape[:-1], 1)
            raise ShapeError(
                f"The inputs must have one shape, but have: "
                f"{listing(inputs, lambda x: tuple(x.shape))}. Nothing is broadcast: "
                "match them with squeeze, unsqueeze or expand."
                + " For a vector of rewards, pass each flag as flag.expand_as(reward)."
                * shared
            )
        if tensor.device != device:
            raise DtypeError(
                f"The inputs must be on one device, but are on: "
                f"{listing(inputs, lambda x: x.device)}. Move them with .to(device)."
            )
        if tensor.layout is not torch.strided:
            raise DtypeError(f"{name} must be dense, but is {tensor.layout}. Call .to_dense().")


def result_dtype(numbers: Mapping[str, Tensor]) -> torch.dtype:
    """The float type that the inputs promote to."""
    result = None
    for tensor in numbers.values():
        dtype = tensor.dtype
        if dtype.is_complex:
            dtypes = listing(numbers, lambda x: x.dtype)
            raise DtypeError(f"Rewards and values must be real numbers, but are: {dtypes}.")
        if dtype.is_floating_point and dtype is not result:  # integers never decide it
            widest = torch.float64 if torch.float64 in (dtype, result) else torch.float32
            result = dtype if result is None else widest
    return torch.get_default_dtype() if result is None else result


def narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    """`result` in `dtype`, unless that would turn a finite number into an infinite one."""
    narrow = result.to(dtype)
    if dtype is torch.float16:  # bfloat16 has the range of float32
        rule = "The estimates overflow float16, which ends at 65504. Call .float() on the reward"
        if not holds(narrow.isinf() == result.isinf(), rule):
            raise DtypeError(f"{rule}.")
    return narrow


def as_flags(name: str, flags: Tensor) -> Tensor:
    """`flags` as booleans, if they are booleans or zeros and ones."""
    if flags.dtype is torch.bool:
        return flags
    booleans = flags != 0
    valid = booleans.to(flags.dtype) == flags
    rule = f"{name} must hold booleans, or only 0 and 1"
    if not holds(valid, rule):
        raise ArgumentError(f"{rule}, but {_offender(flags, valid)}. Is an argument out of order?")
    return booleans


def as_number(name: str, value: object, high: float = 1.0) -> float:
    """`value` as a float, if it is a number in [0, high]."""
    if type(value) is float or (isinstance(value, Real) and not isinstance(value, bool)):
        number = float(value)
        if 0.0 <= number <= high:
            return number
    raise ArgumentError(f"{_range_rule(name, high)}, but is {value!r:.80}.")


def as_rate(name: str, rate: object, like: Tensor, high: float = 1.0) -> Rate:
    """A number in [0, high], or a tensor of such numbers with the shape and type of `like`."""
    if isinstance(rate, Tensor):
        rate = _fitted(name, rate, like)
    if not isinstance(rate, Tensor):
        number = as_number(name, rate, high)
        # A product keeps a float that changes between calls an input of the compiled graph. Most
        # other operations bake it in, and torch's graph cache then serves the old value unguarded.
        return like.new_ones(()) * number if torch.compiler.is_compiling() else number
    check_range(name, rate, high)
    if rate.dtype is not like.dtype or rate.device != like.device:
        rate = rate.to(like.device, like.dtype, non_blocking=not like.is_cpu)
    return rate if rate.shape == like.shape else rate.expand(like.shape)


def shaped_rate(name: str, rate: object, like: Tensor, high: float = 1.0) -> Rate:
    """A number in [0, high], or a tensor with the shape of `like` whose values are unchecked."""
    if isinstance(rate, Tensor):
        rate = _fitted(name, rate, like)
    return rate.expand(like.shape) if isinstance(rate, Tensor) else as_number(name, rate, high)


def _fitted(name: str, rate: Tensor, like: Tensor) -> Rate:
    """`rate` as a number where that is at hand, or else as what expands to the shape of `like`."""
    if rate.dtype is torch.bool or rate.is_complex() or rate.layout is not torch.strided:
        raise DtypeError(
            f"{name} must be a dense tensor of real numbers, but is {rate.dtype}, {rate.layout}."
        )
    if rate.numel() == 1:
        if rate.is_cpu and not (rate.requires_grad or is_watched()):
            return rate.item()
        return rate.reshape(())
    if not _expands_to(rate.shape, like.shape):
        raise ShapeError(
            f"{name} has shape {tuple(rate.shape)}, but the other inputs have "
            f"{tuple(like.shape)}. Give one number, or a tensor with as many dimensions as "
            "they have, each of their size or of size 1."
        )
    return rate


def check_range(name: str, rate: Tensor, high: float = 1.0) -> None:
    """Refuse a tensor with anything outside [0, high], NaN included."""
    if rate.is_cpu and rate.numel() and not is_watched():
        least, most = torch.aminmax(rate)
        if least.item() >= 0 and most.item() <= high:
            return
    valid, rule = (rate >= 0) & (rate <= high), _range_rule(name, high)
    if not holds(valid, rule):
        raise ArgumentError(f"{rule}, but {_offender(rate, valid)}.")


def check_rolling(rolling_gamma: object, *rates: object) -> None:
    """Refuse TorchRL's other reading of per-step rates, which takes O(T²) and is no recurrence."""
    if rolling_gamma is None or flag("rolling_gamma", rolling_gamma):
        return
    if any(isinstance(rate, Tensor) and rate.numel() != 1 for rate in rates):
        raise UnsupportedError(
            "rolling_gamma=False isn't supported: each element of a gamma or lmbda tensor applies "
            "to its own step. Leave it out; the result is the same if they are constant within "
            "each episode."
        )


def as_dim(time_dim: object, rank: int, of: str) -> int:
    """`time_dim` as an index from the left into `rank` dimensions."""
    if type(time_dim) is int or (isinstance(time_dim, Integral) and not isinstance(time_dim, bool)):
        dim = int(time_dim)
        if -rank <= dim < rank:
            return dim % rank
    raise ArgumentError(
        f"time_dim must be a dimension of {of}, from {-rank} to {rank - 1}, but is {time_dim!r}."
    )


def find_time(time_dim: object, shape: torch.Size) -> int:
    """The dimension to scan. Only `[T]` and `[T, features]` go without saying."""
    if not shape:
        raise ShapeError("The inputs have shape (), with no time dimension. Call .unsqueeze(0).")
    if time_dim is not None:
        return as_dim(time_dim, len(shape), "the inputs")
    if len(shape) > 2:
        raise ArgumentError(
            f"The inputs have shape {tuple(shape)}, so time_dim must say which dimension is "
            "time: time_dim=0 for [T, B, 1], as in a Workspace, or time_dim=-2 for [B, T, 1]."
        )
    return 0


def _expands_to(shape: torch.Size, full: torch.Size) -> bool:
    return shape == full or (
        len(shape) == len(full) and all(a in (1, b) for a, b in zip(shape, full, strict=True))
    )


def _range_rule(name: str, high: float) -> str:
    span = "of at least 0" if high == math.inf else f"from 0 to {high:g}"
    return f"{name} must be a number {span}, or a tensor of such numbers"


def _offender(values: Tensor, valid: Tensor) -> str:
    return f"holds {values[~valid][0].item()!r}"

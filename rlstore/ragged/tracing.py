"""What lets code run both eagerly and inside a graph that `torch.compile` traces."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling as tracing

__all__ = ["constant", "differ", "fails", "tracing"]

F = TypeVar("F", bound=Callable[..., object])


def constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def fails(condition: Tensor, message: str) -> bool:
    """Whether a one-element `condition` is False.

    A trace can't know, so it goes on, and the compiled graph raises `message` when it runs.
    """
    if tracing():
        torch._assert_async(condition, message)
        return False
    return not condition


def differ(a: Tensor, b: Tensor, message: str) -> bool:
    """Whether two tensors of sizes, of one shape, differ. In a trace, as for `fails`."""
    if a is b:
        return False
    return fails((a == b).all(), message) if tracing() else not torch.equal(a, b)

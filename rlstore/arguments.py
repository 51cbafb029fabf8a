"""Checks of plain arguments, so that all refuse nonsense in the same words, and a way to warn."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Collection
from functools import wraps
from numbers import Integral, Real
from types import FrameType
from typing import ParamSpec, TypeVar

from rlstore.errors import ArgumentError

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = os.path.dirname(__file__) + os.sep


def whole(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number in [low, high], such as 3 or 1e6."""
    is_whole = isinstance(value, (int, Integral)) or (isinstance(value, Real) and value % 1 == 0)
    if is_whole and not isinstance(value, bool):
        number = int(value)  # type: ignore[call-overload]
        if number >= low and (high is None or number <= high):
            return number
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise ArgumentError(f"{name} must be an integer {span}, but is {value!r}.")


def real(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number in [low, high]."""
    if isinstance(value, (float, Real)) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high:
            return number
    span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    raise ArgumentError(f"{name} must be a finite number {span}, but is {value!r}.")


def flag(name: str, value: object) -> bool:
    """Return `value`, if it is True or False."""
    if isinstance(value, bool):
        return value
    raise ArgumentError(f"{name} must be True or False, but is {value!r}.")


def a_callable(name: str, value: T) -> T:
    """Return `value`, if it can be called."""
    if not callable(value):
        raise ArgumentError(f"{name} must be callable, but is {value!r}.")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, if it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {list(choices)}, but is {value!r:.80}.")
    return value


def warn(message: str) -> None:
    """Warn at the user's line, however deep within the package this is called."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def only_in_torchrl(names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Have a function refuse these keywords with an error that says where they are taken."""
    refused = frozenset(names.split())

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            if not refused.isdisjoint(kwargs):
                given = [f"{name}=" for name in kwargs if name in refused]
                raise ArgumentError(
                    f"{function.__qualname__.removesuffix('.__init__')} doesn't take TorchRL's "
                    f"{', '.join(given)}. Import the class from rlstore.torchrl, where it has "
                    "TorchRL's arguments and meanings."
                )
            return function(*args, **kwargs)

        return checked

    return decorate

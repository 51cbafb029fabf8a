"""Sends each torch function, method and operator that meets a `Ragged` to the code for its kind."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rlstore.ragged import operations
from rlstore.ragged.operations import is_ours, refuse
from rlstore.ragged.rowwise import Function, Keywords, elementwise, layer

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"} | {
    "pow": "**", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "matmul": "@"
}  # fmt: skip


def call(name: str, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
    """`func(*args, **kwargs)`, where some argument is a Ragged or a list that holds one."""
    if kwargs:
        kwargs = dict(kwargs)
        key = "tensors" if "tensors" in kwargs else "input"
        if not args and key in kwargs and name not in operations.ELEMENTWISE:
            args = (kwargs.pop(key),)
        if kwargs.pop("out", None) is not None:
            refuse(f"{name}(out=...)")
    if name in operations.ELEMENTWISE:
        return elementwise(name, func, args, kwargs)
    if not args:
        refuse(name)
    first, *rest = args
    if name in operations.JOINS:
        member = [part for part in first if is_ours(part)][0]  # noqa: RUF015 (traceable)
        return member._joined(func, first, *rest, **kwargs)
    if name.startswith("_foreach_"):
        return _for_each(name.removeprefix("_foreach_"), args, kwargs)
    if name in ("to", "type_as") and not is_ours(first):
        return func(*[arg._pool.values if is_ours(arg) else arg for arg in args], **kwargs)
    if not is_ours(first):
        refuse(name)
    if name in operations.LAYERS:
        return layer(name, func, args, kwargs)
    if name in operations.OF_BATCH:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if name in operations.OF_VALUES:
        return func(first._pool.values, *rest, **kwargs)
    if name in operations.CONVERSIONS:
        return first._converted(func, *rest, **kwargs)
    if name in ("all", "any") and not (rest or kwargs) and first._pool.indices is None:
        return func(first._packed().values)
    if name in ("clone", "detach", "numel", "data"):
        return first.detach() if name == "data" else getattr(first, name)()
    if name in operations.LIKE_ANOTHER:
        rest = [arg._located()[1] if is_ours(arg) else arg for arg in rest]
    elif name not in operations.REARRANGEMENTS:
        refuse(name)
    if name == "view":
        if any(isinstance(arg, torch.dtype) for arg in (*rest, *kwargs.values())):
            refuse("view(dtype)")
        func, rest, kwargs = Tensor.reshape, [*rest, *kwargs.values()], {}
    return first._rearranged(func, *rest, **kwargs)


def _for_each(name: str, args: Sequence[object], kwargs: Keywords) -> list[Tensor]:
    """A TensorDict computes on all its entries with one `torch._foreach_` call."""
    if name not in operations.ELEMENTWISE:
        refuse(name)
    count = max(len(arg) for arg in args if isinstance(arg, (list, tuple)))
    columns = [arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]
    return [getattr(torch, name)(*each, **kwargs) for each in zip(*columns, strict=True)]


def add_methods(cls: type) -> None:
    """Give `cls` a Python method for each operation that it takes, and refuse other operators.

    Such a method is quicker than torch's way to `__torch_function__`, and `torch.compile` can
    follow it.
    """
    names = operations.ELEMENTWISE | operations.LAYERS | operations.CONVERSIONS
    names |= operations.REARRANGEMENTS | operations.LIKE_ANOTHER | operations.OF_VALUES
    for name in sorted(names | {"all", "any"}):
        if callable(getattr(Tensor, name, None)) and name not in vars(cls):
            setattr(cls, name, _method(name, _operator(name) or getattr(Tensor, name)))
    # Torch turns a TypeError in an operator into NotImplemented, which would hide the advice.
    refused = {f"__i{name}__": f"x {symbol}= y" for name, symbol in _SYMBOLS.items()}
    refused |= {"__setitem__": "x[index] = y", "__contains__": "in", "__bool__": "bool(x)"}
    for name, shown in (refused | {"__rmatmul__": "y @ x"}).items():
        setattr(cls, name, _refusal(shown))


def _operator(name: str) -> Function | None:
    """The function of Python's operator `name`, which also takes a number on its left."""
    if name.startswith("__r") and name[3:-2] in operations.ARITHMETIC:
        forward = getattr(operator, f"__{name[3:]}")
        return lambda a, b: forward(b, a)
    return getattr(operator, name, None) if name.startswith("__") else None


def _method(name: str, func: Function) -> Function:
    def method(*args: object, **kwargs: object) -> object:
        return call(name, func, args, kwargs)

    method.__name__, method.__doc__ = name, getattr(Tensor, name).__doc__
    return method


def _refusal(name: str) -> Callable[..., NoReturn]:
    return lambda *args: refuse(name)

"""Finds what a network can use when it runs, beyond its submodules: through closures, say."""

import dis
import gc
import inspect
import logging
import site
import sysconfig
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType

from torch import Tensor, nn
from torch.optim import Optimizer

# Through these everything could be reached, and a forward pass takes no weights from them.
_DEAD_ENDS = (type, ModuleType, FrameType, Optimizer, logging.Logger)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


def reach(*roots: object) -> list[object]:
    """`roots`, and all that they hold or that their code names, to any depth."""
    found: dict[object, object] = {}
    waiting = list(roots)
    while waiting:
        thing = waiting.pop()
        # Each look-up of a method makes a new object.
        key = (id(thing.__func__), id(thing.__self__)) if type(thing) is MethodType else id(thing)
        if key not in found:
            found[key] = thing
            waiting += _held_by(thing)
    return list(found.values())


def _held_by(thing: object) -> list[object]:
    kind = type(thing)
    if issubclass(kind, (Tensor, *_DEAD_ENDS)):
        return []
    if type(thing) is FunctionType:
        return [*_named_by(thing, {}), *vars(thing).values()]
    if type(thing) is MethodType and _is_users(thing.__func__):
        function = thing.__func__
        assert isinstance(function, FunctionType)
        code = function.__code__
        if code.co_argcount and "super" not in code.co_names:
            return _named_by(function, {code.co_varnames[0]: thing.__self__})
    if type(thing) is weakref.ref:
        return [thing()]
    entry = "forward" if issubclass(kind, nn.Module) else "__call__"
    methods = [vars(base).get(entry) for base in kind.__mro__]
    calls = [MethodType(method, thing) for method in methods if method and _is_users(method)]
    if isinstance(thing, nn.Module):  # a scripted module keeps its tensors outside Python
        calls += [*thing.parameters(False), *thing.children()]  # type: ignore[list-item]
    return [*gc.get_referents(thing), *calls]


def _is_users(function: object) -> bool:
    """Whether this is a function from outside the installed libraries."""
    return type(function) is FunctionType and not function.__code__.co_filename.startswith(
        _LIBRARIES
    )


def _named_by(function: FunctionType, bound: dict[str, object]) -> list[object]:
    """The values that the code reads. `self.scale` counts as that number, not as all of `self`."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    variables = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables |= (function.__kwdefaults__ or {}) | bound
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            variables[name] = cell.cell_contents
    # A library's globals are its registries and caches, which may hold anybody's networks.
    shared = function.__globals__ if _is_users(function) else {}
    if not (variables or shared):
        return []
    named = []
    for is_global, (name, *attributes) in _paths(code):
        scope = shared if is_global else variables
        if name in scope:
            named.append(_follow(scope[name], attributes))
    return named


def _paths(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each `name.attribute.attribute` that `code` reads, and whether the name is a global."""
    path: list[str] = []
    is_global = False
    for step in dis.get_instructions(code):
        if path and step.opname in _ATTRIBUTE:
            path.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if path:
                yield is_global, path
            path, is_global = [], step.opname == "LOAD_GLOBAL"
            if any(kind in step.opname for kind in _VARIABLE):
                # From Python 3.13 on, one instruction may handle two variables.
                *others, name = step.argval if type(step.argval) is tuple else (step.argval,)
                yield from ((False, [other]) for other in others)
                path = [name]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)


def _follow(thing: object, attributes: list[str]) -> object:
    """The end of a path of attributes, or as far as it can be followed without running code."""
    for name in attributes:
        if issubclass(type(thing), Tensor):
            break
        if isinstance(thing, nn.Module):
            tables = thing._parameters, thing._buffers, thing._modules
            if holders := [table for table in tables if name in table]:
                thing = holders[0][name]
                continue
        value = inspect.getattr_static(thing, name, thing)
        if isinstance(value, staticmethod):
            value = value.__func__
        elif value is inspect.getattr_static(type(thing), name, None) is not None:
            function = value.fget if isinstance(value, property) else value
            if type(function) is FunctionType:
                return MethodType(function, thing)
            if hasattr(type(value), "__get__"):
                break
        if value is thing:
            break
        thing = value
    return thing

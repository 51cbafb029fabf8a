"""Copies of networks that use no weight of the original: for targets, and for further critics."""

import copy
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import product
from types import CellType, FunctionType, MethodType

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from rlstore.errors import ArgumentError
from rlstore.losses.references import reach

Memo = dict[int, object]
"""`copy.deepcopy`'s table, from the id of an object to what stands for it in the copy."""

_WRAPPERS = (FunctionType, MethodType, partial, list, tuple, dict)
_FIX = (
    "Write an nn.Module that has each layer as an attribute, and that reaches it through self: "
    "self.net = net in __init__, and self.net(x) in forward. A hook should use the module that "
    "it is given."
)


def true_copy(name: str, network: nn.Module, shared: Iterable[object] = ()) -> nn.Module:
    """A copy of `network` that has its own weights, but for the layers and tensors in `shared`.

    `copy.deepcopy` alone isn't one. It keeps functions, which go on using the original's layers,
    and it copies layers that aren't submodules, which nothing then trains or updates. The first
    are rebound to the copy. Whatever still uses weights that aren't its submodules' is refused.
    """
    check_built(name, network)
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):  # it holds replaced weights until its next call
            layer._update_flat_weights()
    parts = reach(network)
    _check_registered(name, network, parts, set())

    kept: Memo = {id(part): part for part in shared}
    own = {id(part) for part in (*network.modules(), *_tensors(network))} - kept.keys()
    try:
        aliases = _copy_aliases(parts, own, kept)
        result = _copy(network, parts, own | aliases, kept)
    except Exception as error:
        raise ArgumentError(
            f"{name} can't be copied: {error!s:.300} Keep locks, files and views of parameters "
            "out of its attributes, or give the module that holds one a __deepcopy__."
        ) from error
    _check_registered(name, result, reach(result), own)
    return result


def check_built(name: str, network: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, _tensors(network))):
        raise ArgumentError(f"{name} has lazy layers, so it can't be copied. Call it once first.")


def _tensors(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _check_registered(
    name: str, network: nn.Module, parts: list[object], foreign: set[int]
) -> None:
    """Refuse `parts` that learn, unless they belong to `network` and their ids aren't `foreign`."""
    registered = {id(part) for part in (*network.modules(), *network.parameters())}
    for part in parts:
        if isinstance(part, Tensor) and isinstance(part._base, nn.Parameter):
            part = part._base  # a view, such as `weight.T`, reads and trains the weight itself
        if isinstance(part, _BatchNorm) and part.training and id(part) not in registered:
            found = f"a {type(part).__name__}"
        elif isinstance(part, Tensor) and part.requires_grad and part.is_leaf:
            if id(part) in registered and id(part) not in foreign:
                continue
            found = f"trainable weights of shape {tuple(part.shape)}"
        else:
            continue
        raise ArgumentError(
            f"{name} can't be copied: it reaches {found} other than through its submodules, as "
            f"by a lambda, a partial, a global or a plain list. {_FIX}"
        )


def _copy_aliases(parts: list[object], own: set[int], memo: Memo) -> set[int]:
    """Give each tensor in a weight's memory, such as `weight.data`, a twin in the copy's.

    The twins go into `memo`, and the ids of the originals are returned.
    """
    plain = [t for t in parts if isinstance(t, Tensor) and type(t) in (Tensor, nn.Parameter)]
    dense = [t for t in plain if t.layout is torch.strided and not (t.is_meta or t.is_nested)]
    weights = [t for t in dense if type(t) is nn.Parameter and id(t) in own and t.is_contiguous()]
    others = [t for t in dense if type(t) is Tensor and id(t) not in own and not t.requires_grad]
    found = set()
    for alias, weight in product(others, weights):
        start = (alias.data_ptr() - weight.data_ptr()) // weight.itemsize
        if 0 <= start < weight.numel() and alias.dtype == weight.dtype:
            twin = copy.deepcopy(weight, memo).detach()
            memo[id(alias)] = twin.as_strided(alias.shape, alias.stride(), start)
            found.add(id(alias))
    return found


def _copy(network: nn.Module, parts: list[object], own: set[int], memo: Memo) -> nn.Module:
    def leads_home(thing: object) -> bool:
        return any(id(part) in own for part in reach(thing))

    def rebound(value: object) -> object:
        if id(value) in own or (isinstance(value, _WRAPPERS) and leads_home(value)):
            return copy.deepcopy(value, memo)
        return value

    functions = []
    for part in parts:
        if isinstance(part, nn.Module):
            if id(part) not in own and not leads_home(part):
                memo[id(part)] = part  # no update would reach a copy of this frozen layer
            elif compiled := vars(part).get("_compiled_call_impl"):
                memo[id(compiled)] = None  # as torch has it: `Module.compile` isn't inherited
        elif isinstance(part, Tensor) and not part.is_leaf:
            if not isinstance(part._base, nn.Parameter):  # a result that a forward pass left
                memo[id(part)] = part.detach().clone()
        elif type(part) is weakref.ref and isinstance(part(), Tensor) and id(part()) in own:
            memo[id(part)] = weakref.ref(copy.deepcopy(part(), memo))
        elif type(part) is FunctionType and id(part) not in memo and leads_home(part):
            # Its variables are filled in later, since they may lead back to the function.
            cells = tuple(CellType() for _ in part.__closure__ or ())
            twin = FunctionType(part.__code__, part.__globals__, part.__name__, None, cells)
            memo[id(part)] = twin
            functions.append((part, twin))

    with torch.no_grad():  # or a scripted module's copied weights would be results of the old
        result = copy.deepcopy(network, memo)
    for function, twin in functions:
        for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                new.cell_contents = rebound(old.cell_contents)
        twin.__defaults__ = tuple(map(rebound, function.__defaults__ or ()))
        twin.__kwdefaults__ = {k: rebound(v) for k, v in (function.__kwdefaults__ or {}).items()}
        vars(twin).update({key: rebound(value) for key, value in vars(function).items()})

    for original, module in zip(network.modules(), result.modules(), strict=True):
        if module is original:
            continue
        if isinstance(module, TensorDictModule) and "module" in vars(module):
            # It copies a callable by pickling it, which would part it from the other layers.
            vars(module)["module"] = copy.deepcopy(vars(original)["module"], memo)
        if "parametrizations" in module._modules and parametrize.is_parametrized(module):
            _part_from_cache(module)
        for before, after in zip(original.parameters(False), module.parameters(False), strict=True):
            after.requires_grad_(before.requires_grad)
    return result


def _part_from_cache(module: nn.Module) -> None:
    """Give a parametrized copy a class of its own.

    Under `parametrize.cached()`, the class that it shares would serve it the original's weights.
    """
    kind = type(module)
    members = dict(vars(kind))
    for name in module.get_submodule("parametrizations")._modules:
        members[name] = members[name].getter(lambda self, name=name: self.parametrizations[name]())
    module.__class__ = type(kind.__name__, kind.__bases__, members)

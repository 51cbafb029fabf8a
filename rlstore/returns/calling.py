"""Calling a user's network on a batch of any shape, for `GAE` and the losses.

A recurrent network needs the batch's time dimension, and a convolution takes only one batch
dimension. Nothing in a module says which kind it is. So it is given the batch as it is, and if it
can't take that, the flattened batch. The first call is watched for what would go wrong silently.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlstore.errors import ShapeError
from rlstore.ragged.operations import is_dense
from rlstore.ragged.tensor import Ragged
from rlstore.returns import layers
from rlstore.schema.tensordicts import time_dim_of

Result = TypeVar("Result")
Network = Callable[[TensorDictBase], object]

_MISFITS = (RuntimeError, ValueError, IndexError, AssertionError)
_BY_CHANNEL = {"batch_norm", "group_norm", "instance_norm", "prelu"}
_ALONG_A_DIM = {
    *("softmax", "log_softmax", "logsumexp", "normalize", "norm"),
    *("mean", "sum", "std", "var", "median", "max", "amax", "min", "amin"),
}
_RECURRENT = {"gru", "lstm", "rnn_tanh", "rnn_relu"}

# For each network, the batch shape that it last got, and whether that had to be flattened.
_LAST: WeakKeyDictionary[nn.Module, tuple[torch.Size, bool]] = WeakKeyDictionary()


def forward(network: Network, data: TensorDictBase, owner: nn.Module | None = None) -> object:
    """`network(data)`, in the batch's shape. `owner` is a module that holds a plain function.

    Each part of a `TensorDictSequential` gets the shape that it takes, so a convolution can come
    before a recurrent layer.
    """
    shape = data.batch_size
    if len(shape) == 1:
        return network(data)
    if isinstance(network, TensorDictSequential) and _only_runs_its_parts(network):
        for part in parts_of(network):
            data = forward(part, data)
        return data

    def call(steps: TensorDictBase) -> object:
        result = _call(network, steps)
        if is_dense(result) and result.shape[: steps.batch_dims] != steps.batch_size:
            raise ShapeError(
                f"The network returned the shape {tuple(result.shape)} for a batch of "
                f"{tuple(steps.batch_size)}, but must return a value for each step."
            )
        return result

    module = network if isinstance(network, nn.Module) else owner
    assert module is not None
    result, is_flat = over_steps(module, call, data)
    if is_flat and isinstance(result, TensorDictBase):
        return data.update(unflattened(result, shape))
    return unflattened(result, shape) if is_flat and isinstance(result, Tensor) else result


def _call(network: Network, data: TensorDictBase) -> object:
    """`network(data)`. A trace can't follow a TensorDictModule's own handling of an error."""
    if not (torch.compiler.is_compiling() and layers.is_plain(network)):
        return network(data)
    module: TensorDictModule = network
    result = layers.inner(module)(*[data[key] for key in module.in_keys])
    for key, value in layers.written(module, result).items():
        data.set(key, value)
    return data


def parts_of(sequence: TensorDictSequential) -> list[nn.Module]:
    return list(sequence.module._modules.values())


def _only_runs_its_parts(sequence: TensorDictSequential) -> bool:
    is_standard = type(sequence).forward is TensorDictSequential.forward
    return is_standard and layers.is_ordinary(sequence) and not sequence.partial_tolerant


def unflattened(value: TensorDictBase | Tensor, shape: torch.Size) -> TensorDictBase | Tensor:
    """A tensor or TensorDict whose first dimension counts the steps, in the batch's `shape`."""
    if not isinstance(value, Tensor) and type(value) is TensorDict:
        entries = {key: unflattened(entry, shape) for key, entry in value.items()}
        return TensorDict(entries, (*shape, *value.shape[1:]))
    if isinstance(value, Tensor) and value.is_nested:
        value = Ragged.from_nested(value)
    return value.reshape((*shape, *value.shape[1:]))


def over_steps(
    network: nn.Module, call: Callable[[TensorDictBase], Result], data: TensorDictBase
) -> tuple[Result, bool]:
    """Run `network` through `call`, on `data` or, if it can't take that, on its flattened steps.

    Return the result, and whether the steps were flattened.
    """
    shape = data.batch_size
    if len(shape) == 1:
        return call(data), False
    if torch.compiler.is_compiling():
        return _while_compiling(network, call, data)
    last_shape, is_flat = _LAST.get(network, (None, False))
    if last_shape == shape:
        return call(data.reshape(-1) if is_flat else data), is_flat
    result, is_flat = _try_both(network, call, data)
    _LAST[network] = shape, is_flat
    return result, is_flat


def _while_compiling(
    network: nn.Module, call: Callable[[TensorDictBase], Result], data: TensorDictBase
) -> tuple[Result, bool]:
    """A trace can't be watched, so a network with a layer for sequences is never flattened."""
    if any(isinstance(m, (nn.RNNBase, nn.MultiheadAttention)) for m in network.modules()):
        return call(data), False
    try:
        return call(data.copy()), False
    except _MISFITS:
        return call(data.reshape(-1)), True


def _try_both(
    network: nn.Module, call: Callable[[TensorDictBase], Result], data: TensorDictBase
) -> tuple[Result, bool]:
    shape = data.batch_size
    saved = [(x, x.clone()) for x in network.buffers() if not nn.parameter.is_lazy(x)]

    def forget_statistics() -> None:
        for buffer, before in saved:
            buffer.data.copy_(before)

    misfit = None
    try:
        with _Watch(shape, strict=True) as watch:
            result = call(data.copy())
        watch.warn(time_dim_of(data))
        return result, False
    except _MISFITS as error:
        misfit = error

    forget_statistics()
    try:
        with _Watch(torch.Size([shape.numel()])) as watch:
            result = call(data.reshape(-1))
        watch.check_steps_are_apart(shape)
        return result, True
    except _MISFITS as error:
        forget_statistics()
        if isinstance(misfit, _ByChannelError):  # it was a coincidence of sizes, then
            return call(data), False
        if isinstance(error, _JoinedError):
            raise error from misfit
        misfit.add_note(f"On the flattened batch, the network raised: {error!s:.300}")
    raise misfit


class _ByChannelError(ShapeError):
    """A layer was about to take a batch dimension for its channels, since the sizes are equal."""


class _JoinedError(ShapeError):
    """A network took the flattened steps for one sequence."""


class _Watch(TorchFunctionMode):
    """Notes what a network does along the dimensions of a batch of this `shape`.

    If `strict`, it stops a layer that would take the second of them for its channels.
    """

    def __init__(self, shape: torch.Size, strict: bool = False) -> None:
        super().__init__()
        self.shape, self.strict = shape, strict
        self.across: str | None = None  # a function that was applied along batch dimension 1
        self.sequences: list[tuple[str, int, int]] = []  # a function, how many, and how long

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if not torch.compiler.is_compiling() and args and is_dense(args[0]):
            self._note(getattr(func, "__name__", ""), args[0].shape, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _note(
        self, name: str, size: torch.Size, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        rank = len(self.shape)
        if len(size) > rank > 1 and size[:rank] == self.shape:
            if name in _BY_CHANNEL and self.strict:
                raise _ByChannelError(name)
            dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
            dims = dim if isinstance(dim, (tuple, list)) else [dim]
            along = {each for each in dims if type(each) is int}
            if name in _ALONG_A_DIM and 1 in along and 0 not in along:
                self.across = name
        if name in _RECURRENT and len(size) == 3:
            is_batch_first = args[-1]
            self.sequences.append((name, *(size[:2] if is_batch_first else size[1::-1])))
        elif name.removesuffix("_cell") in _RECURRENT and size[0] == 1:
            self.sequences.append((name, 1, self.shape.numel()))
        elif name == "multi_head_attention_forward":
            self.sequences.append((name, size[1:-1].numel(), size[0]))
        elif name == "scaled_dot_product_attention":
            self.sequences.append((name, size[:-2].numel(), size[-2]))

    def check_steps_are_apart(self, unflattened: torch.Size) -> None:
        (steps,) = self.shape
        for name, count, length in self.sequences:
            if length == steps and count % steps:
                raise _JoinedError(
                    f"The network can't take a batch of {tuple(unflattened)}, and once that is "
                    f"flattened, its {name} joins all {steps} steps into one sequence. Give the "
                    "layers before it x.flatten(0, 1), and unflatten their output. Or make them a "
                    "module of their own in a TensorDictSequential."
                )

    def warn(self, time_dim: int | None) -> None:
        shape = tuple(self.shape)
        if self.across is not None:
            warnings.warn(
                f"A network took a {self.across} along dim=1 of a batch of {shape}, which mixes "
                "steps. If it means each step's features, write dim=-1. If it means that batch "
                "dimension, count it from the end too.",
                stacklevel=2,
            )
        if time_dim is not None and len(shape) == 2 and shape[0] != shape[1]:
            time, other = shape[time_dim], shape[1 - time_dim]
            for name in _RECURRENT & {n for n, *sizes in self.sequences if sizes == [time, other]}:
                warnings.warn(
                    f"A network ran its {name} along dimension {1 - time_dim} of a batch of "
                    f"{shape}, but time is dimension {time_dim}. Change its batch_first, or pass "
                    "data.transpose(0, 1).",
                    stacklevel=2,
                )

"""Elementwise operations and layers, computed for all rows at once on their flat values.

Row i of a result is what the operation gives for row i alone. Operands are lined up from the last
dimension of a row, as torch broadcasts, and by which dimensions vary, never by their sizes.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import DtypeError, ShapeError, UnsupportedError
from rlstore.ragged.layout import Packed, fixed_dims, rank_of, row_text
from rlstore.ragged.operations import INPLACE_AT, describe, is_dense, is_ours, refuse
from rlstore.ragged.packed import pack_nested
from rlstore.ragged.tracing import differ, tracing

if TYPE_CHECKING:
    from rlstore.ragged.tensor import Ragged

Function = Callable[..., Any]
Keywords = dict[str, Any]

_PER_ROW = "To give each row its own value, use rlstore.ragged.broadcast_rows(values, like)."
_UNEQUAL = "The ragged operands must have the same varying sizes."
# These scale a sparse row's stored values as they would its dense form, duplicates included.
_SCALINGS = ("mul", "__mul__", "__rmul__", "div", "__truediv__", "neg", "__neg__")


def elementwise(name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
    """`func` of Raggeds, jagged tensors, dense tensors and numbers, at least one a Ragged."""
    if name in INPLACE_AT:  # a Ragged is read-only, so a layer with inplace=True returns a new one
        args = args[: INPLACE_AT[name]]
        kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
    given = [*args, *kwargs.values()]
    first = [value for value in given if is_ours(value)][0]  # noqa: RUF015 (quicker, and traceable)
    packed = first._packed()
    if name == "where" and len(given) == 1:
        refuse("where(condition)")
    others = [x for x in given if isinstance(x, (Tensor, np.ndarray)) and x is not first]
    if packed.indices is not None:
        _check_scaling(name, first is given[0] and not kwargs, given[1:])
    dims = packed.dims
    if others:
        given, dims = _lined_up(name, given, first, packed)
    else:
        given = [packed.values if is_ours(value) else value for value in given]
    values = func(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
    return first._with_values(packed, values, dims) if isinstance(values, Tensor) else values


def _check_scaling(name: str, leads: bool, rest: Sequence[object]) -> None:
    if not (name in _SCALINGS and leads and all(isinstance(x, (int, float)) for x in rest)):
        raise UnsupportedError(
            f"A Ragged of sparse rows can be multiplied or divided by a number, but doesn't "
            f"support `{name}`. Change its stored values with rlstore.ragged.map_values."
        )


def _lined_up(
    name: str, given: Sequence[object], first: "Ragged", packed: Packed
) -> tuple[list[object], tuple[int, ...]]:
    """The operands as tensors that broadcast against flat values, and the result's varying dims."""
    # Torch 2.11 can't trace `is` on a symbolic number.
    operands = [packed if is_ours(x) and x is first else _opened(x, first, packed) for x in given]
    rank = max([rank_of(x) for x in operands if isinstance(x, Packed)])
    dims = tuple([dim + rank - rank_of(packed) for dim in packed.dims])
    fixed = [1] * (rank - len(dims))
    flat = []
    for operand in operands:
        if isinstance(operand, Packed):
            missing = rank - rank_of(operand)
            operand = (
                operand.values[(slice(None), *[None] * missing)] if missing else operand.values
            )
        elif isinstance(operand, Tensor) and operand.dim():  # no dimension promotes as a number
            operand = _dense(name, operand, packed, dims, rank)
        else:
            flat.append(operand)
            continue
        for at, size in enumerate(operand.shape[1:]):
            if size != 1 and fixed[at] != 1 and fixed[at] != size:
                raise ShapeError(
                    f"The operands of `{name}` have sizes {fixed[at]} and {size} in one fixed "
                    f"dimension of rows {row_text(packed)}. {_PER_ROW}"
                )
            fixed[at] = fixed[at] if size == 1 else size
        flat.append(operand)
    return flat, dims


def _opened(value: object, first: "Ragged", model: Packed) -> object:
    """A ragged operand as checked rows, an array as a tensor, and anything else as it is."""
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value, device=model.values.device)
    if is_ours(value):
        packed, batch = value._packed(), value.shape
    elif isinstance(value, Tensor) and value.is_nested:
        packed = pack_nested(value)
        batch = packed.extents.shape[:1]
    else:
        return value
    if batch != first.shape:
        raise ShapeError(
            f"The ragged operands have batch shapes {tuple(first.shape)} and {tuple(batch)}. "
            "Reshape or expand one, so that their rows pair up."
        )
    if packed.values.device != model.values.device:
        raise DtypeError(
            f"The ragged operands are on {model.values.device} and {packed.values.device}. "
            "Move one with .to(device)."
        )
    if [d - rank_of(packed) for d in packed.dims] != [d - rank_of(model) for d in model.dims]:
        raise ShapeError(
            f"Rows {row_text(model)} and {row_text(packed)} don't vary in the same dimensions, "
            "counted from the last. Add a dimension with rlstore.ragged.map_values(lambda v: "
            "v.unsqueeze(-1), x), or name the varying ones in Ragged.from_list(rows, dims=...)."
        )
    if differ(packed.extents, model.extents, _UNEQUAL):
        row = int((packed.extents != model.extents).any(1).nonzero()[0])
        raise ShapeError(
            f"{_UNEQUAL} In row {row} they are {model.extents[row].tolist()} and "
            f"{packed.extents[row].tolist()}. Cut them alike with rlstore.ragged.slice_rows."
        )
    if tracing():
        torch._check(packed.values.shape[0] == model.values.shape[0])
    return packed


def _dense(name: str, operand: Tensor, model: Packed, dims: tuple[int, ...], rank: int) -> Tensor:
    """A dense operand, which is the same for every row, as `[1, *fixed]`."""
    if not is_dense(operand):
        raise DtypeError(f"An operand of `{name}` is {describe(operand)}. Call .to_dense() on it.")
    shape = [*[1] * (rank - operand.dim()), *operand.shape]
    if operand.dim() > rank or any([shape[dim] != 1 for dim in dims]):  # noqa: C419 (traceable)
        raise ShapeError(
            f"`{name}` got rows {row_text(model)} and a dense tensor {list(operand.shape)}, which "
            "is applied to each row, so it must have no more dimensions than a row, and size 1 "
            f"wherever rows vary. {_PER_ROW}"
        )
    return operand.reshape(1, *[shape[dim] for dim in fixed_dims(dims, rank)])


def layer(name: str, func: Function, args: Sequence[Any], kwargs: Keywords) -> "Ragged":
    """`func` of a Ragged and dense parameters, where it acts on the last dimensions of a row."""
    first, *rest = args
    if not all([is_dense(x) for x in (*rest, *kwargs.values()) if isinstance(x, Tensor)]):  # noqa: C419
        refuse(name)
    packed = first._packed()
    if packed.indices is not None:
        _check_scaling(name, False, ())
    count = _acts_on(name, rest, kwargs)
    if packed.dims[-1] >= rank_of(packed) - count:
        within = f"segment_{name}" if name.endswith("softmax") else "the segment functions"
        raise ShapeError(
            f"`{name}` acts on the last {count} dimension(s) of a row, which must be fixed, but "
            f"the rows are {row_text(packed)}. To work along a varying dimension, use {within}. "
            "To add a fixed one, use rlstore.ragged.map_values(lambda v: v.unsqueeze(-1), x)."
        )
    if name == "linear" and rest and rest[0].shape[-1] != packed.values.shape[-1]:
        raise ShapeError(
            f"The layer takes {rest[0].shape[-1]} features, but the rows are {row_text(packed)}. "
            "A lazy layer takes that number from x.shape, which is the batch's shape: call a new "
            "one on x.values() first."
        )
    return first._with_values(packed, func(packed.values, *rest, **kwargs), packed.dims)


def _acts_on(name: str, rest: Sequence[Any], kwargs: Keywords) -> int:
    """How many of a row's last dimensions a layer mixes, given its arguments after the input."""

    def argument(position: int, keyword: str, default: object = None) -> Any:
        return rest[position] if position < len(rest) else kwargs.get(keyword, default)

    if name == "linear":
        return 1
    if name in ("matmul", "__matmul__"):
        other = argument(0, "other")
        return 1 if isinstance(other, Tensor) and other.dim() <= 2 else refuse(name)
    if name in ("layer_norm", "rms_norm"):
        shape = argument(0, "normalized_shape")
        return 1 if isinstance(shape, int) else len(shape)
    if name == "embedding":  # scaling by frequency would count a token in other rows too
        return refuse("scale_grad_by_freq") if argument(4, "scale_grad_by_freq") else 0
    if name == "one_hot":
        return 0 if argument(0, "num_classes", -1) >= 0 else refuse(name)
    if name == "prelu":
        return 0 if argument(0, "weight").numel() == 1 else refuse(name)
    dim = argument(int(name == "normalize"), "dim", -1 if name == "glu" else None)
    if not isinstance(dim, int) or dim >= 0:
        over = f"segment_{name}" if name.endswith("softmax") else "map_values"
        raise UnsupportedError(
            f"A Ragged supports `{name}` over a fixed dimension of its rows, counted from the "
            f"last as in dim=-1, but dim is {dim}. Otherwise use rlstore.ragged.{over}."
        )
    return -dim

"""Turns errors, however they are shaped, into one float64 priority for each slot."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.buffer.inputs import paired
from rlstore.errors import ArgumentError, DtypeError, EntryError, Error, ShapeError
from rlstore.samplers.priorities import Prioritized
from rlstore.schema.arrays import NATIVE, Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, about, show
from rlstore.schema.parts import Payload, Rows, all_on_host, on_host, sizes_of, starts_of
from rlstore.schema.reading import as_leaf
from rlstore.schema.tensordicts import time_dim_of

_PLAIN = (torch.float32, torch.float64)


_Values = TypeVar("_Values", bound=Array, covariant=True)


class Errors(NamedTuple, Generic[_Values]):
    """A dense array of errors, or the values and the extents of ragged rows of them."""

    values: _Values
    extents: _Values | None
    shape: tuple[int, ...]  # of the array, or of the batch of rows


def read_update(
    sampler: Prioritized, index: object, priority: object, generation: object
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Flat slots, priorities and generations on the host, after one wait for a device.

    Errors are reduced there too, since not every device has float64.
    """
    slots, generation = paired(index, generation)
    if windows := slots.ndim > 1 and sampler.window:
        _check_windows(tuple(slots.shape), sampler, True)
    given = _errors(priority, slots.ndim)
    slots, generation, values, extents = all_on_host(slots, generation, given.values, given.extents)
    errors = Errors(values.astype(np.float64), extents, given.shape)
    if windows:
        values = _of_windows(errors, slots, windows - sampler.burn_in, sampler)
        first = sampler.burn_in - windows  # from the end, since the burn-in may have been cut off
        slots, generation = slots[:, first], None if generation is None else generation[:, first]
    else:
        values = _of_items(errors, slots.shape, sampler)
    return slots.ravel(), values.ravel(), generation if generation is None else generation.ravel()


def _check_windows(shape: tuple[int, ...], sampler: Prioritized, time_is_last: bool) -> None:
    length, burn_in = sampler.window or 0, sampler.burn_in
    if shape[1:] not in ((length,), (length - burn_in,)) or not time_is_last:
        raise ShapeError(
            f"A priority belongs to a whole slice, so index must be [n, {length}] with time last, "
            f"as it was sampled, but has shape {shape}. Nothing was changed.\nTo leave steps out, "
            "give the sampler a burn_in; or reduce the errors yourself, and pass "
            f'batch["index"][:, {burn_in}] to update_priority.'
        )


def written_priorities(
    sampler: Prioritized, key: Key, schema: Schema, payload: Payload
) -> np.ndarray | None:
    """The checked priorities that new items bring under `key`, if they have that entry."""
    if key not in schema.fields:
        return None
    field = schema.fields[key]
    spec = field.spec.plain
    if spec.kind not in ("dense", "ragged") or spec.dtype.is_complex:
        raise DtypeError(
            f"{show(key)} is the priority_key, so it must hold real numbers. Nothing was written."
            "\nRename the entry, or choose another priority_key."
        )
    part = field.plain_part(iter(payload[schema.positions[key][0] :]))
    values = part.values if isinstance(part, Rows) else part
    if spec.dtype not in NATIVE:
        values = to_tensor(
            values if isinstance(values, Tensor) else values.copy(), spec.dtype
        ).float()
    values = on_host(values).astype(np.float64)
    if isinstance(part, Rows):
        priorities = _of_rows(values, part.extents, sampler.max_share)
    else:
        priorities = _reduced(
            values.reshape(len(values), math.prod(values.shape[1:])), None, sampler.max_share
        )
    try:
        sampler.check_priorities(priorities)
    except Error as error:
        raise type(error)(f"{show(key)}: {error}") from None
    return priorities


def _errors(priority: Any, ndim: int) -> Errors[Array]:
    """What the user gave, in a dtype that NumPy has. Ragged rows have `ndim` batch dimensions."""
    plain = type(priority) is Tensor and priority.layout is torch.strided and not priority.is_nested
    if plain and priority.dtype in _PLAIN:
        return Errors(priority, None, priority.shape)
    rows = isinstance(priority, Tensor) and (priority.is_nested or hasattr(priority, "_packed"))
    if isinstance(priority, (list, tuple)) and not priority:
        return Errors(np.zeros(0), None, (0,))
    try:
        leaf = as_leaf(priority, ndim if rows else 0)
        if leaf.kind not in ("dense", "ragged") or leaf.dtype(()).is_complex:
            raise DtypeError("must hold real numbers.")
        values = leaf.numbers() if rows else leaf.dense()
    except Error as error:
        raise about(("priority",), error) from None
    values = values if values.dtype in NATIVE else values.detach().float()
    return Errors(values, *((leaf.rows.extents, leaf.batch) if rows else (None, values.shape)))


def _of_items(
    errors: Errors[np.ndarray], shape: tuple[int, ...], sampler: Prioritized
) -> np.ndarray:
    """A priority for each element of `shape`. Further dimensions are reduced."""
    values, extents, found = errors
    if extents is not None:
        if found == shape:
            return _of_rows(values, extents, sampler.max_share)
    elif found == shape or _squeezed(found) == _squeezed(shape):
        return values
    elif not found:
        return np.full(shape, values)
    elif found[: len(shape)] == shape:
        if len(found) == 2 and len(shape) == 1 and found[0] == found[1]:
            raise ShapeError(
                f"index has shape {shape}, and priority is the square {tuple(found)}: was a [B] "
                "tensor broadcast against a [B, 1] one? Nothing was changed.\n"
                "If the square is meant, reduce it to one priority for each item."
            )
        rows = values.reshape(math.prod(shape), math.prod(found[len(shape) :]))
        return _reduced(rows, None, sampler.max_share)
    raise ShapeError(
        f"index has shape {shape}, but priority has {tuple(found)}. Nothing was changed.\n"
        "Give one priority for each slot, or one number for all."
    )


def _of_windows(
    errors: Errors[np.ndarray], slots: np.ndarray, counted: int, sampler: Prioritized
) -> np.ndarray:
    """A priority for each row of slots, from the errors of its last `counted` steps.

    They are given for the row, for each of its steps, or for each of those that count.
    """
    count = len(slots)
    if errors.extents is None and errors.shape in ((), (count,), (count, 1)):
        return _of_items(errors, (count,), sampler)
    shape = (count, counted) if errors.shape[1:2] == (counted,) else slots.shape
    steps = _of_items(errors, shape, sampler).reshape(shape)
    return _reduced(steps[:, -counted:], slots[:, -counted:] >= 0, sampler.max_share)


def _reduced(values: np.ndarray, real_steps: np.ndarray | None, max_share: float) -> np.ndarray:
    """One priority for each row of `[n, k]` errors."""
    count: int | np.ndarray = values.shape[1]
    if real_steps is not None:
        values, count = np.where(real_steps, values, 0.0), np.maximum(real_steps.sum(1), 1)
    if values.shape[1] < 2:
        return values.sum(1)
    with np.errstate(all="ignore"):  # what isn't finite is refused later
        return _mixed(values.max(1), values.sum(1) / count, values.min(1), max_share)


def _of_rows(values: np.ndarray, extents: np.ndarray, max_share: float) -> np.ndarray:
    """One priority for each ragged row of errors. An empty row has priority 0."""
    sizes = sizes_of(extents) * math.prod(values.shape[1:])
    priorities, filled, values = np.zeros(len(sizes)), sizes > 0, values.ravel()
    starts = starts_of(sizes)[filled]
    with np.errstate(all="ignore"):
        most, total, least = (f.reduceat(values, starts) for f in (np.maximum, np.add, np.minimum))
        priorities[filled] = _mixed(most, total / sizes[filled], least, max_share)
    return priorities


def _mixed(most: np.ndarray, mean: np.ndarray, least: np.ndarray, max_share: float) -> np.ndarray:
    """Blend the maximum and the mean of errors. A negative error is passed on, to be refused."""
    mix = most if math.isclose(max_share, 1) else max_share * most + (1 - max_share) * mean
    return np.where(least < 0, least, mix)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def entries_to_update(
    data: object, key: Key, sampler: Prioritized, schema: Schema | None
) -> tuple[object, object, object]:
    """The index, the priority and the generation in a sample."""
    if not isinstance(data, TensorDictBase):
        raise ArgumentError(
            f"Expected a sample of this buffer, but got a {type(data).__name__}. For anything but "
            "a TensorDict, use update_priority(index, priority, generation)."
        )
    # With `keep_batch_dims`, an item's own batch dimensions follow, and its index is repeated.
    own = schema.branches[()].shape if schema and () in schema.branches else ()
    own = own if data.batch_dims > len(own) and data.batch_size[-len(own) :] == own else ()
    if sampler.window:
        drawn = tuple(data.batch_size)[: data.batch_dims - len(own)]
        _check_windows(drawn, sampler, time_dim_of(data) != 0)
    names = (("index",), key, ("index_generation",))
    found = [data.get(name if len(name) > 1 else name[0], None) for name in names]
    for name, entry in zip(names, found, strict=True):
        if entry is None:
            fix = "Set it to the absolute errors." if name is key else "Keep it from the sample."
            raise EntryError(f"The batch has no {show(name)}. Nothing was changed.\n{fix}")
    if own:
        first = (..., *[0] * len(own))
        return found[0][first], found[1].unsqueeze(-1), found[2][first]
    return found[0], found[1], found[2]

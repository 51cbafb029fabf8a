"""Turns errors, however they are shaped, into one float64 priority for each slot."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.buffer.inputs import integers
from rlstore.errors import ArgumentError, DtypeError, EntryError, Error, ShapeError
from rlstore.ragged.layout import Packed
from rlstore.samplers.priorities import Prioritized, mixed, reduce_errors
from rlstore.samplers.slices import SliceSampler
from rlstore.schema.arrays import Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, about, show
from rlstore.schema.leaves import as_leaf
from rlstore.schema.parts import Payload, Rows, flat_on_host, on_host
from rlstore.schema.tensordicts import time_dim_of

_PLAIN = (torch.float32, torch.float64)


def read_update(
    sampler: Prioritized, index: Any, priority: Any, generation: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Flat slots, priorities and generations on the host, after one wait for a device."""
    slots = integers("index", index)
    if generation is not None:
        generation = integers("generation", generation)
        if generation.shape != slots.shape:
            raise ShapeError(
                f"index has shape {tuple(slots.shape)}, but generation has "
                f'{tuple(generation.shape)}.\nPass the "index_generation" of the same sample.'
            )
    if isinstance(sampler, SliceSampler) and slots.ndim > 1:
        _check_windows(tuple(slots.shape), sampler.slice_len, True)
        values = _of_windows(priority, slots, sampler.max_share)
        slots, generation = slots[:, 0], generation if generation is None else generation[:, 0]
    else:
        values = _of_items(priority, tuple(slots.shape), sampler.max_share)
    known = () if generation is None else (generation,)
    slots, *laps, priorities = flat_on_host(slots, *known, values)
    return slots, priorities.astype(np.float64, copy=False), laps[0] if laps else None


def _check_windows(shape: tuple[int, ...], length: int, time_is_last: bool) -> None:
    if shape[1:] != (length,) or not time_is_last:
        raise ShapeError(
            f"A priority belongs to a whole slice, so index must be [n, {length}] with time last, "
            f"as it was sampled, but has shape {shape}. Nothing was changed.\nTo leave steps out, "
            'as for a burn-in, reduce the errors yourself, and pass batch["index"][:, 0] to '
            "update_priority."
        )


def written_priorities(
    sampler: Prioritized, key: Key, schema: Schema, payload: Payload
) -> np.ndarray | None:
    """The checked priorities that new items bring under `key`, if they have that entry."""
    if key not in schema.fields:
        return None
    spec, part = schema.fields[key].spec, payload[schema.positions[key][0]]
    if spec.kind not in ("dense", "ragged") or spec.dtype.is_complex:
        raise DtypeError(
            f"{show(key)} is the priority_key, so it must hold real numbers. Nothing was written."
            "\nRename the entry, or choose another priority_key."
        )
    if isinstance(part, Rows):
        values = _tensor(part.values, spec.dtype)
        errors = _of_rows(values, torch.tensor(part.extents), sampler.max_share)
    else:
        values = _tensor(part, spec.dtype).reshape(len(part), -1)
        errors = (
            values[:, 0] if values.shape[1] == 1 else reduce_errors(values, None, sampler.max_share)
        )
    priorities = on_host(errors)
    try:
        sampler.check_priorities(priorities)
    except Error as error:
        raise type(error)(f"{show(key)}: {error}") from None
    return priorities


def _tensor(array: Array, dtype: torch.dtype) -> Tensor:
    return to_tensor(array if isinstance(array, Tensor) else array.copy(), dtype).double()


def _of_items(priority: Any, shape: tuple[int, ...], max_share: float) -> Tensor:
    """A priority for each element of `shape`. Further dimensions are reduced."""
    plain = type(priority) is Tensor and priority.layout is torch.strided and not priority.is_nested
    if plain and priority.dtype in _PLAIN and priority.shape == shape:
        return priority.detach() if priority.requires_grad else priority
    values, batch = _errors(priority, len(shape))
    if isinstance(values, Packed):
        if batch == shape:
            return _of_rows(values.values.detach().double(), values.extents, max_share)
    elif not values.dim():
        return values.expand(shape).clone()
    elif _squeezed(values.shape) == _squeezed(shape):
        return values
    elif values.shape[: len(shape)] == shape:
        if values.dim() == 2 and len(shape) == 1 and len(values) == values.shape[1]:
            raise ShapeError(
                f"index has shape {shape}, and priority is the square {batch}: was a [B] tensor "
                "broadcast against a [B, 1] one? Nothing was changed.\n"
                "If the square is meant, reduce it to one priority for each item."
            )
        rows = values.reshape(math.prod(shape), math.prod(values.shape[len(shape) :]))
        return reduce_errors(rows, None, max_share)
    raise ShapeError(
        f"index has shape {shape}, but priority has {batch}. Nothing was changed.\n"
        "Give one priority for each slot, or one number for all."
    )


def _of_windows(priority: Any, slots: Array, max_share: float) -> Tensor:
    """A priority for each row of `[n, slice_len]` slots, given for the row or for each step."""
    shape = tuple(slots.shape)
    values, batch = _errors(priority, 2)
    if not isinstance(values, Packed) and batch in ((), shape[:1], (shape[0], 1)):
        return _of_items(values, shape[:1], max_share)
    steps = _of_items(priority, shape, max_share).double().reshape(shape)
    return reduce_errors(steps, torch.as_tensor(slots >= 0, device=steps.device), max_share)


def _errors(priority: Any, ndim: int) -> tuple[Any, tuple[int, ...]]:
    """A float64 tensor and its shape, or ragged rows and their batch shape."""
    rows = isinstance(priority, Tensor) and (priority.is_nested or hasattr(priority, "_packed"))
    if isinstance(priority, (list, tuple)) and not priority:
        return torch.zeros(0, dtype=torch.float64), (0,)
    try:
        leaf = as_leaf(priority, ndim if rows else 0)
        if leaf.kind not in ("dense", "ragged") or leaf.dtype(()).is_complex:
            raise DtypeError("must hold real numbers.")
        if rows:
            return leaf.data, leaf.batch
        values = leaf.dense().detach().double()
    except Error as error:
        raise about(("priority",), error) from None
    return values, tuple(values.shape)


def _of_rows(values: Tensor, extents: Tensor, max_share: float) -> Tensor:
    """Reduce each ragged row of errors. An empty row has priority 0."""
    sizes = extents.to(values.device).prod(1) * math.prod(values.shape[1:])
    values = values.reshape(-1)
    owners = torch.repeat_interleave(sizes, output_size=len(values))
    most, mean, least = (
        values.new_zeros(len(sizes)).scatter_reduce_(0, owners, values, how, include_self=False)
        for how in ("amax", "mean", "amin")
    )
    return mixed(most, mean, least, max_share)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def entries_to_update(data: Any, key: Key, sampler: Prioritized) -> tuple[Any, Any, Any]:
    """The index, the priority and the generation in a sample."""
    if not isinstance(data, TensorDictBase):
        raise ArgumentError(
            f"Expected a sample of this buffer, but got a {type(data).__name__}. For anything but "
            "a TensorDict, use update_priority(index, priority, generation)."
        )
    if isinstance(sampler, SliceSampler):
        _check_windows(tuple(data.batch_size), sampler.slice_len, time_dim_of(data) != 0)
    names = (("index",), key, ("index_generation",))
    found = [data.get(name if len(name) > 1 else name[0], None) for name in names]
    for name, entry in zip(names, found, strict=True):
        if entry is None:
            fix = "Set it to the absolute errors." if name is key else "Keep it from the sample."
            raise EntryError(f"The batch has no {show(name)}. Nothing was changed.\n{fix}")
    return found[0], found[1], found[2]

"""The record of one batch, while it is collected."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.collect.dtypes import Dtypes, dtype_of
from rlstore.collect.entries import Entry, named
from rlstore.collect.recycling import Recycler
from rlstore.errors import CapacityError, Error, ShapeError
from rlstore.ragged.layout import Packed
from rlstore.schema.arrays import torch_dtype
from rlstore.schema.cast import exact_cast
from rlstore.schema.keys import Key, listed, show
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.workspace.core import Workspace
from rlstore.workspace.layouts import variable_of
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.variable import Variable

Tape = Any
"""A column for each step, set as `tape[t] = column`: `[T, B, ...]` if dense, else a list."""

Cast = Callable[[Key, Tensor, torch.dtype], Tensor]
"""Gives the values of a key another dtype, and refuses those that would change."""

_FLAG, _FLOAT, _INT = np.dtype(np.bool_), np.dtype(np.float64), np.dtype(np.int64)
SIGNALS = [
    Entry(("is_init",), (1,), _FLAG),
    Entry(("next", "reward"), (1,), _FLOAT),
    Entry(("next", "terminated"), (1,), _FLAG),
    Entry(("next", "truncated"), (1,), _FLAG),
    Entry(("next", "done"), (1,), _FLAG),
    Entry(("next", "episode_reward"), (1,), _FLOAT),
    Entry(("next", "step_count"), (1,), _INT),
]
STREAM = Entry(("stream",), (), _INT)
CUT = Entry(("next", "cut"), (1,), _FLAG)


def reserved_keys(observations: Sequence[Entry]) -> list[Key]:
    """The keys that the collector fills in after the policy has run."""
    following = [("next", *entry.key) for entry in observations]
    return [*following, *(entry.key for entry in (*SIGNALS, STREAM, CUT))]


def new_tape(
    key: Key,
    entry: Entry,
    steps: int,
    count: int,
    memory: Recycler,
    device: torch.device | None = None,
) -> Tape:
    """With a `device`, the tape is a tensor there."""
    shape = (steps, count, *entry.shape)
    try:
        if device is not None and device.type != "cpu":
            return torch.empty(shape, dtype=torch_dtype(entry.dtype), device=device)
        if entry.dense:
            array = memory.empty(key, shape, entry.dtype)
            return array if device is None else torch.from_numpy(array)
        return [None] * steps
    except (MemoryError, ValueError, OverflowError, torch.OutOfMemoryError):
        raise CapacityError(
            f"There is no memory for {steps:,} steps of {show(entry.key)} in {count} "
            "environment(s).\nCollect smaller batches."
        ) from None


def check_width(outputs: Workspace, count: int) -> None:
    """Refuse a policy whose other outputs aren't one for each environment."""
    if outputs.keys() and outputs.batch_size() != count:
        raise ShapeError(
            f"The policy's {listed(outputs._variables.by_key)} has batch size "
            f"{outputs.batch_size()}, but there are {count} environment(s).\n"
            "Write one value for each environment."
        )


def cast_now(key: Key, values: Tensor, dtype: torch.dtype) -> Tensor:
    try:
        return exact_cast(values, dtype)
    except Error as error:
        raise named(key, error) from None


def assemble(
    tapes: dict[Key, tuple[Entry, Tape]],
    outputs: Workspace,
    steps: int,
    dtypes: Dtypes,
    cast: Cast = cast_now,
) -> Workspace:
    """A workspace over the first `steps` of the tapes and the policy's other `outputs`."""
    variables: dict[Key, Variable] = {}
    for key, (entry, tape) in tapes.items():
        leaf = _leaf(key, entry, tape, steps, dtypes, cast)
        variables[key] = variable_of(Snapshot.of(leaf))
    written = outputs._variables.by_key
    try:
        for key, variable in written.items():
            variables[key] = variable
            if (dtype := dtypes.get(key)) and variable.spec.kind != "text":
                snapshot = variable.snapshot()
                variables[key] = variable_of(
                    replace(snapshot, leaf=cast_leaf(snapshot.leaf, dtype))
                )
    except Error as error:
        raise named(key, error) from None
    dtypes.check_used(variables)
    return workspace_of(variables)


def dense_variable(values: Tensor) -> Variable:
    return variable_of(Snapshot.of(Leaf(values, tuple(values.shape[:2]))))


def workspace_of(variables: dict[Key, Variable]) -> Workspace:
    workspace = Workspace()
    workspace._variables.update(variables)
    return workspace


def _leaf(key: Key, entry: Entry, tape: Tape, steps: int, dtypes: Dtypes, cast: Cast) -> Leaf:
    if entry.dense:
        length, count = tape.shape[:2]
        tape = tape if length == steps else tape[:steps]
        values = tape if isinstance(tape, Tensor) else torch.from_numpy(tape)
        return Leaf(cast(key, values, dtype_of(key, entry, dtypes)), (steps, count))
    batch = (steps, len(tape[0]))
    rows = [row for column in tape[:steps] for row in column]
    data: Packed | list[str] = rows if entry.dtype is None else entry.packed(rows)
    if isinstance(data, Packed):
        data = replace(data, values=cast(key, data.values, dtype_of(key, entry, dtypes)))
    return Leaf(data, batch, carried=isinstance(data, Packed))

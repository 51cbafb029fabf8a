"""The record of one batch, while it is collected."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlstore.collect.dtypes import Dtypes, dtype_of
from rlstore.collect.entries import Entry, named
from rlstore.collect.recycling import Recycler
from rlstore.errors import CapacityError, Error
from rlstore.ragged.layout import Packed
from rlstore.schema.cast import exact_cast
from rlstore.schema.keys import Key, show
from rlstore.schema.leaves import Leaf, cast_leaf
from rlstore.workspace.core import Workspace
from rlstore.workspace.layouts import variable_of
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.variable import Variable

Tape = Any
"""A column for each step, set as `tape[t] = column`: an array `[T, B, ...]`, or a list."""


def new_tape(key: Key, entry: Entry, steps: int, count: int, memory: Recycler) -> Tape:
    try:
        if entry.dense:
            return memory.empty(key, (steps, count, *entry.shape), entry.dtype)
        return [None] * steps
    except (MemoryError, ValueError, OverflowError):
        raise CapacityError(
            f"There is no memory for {steps:,} steps of {show(entry.key)} in {count} "
            "environment(s).\nCollect smaller batches."
        ) from None


def assemble(
    tapes: dict[Key, tuple[Entry, Tape]], outputs: Workspace, steps: int, dtypes: Dtypes
) -> Workspace:
    """A workspace over the first `steps` of the tapes and the policy's other `outputs`."""
    variables: dict[Key, Variable] = {}
    written = outputs._variables.by_key
    try:
        for key, (entry, tape) in tapes.items():
            variables[key] = variable_of(Snapshot.of(_leaf(key, entry, tape[:steps], dtypes)))
        for key, variable in written.items():
            variables[key] = variable
            if (dtype := dtypes.get(key)) and variable.form.layout != "text":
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


def _leaf(key: Key, entry: Entry, tape: Tape, dtypes: Dtypes) -> Leaf:
    batch = (len(tape), len(tape[0]))
    if entry.dense:
        return Leaf(exact_cast(torch.from_numpy(tape), dtype_of(key, entry, dtypes)), batch)
    rows = [row for column in tape for row in column]
    data: Packed | list[str] = rows if entry.dtype is None else entry.packed(rows)
    if isinstance(data, Packed):
        data = replace(data, values=exact_cast(data.values, dtype_of(key, entry, dtypes)))
    return Leaf(data, batch, carried=isinstance(data, Packed))

"""Rearranges lines, whatever their kind. A line is a `Leaf` that has one batch dimension."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlstore.ragged.layout import Packed, take_units
from rlstore.schema.leaves import Leaf
from rlstore.workspace import layouts
from rlstore.workspace.snapshot import Snapshot


def reshaped(leaf: Leaf, batch: tuple[int, ...]) -> Leaf:
    """The same elements in the same order, with another batch shape."""
    data = leaf.data
    if isinstance(data, Tensor):
        data = data.reshape((*batch, *data.shape[len(leaf.batch) :]))
    return Leaf(data, batch, leaf.python, leaf.carried)


def line_of(leaf: Leaf) -> Leaf:
    """A leaf of any batch shape as a line, in row-major order."""
    return reshaped(leaf, (math.prod(leaf.batch),))


def take(line: Leaf, positions: np.ndarray) -> Leaf:
    """A copy of the elements at `positions`."""
    if isinstance(line.data, Tensor):
        index = torch.as_tensor(positions, device=line.data.device)
        return Leaf(take_units(line.data, index), positions.shape)
    return line_of(_as_step(line).take(np.zeros((1, 1), np.int64), positions[None]).leaf)


def join(lines: Sequence[Leaf]) -> Leaf:
    """Lines of one dtype and rank, end to end. The result is ragged if their sizes differ."""
    if len(lines) == 1:
        return lines[0]
    dense = [line.data for line in lines if isinstance(line.data, Tensor)]
    if len(dense) == len(lines) and len({(x.shape[1:], x.dtype, x.device) for x in dense}) == 1:
        values = torch.cat(dense)
        return Leaf(values, (len(values),))
    return line_of(layouts.join([_as_step(line) for line in lines]).leaf)


def in_rows(line: Leaf, counts: np.ndarray) -> Leaf:
    """A dense line as ragged rows of `counts` elements each, in the batch shape of `counts`."""
    values = line.dense()
    extents = torch.as_tensor(counts.reshape(-1, 1), device=values.device)
    return Leaf(Packed(values, extents, (0,)), counts.shape, carried=True)


def entry_of(line: Leaf) -> object:
    """A line as a TensorDict holds it."""
    if isinstance(line.data, Tensor):
        return line.data
    return layouts.variable_of(_as_step(replace(line, carried=True))).step_entry(0)


def _as_step(line: Leaf) -> Snapshot:
    return Snapshot.of(reshaped(line, (1, *line.batch)))

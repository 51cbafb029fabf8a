"""A mass for each slot, and draws in proportion to it."""

from functools import cache
from typing import Any

import numpy as np
import torch

from rlstore.columns.memory import Memory
from rlstore.schema.arrays import Array
from rlstore.schema.parts import beside

_SUM, _LEAST, _MOST = range(3)


class MassTree:
    """A float64 sum tree: compiled in host memory, and in torch operations on a device."""

    def __init__(self, memory: Memory, capacity: int, on_host: bool) -> None:
        self.capacity = capacity
        self.on_host = on_host or memory.device is None
        fanout = 16 if self.on_host else 128
        # Levels are whole groups, and on a device the last leaf takes the skipped updates.
        width = leaves = (capacity // fanout + 1) * fanout
        levels = [0]
        while width > 1:
            width = -(-width // fanout)
            padded = 1 if width == 1 else -(-width // fanout) * fanout
            levels.append(levels[-1] + padded)
        self._levels: Any = np.array(levels) if self.on_host else levels
        self.leaves = memory.block("leaves", (leaves,), torch.float64, self.on_host)
        self._nodes = memory.block("nodes", (3, levels[-1]), torch.float64, self.on_host)
        self._sums = self._nodes[_SUM]

    @property
    def total(self) -> Any:
        return self._nodes[_SUM, -1]

    @property
    def least(self) -> Any:
        """The least positive mass."""
        return self._nodes[_LEAST, -1]

    @property
    def most(self) -> Any:
        return self._nodes[_MOST, -1]

    def assign(self, slots: Array, masses: Array) -> None:
        """Set masses in order. Negative slots are skipped; the others are below the capacity."""
        if len(slots):
            slots, masses = beside(slots, self.leaves), beside(masses, self.leaves)
            _kernels(self.on_host).assign(self.leaves, self._nodes, self._levels, slots, masses)

    def replace(self, masses: Array) -> None:
        """Set the masses of the first slots, and clear the rest."""
        masses = beside(masses, self.leaves)
        self.leaves[: len(masses)] = masses
        self.leaves[len(masses) :] = 0
        self._nodes[:] = 0
        self.assign(np.arange(len(masses)), masses)

    def draw(self, uniforms: Array) -> Array:
        """A slot with positive mass for each of `uniforms` in [0, 1]. The total must not be 0."""
        targets, descend = uniforms * self.total, _kernels(self.on_host).descend
        if not self.on_host:
            return descend(self.leaves, self._sums, self._levels, targets)
        slots = np.zeros(len(targets), np.int64)
        descend(self.leaves, self._sums, self._levels, targets, slots)
        return slots


@cache
def _kernels(on_host: bool) -> Any:
    if on_host:
        from rlstore.kernels import sumtree

        return sumtree
    from rlstore.kernels import sumtree_device

    return sumtree_device

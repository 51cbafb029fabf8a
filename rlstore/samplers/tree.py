"""A mass for each slot, and draws in proportion to it."""

import numpy as np
import torch

from rlstore import kernels
from rlstore.memory.base import Memory

FANOUT = 16
_SUM, _LEAST, _MOST = range(3)


class MassTree:
    """A float64 sum tree in host memory. It also serves a device that has no Triton kernels.

    In torch operations, a draw and an update would be over a hundred launches.
    """

    def __init__(self, memory: Memory, capacity: int) -> None:
        width = leaves = (capacity // FANOUT + 1) * FANOUT  # levels are whole groups
        levels = [0]
        while width > 1:
            width = -(-width // FANOUT)
            levels.append(levels[-1] + (1 if width == 1 else -(-width // FANOUT) * FANOUT))
        self._levels = np.array(levels)
        self.leaves: np.ndarray = memory.block("leaves", (leaves,), torch.float64)
        self._nodes = memory.block("nodes", (3, levels[-1]), torch.float64)
        self._sums, self._root = self._nodes[_SUM], self._nodes[:, -1].data

    @property
    def total(self) -> float:
        return self._root[_SUM]

    @property
    def least(self) -> float:
        """The least positive mass."""
        return self._root[_LEAST]

    @property
    def most(self) -> float:
        return self._root[_MOST]

    def assign(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Set masses in order. Negative slots are skipped; the others are below the capacity."""
        if len(slots):
            kernels.sumtree.assign(self.leaves, self._nodes, self._levels, slots, masses)

    def replace(self, masses: np.ndarray) -> None:
        """Set the masses of the first slots, and clear the rest."""
        self.leaves[: len(masses)] = masses
        self.leaves[len(masses) :] = 0
        self._nodes[:] = 0
        self.assign(np.arange(len(masses)), masses)

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """A slot with positive mass for each of `uniforms` in [0, 1]. The total must not be 0."""
        slots = np.zeros(len(uniforms), np.int64)
        targets = uniforms * self.total
        kernels.sumtree.descend(self.leaves, self._sums, self._levels, targets, slots)
        return slots

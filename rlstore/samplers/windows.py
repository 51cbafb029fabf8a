"""What the samplers of consecutive steps have in common: a tree of the places to start from."""

from abc import abstractmethod

import numpy as np

from rlstore.columns.memory import Memory
from rlstore.columns.ring import Ring
from rlstore.samplers.base import Sampler
from rlstore.samplers.chains import Chains, Change
from rlstore.samplers.tree import MassTree

STREAM_HINT = (
    'If several environments write to this buffer, give each step an integer "stream" that says '
    "which one."
)


class WindowSampler(Sampler):
    """A slot has mass while a window starts there, so a draw never has to be tried again."""

    linked = True

    def bind(self, ring: Ring, memory: Memory, chains: Chains | None) -> None:
        assert chains is not None
        self.chains = chains
        self.tree = MassTree(memory, ring.capacity)
        super().bind(ring, memory, chains)

    def catch_up(self) -> None:
        self.chains.catch_up(self._react)

    def ready(self, count: int) -> bool:
        return self.tree.total > 0

    def _react(self, change: Change) -> None:
        if change.anew:
            self.tree.replace(np.zeros(0))
        gone = np.arange(change.gone.start, change.gone.stop) % self.ring.capacity
        slots = np.concatenate([gone, opened := self._windows(change)])
        masses = np.zeros(len(slots))
        masses[len(gone) :] = self._masses(change, gone, opened)
        self.tree.assign(slots, masses)

    @abstractmethod
    def _windows(self, change: Change) -> np.ndarray:
        """The slots at which a window now starts."""

    def _masses(self, change: Change, gone: np.ndarray, opened: np.ndarray) -> np.ndarray | float:
        return 1.0

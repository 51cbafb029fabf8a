"""What the samplers of consecutive steps have in common: a tree of the places to start from."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from rlstore.samplers.base import BaseSampler, Binding
from rlstore.samplers.chains import Change
from rlstore.samplers.tree import MassTree

STREAM_HINT = (
    'If several environments write to this buffer, give each step an integer "stream" that says '
    "which one."
)


class WindowSampler(BaseSampler):
    """A sampler of runs of linked steps.

    A slot has mass while a window starts there, so a draw never has to be tried again.
    """

    linked = True

    def bind(self, binding: Binding) -> None:
        assert binding.chains is not None
        self.chains, self.ring = binding.chains, binding.chains.ring
        self.tree = MassTree(binding.memory, self.ring.capacity)
        super().bind(binding)

    def catch_up(self) -> None:
        self.chains.catch_up(self._react)

    def shortage(self, count: int) -> Callable[[], str] | None:
        return None if self.tree.total > 0 else self.why_no_window

    @abstractmethod
    def why_no_window(self) -> str: ...

    def masses(self) -> tuple[float, float]:
        return self.tree.total, self.tree.least

    def _react(self, change: Change) -> None:
        if change.anew:
            self.tree.replace(np.zeros(0))
        gone = self.ring.slots_of(change.gone.start, len(change.gone))
        slots = np.concatenate([gone, opened := self._windows(change)])
        masses = np.zeros(len(slots))
        masses[len(gone) :] = self._masses(change, gone, opened)
        self.tree.assign(slots, masses)

    @abstractmethod
    def _windows(self, change: Change) -> np.ndarray:
        """The slots at which a window now starts."""

    def _masses(self, change: Change, gone: np.ndarray, opened: np.ndarray) -> np.ndarray | float:
        return 1.0

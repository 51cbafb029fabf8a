"""Chains that go on from the end of an episode to the start of its stream's next one."""

import numpy as np
import torch

from rlstore.memory.base import Memory
from rlstore.samplers.chains import Chains
from rlstore.slots.base import LOADS, RUN
from rlstore.slots.ring import BACK, DONE, STREAM
from rlstore.storage.links import START

_UNSOUND = -1


def across_episodes(episodes: Chains, memory: Memory) -> Chains:
    """Chains that follow those of `episodes`, and don't stop at a step that is done."""
    chains = Chains(episodes.ring, memory, Joins(episodes, memory).links, "joined.")
    episodes.derived.append(chains)
    return chains


class Joins:
    """The links of `episodes`, and one more from each episode's first step to the done one before.

    The links are in `memory`. Which step each stream ended on is known to this process alone, so
    each process goes through the steps itself, and writes the same links.
    """

    def __init__(self, episodes: Chains, memory: Memory) -> None:
        self._stored, self._ring = episodes.links, episodes.ring
        self._links = memory.block("joins", (self._ring.capacity, 1), torch.int64)
        self._ended: dict[int, int] = {}  # the number of a stream's newest step, if that is done
        self._seen, self._loads = 0, _UNSOUND

    def links(self) -> np.ndarray:
        """`[capacity, 1]`: how many items back each step's predecessor is, if that is positive."""
        ring = self._ring
        if self._loads != ring.state[LOADS]:
            self._ended, self._seen = {}, 0
        if self._seen < ring.next:
            self._loads = _UNSOUND  # if what follows is cut short, the next call starts again
            for start in range(max(self._seen, ring.first), ring.next, RUN):
                self._join(start, ring.by_age(start, start + RUN))
            if len(self._ended) > 2 * ring.capacity:
                self._ended = {s: end for s, end in self._ended.items() if end >= ring.first}
            self._seen, self._loads = ring.next, ring.state[LOADS]
        return self._links

    def _join(self, number: int, slots: np.ndarray) -> None:
        """Link the steps in `slots`, which are numbered from `number`."""
        rows, ended = self._stored().take(slots, 0), self._ended
        edges = ((rows[:, BACK] <= 0) | (rows[:, DONE] > 0)).nonzero()[0]
        for i, row in zip(edges.tolist(), rows[edges].tolist(), strict=True):
            end = ended.pop(row[STREAM], None)
            if end is not None and row[BACK] == START:
                rows[i, BACK] = number + i - end
            if row[DONE]:
                ended[row[STREAM]] = number + i
        self._links[slots, BACK] = rows[:, BACK]

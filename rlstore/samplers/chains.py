"""The way forward from each step, worked out from the stored links to predecessors."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from rlstore import kernels
from rlstore.memory.base import Memory
from rlstore.slots.ring import BACK, Ring

_FIRST, _NEXT, _SOUND = range(3)
_NO_LINKS = np.zeros((0, 3), np.int64)


class Change(NamedTuple):
    """The steps that a ring has lost and gained since `Chains` last looked, by their numbers."""

    anew: bool  # everything known before is void, and all stored steps are in `new`
    gone: range
    new: range
    heads: np.ndarray  # stored steps that newly have no stored predecessor


def changed(before: range, now: range) -> tuple[range, range]:
    """The numbers of the items that are gone, and of those that are new."""
    gone = range(before.start, min(now.start, before.stop))
    return gone, range(max(before.stop, now.start), now.stop)


@lru_cache(maxsize=64)
def _by_size(offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The offsets as an array, and the order that sorts them by their size."""
    return np.array(offsets, np.int64), np.abs(offsets).argsort()


class Chains:
    """The successor of each stored step, for following episodes forward.

    `after[slot]` is how many items later the step's successor came, or 0 if it has none. `links`
    returns the storage's column of links, and is called only while there are items. `prefix` sets
    the arrays of these chains apart from those of others in `memory`.
    """

    def __init__(
        self, ring: Ring, memory: Memory, links: Callable[[], np.ndarray], prefix: str = ""
    ) -> None:
        self.ring, self.links = ring, links
        self._after = memory.block(f"{prefix}after", (ring.capacity,), torch.int64)
        self._state = memory.block(f"{prefix}chains", (3,), torch.int64).data
        self.derived: list[Chains] = []  # whose links are made from these, and are forgotten too

    def catch_up(self, react: Callable[[Change], None] | None = None) -> None:
        """Take note of the writes since the last call, and tell `react` of them.

        If this or `react` is cut short, the next call starts from nothing.
        """
        ring, state, after = self.ring, self._state, self._after
        first, stop = ring.first, ring.next
        anew = not state[_SOUND]
        if not anew and state[_NEXT] == stop and state[_FIRST] == first:
            return
        state[_SOUND] = 0
        old_first, old_stop = (first, first) if anew else (state[_FIRST], state[_NEXT])
        gone, new = changed(range(old_first, old_stop), range(first, stop))
        heads = np.empty(len(gone) + len(new), np.int64)
        if new or gone:
            links = self.links() if new else _NO_LINKS
            found = kernels.chains.advance(links, after, old_first, old_stop, first, stop, heads)
            heads = heads[:found]
        if react is not None:
            react(Change(anew, gone, new, heads))
        state[_FIRST], state[_NEXT], state[_SOUND] = first, stop, 1

    def forget(self) -> None:
        for chains in (self, *self.derived):
            chains._state[_SOUND] = 0

    def windows(self, new: range, steps: int, reach: np.ndarray) -> np.ndarray:
        """The slots at which a window starts that ends `steps` links later, at a `new` step.

        `reach` has an integer for each slot, and must be passed again with the steps that follow.
        """
        slots, links = np.empty(len(new), np.int64), self.links() if new else _NO_LINKS
        arguments = links, self._after, reach, self.ring.first, new.start, steps, slots
        return slots[: kernels.chains.windows(*arguments)]

    def episodes(self, new: range) -> np.ndarray:
        """The slots at which a wholly stored episode starts that ends at a `new` step."""
        slots, links = np.empty(len(new), np.int64), self.links() if new else _NO_LINKS
        return slots[: kernels.chains.episodes(links, self.ring.first, new.start, slots)]

    def follow(self, starts: np.ndarray, length: int, before: int = 0) -> np.ndarray:
        """The slots of `length` steps around each of `starts`, with -1 past the ends of a chain.

        So many of the steps come `before` the start.
        """
        slots = np.empty((len(starts), length), np.int64)
        kernels.chains.follow(self._after, starts, before, slots)
        if before:
            kernels.chains.precede(self.links(), self.ring.first, before, slots)
        return slots

    def ahead(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """`[length, n]` slots from `starts` on, staying at a chain's end; and how many differ."""
        slots, counts = np.empty((length, len(starts)), np.int64), np.empty(len(starts), np.int64)
        kernels.chains.look_ahead(self._after, starts, slots, counts)
        return slots, counts

    def around(self, starts: np.ndarray, offsets: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """`[n, len(offsets)]`: the slots so many links from `starts`, and which fell short.

        A negative offset leads back. A walk stops at the edge of what is stored of its episode.
        """
        shape = len(starts), len(offsets)
        slots, beyond = np.empty(shape, np.int64), np.empty(shape, bool)
        kernels.walks.around(*self._ways(), starts.copy(), *_by_size(offsets), slots, beyond)
        return slots, beyond

    def pick(
        self, starts: np.ndarray, chosen: np.ndarray, uniforms: np.ndarray, from_start: bool
    ) -> np.ndarray:
        """A step of the episode of each `chosen` start, as `kernels.walks.pick` finds it."""
        kernels.walks.pick(*self._ways(), slots := starts.copy(), chosen, uniforms, from_start)
        return slots

    def _ways(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The first arguments of the loops in `kernels.walks`, brought up to date."""
        self.catch_up()
        return self.links(), self._after, self.ring.first % self.ring.capacity

    def lengths(self, starts: np.ndarray) -> np.ndarray:
        """The number of steps from each of `starts` to the end of its chain."""
        lengths = np.empty_like(starts)
        kernels.chains.unroll(self._after, starts, lengths, starts[:0])
        return lengths

    def unroll(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots of the whole chains from `starts`, end to end, and the length of each."""
        lengths = self.lengths(starts)
        slots = np.empty(lengths.sum(), np.int64)
        kernels.chains.unroll(self._after, starts, lengths, slots)
        return slots, lengths

    def longest(self) -> int:
        """The number of steps in the longest stored chain."""
        ring = self.ring
        slots = ring.by_age()
        back = self.links()[slots, BACK]
        heads = slots[(back <= 0) | (back > np.arange(len(slots)))]
        return int(self.lengths(heads).max(initial=0))

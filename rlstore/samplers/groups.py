"""Sampling of whole groups of items, such as the rollouts of one prompt."""

from collections.abc import Callable

import numpy as np

from rlstore.arguments import flag, whole
from rlstore.disk.streams import Json
from rlstore.errors import ArgumentError, EntryError
from rlstore.samplers.base import BaseSampler, Binding, Draw, NoBatch
from rlstore.samplers.random import Random
from rlstore.schema.keys import as_key
from rlstore.slots.base import NO_SLOTS
from rlstore.storage.eviction import Eviction
from rlstore.storage.groups import Groups, WholeGroups

MAX_GROUP = 2**31


class GroupSampler(BaseSampler):
    """A sampler that draws n whole groups, none twice, as a batch of size `[n, size]`.

    Items with one value of `key` form groups in order of arrival, whichever process writes them. A
    group that loses a member leaves whole, and a member that comes after that starts a new one.

    Args:
        key: the entry that names an item's group, with an integer or a string.
        size: the number of items in a group.
        oldest_first: draw the groups whose first members came first, and wait until there are n.
            That needs the buffer's `max_uses`. If False, draw uniformly.
    """

    name, takes_late = "GroupSampler", True
    group_size: int

    def __init__(
        self, key: str | tuple[str, ...] = "group", *, size: int, oldest_first: bool = True
    ) -> None:
        try:  # a checkpoint has a nested key as a list
            self._key = as_key(tuple(key) if isinstance(key, list) else key)
        except EntryError:
            raise ArgumentError(
                f"key must be a string or a tuple of strings, but is {key!r}. For groups of 8, "
                'pass GroupSampler("group", size=8).'
            ) from None
        self.group_size = whole("size", size, 1, MAX_GROUP)
        self.waits = flag("oldest_first", oldest_first)
        self._rule = WholeGroups(self._key, self.group_size)

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        if self.waits and not distinct:
            raise ArgumentError(
                "A GroupSampler would draw the same oldest groups for ever, unless they leave. "
                "Pass ReplayBuffer(max_uses=1), or GroupSampler(oldest_first=False)."
            )
        if (batch_size or 1) * self.group_size > capacity:
            raise ArgumentError(
                f"A storage of {capacity} items never holds {batch_size or 1} groups of "
                f"{self.group_size}. A batch's size counts groups: lower it, or raise max_size."
            )

    def eviction(self, rule: Eviction) -> Eviction:
        if not rule.in_turn:
            raise ArgumentError(
                f'eviction="{rule.name}" chooses among single items, and with a GroupSampler a '
                'group stays or leaves whole. Use "oldest" or "wait", and remove() the groups that '
                "you don't want."
            )
        self._rule.waits = rule.waits
        return self._rule

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        storage, memory, capacity = binding.storage, binding.memory, binding.slots.capacity
        self.groups = Groups(self._key, self.group_size, self.waits, storage, memory, capacity)
        self._rule.groups = self.groups

    @property
    def _bits(self) -> int:
        return self.among.bits if self.among else 0

    def shortage(self, count: int) -> Callable[[], str] | None:
        bits = self._bits
        if (ready := self.groups.count(bits)) >= count:
            return None
        return lambda: too_few_groups(
            count, self.group_size, ready, self.groups.faults(bits, ready)
        )

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        return self.draw_distinct(count, random, NO_SLOTS)

    def draw_distinct(self, count: int, random: Random, promised: np.ndarray) -> Draw | NoBatch:
        slots = self.some(count, random, promised)
        if len(slots) < count:
            return NoBatch.NOT_YET
        return Draw(slots.ravel(), slots.shape, {"index": slots})

    def some(self, count: int, random: Random, promised: np.ndarray) -> np.ndarray:
        """The `[n, size]` slots of up to `count` ready groups that aren't `promised`."""
        ready = self.groups.count(self._bits)
        wanted = min(count + len(promised) // self.group_size, ready)
        ranks = np.arange(wanted) if self.waits else random.host.choice(ready, wanted, False)
        heads = self.groups.find(self._bits, ranks)
        if len(promised):
            heads = heads[~np.isin(heads, promised)][:count]
        return self.groups.members(heads).reshape(-1, self.group_size)

    def arguments(self) -> Json:
        key = self._key[0] if len(self._key) == 1 else list(self._key)
        return {"key": key, "size": self.group_size, "oldest_first": self.waits}


def too_few_groups(count: int, size: int, ready: int, faults: list[str]) -> str:
    """Why no batch of `count` can be drawn from `ready` groups. `faults` are about the others."""
    need = f"A batch needs {count} whole group{'s' * (count > 1)} of {size}, and has {ready}"
    if not faults:
        return f"{need}. Add more, or lower batch_size."
    return (
        f"{need}: {'; '.join(faults)}.\nWrite what is missing, or remove() a member of each group "
        "that will never get it."
    )

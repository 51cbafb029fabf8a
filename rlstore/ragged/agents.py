"""Remembers which ragged rewards and flags have, by their key, a row for each agent of a step.

Nothing in such a tensor tells it from a batch of episodes, which the estimators scan row by row.
So a buffer or a workspace notes the memory that it hands out, and every view of that is known.
"""

from contextlib import suppress
from weakref import WeakSet

import torch
from torch import Tensor

from rlstore.ragged.tracing import tracing

_OUTCOMES = {"reward", "done", "terminated", "truncated"}
_NOTED: WeakSet[torch.UntypedStorage] = WeakSet()


def is_agents_outcome(key: tuple[str, ...], unit: tuple[int, ...]) -> bool:
    """Whether a ragged entry, whose rows have the fixed sizes `unit`, has a number an agent."""
    return key[:2] == ("next", "agents") and key[-1] in _OUTCOMES and unit in ((), (1,))


def note_agents(values: Tensor) -> None:
    """Note that the rows which lie in the memory of `values` are agents."""
    if not tracing():
        with suppress(NotImplementedError):  # a tensor under `torch.func` has no memory
            _NOTED.add(values.untyped_storage())


def are_agents(values: Tensor) -> bool:
    """Whether `note_agents` was given the memory of `values`."""
    if not tracing() and _NOTED:
        with suppress(NotImplementedError):
            return values.untyped_storage() in _NOTED
    return False

"""Lets the steps of a team of agents from version 0.1 share a buffer or a workspace with new ones.

A collector now writes each agent's step count and return so far, its life totals, and 0.1 didn't.
Whichever steps come first fix the keys. Later ones lose the totals, or get 0 and NaN.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from rlstore.ragged.layout import Packed
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf

_REWARD = ("next", "agents", "reward")
_UNKNOWN: dict[Key, float] = {
    ("next", "agents", "step_count"): 0,
    ("next", "agents", "episode_reward"): torch.nan,
}


def lacking(keys: Collection[Key]) -> list[Key]:
    """The keys of the life totals, if `keys` are those of a team's steps that have neither."""
    of_team = _REWARD in keys and ("next", "agent_id") in keys
    return list(_UNKNOWN) if of_team and not any(key in keys for key in _UNKNOWN) else []


def fitted(leaves: dict[Key, Leaf], stored: Collection[Key]) -> dict[Key, Leaf]:
    """`leaves`, with life totals only if the `stored` keys have them."""
    if dropped := lacking(stored):
        return {key: leaf for key, leaf in leaves.items() if key not in dropped}
    added = {key: _like(leaves[_REWARD], _UNKNOWN[key]) for key in lacking(leaves) if key in stored}
    return leaves | added if added else leaves


def _like(leaf: Leaf, value: float) -> Leaf:
    data = leaf.data
    if isinstance(data, Packed):
        data = replace(data, values=torch.full(data.values.shape, value, device=data.values.device))
    elif isinstance(data, torch.Tensor):
        data = torch.full(data.shape, value, device=data.device)
    return replace(leaf, data=data)

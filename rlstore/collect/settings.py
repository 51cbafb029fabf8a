"""The arguments of a collector that are the same in each of its processes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeGuard

import torch
from tensordict import TensorDict

from rlstore.collect.dtypes import Dtypes
from rlstore.schema.keys import Key

Policy = Callable[[TensorDict], object]
"""Writes "action" into the TensorDict that it is called on, or returns one or a dict with it."""

Policies = Policy | Mapping[Hashable, Policy | None]
"""One policy or, for several agents, one for each name or role."""

State = dict[Key, torch.Tensor]
"""What a policy carries from step to step."""


@dataclass(frozen=True)
class Settings:
    """A collector's checked arguments.

    `device` is where a policy without parameters gets its input. None is the environment's.
    `info` has the default of each value that is kept from the environments' infos. `state`
    says to keep the global state of PettingZoo's.
    """

    max_steps: int | None
    initial_state: State
    dtypes: Dtypes
    seed: int | None
    device: torch.device | None
    info: dict[Key, object]
    state: bool


def by_agent(policy: Policies | None) -> Mapping[Hashable, Policy | None] | None:
    """`policy` as a dict, or None if it isn't one for each name or role."""
    if isinstance(policy, (Mapping, torch.nn.ModuleDict)) and not is_policy(policy):
        return dict(policy.items())
    return None


def is_policy(value: object) -> TypeGuard[Policy]:
    return callable(value) and type(value) is not torch.nn.ModuleDict


def sole(policy: Policies | None) -> Policy | None:
    """`policy`, unless it is a dict of them."""
    return policy if is_policy(policy) else None


def each_of(policy: Policies | None) -> list[object]:
    """The values of a dict of policies, or else `policy` alone."""
    policies = by_agent(policy)
    return list(policies.values()) if policies else [policy]

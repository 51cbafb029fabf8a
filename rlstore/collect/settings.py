"""The arguments of a collector that are the same in each of its processes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import TensorDict

from rlstore.collect.dtypes import Dtypes
from rlstore.schema.keys import Key

Policy = Callable[[TensorDict], object]
"""Writes "action" into the TensorDict that it is called on, or returns one or a dict with it."""

State = dict[Key, torch.Tensor]
"""What a policy carries from step to step."""


@dataclass(frozen=True)
class Settings:
    """A collector's checked arguments.

    `device` is where a policy without parameters gets its input. None is the environment's.
    `info` has the default of each value that is kept from the environments' infos.
    """

    max_steps: int | None
    initial_state: State
    dtypes: Dtypes
    seed: int | None
    device: torch.device | None
    info: dict[Key, object]

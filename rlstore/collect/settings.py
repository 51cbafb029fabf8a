"""The arguments of a collector that are the same in each of its processes."""

from dataclasses import dataclass

import torch

from rlstore.collect.actor import State
from rlstore.collect.dtypes import Dtypes


@dataclass(frozen=True)
class Settings:
    """`device` is for the input of a policy without parameters. None is the environment's."""

    max_steps: int | None
    initial_state: State
    dtypes: Dtypes
    seed: int | None
    device: torch.device | None

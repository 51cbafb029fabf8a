"""Collects from PettingZoo's environments, whose agents act at once or take turns."""

from collections.abc import Sequence

import numpy as np
from pettingzoo import AECEnv

from rlstore.collect.agents.crew import AgentLoop
from rlstore.collect.agents.groups import ZooEnv
from rlstore.collect.agents.parallel import ParallelLoop
from rlstore.collect.agents.turns import TurnLoop
from rlstore.collect.settings import Policies, Settings


def open_loop(
    envs: Sequence[ZooEnv],
    streams: np.ndarray,
    policy: Policies | None,
    seed: int | None,
    action_seed: int | None,
    settings: Settings,
) -> AgentLoop:
    """Reset the environments, the first with `seed`, and return the loop that suits them."""
    seeds = [None if seed is None else seed + i for i in range(len(envs))]
    kind = TurnLoop if isinstance(envs[0], AECEnv) else ParallelLoop
    return kind(envs, streams, policy, seeds, action_seed, settings)

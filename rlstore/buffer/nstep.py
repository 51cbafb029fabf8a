"""n-step returns, worked out when a batch is drawn."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlstore.devices import CPU
from rlstore.errors import DtypeError, EntryError
from rlstore.samplers.chains import Chains
from rlstore.schema.arrays import Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.parts import Payload, beside, on_host
from rlstore.storage.contents import Contents

REWARD = ("next", "reward")
STEPS = "steps_to_next_obs"


class Sums(NamedTuple):
    """What n-step changes in a batch. Both are flat, and shaped like the reward."""

    reward: Tensor | None  # None if it is the stored one
    steps: Array


class NStep:
    """`reward = Σ gamma**k · reward[t + k]`, over up to n linked steps."""

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = n, gamma
        self._lags = np.arange(n)[:, None]
        self._discounts = gamma ** self._lags.astype(np.float64)

    def check(self, schema: Schema) -> None:
        if REWARD not in schema.fields:
            raise EntryError(
                'n_step and gamma sum ("next", "reward"), and the item has none. '
                'Nothing was written.\nPut the reward under "next".'
            )
        spec = schema.fields[REWARD].spec
        if spec.kind != "dense" or spec.dtype.is_complex:
            raise DtypeError(
                f'n_step sums ("next", "reward") over steps, so it must be real and of one shape, '
                f"but is {spec.kind} {spec.shape_text}. Nothing was written.\n"
                "Keep a reward for each agent under another key, and the team's here."
            )

    def read(
        self, contents: Contents, chains: Chains | None, slots: Array, padding: np.ndarray | None
    ) -> tuple[Payload, Sums]:
        """The items at `slots`, with "next" from the last step summed."""
        schema = contents.schema
        position = schema.positions[REWARD][0]
        shape, dtype = schema.parts[position][:2]
        reward = None
        if chains is None or self.n == 1:
            payload, steps = contents.read(slots, None, padding), np.ones(len(slots), np.int64)
        else:
            slots = on_host(slots)
            chains.catch_up()
            chain, steps = chains.ahead(slots, self.n)
            payload = contents.read(slots, chain[-1], padding)
            (reward,) = contents.read_parts([position], chain.ravel())
        if padding is not None:
            steps[padding] = 0
        if reward is not None:
            reward = self._sum(reward, dtype, steps).reshape(len(steps), *shape)
            reward = torch.as_tensor(reward, device=contents.memory.device or CPU)
        return payload, Sums(reward, steps.repeat(math.prod(shape)).reshape(len(steps), *shape))

    def _sum(self, rewards: Array, dtype: torch.dtype, steps: np.ndarray) -> Array:
        """Add up `[n * batch, ...]` rewards. A NaN that has no weight isn't added."""
        weights = ((self._lags < steps) * self._discounts)[:, :, None]
        size = (self.n, len(steps), math.prod(rewards.shape[1:]))
        if isinstance(rewards, np.ndarray) and dtype in (torch.float32, torch.float64):
            with np.errstate(all="ignore"):
                terms = np.where(weights > 0, rewards.reshape(size), 0) * weights
                return terms.sum(0).astype(rewards.dtype)
        rewards = to_tensor(rewards, dtype).view(size)
        # Not every device has float64.
        weights = beside(weights.astype("f8" if dtype is torch.float64 else "f4"), rewards)
        total = (rewards.to(weights.dtype) * weights).where(weights > 0, 0.0).sum(0)
        return total.to(summed_dtype(dtype))


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of a sum of rewards: their own, unless it has no fractions or would soon overflow."""
    return dtype if dtype in (torch.bfloat16, torch.float64) else torch.float32

"""n-step returns, worked out when a batch is drawn."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    steps: np.ndarray


class NStep:
    """`reward = Σ gamma**k · reward[t + k]`, over up to n linked steps."""

    def __init__(self, n: int, gamma: float) -> None:
        self._n = n
        self._discounts = gamma ** np.arange(n, dtype=np.float64)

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
        if chains is None or self._n == 1:
            real = np.ones((len(slots), 1), bool)
            payload, reward = contents.read(slots), None
        else:
            slots = on_host(slots)
            chain = chains.follow(slots, self._n)
            real = chain >= 0
            chain = np.where(real, chain, slots[:, None])
            payload = contents.read(slots, chain[np.arange(len(slots)), real.sum(1) - 1])
            reward = contents.readers[position](chain.ravel())
        if padding is not None:
            real[padding] = False
        if reward is not None:
            reward = self._sum(to_tensor(reward, dtype), real).view(len(real), *shape)
        steps = real.sum(1).reshape(-1, *[1] * len(shape))
        return payload, Sums(reward, np.broadcast_to(steps, (len(real), *shape)).copy())

    def _sum(self, rewards: Tensor, real: np.ndarray) -> Tensor:
        weights = beside((real * self._discounts)[:, :, None], rewards)
        terms = rewards.view(*real.shape, rewards[0].numel()) * weights
        # A NaN beyond the end of a chain mustn't reach the sum.
        total = terms.where(weights > 0, 0.0).sum(1)
        return total.to(rewards.dtype if rewards.is_floating_point() else torch.float32)

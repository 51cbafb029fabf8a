"""n-step returns, worked out when a batch is drawn."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlstore import kernels
from rlstore.buffer.agent_sums import STEPS, agent_sums
from rlstore.buffer.stages import Extras, Found, Info, Request, Stage
from rlstore.errors import ArgumentError, DtypeError, EntryError
from rlstore.samplers.chains import Chains
from rlstore.schema.arrays import Array, to_numpy, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import REWARD
from rlstore.schema.parts import beside, on_host
from rlstore.schema.tensordicts import put_at
from rlstore.storage.contents import Contents

SUMS = "sums of rewards"


class NStep(Stage):
    """The read stage that gives a step the reward `Σ gamma**k · reward[t + k]`.

    The sum is over up to n linked steps. The rest of the step's "next" is that of the last one
    summed. In a team's steps, `AgentSums` does the same for each agent.
    """

    adds = (STEPS,)

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma, self.linked = n, gamma, n > 1
        self.name = "n_step and gamma" if n > 1 else "gamma"
        self._discounts = gamma ** np.arange(n, dtype=np.float64)

    def check(self, schema: Schema) -> None:
        if REWARD not in schema.fields:
            raise EntryError(
                'n_step and gamma sum ("next", "reward"), and the item has none. '
                'Nothing was written.\nPut the reward under "next".'
            )
        spec = schema.fields[REWARD].spec.plain
        if spec.kind != "dense" or spec.dtype.is_complex:
            raise DtypeError(
                f'n_step sums ("next", "reward") over steps, so it must be real and of one shape, '
                f"but is {spec.kind} {spec.shape_text}. Nothing was written.\n"
                "If its rows are agents', write rlstore.per_agent(steps)."
            )

    def check_update(self, given: object, schema: Schema) -> None:
        sampled = isinstance(given, Mapping) and STEPS in given.keys()  # noqa: SIM118
        if self.n > 1 and sampled and any(key[:1] == ("next",) for key in schema.fields):
            raise ArgumentError(
                'In a sample with n_step, "next" is that of a later step and its reward is a sum, '
                "so it must not be stored. Nothing was written.\nPass only the keys that you "
                'changed, or batch.exclude("next").'
            )

    def may_have_made(
        self, given: object, contents: Contents, chains: Chains | None, request: Request
    ) -> bool:
        """Whether `given` is a sample whose rewards are still its n-step sums."""
        if not (self.n > 1 and isinstance(given, Mapping) and STEPS in given.keys()):  # noqa: SIM118
            return False
        following, dtype = given.get("next", None), contents.schema.fields[REWARD].dtype
        rewards = following.get("reward", None) if isinstance(following, Mapping) else None
        stored = to_tensor(contents.read_dense(REWARD, request.slots), dtype)
        if type(rewards) is not Tensor or rewards.numel() != stored.numel():
            return False
        request.schema = contents.schema.only((REWARD,))[0]
        found = cast("Array", self.read(contents, chains, request)[SUMS])
        sums = to_tensor(found, summed_dtype(dtype))
        changed = sums != stored
        # An episode may have gone on since the sample, which changes a few of its sums.
        return bool(
            2 * (rewards.to(sums).reshape(sums.shape) == sums)[changed].sum() > changed.sum()
        )

    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        spec = contents.schema.fields[REWARD].spec
        shape = cast("tuple[int, ...]", spec.shape)
        extras: Extras = {}
        if chains is None or self.n == 1:
            steps = np.ones(len(request.slots), np.int64)
        else:
            request.slots = on_host(request.slots)  # type: ignore[arg-type]
            chains.catch_up()
            chain, steps = chains.ahead(request.slots, self.n)
            request.next_slots = chain[-1]
        if request.draw.padding is not None:
            steps[request.draw.padding] = 0
        if request.next_slots is not None:
            if REWARD in request.schema.fields:
                rewards = contents.read_dense(REWARD, chain.ravel())
                extras[SUMS] = self._sum(rewards, spec.dtype, steps)
            for group in agent_sums(contents.schema, request.schema):
                extras |= group.read(contents, chain, steps, self._sum)
        return extras | {STEPS: steps.repeat(math.prod(shape)).reshape(len(steps), *shape)}

    def finish(self, batch: TensorDict, found: Found) -> Info:
        steps, output = found.array(STEPS), found.output
        size = (*found.draw.shape, *steps.shape[1:])
        if SUMS in found.extras:
            dtype = summed_dtype(found.schema.fields[REWARD].dtype)
            put_at(batch, REWARD, output.tensor(found.array(SUMS).reshape(size), dtype))
        for group in agent_sums(found.stored, found.schema) if self.n > 1 else ():
            dtype = found.stored.fields[*group.prefix, "reward"].dtype
            group.finish(batch, found, summed_dtype(dtype))
        return {STEPS: output.later(steps.reshape(size))}

    def on_card(self, contents: Contents) -> Stage | None:
        from rlstore.buffer.card import CardNStep

        has_agents = self.n > 1 and agent_sums(contents.schema, contents.schema)
        return None if has_agents else CardNStep.like(self, contents)

    def _sum(self, rewards: Array, dtype: torch.dtype, steps: np.ndarray) -> Array:
        """Add up `[n * batch, ...]` rewards. A NaN that has no weight isn't added."""
        shape, in_numpy = (len(steps), *rewards.shape[1:]), isinstance(rewards, np.ndarray)
        size = (self.n, len(steps), math.prod(shape[1:]))
        if isinstance(rewards, np.ndarray) and dtype in (torch.float32, torch.float64):
            sums = np.empty(size[1:], rewards.dtype)
            kernels.chains.add_up(rewards.reshape(size), self._discounts, steps, sums)
            return sums.reshape(shape)
        weights = ((np.arange(self.n)[:, None] < steps) * self._discounts[:, None])[:, :, None]
        rewards = to_tensor(rewards, dtype).view(size)
        # Not every device has float64.
        factors = beside(weights.astype("f8" if dtype is torch.float64 else "f4"), rewards)
        total = (rewards.to(factors.dtype) * factors).where(factors > 0, 0.0).sum(0)
        total = total.to(summed_dtype(dtype)).view(shape)
        return to_numpy(total) if in_numpy else total


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a sum of rewards: their own, unless it is an integer or could overflow."""
    return dtype if dtype in (torch.bfloat16, torch.float64) else torch.float32

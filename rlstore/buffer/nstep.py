"""n-step returns, worked out when a batch is drawn."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlstore.buffer.options import Options
from rlstore.buffer.stages import Extras, Found, Info, Request, Stage
from rlstore.errors import ArgumentError, DtypeError, EntryError
from rlstore.samplers.chains import Chains
from rlstore.schema.arrays import Array, to_numpy, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import show
from rlstore.schema.parts import beside, on_host
from rlstore.schema.tensordicts import put_at
from rlstore.storage.contents import Contents

REWARD = ("next", "reward")
STEPS = "steps_to_next_obs"
SUMS = "sums of rewards"


class NStep(Stage):
    """The read stage that gives a step the reward `Σ gamma**k · reward[t + k]`.

    The sum is over up to n linked steps. The rest of the step's "next" is that of the last one
    summed.
    """

    adds = (STEPS,)
    _summable: Schema | None = None  # the last that was found to have no agents' rewards

    @classmethod
    def asked_for(cls, options: Options) -> "NStep | None":
        return None if options.gamma is None else cls(options.n_step, options.gamma)

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma, self.linked = n, gamma, n > 1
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

    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        if request.schema is not self._summable and self.n > 1:
            _check_agents(request.schema)
            self._summable = request.schema
        position = contents.schema.positions[REWARD][0]
        shape, dtype, *_ = contents.schema.parts[position]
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
        if request.next_slots is not None and REWARD in request.schema.fields:
            sums = self._sum(contents.read_fixed(position, chain.ravel()), dtype, steps)
            sums = (
                to_numpy(sums) if isinstance(sums, Tensor) and not contents.memory.device else sums
            )
            extras[SUMS] = sums.reshape(len(steps), *shape)
        return extras | {STEPS: steps.repeat(math.prod(shape)).reshape(len(steps), *shape)}

    def finish(self, batch: TensorDict, found: Found) -> Info:
        steps, output = found.array(STEPS), found.output
        size = (*found.draw.shape, *steps.shape[1:])
        if SUMS in found.extras:
            dtype = summed_dtype(found.schema.fields[REWARD].dtype)
            put_at(batch, REWARD, output.tensor(found.array(SUMS).reshape(size), dtype))
        return {STEPS: output.later(steps.reshape(size))}

    def on_card(self, contents: Contents) -> Stage | None:
        from rlstore.buffer.card import CardNStep

        return CardNStep.like(self, contents)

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
        factors = beside(weights.astype("f8" if dtype is torch.float64 else "f4"), rewards)
        total = (rewards.to(factors.dtype) * factors).where(factors > 0, 0.0).sum(0)
        return total.to(summed_dtype(dtype))


def _check_agents(schema: Schema) -> None:
    """Refuse to give the agents of one step the rewards of those of a later one, unsummed."""
    for key, field in schema.fields.items():
        if key[:2] == ("next", "agents") and key[-1] == "reward" and field.spec.kind == "ragged":
            raise DtypeError(
                f"n_step can't sum {show(key)}, since its agents come and go.\nFor each agent's "
                "returns, write rlstore.per_agent(steps) to the buffer. For the team's alone, "
                'write steps.exclude(("next", "agents")), or sample with keys= that leave it out.'
            )


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of a sum of rewards: their own, unless it has no fractions or would soon overflow."""
    return dtype if dtype in (torch.bfloat16, torch.float64) else torch.float32

"""Draws and n-step sums for a storage that keeps a board on its card."""

import math
from typing import Any

import numpy as np
import torch

from rlstore.buffer.nstep import REWARD, NStep, Sums, summed_dtype
from rlstore.kernels import fused
from rlstore.kernels.fused import lookahead
from rlstore.kernels.fused.launch import POINTERS, launch
from rlstore.samplers.base import Drawer, Sampler
from rlstore.samplers.card import CardPasses, CardPrioritized, CardSlices, CardUniform
from rlstore.samplers.chains import Chains
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.slices import SliceSampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.schema.parts import Payload
from rlstore.storage.contents import Contents
from rlstore.transfer.base import Undrawn


def placed(
    sampler: Sampler, nstep: NStep | None, contents: Any
) -> tuple[Drawer, NStep | None] | None:
    """The twins on the card of a buffer's sampler and n-step, if both have one that works."""
    from rlstore.buffer.twins import draws_agree, sums_agree

    board, linker, device = contents.board, contents.linker, contents.memory.device
    if nstep:
        rewards = contents.parts[contents.schema.positions[REWARD][0]].array
        if rewards.dtype not in POINTERS or not rewards.numel():
            return None
        if nstep.n > 1 and not fused.usable(sums_agree, device):
            return None
        nstep = CardNStep(nstep.n, nstep.gamma)
    if type(sampler) is RandomSampler:
        return CardUniform(sampler, board), nstep
    if type(sampler) is SamplerWithoutReplacement:
        return CardPasses(sampler, board), nstep
    if type(sampler) is PrioritizedSampler and fused.usable(draws_agree, device):
        return CardPrioritized(sampler, board), nstep
    if isinstance(sampler, SliceSampler) and fused.usable(draws_agree, device):
        return CardSlices(sampler, board, linker.links, linker.after), nstep
    return None


class CardNStep(NStep):
    """One launch draws the slots if need be, follows their links and sums their rewards."""

    def read(
        self, contents: Contents, chains: Chains | None, slots: Any, padding: np.ndarray | None
    ) -> tuple[Payload, Sums]:
        held: Any = contents
        rewards = held.parts[contents.schema.positions[REWARD][0]].array
        undrawn = type(slots) is Undrawn
        index = slots.index if undrawn else slots
        steps = index.new_empty((len(index), *rewards.shape[1:]))
        if self.n == 1:
            payload = contents.read(slots)
            torch.ge(index.view(-1, *[1] * (steps.ndim - 1)).expand_as(steps), 0, out=steps)
            return payload, Sums(None, steps)
        sums = torch.empty_like(steps, dtype=summed_dtype(rewards.dtype))
        lasts = torch.empty_like(index)
        sides = rewards, sums
        if rewards.dtype is torch.bfloat16:
            sides = rewards.view(torch.int16), sums.view(torch.int16)
        lottery = slots.lottery if undrawn else (held.board.address, len(rewards), 0, 0, 0)
        sizes = (len(index), math.prod(rewards.shape[1:]), self.n, undrawn)
        grid = (-(-steps.numel() // lookahead.BLOCK.value), 1, 1)
        arguments = index, held.linker.after, *sides, steps, lasts, lottery, sizes, self.gamma
        launch(lookahead.look_ahead, grid, index.device, *arguments)
        return contents.read(index, lasts), Sums(sums, steps)

"""Draws and n-step sums for a storage that keeps a board on its card."""

import math
from typing import Any

import torch

from rlstore.buffer.nstep import STEPS, SUMS, NStep, summed_dtype
from rlstore.buffer.stages import Extras, Request, Stage
from rlstore.kernels import fused
from rlstore.kernels.fused import lookahead
from rlstore.kernels.fused.launch import POINTERS, launch
from rlstore.samplers.base import BaseSampler, Drawer
from rlstore.samplers.card import CardPasses, CardPrioritized, CardSlices, CardUniform
from rlstore.samplers.chains import Chains
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.slices import SliceSampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.schema.keys import REWARD
from rlstore.storage.card_linker import CardLinker
from rlstore.storage.contents import Contents
from rlstore.transfer.base import Undrawn


def placed(
    sampler: BaseSampler, stages: list[Stage], contents: Contents
) -> tuple[Drawer, list[Stage]] | None:
    """The twins on the card of a buffer's sampler and read stages, if each has one that works."""
    from rlstore.buffer.twins import draws_agree

    board, linker = contents.board, contents.linker
    assert board is not None
    twins = [twin for stage in stages if (twin := stage.on_card(contents))]
    plain = {RandomSampler.name: CardUniform, SamplerWithoutReplacement.name: CardPasses}
    if len(twins) < len(stages):
        return None
    if sampler.name in plain:
        return plain[sampler.name](sampler, board), twins
    if not (isinstance(sampler, SliceSampler) or sampler.name == PrioritizedSampler.name):
        return None
    if isinstance(sampler, SliceSampler) and (sampler.burn_in or sampler.cross_episodes):
        return None
    if not fused.usable(draws_agree, board.tensor.device):
        return None
    if isinstance(sampler, SliceSampler):
        assert isinstance(linker, CardLinker)
        return CardSlices(sampler, board, linker.links, linker.after), twins
    assert isinstance(sampler, PrioritizedSampler)
    return CardPrioritized(sampler, board), twins


class CardNStep(NStep):
    """The twin on a card of `NStep`.

    One launch draws the slots if need be, follows their links and sums their rewards.
    """

    @classmethod
    def like(cls, stage: NStep, contents: Contents) -> "CardNStep | None":
        from rlstore.buffer.twins import sums_agree

        rewards = _rewards(contents)
        if rewards.dtype not in POINTERS or not rewards.numel():
            return None
        works = stage.n == 1 or fused.usable(sums_agree, rewards.device)
        return cls(stage.n, stage.gamma) if works else None

    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        rewards, slots = _rewards(contents), request.slots
        index: Any = slots.out if (undrawn := isinstance(slots, Undrawn)) else slots
        steps = index.new_empty((index.shape[0], *rewards.shape[1:]))
        if self.n == 1:
            if undrawn:
                return {STEPS: steps.fill_(1)}
            real = index.view(-1, *[1] * (steps.ndim - 1)).expand_as(steps)
            return {STEPS: torch.ge(real, 0, out=steps)}
        sums = torch.empty_like(steps, dtype=summed_dtype(rewards.dtype))
        request.slots, request.next_slots = index, (lasts := torch.empty_like(index))
        sides = rewards, sums
        if rewards.dtype is torch.bfloat16:
            sides = rewards.view(torch.int16), sums.view(torch.int16)
        lottery: tuple[int, ...] = (contents.board.address, rewards.shape[0], 0, 0, 0)  # type: ignore[union-attr]
        lottery = slots.lottery if isinstance(slots, Undrawn) else lottery
        sizes = (index.shape[0], math.prod(rewards.shape[1:]), self.n, undrawn)
        grid = (-(-steps.numel() // lookahead.BLOCK.value), 1, 1)
        arguments = index, contents.linker.after, *sides, steps, lasts, lottery, sizes, self.gamma  # type: ignore[union-attr]
        launch(lookahead.look_ahead, grid, index.device, *arguments)
        return {STEPS: steps, SUMS: sums} if REWARD in request.schema.fields else {STEPS: steps}


def _rewards(contents: Contents) -> torch.Tensor:
    return contents.parts[contents.schema.positions[REWARD][0]].array  # type: ignore[attr-defined]

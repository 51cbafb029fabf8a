"""Holds the kernels that draw and sum against the host's loops, on one device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from rlstore.buffer import inputs
from rlstore.buffer.core import Core, Drawn, Want
from rlstore.buffer.intake import Intake
from rlstore.buffer.options import Options
from rlstore.memory.base import Memory
from rlstore.samplers.base import BaseSampler, Draw
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.slices import PrioritizedSliceSampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.schema.parts import all_on_host
from rlstore.storage.twins import batches, storages

_COUNT = 300  # so that a draw takes several programs


def sums_agree(device: torch.device) -> bool:
    """Whether the items that the card draws uniformly, or is given, get the host's n-step sums."""
    host, card = _cores(device, RandomSampler, 3)
    for batch in batches():
        for core in (host, card):
            core.extend(inputs.many_items(batch))
        drawn = _drawn(card)
        (slots,) = all_on_host(drawn.draw.info["index"])
        contents = host.storage.contents
        assert contents is not None
        expected = host.fetch(contents, Draw(slots, slots.shape, {"index": slots}), Want(1), None)
        if not _close(_arrays(expected), _arrays(drawn)):
            return False
    return _agree(device, SamplerWithoutReplacement, 3)


def draws_agree(device: torch.device) -> bool:
    """Whether the same priorities and random numbers give the same items and slices."""
    slices = partial(PrioritizedSliceSampler, slice_len=3, strict_length=False)
    return _agree(device, PrioritizedSampler, 1) and _agree(device, slices, 1)


def _cores(device: torch.device, sampler: Callable[[], BaseSampler], n_step: int) -> list[Core]:
    options = Options(None, None, False, None, "td_error", n_step, 0.9, False, None)
    cores = [Core(each, Intake(options, sampler()), 0, Memory()) for each in storages(device)]
    for core in cores:
        core.memory.change(core.bind)
        core.storage.attach(core, core.intake.linked, shared=False)
    return cores


def _agree(device: torch.device, sampler: Callable[[], BaseSampler], n_step: int) -> bool:
    return _close(*map(_samples, _cores(device, sampler, n_step)))


def _samples(core: Core) -> list[np.ndarray]:
    found = []
    for batch in batches():
        slots = core.extend(inputs.many_items(batch))[::3].copy()
        core.update_priority(slots, slots % 7 / 2, None)
        found += _arrays(_drawn(core))
    return found


def _drawn(core: Core) -> Drawn:
    drawn = core.draw(Want(_COUNT), None)
    assert isinstance(drawn, Drawn)
    return drawn


def _arrays(drawn: Drawn) -> list[np.ndarray]:
    named = {**drawn.draw.info, **(drawn.extras or {})}
    return all_on_host(*drawn.payload, *(named[name] for name in sorted(named)))  # type: ignore[arg-type]


def _close(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    return all(np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(ours, theirs, strict=True))

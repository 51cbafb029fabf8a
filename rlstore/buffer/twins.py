"""Holds the kernels that draw and sum against the host's loops, on one device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from rlstore.buffer import inputs
from rlstore.buffer.core import Core
from rlstore.buffer.options import Options
from rlstore.columns.memory import Memory
from rlstore.samplers.base import Sampler
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.slices import PrioritizedSliceSampler
from rlstore.schema.parts import all_on_host
from rlstore.storage.twins import batches, storages

_COUNT = 300  # so that a draw takes several programs


def sums_agree(device: torch.device) -> bool:
    """Whether the same items get the same n-step sums."""
    return _agree(device, SamplerWithoutReplacement, 3)


def draws_agree(device: torch.device) -> bool:
    """Whether the same priorities and random numbers give the same items and slices."""
    slices = partial(PrioritizedSliceSampler, slice_len=3, strict_length=False)
    return _agree(device, PrioritizedSampler, 1) and _agree(device, slices, 1)


def _agree(device: torch.device, sampler: Callable[[], Sampler], n_step: int) -> bool:
    options = Options(None, None, False, None, "td_error", n_step, 0.5, False, None)
    cores = [Core(storage, sampler(), options, 0, Memory()) for storage in storages(device)]
    pairs = zip(*map(_samples, cores), strict=True)
    return all(np.allclose(theirs, ours, rtol=1e-6, atol=0) for theirs, ours in pairs)


def _samples(core: Core) -> list[np.ndarray]:
    core.memory.change(core.bind)
    core.storage.attach(core, core.linked, shared=False)
    found = []
    for batch in batches():
        slots = core.extend(inputs.many_items(batch))[::3].copy()
        if core.prioritized:
            core.update(slots, slots % 7 / 2, None)
        drawn: Any = core.draw(_COUNT, None)
        info = [array for _, array in sorted(drawn.draw.info.items())]
        arrays = all_on_host(*drawn.payload, *info, *drawn.sums)
        found += [array for array in arrays if array is not None]
    return found

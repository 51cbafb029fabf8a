"""Sampling of consecutive steps of one stream."""

from collections.abc import Callable

import numpy as np
import torch

from rlstore.arguments import flag, only_in_torchrl, whole
from rlstore.disk.streams import Json, Source
from rlstore.errors import ArgumentError
from rlstore.samplers.base import Binding, Draw
from rlstore.samplers.chains import Change
from rlstore.samplers.joins import across_episodes
from rlstore.samplers.priorities import VANISHED, Prioritized
from rlstore.samplers.random import Random
from rlstore.samplers.windows import STREAM_HINT, WindowSampler
from rlstore.slots.base import Slots

MAX_SLICE = 10_000_000
_TORCHRL = """num_slices traj_key end_key end_keys truncated_key init_key cache_values compile span
    use_gpu pad_output output_layout slice_end_key time_dim_name replacement max_capacity dtype
    max_priority_within_buffer"""
_UNSET = -1.0


class SliceSampler(WindowSampler):
    """A sampler of consecutive steps, in batches of size `[n, slice_len]`.

    Each stored window of so many steps has the same chance.

    Args:
        slice_len: the number of consecutive steps.
        strict_length: if False, an episode of which fewer steps are stored is a window too. It is
            padded at the end with zeros and index -1, and `"step_mask"` marks the real steps.
        burn_in: so many of the `slice_len` steps come before the window, to warm up a recurrent
            state. Where too few are stored, the slice is padded at the start.
        cross_episodes: go on from a step that is done to the first of its stream's next episode.
    """

    name = "SliceSampler"
    _burn_in, _crosses = 0, False  # for a sampler that 0.1 pickled

    @only_in_torchrl(_TORCHRL)
    def __init__(
        self,
        *,
        slice_len: int,
        strict_length: bool = True,
        burn_in: int = 0,
        cross_episodes: bool = False,
    ) -> None:
        self._slice_len = whole("slice_len", slice_len, 1, MAX_SLICE)
        self._strict = flag("strict_length", strict_length)
        self._burn_in = whole("burn_in", burn_in, 0)
        self._crosses = flag("cross_episodes", cross_episodes)
        if self._burn_in >= self._slice_len:
            raise ArgumentError(
                f"slice_len counts the burn-in too, so burn_in={burn_in} leaves none of its "
                f"{slice_len} steps to learn from. Pass slice_len={burn_in + slice_len}."
            )
        if self._burn_in or not strict_length:
            self.adds = (*self.adds, "step_mask")

    @property
    def slice_len(self) -> int:
        """The number of steps in a slice, with any burn-in."""
        return self._slice_len

    @property
    def burn_in(self) -> int:  # type: ignore[override]
        return self._burn_in

    @property
    def cross_episodes(self) -> bool:
        return self._crosses

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self._burn_in or self._crosses else 1

    @property
    def window(self) -> int:  # type: ignore[override]
        return self._slice_len

    def check(self, capacity: int, batch_size: int | None, distinct: bool) -> None:
        if self._strict and self._slice_len - self._burn_in > capacity:
            raise ArgumentError(
                f"A storage of {capacity} items never holds a slice of {self._slice_len} steps. "
                "Lower slice_len, or raise max_size."
            )

    def bind(self, binding: Binding) -> None:
        self._reach = binding.memory.block("reach", (binding.slots.capacity,), torch.int64)
        if self._crosses and binding.chains:
            binding = binding._replace(chains=across_episodes(binding.chains, binding.memory))
        super().bind(binding)

    def _windows(self, change: Change) -> np.ndarray:
        slots = self.chains.windows(change.new, self._slice_len - self._burn_in - 1, self._reach)
        return slots if self._strict else np.concatenate([slots, change.heads % self.ring.capacity])

    def why_no_window(self) -> str:
        run, steps = "stream" if self._crosses else "episode", self._slice_len - self._burn_in
        return (
            f"No {run} has {steps} consecutive steps stored: the longest has "
            f"{self.chains.longest()}.\nAdd more, lower slice_len, or pass strict_length=False. "
            + STREAM_HINT
        )

    def draw(self, count: int, random: Random) -> Draw:
        starts = self.tree.draw(random.host.random(count))
        index = self.chains.follow(starts, self._slice_len, self._burn_in)
        info, slots, padding = {"index": index}, index, None
        if self._burn_in or not self._strict:
            info["step_mask"] = real = index >= 0
            if not real.all():
                slots, padding = np.where(real, index, starts[:, None]), ~real.ravel()
        return Draw(slots.ravel(), index.shape, info, padding, [None, "time"])

    def arguments(self) -> Json:
        newer = {"burn_in": self._burn_in, "cross_episodes": self._crosses}
        given = {name: value for name, value in newer.items() if value}
        return {"slice_len": self._slice_len, "strict_length": self._strict, **given}


class PrioritizedSliceSampler(Prioritized, SliceSampler):
    """A `SliceSampler` that draws windows by priority (Kapturowski et al., 2019).

    A priority belongs to a window and is kept at its first step, which follows any burn-in. The
    weight is constant along time.

    Args:
        slice_len, strict_length, burn_in, cross_episodes: as for `SliceSampler`.
        alpha, beta, eps: as for `PrioritizedSampler`.
        reduction: how the errors of a window's real steps make its priority: `"max"`, `"mean"`, or
            a number η for η·max + (1−η)·mean.
    """

    name = "PrioritizedSliceSampler"

    @only_in_torchrl(_TORCHRL)
    def __init__(
        self,
        *,
        slice_len: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        reduction: str | float = "max",
        strict_length: bool = True,
        burn_in: int = 0,
        cross_episodes: bool = False,
    ) -> None:
        Prioritized.__init__(self, alpha, beta, eps, reduction)
        SliceSampler.__init__(
            self,
            slice_len=slice_len,
            strict_length=strict_length,
            burn_in=burn_in,
            cross_episodes=cross_episodes,
        )

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        ring, memory = self.ring, binding.memory
        self._bind_peak(memory)
        # A step can get its priority before its window is complete, so these are kept apart.
        self._given = memory.block("given", (ring.capacity,), torch.float64)
        self._open = memory.block("open", (ring.capacity,), torch.bool)
        self._given_to = memory.block("given.to", (1,), torch.int64).data

    def _masses(self, change: Change, gone: np.ndarray, opened: np.ndarray) -> np.ndarray:
        self._given[self.ring.by_age(self._given_to[0])] = _UNSET
        self._given_to[0] = self.ring.next
        self._open[slice(None) if change.anew else gone] = False
        self._open[opened] = True
        masses = self._given[opened]
        masses[masses < 0] = self._new_mass()
        self._given[opened] = masses
        return masses

    def known(self) -> tuple[range, np.ndarray]:
        return range(self._given_to[0]), self._given

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        backwards = np.flatnonzero(slots >= 0)[::-1]
        slots, last = np.unique(slots[backwards], return_index=True)
        self._given[slots] = masses = masses[backwards[last]]
        self.tree.assign(np.where(self._open[slots], slots, -1), masses)

    def why_no_window(self) -> str:
        return VANISHED if self._open.any() else SliceSampler.why_no_window(self)

    def draw(self, count: int, random: Random) -> Draw:
        draw = SliceSampler.draw(self, count, random)
        info: dict[str, np.ndarray] = draw.info  # type: ignore[assignment]
        index = info["index"]
        weights = self._weights(index[:, self._burn_in, None]).repeat(index.shape[1], 1)
        generations = self.generations.of(index)
        info.update(priority_weight=weights, index_generation=generations)
        return draw

    def reset(self) -> None:
        self._peak[:] = 0
        self._given_to[0] = self.ring.first

    def arguments(self) -> Json:
        return {**SliceSampler.arguments(self), **Prioritized.arguments(self)}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        def adopt(masses: np.ndarray) -> None:
            self._given[: len(masses)] = masses
            self._given_to[0] = slots.next

        return self._read(source, slots, _UNSET, adopt)

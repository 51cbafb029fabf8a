"""A simulator's actions: a policy's, checked on the device, or random ones drawn there."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlstore.collect.bundles import SpaceLeaf
from rlstore.collect.masks import MASK, DeviceMasks, masks_among
from rlstore.collect.spaces import layout_of
from rlstore.collect.tensors.alarms import Alarms
from rlstore.collect.tensors.observations import leaves_of
from rlstore.errors import RangeError, UnsupportedError
from rlstore.schema.arrays import is_plain
from rlstore.schema.field import Spec
from rlstore.schema.keys import show

_DRAWS = 2**62
_DENSE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Actions:
    """The leaves of one environment's action space, for `count` environments.

    `observations` describes the leaves of an observation, some of which may be an action mask.
    """

    def __init__(
        self,
        space: spaces.Space,
        observations: Sequence[Spec],
        count: int,
        device: torch.device,
        seed: int | None,
        alarms: Alarms,
    ) -> None:
        layout = layout_of(space, ("action",))
        self._space, self.specs = space, layout.specs
        if not all(isinstance(leaf, _DENSE) for leaf in _leaf_spaces(space)):
            raise UnsupportedError(
                f"The simulator has the action space {space!r}, but takes tensors of one shape.\n"
                "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or a Tuple."
            )
        pairs = zip(layout.leaves, _leaf_spaces(space), strict=True)
        self.leaves = [ActionLeaf(*pair, count, device, alarms) for pair in pairs]
        self._generator = torch.Generator("cpu" if device.type == "meta" else device)
        self._generator.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
        self._masks, self._device = DeviceMasks(layout, self._generator, device), device
        self._observed = masks_among(observations)

    def random(self, observation: list[Tensor], info: object) -> list[Tensor]:
        """A sample of the space, among what a mask in `observation` or `info` allows."""
        action = [leaf.random(self._generator) for leaf in self.leaves]
        if self._masks and self._observed:
            self._masks.obey(action, {key: observation[i] for key, i in self._observed.items()})
        elif self._masks and isinstance(info, Mapping) and info.get(MASK) is not None:
            leaves = leaves_of(info[MASK], ()).items()
            self._masks.obey(
                action, {k: torch.as_tensor(x, device=self._device) for k, x in leaves}
            )
        return action

    def build(self, bundles: list[Tensor]) -> object:
        """The bundles in the dicts and tuples of the space."""
        return _nested(self._space, iter(bundles))


class ActionLeaf:
    """Checks and draws the actions of a Box or a discrete space, on a device."""

    def __init__(
        self, leaf: SpaceLeaf, space: spaces.Space, count: int, device: torch.device, alarms: Alarms
    ) -> None:
        self.key, self._leaf, self._alarms = leaf.key, leaf, alarms
        self._shape, self._device = (count, *leaf.spec.unit), device
        self._dtype = leaf.spec.dtype
        low, high = (np.asarray(x) for x in leaf.limits or (space.low, space.high))
        self._low, self._high = (torch.tensor(x, device=device) for x in (low, high))
        self._below, self._above = self._low.isfinite(), self._high.isfinite()
        if not self._dtype.is_floating_point:
            choices = np.minimum(high.astype(object) - low.astype(object) + 1, _DRAWS, dtype=object)
            self._choices = torch.tensor(np.asarray(choices, np.int64), device=device)
        self._bounded = bool(np.isfinite(low).all() and np.isfinite(high).all())

    def action(self, value: object, count: int) -> Tensor:
        """What a policy wrote, in memory of its own, which the simulator may keep or edit."""
        if not (is_plain(value) and value.shape == self._shape):
            # The host converts it, or refuses it.
            return torch.from_numpy(self._leaf.action(value, count)).to(self._device)
        value = value.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        value = self._alarms.cast(self.key, value, self._dtype)
        if self._leaf.limits is not None:
            outside = (value < self._low) | (value > self._high)
            self._alarms.watch(("range", self.key), outside, lambda: self._refuse(value))
        return value

    def _refuse(self, latest: Tensor) -> None:
        self._leaf.check_limits(latest.numpy(force=True))  # it shows the value, if that is here
        raise RangeError(
            f"In an earlier step, the policy wrote a value in {show(self.key)} that is outside "
            f"its space.\nChoose from {self._low.tolist()} to {self._high.tolist()}."
        )

    def random(self, generator: torch.Generator) -> Tensor:
        """Draws as Gymnasium's `sample` does: uniform, or normal or exponential where unbounded."""
        low, high, dtype = self._low, self._high, self._dtype
        shape, device = self._shape, self._device
        if not dtype.is_floating_point:
            drawn = torch.randint(_DRAWS, shape, generator=generator, device=device)
            return drawn.remainder_(self._choices).add_(low.long()).to(dtype)
        share = torch.rand(shape, generator=generator, dtype=dtype, device=device)
        # Unlike `low + share * (high - low)`, this can't overflow.
        uniform = (low * (1 - share) + high * share).clamp_(low, high)
        if self._bounded:
            return uniform
        tail = -(-share).log1p()
        normal = torch.randn(shape, generator=generator, dtype=dtype, device=device)
        return torch.where(
            self._below,
            torch.where(self._above, uniform, low + tail),
            torch.where(self._above, high - tail, normal),
        )


def _leaf_spaces(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaf_spaces(part)
    else:
        yield space


def _nested(space: spaces.Space, bundles: Iterator[Tensor]) -> object:
    if isinstance(space, spaces.Dict):
        return {name: _nested(part, bundles) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, bundles) for part in space)
    return next(bundles)

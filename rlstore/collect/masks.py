"""Random actions that obey an "action_mask", in which a value above 0 marks a legal choice.

A Discrete action has a flag for each choice. A MultiDiscrete one has those of its components in
order: end to end, as rows or as a tuple. The mask of a Dict or a Tuple has the same keys, or is the
flags of all its discrete members end to end. Where nothing is legal the first choice is taken, as
in Gymnasium.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.collect.bundles import Bundle, Limits, SpaceLeaf, numbers
from rlstore.collect.spaces import Layout
from rlstore.errors import DtypeError, EntryError, RangeError, ShapeError
from rlstore.schema.arrays import Array
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, listed, show

MASK = "action_mask"


def mask_in(*places: object) -> object:
    """The mask in the first of `places`, such as an observation and an info, that has one."""
    for place in places:
        if isinstance(place, Mapping) and (mask := place.get(MASK)) is not None:
            return mask
    return None


def masks_among(specs: Sequence[Spec]) -> dict[Key, int]:
    """Which leaves of an observation make up its mask, by their keys within the mask."""
    return {x.key[2:]: i for i, x in enumerate(specs) if x.key[:2] == ("observation", MASK)}


class Masks:
    """Draws legal values, uniformly, for the discrete leaves of the action space `layout`.

    It is false if there are no such leaves.
    """

    def __init__(self, layout: Layout, seed: int | None) -> None:
        self._layout, self._random = layout, np.random.default_rng(seed)
        self._choices = {
            i: _Choices(leaf, leaf.limits)
            for i, leaf in enumerate(layout.leaves)
            if leaf.limits is not None and leaf.spec.kind == "dense"
        }
        self._size = sum(choices.size for choices in self._choices.values())

    def __bool__(self) -> bool:
        return bool(self._choices)

    def sample(self, mask: object, others: object = None) -> object:
        """One legal action. `others` is an action that gives the parts which `mask` leaves free."""
        layout = self._layout
        action = [x.blank(1) for x in layout.leaves] if others is None else layout.gather([others])
        self.obey_singles(action, [mask])
        return layout.scatter(iter(action))[0]

    def obey_singles(self, action: list[Bundle], masks: Sequence[object]) -> None:
        """`obey`, for a list of each environment's own mask, or None where it has none."""
        rows = [row for row, mask in enumerate(masks) if mask is not None]
        if len(rows) == len(masks) and (stacked := numbers(masks)) is not None:
            self.obey(action, {(): stacked})
            return
        for row in rows:
            self.obey(action, _leaves(masks[row], ()), slice(row, row + 1))

    def obey(
        self, action: Sequence[Any], masks: Mapping[Key, Any], rows: slice = slice(None)
    ) -> None:
        """Overwrite `rows` of the bundles of `action`. `masks` has a bundle for each leaf."""
        flags = {key: self._flat(bundle) for key, bundle in masks.items()}
        if () in flags and len(self._choices) > 1 and flags[()].shape[1] != self._size:
            raise _misfit(flags[()], ("action",), self._size)
        start, unused = 0, dict.fromkeys(flags)
        for i, choices in self._choices.items():
            path = choices.key[1:]
            own = [key for key in flags if not key or key[: len(path)] == path]
            if own == [()] and len(self._choices) > 1:
                legal, start = flags[()][:, start : start + choices.size], start + choices.size
            elif own:
                legal = _joined([flags[key] for key in own])
            else:
                continue
            action[i][rows] = choices.pick(legal, self._noise((len(legal), choices.size)))
            unused = {key: None for key in unused if key not in own}
        if len(unused) == len(flags):
            raise EntryError(
                f'"{MASK}" has the keys {listed(flags)}, but the discrete actions are '
                f"{listed(choices.key for choices in self._choices.values())}.\n"
                "Name each mask like its action."
            )

    def _flat(self, bundle: Bundle | Tensor) -> Array:
        """The flags of each environment in one row. Those that a ragged row lacks are illegal."""
        if isinstance(bundle, list):
            rows = [np.ravel(row) for row in bundle]
            bundle = np.zeros((len(rows), max(self._size, *map(len, rows))))
            for padded, row in zip(bundle, rows, strict=True):
                padded[: len(row)] = row
        if isinstance(bundle, np.ndarray) and bundle.min(initial=0) < 0:
            raise RangeError(
                f'"{MASK}" has the value {bundle.min()}.\nMark each legal action with 1, and each '
                "illegal one with 0."
            )
        return bundle.reshape(len(bundle), -1)

    def _noise(self, shape: tuple[int, int]) -> Array:
        return self._random.random(shape)


class DeviceMasks(Masks):
    """`Masks` for a simulator, whose masks and actions stay on its device."""

    def __init__(self, layout: Layout, generator: torch.Generator, device: torch.device) -> None:
        super().__init__(layout, None)
        self._generator, self._device = generator, device
        for choices in self._choices.values():
            choices.move(device)

    def _noise(self, shape: tuple[int, int]) -> Array:
        return torch.rand(
            shape, generator=self._generator, dtype=torch.float32, device=self._device
        )


class _Choices:
    """The choices of one discrete leaf, numbered through all its components."""

    def __init__(self, leaf: SpaceLeaf, limits: Limits) -> None:
        low, high = (np.broadcast_to(x, leaf.spec.unit).astype(np.int64) for x in limits)
        self.key, self._counts = leaf.key, (high - low + 1).reshape(-1, 1)
        self._low: Array = low
        self.size = int(self._counts.sum())
        self._binary = bool(leaf.spec.unit) and type(limits[0]) is int
        self._columns: Any = None  # made on first use, since a space may be huge and have no mask
        self._device: torch.device | None = None

    def move(self, device: torch.device) -> None:
        self._device = device

    def pick(self, flags: Any, noise: Any) -> Array:
        """For each component, the legal choice with the most noise."""
        if self._binary and 2 * flags.shape[1] == self.size:
            # Gymnasium's mask for a MultiBinary: 0 and 1 fix an element, and 2 leaves it free.
            flags = _joined([(flags != 1)[..., None], (flags != 0)[..., None]])
            flags = flags.reshape(len(flags), -1)
        if flags.shape[1] != self.size:
            raise _misfit(flags, self.key, self.size)
        if self._columns is None:
            self._prepare()
        best = ((noise + 1) * (flags > 0))[:, self._columns].argmax(-1)
        return best.reshape(len(flags), *self._low.shape) + self._low

    def _prepare(self) -> None:
        """Give each component a row of columns, filled up by repeating its last."""
        counts = self._counts
        self._columns = counts.cumsum(0) - counts + np.minimum(np.arange(counts.max()), counts - 1)
        if self._device is not None:
            self._columns, self._low = (
                torch.as_tensor(x, device=self._device) for x in (self._columns, self._low)
            )


def _joined(parts: Sequence[Any]) -> Array:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), -1) if isinstance(parts[0], Tensor) else np.concatenate(parts, -1)


def _leaves(mask: object, key: Key) -> dict[Key, np.ndarray]:
    """The arrays in one environment's mask, each as a bundle of one row."""
    if isinstance(mask, Mapping):
        members = list(mask.items())
    elif isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        members = list(enumerate(mask))
    elif (array := numbers(mask)) is not None:
        return {key: array[None]}
    else:
        raise DtypeError(
            f'"{MASK}" is {mask!r:.80}.\nGive an array with a flag for each action, or give the '
            "value another name."
        )
    found = [_leaves(member, (*key, str(name))) for name, member in members if member is not None]
    return {path: array for leaves in found for path, array in leaves.items()}


def _misfit(flags: Array, key: Key, size: int) -> ShapeError:
    return ShapeError(
        f'"{MASK}" has {flags.shape[1]} values, but {show(key)} has {size} choices in all.\n'
        "Give a flag for each choice, or give the value another name."
    )

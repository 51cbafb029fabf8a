"""The next states of a batch, as a sequence for a recurrent network that reads `"is_init"`."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.errors import ArgumentError, ShapeError
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.tensor import Ragged
from rlstore.returns.checks import as_flags
from rlstore.schema.keys import NestedKey, as_key, show
from rlstore.schema.tensordicts import time_dim_of

OF_THE_STEP = ("is_init", "step_mask", "stream")  # a next state needs none of these stored


def needs_history(data: TensorDictBase, keys: Iterable[NestedKey]) -> bool:
    """Whether a network that reads `keys` lacks a flag that the root has and `"next"` doesn't."""
    return any(
        key in OF_THE_STEP
        and data.get(key, None) is not None
        and data.get(("next", key), None) is None
        for key in keys
    )


class History:
    """The states under `"next"`, with the state that began each run of steps put before the run.

    A next state never begins an episode. With `"is_init"` false throughout, memory would leak from
    one episode into the next, and with the root's flags it would lack each episode's first state.
    In `states`, a next state follows the same states as it does at the root, so a network gives it
    the same value. That makes time longer, and `pick` finds the next states again.

    `keys` are the entries that are needed. The root and `"next"` must both have each.
    """

    def __init__(
        self, data: TensorDictBase, keys: Iterable[NestedKey], time_dim: int | None = None
    ) -> None:
        wanted = [as_key(key) for key in keys]
        own = [key for key in OF_THE_STEP if data.get(key, None) is not None]
        now = data.select(*wanted, *own)
        following = data.get("next").select(*(key for key in wanted if key[0] not in own))
        for key in own:
            entry = now.get(key)
            following.set(key, torch.zeros_like(entry) if key == "is_init" else entry)
        self._places: tuple[Tensor, ...] | None = None
        self.states = following
        if data.batch_dims and ("is_init",) in wanted:
            self._lengthen(data, now, time_dim)

    def _lengthen(self, data: TensorDictBase, now: TensorDictBase, dim: int | None) -> None:
        starts = _flags(data, "is_init")
        dim = _time_of(data, starts) if dim is None else dim
        starts = starts.movedim(dim, -1)
        length = starts.shape[-1]
        times = torch.arange(length, device=starts.device).expand_as(starts)
        if data.get("steps_to_next_obs", None) is None:  # or else "next" doesn't follow the root
            starts = starts | (times == 0)
        stream = data.get("stream", None)
        if stream is not None and stream.numel() == starts.numel():  # runs laid end to end
            stream = stream.reshape(data.batch_size).movedim(dim, -1)
            starts = starts | ((stream != stream.roll(1, -1)) & (times > 0))
        places = times + starts.cumsum(-1)
        extra = length if torch.compiler.is_compiling() else int(starts.sum(-1).max())

        # Read from the root's steps followed by the next states. Spare places repeat the last.
        sources = times.new_full((*starts.shape[:-1], length + extra), 2 * length - 1)
        sources.scatter_(-1, places - starts.long(), times).scatter_(-1, places, times + length)
        both = torch.cat([now, self.states], dim)
        self.states = both[_along(sources.movedim(-1, dim), dim)]
        self.states.names = ["time" if d == dim else None for d in range(data.batch_dims)]
        self._places = _along(places.movedim(-1, dim), dim)

    def pick(self, value: Tensor, leading: int = 0) -> Tensor:
        """What `value` has for the next states. Its batch follows so many `leading` dimensions."""
        if self._places is None:
            return value
        if isinstance(value, Tensor) and value.is_nested:
            value = Ragged.from_nested(value)
        whole: tuple[slice | Tensor, ...] = (slice(None),) * leading
        return value[whole + self._places]


def _along(index: Tensor, dim: int) -> tuple[Tensor, ...]:
    """The indices that `gather(dim, index)` stands for. Ragged and text entries take these too."""
    ranges = [torch.arange(size, device=index.device) for size in index.shape]
    grids = torch.meshgrid(*ranges, indexing="ij")
    return (*grids[:dim], index, *grids[dim + 1 :])


def _flags(data: TensorDictBase, key: NestedKey) -> Tensor:
    flags = data.get(key)
    name = show(as_key(key))
    if not is_dense(flags) or flags.numel() != data.numel():
        found = f"has shape {tuple(flags.shape)}" if is_dense(flags) else f"is {describe(flags)}"
        raise ShapeError(
            f"{name} must have one flag for each step of the batch size {tuple(data.batch_size)}, "
            f'but {found}. Otherwise, store the ("next", "is_init") that the network should get.'
        )
    return as_flags(name, flags.reshape(data.batch_size))


def _time_of(data: TensorDictBase, starts: Tensor) -> int:
    """The dimension named "time", or else the last along which episodes begin only after an end."""
    named = 0 if data.batch_dims == 1 else time_dim_of(data)
    if named is not None:
        return named
    ends = torch.zeros_like(starts)
    for name in ("done", "terminated", "truncated"):
        if data.get(("next", name), None) is not None:
            ends = ends | _flags(data, ("next", name))
    for dim in reversed(range(data.batch_dims)):
        if not (starts.movedim(dim, 0)[1:] & ~ends.movedim(dim, 0)[:-1]).any():
            return dim
    raise ArgumentError(
        f'A network reads "is_init", but no dimension of the batch size {tuple(data.batch_size)} '
        'is named "time". Name it, as with data.names = [None, "time"].'
    )

"""`Mixture`: batches that are drawn from several buffers, in fixed shares."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.arguments import flag, real, whole
from rlstore.atomic import publish
from rlstore.buffer import inputs, shares
from rlstore.buffer.core import uncapturable
from rlstore.buffer.joining import Joiner
from rlstore.buffer.options import MAX_BATCH, Options
from rlstore.buffer.stages import Info
from rlstore.devices import CPU
from rlstore.errors import (
    ArgumentError,
    DtypeError,
    EmptyError,
    EntryError,
    RangeError,
    ShapeError,
    WaitError,
)
from rlstore.kernels.fused import capturing
from rlstore.kernels.rows import upload
from rlstore.samplers import trajectory_slices
from rlstore.samplers.episodes import EpisodeSampler
from rlstore.samplers.groups import GroupSampler
from rlstore.samplers.priorities import Prioritized
from rlstore.samplers.slices import SliceSampler
from rlstore.schema.parts import all_on_host, on_host, starts_of, unit_index
from rlstore.schema.tensordicts import entries_of, new_tensordict, put_entries

SOURCE, WEIGHT, GENERATION = "source", "priority_weight", "index_generation"


class Buffer(Protocol):
    """What a mixture uses of a `ReplayBuffer` or a `RayReplayBuffer`."""

    _options: Options

    @property
    def sampler(self) -> Any: ...
    def __len__(self) -> int: ...
    def can_sample(self, batch_size: int) -> bool: ...
    def sample(
        self, batch_size: int, return_info: bool, *, keys: object, timeout: float | None
    ) -> Any: ...
    def update_priority(self, index: object, priority: object, generation: object) -> None: ...
    def update_tensordict_priority(self, data: object) -> None: ...


class _Piece(NamedTuple):
    """One sample of one of the buffers."""

    source: int
    batch: TensorDictBase | Tensor
    info: Info | None
    lengths: np.ndarray | None  # of its episodes, if it has whole ones end to end


class Mixture:
    """Several buffers that are sampled as one, such as new experience and demonstrations.

    The rows are interleaved, so the first k of a batch have the shares too, to within one item.
    What a batch can't divide evenly is made up in later ones. Write to the buffers themselves.

    Args:
        buffers: a dict from names to buffers. `"source"` in a batch is the position in it.
        weights: a dict or a list with a number for each, to which its share is proportional. By
            default they are equal.
        batch_size: for iteration, and for `sample` without an argument.
    """

    def __init__(
        self,
        buffers: Mapping[str, Buffer],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._named = _checked_buffers(buffers)
        self._names, self._buffers = list(self._named), list(self._named.values())
        samplers = [buffer.sampler for buffer in self._buffers]
        self._prioritized = [isinstance(sampler, Prioritized) for sampler in samplers]
        self._episodes = isinstance(samplers[0], EpisodeSampler)
        self._batch_size = (
            None if batch_size is None else whole("batch_size", batch_size, 1, MAX_BATCH)
        )
        self._owed = [0.0] * len(samplers)  # items, which earlier batches were short of each share
        self.weights = weights

    @property
    def buffers(self) -> Mapping[str, Any]:
        """The buffers, by name."""
        return MappingProxyType(self._named)

    @property
    def batch_size(self) -> int | None:
        """The batch size of iteration, and of `sample` without an argument."""
        return self._batch_size

    @property
    def weights(self) -> Mapping[str, float]:
        """The weights, by name. They can be assigned anew. A buffer with weight 0 isn't read."""
        return MappingProxyType(dict(zip(self._names, self._weights, strict=True)))

    @weights.setter
    def weights(self, given: Mapping[str, float] | Sequence[float] | None) -> None:
        weights = _checked_weights(given, self._names)
        self._weights, self._quotas = weights, shares.as_quotas(weights)

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    # Sampling.

    def _size(self, batch_size: object) -> int:
        if batch_size is None and self._batch_size is None:
            raise ArgumentError(
                "The batch size is missing. Pass Mixture(batch_size=...), or sample(n)."
            )
        given = self._batch_size if batch_size is None else batch_size
        return whole("batch_size", given, 1, MAX_BATCH)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` would return a batch at once.

        If there is no batch size, it asks each buffer for one item.
        """
        if batch_size is None and self._batch_size is None:
            counts = [min(quota, 1) for quota in self._quotas]
        else:
            counts, _ = shares.divided(self._quotas, self._size(batch_size), self._owed)
        return all(rb.can_sample(n) for rb, n in zip(self._buffers, counts, strict=True) if n)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        keys: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Draw a batch, as `ReplayBuffer.sample` does. It also has the int64 `"source"`."""
        if capturing():
            raise uncapturable("A Mixture's sample")
        quotas, keys = self._quotas, None if keys is None else inputs.as_keys(keys)
        counts, owed = shares.divided(quotas, self._size(batch_size), self._owed)
        deadline = None if timeout is None else time.monotonic() + real("timeout", timeout)
        informed = flag("return_info", return_info) or any(self._prioritized)
        pieces: list[_Piece] = []
        for source in sorted(range(len(counts)), key=lambda i: self._at_stake(i, counts[i])):
            pieces += self._pieces(source, counts[source], informed, keys, deadline)
        pieces.sort(key=lambda piece: piece.source)
        batch, info = self._joined(pieces, shares.order(quotas, tuple(counts)), return_info)
        self._owed = owed
        return (batch, info) if return_info else batch

    def __iter__(self) -> Iterator[Any]:
        """Batches without end. A buffer that draws in passes goes on from one to the next."""
        size = self._size(None)
        return (self.sample(size) for _ in itertools.count())

    def _at_stake(self, source: int, count: int) -> bool:
        """Whether to read a buffer last, since its sample would be lost if another's failed."""
        buffer = self._buffers[source]
        counted = buffer._options.max_uses or buffer._options.samples_per_insert
        return bool(count and counted and buffer.can_sample(count))

    def _pieces(
        self, source: int, count: int, informed: bool, keys: object, deadline: float | None
    ) -> Iterator[_Piece]:
        """Samples of one buffer that make `count` draws in all. A pass's last may be short."""
        name, buffer = self._names[source], self._buffers[source]
        while count:
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            try:
                found = buffer.sample(count, informed, keys=keys, timeout=timeout)
            except (EmptyError, EntryError, WaitError) as error:
                raise type(error)(f"The buffer {name!r} of the Mixture: {error}") from None
            batch, info = found if informed else (found, None)
            lengths, draws = None, _rows_of(batch, name)
            if self._episodes:
                draws = len(lengths := np.bincount(on_host(batch["episode"])))
            if not 0 < draws <= count:
                raise ShapeError(
                    f"The buffer {name!r} was asked for {count} items or slices, but its sample "
                    f"has batch size {tuple(batch.shape)}.\nHave it keep one row for each, and "
                    "reshape the mixed batch."
                )
            yield _Piece(source, batch, info, lengths)
            count -= draws

    def _joined(
        self, pieces: list[_Piece], order: np.ndarray, informed: bool
    ) -> tuple[object, Info]:
        """The batch whose draws come from the sources in `order`, and its info if `informed`."""
        rows, added = np.empty_like(order), {SOURCE: order}
        rows[order.argsort(kind="stable")] = np.arange(len(order))
        if self._episodes:
            lengths = np.concatenate([piece.lengths for piece in pieces])
            added["episode"] = np.arange(len(order))
            added = {name: values.repeat(lengths[rows]) for name, values in added.items()}
            rows = unit_index(starts_of(lengths)[rows], lengths[rows])
        batches, infos = [piece.batch for piece in pieces], [piece.info for piece in pieces]
        self._complete(pieces)
        names = [self._names[piece.source] for piece in pieces]
        joiner = Joiner(names, [batch.shape[0] for batch in batches], rows)
        batch, info = joiner.join(batches), joiner.join(infos) if informed else {}
        if type(batch) is not TensorDict and not informed:
            return batch, info
        like = batch if type(batch) is TensorDict else info["index"]
        labels = {name: _spread(values, like) for name, values in added.items()}
        if type(batch) is TensorDict:
            if SOURCE in entries_of(batch):
                raise EntryError(
                    f'The samples have the key "{SOURCE}", which a Mixture adds to its batches.\n'
                    "Rename it in each buffer's transform, or leave it out with sample(keys=...)."
                )
            put_entries(batch, labels)
        return batch, info | labels

    def _complete(self, pieces: list[_Piece]) -> None:
        """If any sample has priorities, give all a weight and a generation."""
        groups = [entries_of(p.batch) for p in pieces if type(p.batch) is TensorDict]
        if not (any(self._prioritized) or any(WEIGHT in group for group in groups)):
            return
        for _, batch, info, _ in pieces:
            own = {} if info is None else info
            like = own.get("index", batch)
            if WEIGHT not in own:
                own[WEIGHT] = torch.ones(like.shape, dtype=torch.float32, device=like.device)
            if type(batch) is TensorDict:
                names = {WEIGHT, GENERATION} if any(self._prioritized) else {WEIGHT}
                for name in names - entries_of(batch).keys():
                    # The batch may have an item's own dimensions too.
                    values = own[name].view(*like.shape, *[1] * (batch.ndim - like.ndim))
                    put_entries(batch, {name: values.expand(batch.shape)})

    # Priorities.

    def update_priority(
        self, index: object, priority: object, generation: object = None, *, source: object
    ) -> None:
        """`ReplayBuffer.update_priority`, in the buffer that `source` names for each slot."""
        _together(
            partial(buffer.update_priority, own, priority, generations)
            for buffer, own, generations in self._addressed(index, generation, source)
        )

    def update_tensordict_priority(self, data: object) -> None:
        """`update_priority` from a sample to which the buffers' `priority_key` has been added."""
        if not any(self._prioritized):
            return
        if not isinstance(data, TensorDictBase):
            raise ArgumentError(
                f"Expected a sample of this Mixture, but got a {type(data).__name__}. For anything "
                "but a TensorDict, use update_priority(index, priority, generation, source=...)."
            )
        for name in ("index", GENERATION, SOURCE):
            if data.get(name, None) is None:
                raise EntryError(
                    f'The batch has no "{name}". Nothing was changed.\nKeep it from the sample.'
                )
        labels = data["index"], data[GENERATION], data[SOURCE]
        names = data.names if any(data.names) else None

        def addressed_to(index: np.ndarray, generation: np.ndarray | None) -> TensorDict:
            entries = {**entries_of(data), "index": index, GENERATION: generation}
            return new_tensordict(entries, data.batch_size, None, names)

        _together(
            partial(buffer.update_tensordict_priority, addressed_to(index, generation))
            for buffer, index, generation in self._addressed(*labels)
        )

    def _addressed(
        self, index: object, generation: object, source: object
    ) -> Iterator[tuple[Buffer, np.ndarray, np.ndarray | None]]:
        """Each buffer with priorities, and an index and generations that skip the others' rows.

        Each gets all the priorities, so the first refuses a bad one before any has changed.
        """
        slots, generations, sources = all_on_host(
            *inputs.paired(index, generation), inputs.integers(SOURCE, source)
        )
        if sources.shape not in ((), slots.shape):
            raise ShapeError(
                f"index has shape {slots.shape}, but source has {sources.shape}. Nothing was "
                'changed.\nPass the "source" of the same sample.'
            )
        if (unknown := (sources < 0) | (sources >= len(self._buffers))).any():
            raise RangeError(
                f"There is no source {sources[unknown].flat[0]}: the Mixture has "
                f'{len(self._buffers)} buffers. Nothing was changed.\nPass a sample\'s "source".'
            )
        for number, buffer in enumerate(self._buffers):
            if self._prioritized[number]:
                own = sources == number
                if generations is None:
                    yield buffer, np.where(own, slots, -1), None
                else:  # slot -1 would be padding, whose errors aren't looked at
                    elsewhere = slots.clip(max=0)
                    yield buffer, np.where(own, slots, elsewhere), np.where(own, generations, -1)

    # Saving, and printing.

    def state_dict(self) -> dict[str, Any]:
        """The weights and the remainders. The buffers are saved on their own."""
        return {
            "weights": dict(self.weights),
            "owed": dict(zip(self._names, self._owed, strict=True)),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` returned, in a Mixture of buffers with the same names."""
        if not isinstance(state_dict, Mapping) or state_dict.keys() != {"weights", "owed"}:
            raise ArgumentError("This isn't what the state_dict() of a Mixture returns.")
        weights = _checked_weights(state_dict["weights"], self._names)
        owed = [
            real("A remainder", state_dict["owed"].get(name), -math.inf) for name in self._names
        ]
        self._weights, self._quotas, self._owed = weights, shares.as_quotas(weights), owed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.weights)}, batch_size={self._batch_size})"


def _together(updates: Iterable[Callable[[], None]]) -> None:
    """Make all the updates or none, also if interrupted. Each is atomic, and can be repeated."""
    calls = list(updates)
    if len(calls) == 1:
        calls[0]()
    else:
        publish(lambda: [call() for call in calls])


def _checked_buffers(buffers: object) -> dict[str, Buffer]:
    if not isinstance(buffers, Mapping) or not buffers:
        given = "an empty one" if isinstance(buffers, Mapping) else f"a {type(buffers).__name__}"
        raise ArgumentError(
            'A Mixture takes a dict of buffers, as in Mixture({"online": a, "offline": b}), but '
            f"got {given}."
        )
    for name, buffer in buffers.items():
        if not isinstance(getattr(buffer, "_options", None), Options):
            raise ArgumentError(
                f"{name!r} must be a ReplayBuffer or a RayReplayBuffer, but is a "
                f"{type(buffer).__name__}. Give one Mixture all the buffers."
            )
        if isinstance(buffer.sampler, trajectory_slices.SliceSampler):
            raise ArgumentError(
                f"The {buffer.sampler.name} of {name!r} counts steps, so a Mixture would take its "
                "slices apart. Give it an rlstore.SliceSampler, which counts slices."
            )
    (first, model), *others = buffers.items()
    for name, buffer in others:
        if _draws(buffer) != _draws(model):
            raise ArgumentError(
                f"{first!r} draws {_draws(model)}, but {name!r} draws {_draws(buffer)}, and one "
                "batch can't have both. Give them the same kind of sampler."
            )
    return dict(buffers)


def _draws(buffer: Buffer) -> str:
    if isinstance(sampler := buffer.sampler, SliceSampler):
        burn_in = f" with a burn_in of {sampler.burn_in}" if sampler.burn_in else ""
        return f"slices of {sampler.slice_len}{burn_in}"
    if isinstance(sampler, GroupSampler):
        return f"groups of {sampler.group_size}"
    return "whole episodes" if isinstance(sampler, EpisodeSampler) else "items"


def _checked_weights(given: object, names: list[str]) -> list[float]:
    values = [1.0] * len(names) if given is None else given
    values = values.tolist() if isinstance(values, (np.ndarray, Tensor)) else values
    if isinstance(values, Mapping) and values.keys() == set(names):
        values = [values[name] for name in names]
    if not isinstance(values, (list, tuple)) or len(values) != len(names):
        raise ArgumentError(
            f"weights must be a dict or a list with a number for each of {names}, but is {given!r}."
        )
    weights = [real(f"The weight of {n!r}", w) for n, w in zip(names, values, strict=True)]
    if not any(weights):
        raise ArgumentError("Every weight is 0, so nothing could be drawn. Make one positive.")
    return weights


def _rows_of(batch: object, name: str) -> int:
    if not isinstance(batch, (TensorDictBase, Tensor)):
        raise DtypeError(
            f"A Mixture joins TensorDicts and tensors, but the sample of {name!r} is a "
            f"{type(batch).__name__}.\nStore items with keys, and call any transform that returns "
            "something else on the mixed batch."
        )
    return batch.shape[0] if batch.ndim else 0


def _spread(values: np.ndarray, like: TensorDictBase | Tensor) -> Tensor:
    """A new tensor in the shape of `like`, and beside it, that has one of `values` in each row."""
    spread = values.repeat(math.prod(like.shape[1:])).reshape(like.shape)
    return torch.from_numpy(spread) if like.device in (None, CPU) else upload(spread, like.device)

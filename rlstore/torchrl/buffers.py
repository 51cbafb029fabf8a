"""TorchRL's four buffers, as presets of rlstore's one."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rlstore.arguments import a_callable, real, whole
from rlstore.buffer import addressed, inputs, replay, transforms
from rlstore.buffer.core import Core
from rlstore.buffer.guard import Guard
from rlstore.buffer.options import Transform
from rlstore.buffer.output import Finisher
from rlstore.errors import ArgumentError, ShapeError, StateError, UnsupportedError, WaitError
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.custom import Sampler
from rlstore.samplers.trajectories import UNKNOWN
from rlstore.samplers.trajectory_slices import SliceSampler
from rlstore.schema.keys import as_nested_key
from rlstore.schema.tensordicts import entries_of
from rlstore.storage import presets
from rlstore.storage.base import Storage
from rlstore.torchrl import advice, parts
from rlstore.torchrl.forms import form_of, keyed, restored
from rlstore.torchrl.inverses import Inverted, for_buffer, undone
from rlstore.torchrl.output import Style, StyledFinisher

AnySampler = BaseSampler | Sampler
Writer = parts.RoundRobinWriter | parts.TensorDictMaxValueWriter

_NAP = 0.005  # seconds between two looks, while waiting for items
_NO_KEY = "no priority key"


def _alias(name: str, way: str) -> property:
    """Another name for the attribute `name`. Assigning it is refused with the advice `way`."""

    def refuse(buffer: object, value: object) -> None:
        raise UnsupportedError(f"A buffer's {name} can't be replaced. {way}")

    return property(attrgetter(name), refuse)


class ReplayBuffer(replay.ReplayBuffer):
    """An `rlstore.ReplayBuffer` that follows TorchRL's conventions.

    The first dimension of a write counts its items, whatever its name. They come back in the
    containers that they were written in, and what the sampler says of them only with `return_info`.
    A transform's inverse runs on writes, and indexing is transformed too.

    Args:
        storage, sampler, writer: each may be a function that makes it. The default storage is
            `ListStorage(1000)`.
        collate_fn: makes the batch: from a list of items with a `ListStorage`, else from a batch.
        transform_factory: a function that makes the transform.
        dim_extend: the dimension of a write that counts items, or with `ndim` > 1, time.
        consume_after_n_samples: rlstore's `max_uses`.
        delayed_init: changes nothing: no memory is taken before the first write.
        ours: the arguments of `rlstore.ReplayBuffer`.
    """

    _labelled = False  # whether a batch has what the sampler says of it
    _as_torchrl = True
    _finisher: StyledFinisher

    # Many scripts use these private names.
    _storage = _alias("storage", advice.FIXED)
    _sampler = _alias("sampler", advice.FIXED)
    _batch_size = _alias("batch_size", "Pass another to sample().")

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: AnySampler | Callable[[], AnySampler] | None = None,
        writer: Writer | Callable[[], Writer] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        dim_extend: int | None = None,
        consume_after_n_samples: int | None = None,
        delayed_init: bool | None = None,
        **ours: Any,
    ) -> None:
        for name, (taken, way) in advice.ARGUMENTS.items():
            if name in ours and (value := ours.pop(name)) not in taken:
                raise ArgumentError(f"{name}={value!r} isn't taken. {way}")
        if transform is not None and transform_factory is not None:
            raise ArgumentError("Pass either transform or transform_factory.")
        if collate_fn is not None:
            a_callable("collate_fn", collate_fn)
        transform = transform_factory() if transform_factory else transform
        transform = None if transform is None else for_buffer(transform)
        store = parts.ListStorage(1000) if storage is None else _made(storage)
        drawer, writing = _made(sampler), _made(writer)
        ndim = getattr(store, "ndim", 1)
        style = Style(ndim, ndim - 1 if dim_extend is None else whole("dim_extend", dim_extend, 0))
        style.collate_fn, style.as_list = collate_fn, isinstance(store, presets.ListStorage)
        style.generations = getattr(writing, "tracks_generations", False)
        if consume_after_n_samples is not None:
            ours["max_uses"] = consume_after_n_samples
        if ours.get("device") is None:
            ours["device"] = getattr(store, "_samples_to", None)
        ours |= _eviction(writing, drawer)
        if not self._labelled and "eviction" not in ours:  # it takes no priorities from its items
            ours.setdefault("priority_key", _NO_KEY)
        if isinstance(drawer, BaseSampler) and hasattr(drawer, "sample"):
            raise ArgumentError(
                f"{type(drawer).__name__}.sample() would never be called. {advice.OWN_SAMPLER}"
            )
        super().__init__(storage=store, sampler=drawer, transform=transform, **ours)
        self._style = self._finisher.style = style
        if ndim > 1 and isinstance(drawer, SliceSampler):
            drawer.trajectories.stride = UNKNOWN

    def _finisher_for(self, core: Core, plain: Finisher) -> Finisher:
        return StyledFinisher(core, plain.transform, self._labelled)

    def _start(self, guard: Guard, finisher: Finisher) -> None:
        super()._start(guard, finisher)
        self._style = self._finisher.style
        parts.READERS[guard.core.storage] = weakref.WeakMethod(self._stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._finisher.style = self._style
        parts.make_indexable(self.storage, self._style.ndim)

    def __getattr__(self, name: str) -> Any:
        way = advice.MEMBERS.get(name, "")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {way}".rstrip())

    @property
    def transform(self) -> transforms.Pipeline:
        """The transforms, in a tuple that calls them in turn."""
        return transforms.Pipeline(transforms.parts_of(self._finisher.transform))

    @property
    def dim_extend(self) -> int:
        """The dimension of a write that counts items, or with `ndim` > 1, time."""
        return self._style.dim_extend

    @property
    def priority_key(self) -> str | tuple[str, ...]:
        """The entry that has an item's error."""
        return as_nested_key(self._options.priority_key)

    @property
    def shared(self) -> bool:
        """Whether processes that are handed the buffer all see the same one."""
        return self._options.shared

    @property
    def write_count(self) -> int:
        """How many items have been written, also those that have left."""
        return super().write_count + self._style.written_before

    def share(self, shared: bool = True) -> Self:
        """Return the buffer if it was made with this value of `shared`, which can't be changed."""
        if shared != self.shared:
            raise StateError(f"This is chosen when a buffer is made: pass shared={shared} there.")
        return self

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        """Add a transform after the others. With `invert`, it acts on writes, not on samples."""
        return self.insert_transform(len(self.transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        """`append_transform`, but before the transform at `index`."""
        transform = for_buffer(transform)
        return self._insert(index, Inverted(transform) if invert else transform)

    # Writing.

    def add(self, data: Any, **ours: Any) -> Any:
        """Write one item, and return its slot. With `ndim` > 1, write one step of each stream."""
        if (transform := self._finisher.transform) is not None:
            timed = not self._labelled and is_tensor_collection(data)  # as a rollout of one step
            left: Any = undone(transform, data.unsqueeze(-1) if timed else data)
            if left is None:
                return torch.zeros(0, dtype=torch.int64)
            data = left.squeeze(-1) if timed else left
        data, ndim = self._taken(data), self._style.ndim
        if ndim > 1:
            return self._write_steps(data, ndim, None, ours)
        return super().add(self._unnamed(data, 0), **ours)

    def extend(self, data: Any, *, update_priority: bool | None = None, **ours: Any) -> Any:
        """Write a batch, a list of items or the steps of a Workspace, and return their slots."""
        ranked = update_priority is False and self._core.prioritized and is_tensor_collection(data)
        if ranked and self.priority_key in data.keys(include_nested=True):
            raise ArgumentError(
                "update_priority=False isn't taken: an item that has a priority_key entry gets "
                "that priority. Leave the entry out, or call update_priority() afterwards."
            )
        if isinstance(data, replay.ReplayBuffer):
            return super().extend(data, **ours)
        ndim, dim = self._style.ndim, self._style.dim_extend
        if inputs.is_workspace(data):  # as TorchRL's collectors lay steps out
            data, ndim, dim = inputs.steps_of(data, "extend").transpose(0, 1), 2, 1
        data = list(data) if isinstance(data, range) else data
        transform = self._finisher.transform
        if transform is not None and (data := undone(transform, data)) is None:
            return torch.zeros(0, dtype=torch.int64)
        if ndim > 1:
            return self._write_steps(self._taken(data), ndim, dim, ours)
        if type(data) is list and not dim:
            return super().extend([self._unnamed(self._taken(item), 0) for item in data], **ours)
        return super().extend(self._unnamed(_swapped(self._taken(data), dim), 1), **ours)

    def _taken(self, data: Any) -> Any:
        """`data` as the storage takes it. The first write shows the form of an item."""
        if self._labelled:
            if not isinstance(data, TensorDictBase):
                return data
            added = entries_of(data).keys() & {*self._core.intake.reserved, "index_generation"}
            return data.exclude(*added) if added else data
        if self._style.form is None or self.storage.contents is None:
            self._style.form = form_of(data)
        return keyed(data)

    def _unnamed(self, data: Any, ndim: int) -> Any:
        """`data`, whose first `ndim` dimensions count items, with no name that would say more."""
        if not isinstance(data, TensorDictBase) or data.ndim <= ndim or not any(data.names):
            return data
        self._style.names = tuple(data.names[ndim:])
        return data.rename(None)

    def _write_steps(self, data: Any, ndim: int, time: int | None, ours: dict[str, Any]) -> Any:
        """A write with `ndim` > 1. With no `time` dimension, it has one step of each stream."""
        if not isinstance(data, TensorDictBase) or data.ndim < ndim - (time is None):
            raise ShapeError(
                f"A storage with ndim={ndim} takes a TensorDict with so many batch dimensions, or "
                f"in add() one fewer, but got {data!r:.80}. Nothing was written."
            )
        data = data.unsqueeze(0) if time is None else _swapped(data, time)
        style, count = self._style, math.prod(data.batch_size[1:ndim])
        items = inputs.many_items(data.rename(None).flatten(0, ndim - 1), self._known)
        alike = style.environments in (0, count) or not len(self)
        found = self._extend(inputs.in_turns(items, count), **ours)
        if len(items.streams):
            style.environments = count if alike else -1
        return found

    def _environments(self) -> int:
        if self._core.sampler.flat_slices or self._style.ndim == 1:
            return super()._environments()
        return self._style.environments

    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace the items in these slots, or with a key, that entry of every item."""
        if _is_key(index):
            self.set_(index, data)
            return
        if (transform := self._finisher.transform) is not None:
            data = undone(transform, data)
        slots = self._slots(index)
        if type(data) is list and slots.ndim:
            data = [self._unnamed(self._taken(item), 0) for item in data]
        else:
            data = self._unnamed(self._taken(data), slots.ndim)
        super().__setitem__(slots, data)

    def set_at_(self, key: str | tuple[str, ...], value: object, index: object) -> Self:
        """Replace one entry of the items in the slots `index`."""
        self.update(self._slots(index), {key: value})
        return self

    def set_(self, key: str | tuple[str, ...], value: object) -> Self:
        """Replace one entry of every item."""
        return self.set_at_(key, value, slice(None))

    def update_(
        self,
        input_dict_or_td: Mapping[Any, object] | TensorDictBase,
        clone: bool = False,
        *,
        keys_to_update: Sequence[str | tuple[str, ...]] | None = None,
    ) -> Self:
        """Replace some entries of every item. They are always copied."""
        entries = input_dict_or_td
        if keys_to_update is not None:
            entries = {key: entries[key] for key in keys_to_update if key in entries}
        self.update(self._slots(slice(None)), entries)
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every item."""
        kept = 0 if empty_write_count else self.write_count
        super().empty()
        self._style.written_before = kept

    def update_priority(self, index: object, priority: object, generation: object = None) -> None:
        index = index[0] if type(index) is tuple and len(index) == 1 else index
        super().update_priority(index, priority, generation)

    def update_tensordict_priority(self, data: Any) -> None:
        """Give the first item of each row of a sample the priority that the row's errors make."""
        sampler = self._core.prioritized
        if not sampler or sampler.window or not isinstance(data, TensorDictBase):
            return super().update_tensordict_priority(data)
        errors = data.get(self._options.priority_key, None)
        if errors is None or "index" not in data.keys():  # noqa: SIM118
            return super().update_tensordict_priority(data)
        rows = len(data) if data.ndim else 1
        index, generation = (
            None if entry is None else entry.reshape(rows, -1)[:, 0]
            for entry in (data.get("index"), data.get("index_generation", None))
        )
        return self.update_priority(
            index, errors if data.ndim == 1 else errors.reshape(rows, -1, 1), generation
        )

    # Reading.

    def _slots(self, index: Any) -> np.ndarray:
        """The slots that an index names. A negative one counts back from the highest in use."""
        if self._style.ndim > 1:
            raise UnsupportedError(
                "With ndim > 1, steps are stored flat, so they can't be indexed by environment and "
                "time.\nget(keys) gives them oldest first, and update(index, entries) changes them."
            )
        index = index[0] if type(index) is tuple and len(index) == 1 else index
        filled = self._guard.run(lambda: self._core.slots.filled)
        index = slice(None) if index is ... else index
        if isinstance(index, slice):
            slots = np.arange(*index.indices(filled))
            return slots[self._guard.run(lambda: self._core.slots.holds(slots))]
        if isinstance(index, (Tensor, np.ndarray)) and str(index.dtype).endswith("bool"):
            return np.arange(filled)[np.asarray(index.tolist())]
        slots = inputs.addresses(index, None)[0]
        return np.where((slots < 0) & (slots >= -filled), slots + filled, slots)

    def _read(self, index: Any, finish: Callable[[Any, np.ndarray], object]) -> Any:
        if _is_key(index) or (type(index) is tuple and len(index) > 1):
            return self._read(slice(None), finish)[index]
        slots = self._slots(index)
        drawn = self._guard.run(addressed.read, self._core, slots)
        return finish(self._finisher.items(drawn)[0], slots)

    def __getitem__(self, index: Any) -> Any:
        """The items in these slots, transformed. With a key, that entry of every item."""
        finisher = self._finisher
        return self._read(
            index,
            lambda batch, slots: finisher.presented(
                batch, {"index": torch.from_numpy(slots)}, True, bool(slots.ndim)
            ),
        )

    def _stored(self, index: Any) -> Any:
        return self._read(index, lambda batch, _: restored(self._style.form, batch))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
        keys: object = None,
    ) -> Any:
        """Draw a batch. With `wait`, first wait until one can be drawn."""
        if include_info is not None and include_info != self._labelled:
            raise ArgumentError(
                "include_info isn't a choice: a TensorDictReplayBuffer puts the info in its "
                "batches, and a ReplayBuffer doesn't."
            )
        if wait and not self.wait_until_sampleable(batch_size, timeout, cancel_event):
            if cancel_event is not None and cancel_event.is_set():
                raise StateError("The wait for a batch was cancelled.")
            raise WaitError(f"No batch could be drawn in {timeout:g} s.")
        with_info = return_info or self._style.generations
        found = super().sample(batch_size, with_info, keys=keys, timeout=timeout)
        return found[0] if with_info and not return_info else found

    def wait_until_sampleable(
        self,
        min_items: int | None = None,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> bool:
        """Wait until a batch of `min_items` can be drawn, and return whether one can."""
        count = self._options.count(min_items)
        deadline = math.inf if timeout is None else time.monotonic() + real("timeout", timeout)
        while cancel_event is None or not cancel_event.is_set():
            if self.can_sample(count):
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(_NAP)
        return False

    # TorchRL's other names.

    dump = replay.ReplayBuffer.save
    load = replay.ReplayBuffer.loads

    def shutdown(self, timeout: float | None = None) -> None:
        """Close the buffer. It needs no `timeout`."""
        self.close()


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` whose batches are TensorDicts that have what the sampler says of them.

    Those entries, such as `"index"`, are left out of what is written.
    """

    _labelled = True


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that makes its own `PrioritizedSampler`.

    Args:
        alpha, beta, eps, reduction: as for `PrioritizedSampler`.
        dtype, sampler_device, sync: change nothing. Priorities are float64, are kept where the
            storage is, and are set at once.
        others: the arguments of `ReplayBuffer`.
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str | float = "max",
        dtype: torch.dtype = torch.float32,
        sampler_device: parts.Device = None,
        sync: bool = True,
        **others: Any,
    ) -> None:
        if others.get("sampler") is None:
            others["sampler"] = parts.PrioritizedSampler(None, alpha, beta, eps, dtype, reduction)
        super().__init__(**others)


class TensorDictPrioritizedReplayBuffer(PrioritizedReplayBuffer, TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with the sampler and arguments of a `PrioritizedReplayBuffer`."""


def _made(part: Any) -> Any:
    return part() if callable(part) else part


def _eviction(writer: object, sampler: object) -> dict[str, object]:
    """The arguments of an `rlstore.ReplayBuffer` that stand for `writer`."""
    if writer is None or isinstance(writer, parts.RoundRobinWriter):
        return {}
    if not isinstance(writer, parts.TensorDictMaxValueWriter):
        raise ArgumentError(
            f"writer must be one of rlstore.torchrl's, but is a {type(writer).__module__} one. For "
            "other rules of which items leave, pass eviction=."
        )
    if isinstance(sampler, BaseSampler) and sampler.priorities:
        raise ArgumentError(
            "A buffer ranks its items and draws them by one entry. If that is meant, pass "
            'eviction="lowest" and priority_key= in place of the writer.'
        )
    return {"eviction": "lowest", "priority_key": writer.rank_key}


def _swapped(data: Any, dim: int) -> Any:
    """`data`, with its dimensions 0 and `dim` swapped."""
    if not dim:
        return data
    if type(data) is dict:
        return {key: _swapped(value, dim) for key, value in data.items()}
    if not isinstance(data, (Tensor, TensorDictBase)) or data.ndim <= dim:
        raise ShapeError(
            f"dim_extend={dim} needs tensors or a TensorDict with that dimension, but got "
            f"{data!r:.80}. Nothing was written."
        )
    return data.transpose(0, dim)


def _is_key(index: object) -> bool:
    names = index if type(index) is tuple else (index,)
    return bool(names) and all(isinstance(name, str) for name in names)

"""`ReplayBuffer`: the methods that users call."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore.arguments import flag, only_in_torchrl, real
from rlstore.buffer import assembly, forking, inputs
from rlstore.buffer.core import Core, Drawn, Want
from rlstore.buffer.guard import Guard
from rlstore.buffer.options import Options, Transform, seed_from
from rlstore.buffer.output import Finisher
from rlstore.buffer.pacing import Pacer
from rlstore.buffer.prefetch import Finished, Prefetcher, limited_draw
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError, StateError
from rlstore.kernels.fused import capturing
from rlstore.lazy import Deferred
from rlstore.samplers.base import BaseSampler, NoBatch
from rlstore.schema.tree import Known
from rlstore.storage.base import Storage

if TYPE_CHECKING:
    from rlstore.buffer import addressed, ahead, annealing, summary, transforms, updates
    from rlstore.buffer.hindsight import Hindsight
    from rlstore.samplers.custom import Sampler
    from rlstore.schema import table
else:
    addressed = Deferred("rlstore.buffer.addressed")
    ahead = Deferred("rlstore.buffer.ahead")
    annealing = Deferred("rlstore.buffer.annealing")
    summary = Deferred("rlstore.buffer.summary")
    table = Deferred("rlstore.schema.table")
    transforms = Deferred("rlstore.buffer.transforms")
    updates = Deferred("rlstore.buffer.updates")

T = TypeVar("T")
Path = str | os.PathLike[str]

UNTRACED = {"add", "extend", "sample"}  # the methods that `compilable` hides from torch.compile


class ReplayBuffer:
    """A buffer that keeps items in a storage, and draws batches of them with a sampler.

    It is thread-safe. A write is stored exactly or refused whole. Samples are fresh memory.

    Args:
        storage: a `ListStorage`, `LazyTensorStorage` or `LazyMemmapStorage` of its own.
        sampler: by default a `RandomSampler`.
        batch_size: for iteration, and for `sample` without an argument.
        transform: is called on each sample, and returns what the caller gets.
        device: where samples go. By default, where the storage is.
        pin_memory: copy samples through pinned memory, without waiting for the device.
        prefetch: the number of batches to draw ahead, on a thread.
        generator: gives the buffer its seed, once. By default, torch's global one does.
        priority_key: the entry that has an item's error, in writes and in updates.
        n_step, gamma: sum the rewards of up to `n_step` steps, discounted by `gamma`.
        shared: processes that are handed the buffer all see the same one.
        samples_per_insert: make writers and readers wait for each other, to keep this ratio.
        eviction: what a write to a full buffer does. `"oldest"` drops the oldest items, `"lowest"`
            those with the lowest `priority_key` entry, `"reservoir"` keeps a uniform sample of all
            that was written, and with `"wait"` the writer waits for room.
        max_uses: an item leaves once it has been sampled so many times.
        time_offsets: each named entry gains a dimension after the batch's, with its values at
            these offsets from the drawn step. `"is_pad"` marks those beyond the episode.
        hindsight: a `Hindsight`, which gives sampled steps goals that their episodes reached.
        compilable: keep `torch.compile` from tracing into `add`, `extend` and `sample`.
    """

    _as_torchrl = False  # whether it runs a transform's inverse, and heeds a storage's `ndim`

    @only_in_torchrl(
        "writer collate_fn dim_extend transform_factory consume_after_n_samples delayed_init"
    )
    def __init__(
        self,
        *,
        storage: Storage,
        sampler: "BaseSampler | Sampler | None" = None,
        batch_size: int | None = None,
        transform: Transform | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        generator: torch.Generator | None = None,
        priority_key: str | tuple[str, ...] = "td_error",
        n_step: int = 1,
        gamma: float | None = None,
        shared: bool = False,
        samples_per_insert: float | None = None,
        eviction: str = "oldest",
        max_uses: int | None = None,
        time_offsets: Mapping[Any, Iterable[int]] | None = None,
        hindsight: "Hindsight | None" = None,
        compilable: bool | None = None,
    ) -> None:
        options = Options(
            batch_size=batch_size,
            device=device,
            pin_memory=pin_memory,
            prefetch=prefetch,
            priority_key=priority_key,
            n_step=n_step,
            gamma=gamma,
            shared=shared,
            samples_per_insert=samples_per_insert,
            eviction=eviction,
            max_uses=max_uses,
            time_offsets=time_offsets,
            hindsight=hindsight,
        )
        if getattr(storage, "ndim", 1) > 1 and not self._as_torchrl:
            raise ArgumentError("A storage with ndim > 1 needs a buffer of rlstore.torchrl.")
        intake = assembly.check_parts(storage, sampler, options)
        finisher = Finisher(options, None if shared else storage.memory.device, transform)
        if transform is not None and not self._as_torchrl:
            transforms.warn_of_inverse(transform)
        self._start(assembly.join(storage, intake, seed_from(generator)), finisher)
        for name in UNTRACED if compilable else ():
            setattr(self, name, torch.compiler.disable(getattr(self, name)))

    def _finisher_for(self, core: Core, plain: Finisher) -> Finisher:
        if not core.sampler.flat_slices:
            return plain
        from rlstore.buffer.trajectories import SliceFinisher

        return SliceFinisher(core, plain.transform)

    def _start(self, guard: Guard, finisher: Finisher) -> None:
        finisher = self._finisher_for(guard.core, finisher)
        self._guard, self._core, self._finisher = guard, guard.core, finisher
        self._options = options = guard.core.options
        self._prefetcher = Prefetcher(guard, finisher, options.prefetch or 0)
        self._pacer = Pacer(guard, self._prefetcher)
        draw = partial(limited_draw, guard.core) if options.samples_per_insert else guard.core.draw
        self._direct: Callable[[Want, int | None], Drawn | NoBatch] | None = (
            None if options.prefetch or options.max_uses else draw
        )
        self._paced = bool(options.samples_per_insert or guard.core.rule.waits)
        self._paced |= guard.core.storage.compresses or guard.core.sampler.flat_slices
        forking.register(self._prefetcher, guard)
        if sampler := guard.core.prioritized:
            sampler.on_alpha = partial(annealing.set_alpha, weakref.ref(guard))

    @property
    def storage(self) -> Storage:
        """The storage that the buffer was given."""
        return self._core.storage

    @property
    def sampler(self) -> Any:
        """The sampler that the buffer was given, or its default one."""
        return self._core.sampler.given

    @property
    def batch_size(self) -> int | None:
        """The batch size of iteration, and of `sample` without an argument."""
        return self._options.batch_size

    @property
    def nbytes(self) -> int:
        """The bytes held by the storage and the sampler, slack included."""
        return self._guard.run(self._core.nbytes)

    @property
    def write_count(self) -> int:
        """How many items have been written since the buffer was emptied, kept or not."""
        return self._guard.run(lambda: self._core.slots.written)

    @only_in_torchrl("invert")
    def append_transform(self, transform: Transform) -> Self:
        """Have `transform` called on each sample, after any other. Return the buffer."""
        transforms.warn_of_inverse(transform)
        return self._insert(None, transform)

    def _insert(self, position: int | None, transform: Transform) -> Self:
        chain = transforms.inserted(self._finisher.transform, position, transform)
        self._prefetcher.paused(setattr, self._finisher, "transform", chain)
        return self

    def __len__(self) -> int:
        return self._guard.run(self._core.size)

    # Writing.

    def add(
        self, data: object, *, return_generation: bool = False, timeout: float | None = None
    ) -> Any:
        """Write one item, and return its slot. A Workspace is one item here: a whole episode.

        The slot is -1 if the item isn't kept. The other arguments are as for `extend`.
        """
        if return_generation is False and timeout is None and not self._paced:
            return self._guard.run(self._core.add, data, writes=True)
        found = self._write(self._core.add, data, 1, return_generation, timeout)
        return (found[0], int(found[1])) if return_generation else found

    def extend(
        self, data: object, *, return_generation: bool = False, timeout: float | None = None
    ) -> Any:
        """Write a batch, a list of items, or the T × B steps of something with a time dimension.

        Another buffer stands for its items, oldest first. Return a slot for each item, row-major.
        It is -1 for one that isn't kept. With `return_generation`, return `(index, generation)`.
        With `timeout`, wait up to so many seconds for room, for the readers or for the lock.
        """
        if isinstance(data, ReplayBuffer):
            items = data._items()
            if self._core.sampler.flat_slices and not (
                items.streams.any() or data._core.sampler.flat_slices
            ):
                from rlstore.buffer.trajectories import environments_in

                count = data._guard.run(environments_in, data.storage, self.sampler.trajectories)
                items = inputs.in_turns(items, count)
        else:
            items = inputs.many_items(data, self._known, self._core.storage.late)
        return self._extend(items, return_generation, timeout)

    def _extend(
        self, items: inputs.Incoming, return_generation: bool = False, timeout: float | None = None
    ) -> Any:
        if return_generation is False and timeout is None and not self._paced:
            return torch.from_numpy(self._guard.run(self._core.extend, items, writes=True))
        found = self._write(
            self._core.extend, items, len(items.streams), return_generation, timeout
        )
        return tuple(map(torch.from_numpy, found)) if return_generation else torch.from_numpy(found)

    def _write(
        self,
        write: Callable[[Any], Any],
        data: object,
        count: int,
        generations: bool,
        timeout: float | None,
    ) -> Any:
        """The result of `write(data)`, and with `generations` a pair of that and of them."""
        if self._core.storage.compresses:
            write = ahead.encoded_ahead(self._core, write, data)
        if self._core.sampler.flat_slices:
            from rlstore.buffer.trajectories import write_in_turns

            write = partial(write_in_turns, self._core, write)
        if generations is not False and flag("return_generation", generations):
            write = partial(_with_generations, self._core, write)
        seconds = None if timeout is None else real("timeout", timeout)
        return self._pacer.write(write, data, count, seconds)

    def _known(self) -> Known:
        storage = self._core.storage
        if storage.contents is None and self._options.shared:  # another process may have written
            return self._guard.run(storage.known)
        return storage.known()

    def _items(self) -> inputs.Incoming:
        stored = self._guard.run(addressed.by_age, self._core)
        if stored is None:
            return inputs.many_items([])
        items = inputs.many_items(self._finisher.items(stored[0])[0])._replace(streams=stored[1])
        if self._core.storage.linked or (count := self._environments()) == 1:
            return items
        return inputs.in_turns(items, count if count > 0 else len(stored[1]))  # else none is joined

    def _environments(self) -> int:
        """How many take turns in steps that aren't linked. It is below 1 if that isn't known."""
        return int(self.sampler.trajectories.stride) if self._core.sampler.flat_slices else 1

    def __setitem__(self, index: object, data: object) -> None:
        """Replace the items in these slots. They keep their priorities."""
        self._guard.run(addressed.assign, self._core, index, data, writes=True)

    def update(self, index: object, entries: object, generation: object = None) -> Tensor:
        """Replace only the keys in `entries`, in the slots `index`. Return which were written.

        Slot -1 is skipped. With `generation`, so is a slot whose item has left; without it, a free
        slot is refused. The names that a sample adds are ignored, and priorities are kept.
        """
        arguments = self._core, index, entries, generation
        return torch.as_tensor(
            self._guard.run(addressed.update, *arguments, writes=True), device="cpu"
        )

    def remove(self, index: object, generation: object = None) -> Tensor:
        """Drop the items in the slots `index`, and return a mask of the slots freed.

        Slots are skipped or refused as in `update`. With a `GroupSampler`, whole groups leave.
        """
        freed = self._prefetcher.paused(
            addressed.remove, self._core, index, generation, writes=True
        )
        return torch.as_tensor(freed, device="cpu")

    def empty(self) -> None:
        """Drop every item. The keys, shapes and dtypes stay fixed, and the memory stays held."""
        self._prefetcher.paused(self._core.empty, writes=True)

    def update_priority(self, index: object, priority: object, generation: object = None) -> None:
        """Set the priorities of the slots `index`. A sampler without priorities ignores this.

        Slot -1 is skipped. With `generation`, so is a slot overwritten since it was sampled.
        """
        if sampler := self._core.prioritized:
            self._guard.run(
                self._core.update_priority,
                *updates.read_update(sampler, index, priority, generation),
            )

    def update_tensordict_priority(self, data: object) -> None:
        """`update_priority` from a sample to which the `priority_key` entry has been added."""
        if sampler := self._core.prioritized:
            contents, key = self._core.storage.contents, self._options.priority_key
            schema = contents.schema if contents else None
            self.update_priority(*updates.entries_to_update(data, key, sampler, schema))

    # Reading.

    def __getitem__(self, index: object) -> Any:
        """A copy of the items in these slots, as stored: with no n-step sum and no transform."""
        return self._finisher.items(self._guard.run(addressed.read, self._core, index))[0]

    def slots(self, has: object = (), lacks: object = ()) -> Tensor:
        """The slots that hold items, oldest first.

        Only those items count that have every late key in `has`, and none of those in `lacks`.
        """
        keys = inputs.as_keys(has), inputs.as_keys(lacks)
        return torch.from_numpy(self._guard.run(addressed.slots_with, self._core, *keys))

    def get(self, keys: object, index: object = None) -> Any:
        """A copy of only these entries, as stored, for the slots `index` or else for `slots()`.

        It is a TensorDict that also has `"index"` and `"index_generation"`.
        """
        drawn = self._guard.run(addressed.get, self._core, inputs.as_keys(keys), index)
        return self._finisher.items(drawn)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls: the items in these slots, read at once."""
        from rlstore.buffer.fetched import fetch

        return fetch(self, ReplayBuffer, indices)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` would return a batch at once."""
        count = self._options.count(batch_size) if batch_size is not None or self.batch_size else 1
        return self._guard.run(self._pacer.can_read, count)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        keys: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Draw a batch. With `return_info`, also return a dict of what the sampler says of it.

        With `keys`, read only those entries; that doesn't count toward `max_uses`.
        With `timeout`, wait up to so many seconds until one can be drawn, or for the lock.
        """
        chosen = None if keys is None else inputs.as_keys(keys)
        want = Want(self._options.count(batch_size), chosen, flag("return_info", return_info))
        if capturing():
            self._guard.run(self._core.check_capture, return_info)
        if self._direct and timeout is None:
            drawn = self._guard.run(self._direct, want, None)
            if type(drawn) is Drawn:
                result = self._finisher.sample(drawn)
                return result if return_info else result[0]
        seconds = None if timeout is None else real("timeout", timeout)
        batch: Any = self._pacer.read(want, None, seconds)
        return batch[:2] if return_info else batch.data

    def __iter__(self) -> Iterator[Any]:
        """The batches of a new pass. They never end if the sampler draws with replacement."""
        count = self._options.count(None)

        if capturing():
            self._guard.run(self._core.check_capture, False)

        def begin(deadline: float | None) -> int | NoBatch:
            return self._prefetcher.paused(self._core.begin_pass, count)

        within = self._pacer.until(begin, Want(count), None, ends=bool(self._options.max_uses))
        return iter(()) if isinstance(within, NoBatch) else self._batches(Want(count), within)

    def _batches(self, want: Want, within: int) -> Iterator[object]:
        while True:
            if capturing():
                self._guard.run(self._core.check_capture, False)
            drawn = self._guard.run(self._direct, want, within) if self._direct else None
            if type(drawn) is Drawn:
                yield self._finisher.sample(drawn)[0]
            elif type(batch := self._pacer.read(want, within, None)) is Finished:
                yield batch.data
            else:
                return

    # Saving.

    def save(self, path: Path) -> None:
        """Write a checkpoint to the folder `path`, atomically. `rlstore.load` opens it."""
        from rlstore.buffer.saving import KIND
        from rlstore.disk import checkpoint

        self._export(partial(checkpoint.write, path, KIND))

    dumps = save

    def loads(self, path: Path) -> None:
        """Replace this buffer's items, priorities and pass with those saved at `path`."""
        from rlstore.disk import checkpoint

        # Like a save, it locks the buffer before the folder.
        self._prefetcher.paused(checkpoint.read, path, self._restore, writes=True)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that `save` writes, in memory."""
        from rlstore.buffer.saving import as_state

        return self._export(as_state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`loads`, from what `state_dict` returned."""
        from rlstore.buffer.saving import state_source
        from rlstore.disk.manifest import malformed

        with malformed("The state dict"):
            self._prefetcher.paused(self._restore, state_source(state_dict), writes=True)

    def _export(self, sink: Callable[[Json, dict[str, Chunked]], T]) -> T:
        from rlstore.buffer.saving import export

        transformed = self._finisher.transform is not None
        return self._prefetcher.paused(export, self._core, transformed, sink)

    def _restore(self, source: Source) -> None:
        from rlstore.buffer.saving import restore

        restore(self._core, source, self._guard.handed)

    def __reduce__(self) -> tuple[object, ...]:
        from rlstore.buffer import copies

        return _copied, copies.pickled(self), copies.extra_attributes(self)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        ForkingPickler.register(cls, _for_process)

    # The end, and printing.

    def close(self) -> None:
        """Give up the memory and the files, and wake whoever waits. A `scratch_dir` is kept.

        A shared buffer closes for all if the process that made it calls this, else for the caller.
        """
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return table.as_text(*self._table())

    def _repr_html_(self) -> str:
        return table.as_html(*self._table())

    def _table(self) -> "tuple[str, list[table.Line]]":
        try:
            return self._guard.run(summary.table, self._core, type(self).__name__)
        except StateError as error:
            return f"{type(self).__name__}: {error}", []


def _with_generations(
    core: Core, write: Callable[[object], int | np.ndarray], data: object
) -> tuple[int | np.ndarray, np.ndarray]:
    slots = write(data)
    return slots, core.generations.of(np.asarray(slots))


def _copied(cls: type[ReplayBuffer], state: object, *code: object) -> ReplayBuffer:
    """Unpickle a buffer. Saved pickles name this function, so it must keep its place."""
    from rlstore.buffer.copies import unpickled

    return unpickled(cls, state, *code)


def _for_process(buffer: ReplayBuffer) -> tuple[Callable[..., object], tuple[object, ...], object]:
    from rlstore.buffer.copies import for_process

    return for_process(buffer)


ForkingPickler.register(ReplayBuffer, _for_process)

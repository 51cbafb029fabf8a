"""`ReplayBuffer`: the methods that users call."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor

from rlstore.arguments import flag, real
from rlstore.buffer import assembly, forking, inputs
from rlstore.buffer.children import Birth
from rlstore.buffer.core import Drawn
from rlstore.buffer.guard import Guard
from rlstore.buffer.options import Options, Transform, seed_from
from rlstore.buffer.output import Finisher
from rlstore.buffer.pacing import Pacer
from rlstore.buffer.prefetch import Batch, Prefetcher
from rlstore.buffer.summary import table
from rlstore.buffer.updates import entries_to_update, read_update
from rlstore.disk.streams import Source
from rlstore.errors import StateError
from rlstore.kernels.fused import capturing
from rlstore.samplers.base import Sampler
from rlstore.schema.table import Line, as_html, as_text
from rlstore.storage.base import Storage

Path = str | os.PathLike[str]


class ReplayBuffer:
    """Keeps items in a storage, and draws batches of them with a sampler. It is thread-safe.

    A write is stored exactly or refused whole. Samples are fresh memory.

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
    """

    def __init__(
        self,
        *,
        storage: Storage,
        sampler: Sampler | None = None,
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
        )
        sampler = assembly.check_parts(storage, sampler, options)
        finisher = Finisher(options, None if shared else storage.memory.device, transform)
        self._start(assembly.join(storage, sampler, options, seed_from(generator)), finisher)

    def _start(self, guard: Guard, finisher: Finisher) -> None:
        self._guard, self._core, self._finisher = guard, guard.core, finisher
        self._options = options = guard.core.options
        self._prefetcher = Prefetcher(guard, finisher, options.prefetch or 0)
        self._pacer = Pacer(guard, self._prefetcher)
        self._direct = not (options.prefetch or options.samples_per_insert)
        forking.register(self._prefetcher, guard)

    @property
    def storage(self) -> Storage:
        return self._core.storage

    @property
    def sampler(self) -> Any:
        return self._core.sampler

    @property
    def batch_size(self) -> int | None:
        return self._options.batch_size

    @property
    def nbytes(self) -> int:
        """The bytes held by the storage and the sampler, slack included."""
        return self._guard.run(self._core.nbytes)

    def __len__(self) -> int:
        return self._guard.run(len, self._core.ring)

    # Writing.

    def add(self, data: Any) -> int:
        """Write one item, and return its slot. A Workspace is one item here: a whole episode."""
        if self._options.samples_per_insert:
            return self._pacer.write(self._core.add, data, 1)
        return self._guard.run(self._core.add, data, writes=True)

    def extend(self, data: Any) -> Tensor:
        """Write a batch, a list of items, or the T × B steps of something with a time dimension.

        Another buffer stands for its items, oldest first. Return a slot for each item, row-major.
        It is -1 for one that didn't fit.
        """
        items = data._items() if isinstance(data, ReplayBuffer) else inputs.many_items(data)
        if self._options.samples_per_insert:
            return torch.from_numpy(self._pacer.write(self._core.extend, items, len(items.streams)))
        return torch.from_numpy(self._guard.run(self._core.extend, items, writes=True))

    def _items(self) -> inputs.Items:
        stored = self._guard.run(self._core.by_age)
        if stored is None:
            return inputs.many_items([])
        return inputs.many_items(self._finisher.items(stored[0])[0])._replace(streams=stored[1])

    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace the items in these slots. They keep their priorities."""
        self._guard.run(self._core.assign, index, data, writes=True)

    def empty(self) -> None:
        """Drop every item. The keys, shapes and dtypes stay fixed, and the memory stays held."""
        self._prefetcher.paused(self._core.empty, writes=True)

    def update_priority(self, index: Any, priority: Any, generation: Any = None) -> None:
        """Set the priorities of the slots `index`. A sampler without priorities ignores this.

        Slot -1 is skipped. With `generation`, so is a slot overwritten since it was sampled.
        """
        if sampler := self._core.prioritized:
            self._guard.run(self._core.update, *read_update(sampler, index, priority, generation))

    def update_tensordict_priority(self, data: Any) -> None:
        """`update_priority` from a sample to which the `priority_key` entry has been added."""
        if sampler := self._core.prioritized:
            self.update_priority(*entries_to_update(data, self._options.priority_key, sampler))

    # Reading.

    def __getitem__(self, index: Any) -> Any:
        """A copy of the items in these slots, as stored: with no n-step sum and no transform."""
        return self._finisher.items(self._guard.run(self._core.read, index))[0]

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
        timeout: float | None = None,
    ) -> Any:
        """Draw a batch. With `return_info`, also return a dict of its indices and weights.

        With `timeout`, wait up to so many seconds until one can be drawn, or for the lock.
        """
        count = self._options.count(batch_size)
        flag("return_info", return_info)
        if capturing():
            self._guard.run(self._core.check_capture)
        if self._direct and timeout is None:
            drawn = self._guard.run(self._core.draw, count, None)
            if type(drawn) is Drawn:
                result = self._finisher.sample(drawn)
                return result if return_info else result[0]
        seconds = None if timeout is None else real("timeout", timeout)
        batch: Any = self._pacer.read(count, None, seconds)
        return batch[:2] if return_info else batch.data

    def __iter__(self) -> Iterator[Any]:
        """The batches of a new pass. They never end if the sampler draws with replacement."""
        count = self._options.count(None)

        if capturing():
            self._guard.run(self._core.check_capture)

        def begin(deadline: float | None) -> Any:
            return self._prefetcher.paused(self._core.begin_pass, count)

        return self._batches(count, self._pacer.until(begin, count, None))

    def _batches(self, count: int, within: int) -> Iterator[Any]:
        while True:
            if capturing():
                self._guard.run(self._core.check_capture)
            drawn = self._guard.run(self._core.draw, count, within) if self._direct else None
            if type(drawn) is Drawn:
                yield self._finisher.sample(drawn)[0]
            elif type(batch := self._pacer.read(count, within, None)) is Batch:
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

    def _export(self, sink: Any) -> Any:
        from rlstore.buffer.saving import export

        transformed = self._finisher.transform is not None
        return self._prefetcher.paused(export, self._core, transformed, sink)

    def _restore(self, source: Source) -> None:
        from rlstore.buffer.saving import restore

        restore(self._core, source, self._guard.handed)

    @classmethod
    def _open(cls, source: Source, transform: Any, scratch_dir: Any, device: Any) -> Self:
        """A new buffer like the saved one."""
        from rlstore.buffer.saving import arguments_for
        from rlstore.disk.manifest import distrusted

        buffer, arguments = cls.__new__(cls), arguments_for(source, transform, scratch_dir, device)
        try:
            with distrusted():
                ReplayBuffer.__init__(buffer, **arguments)
            buffer._guard.run(buffer._restore, source, writes=True)
        except BaseException:
            arguments["storage"].release()
            raise
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        if self._options.shared:
            raise StateError(
                "A shared buffer goes to another process only through multiprocessing: as the "
                "argument of a Process, say. To keep a copy, use save() or state_dict()."
            )
        parts = (type(self), self.state_dict(), self._finisher.transform)
        return _copied, parts, _extra_attributes(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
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
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())

    def _table(self) -> tuple[str, list[Line]]:
        try:
            return self._guard.run(table, self._core, type(self).__name__)
        except StateError as error:
            return f"{type(self).__name__}: {error}", []


_OWN = {"_guard", "_core", "_finisher", "_options", "_prefetcher", "_pacer", "_direct"}


def _extra_attributes(buffer: ReplayBuffer) -> dict[str, Any]:
    """Those of a subclass."""
    return {name: value for name, value in vars(buffer).items() if name not in _OWN}


def _copied(cls: type[ReplayBuffer], state: dict[str, Any], transform: Any) -> ReplayBuffer:
    from rlstore.buffer.saving import state_source

    return cls._open(state_source(state), transform, None, None)


def _for_process(buffer: ReplayBuffer) -> tuple[Any, ...]:
    """`__reduce__`, when it is `multiprocessing` that pickles the buffer."""
    from rlstore.buffer.saving import as_source

    cls, guard, transform = type(buffer), buffer._guard, buffer._finisher.transform
    if buffer._options.shared:
        return _received, (cls, assembly.handle(guard), transform), _extra_attributes(buffer)
    parts = (cls, buffer._export(as_source), guard.run(guard.next_birth), transform)
    return _received_copy, parts, _extra_attributes(buffer)


def _received_copy(
    cls: type[ReplayBuffer], source: Source, birth: Birth, transform: Transform | None
) -> ReplayBuffer:
    buffer = cls._open(source, transform, None, None)
    buffer._guard.arrive(birth)
    return buffer


def _received(cls: type[ReplayBuffer], handle: Any, transform: Any) -> ReplayBuffer:
    buffer, guard = cls.__new__(cls), assembly.rejoin(*handle)
    buffer._start(guard, Finisher(guard.core.options, None, transform))
    return buffer


ForkingPickler.register(ReplayBuffer, _for_process)

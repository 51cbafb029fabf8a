"""`RayReplayBuffer`: the methods that users call."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from rlstore.arguments import flag, real, whole
from rlstore.buffer import inputs
from rlstore.buffer.addressed import labels, nothing
from rlstore.buffer.core import Drawn, Want
from rlstore.buffer.guard import CLOSED
from rlstore.buffer.options import Options, Transform, saved_offsets, seed_from
from rlstore.buffer.output import Finisher
from rlstore.buffer.replay import Path, ReplayBuffer
from rlstore.buffer.updates import entries_to_update
from rlstore.disk.manifest import Json
from rlstore.distributed import actors, recipes, saving
from rlstore.distributed.fleet import Fleet
from rlstore.distributed.front import Front
from rlstore.distributed.ledger import new_id
from rlstore.distributed.merging import merged
from rlstore.distributed.receiver import Receiver
from rlstore.distributed.shard import Shard
from rlstore.errors import ArgumentError, StateError, UnsupportedError
from rlstore.samplers.base import BaseSampler, Draw
from rlstore.schema.arrays import Array
from rlstore.schema.keys import Key
from rlstore.schema.parts import Payload, blank_rows

_Parts = tuple[Fleet, Json, list[int], Options, Callable[[], BaseSampler]]  # of a `Front`
MAX_SHARDS = 1024


class RayReplayBuffer:
    """One replay buffer whose items are divided among ordinary buffers in Ray actors.

    It is thread-safe, and can be passed to Ray's tasks and actors, which then all use the same one.

    Args:
        make_buffer: returns the `ReplayBuffer` of a shard, in that shard's actor. If it takes an
            argument, that is the shard's number. Shards may differ only in the class of their
            storage, its `max_size` and its `scratch_dir`.
        num_shards: the number of actors. Ray spreads them over the nodes.
        batch_size: by default that of the shards.
        transform, device, pin_memory, prefetch, generator: as for `ReplayBuffer`. They act in the
            process that samples.
        options: Ray's options for each actor, such as `{"num_cpus": 1}`.
        timeout: the seconds to wait for a shard, which may be starting or restarting. None is
            forever.
    """

    def __init__(
        self,
        make_buffer: Callable[..., ReplayBuffer],
        num_shards: int = 1,
        *,
        batch_size: int | None = None,
        transform: Transform | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        generator: torch.Generator | None = None,
        options: Mapping[str, object] | None = None,
        timeout: float | None = 300.0,
    ) -> None:
        if not callable(make_buffer):
            raise ArgumentError(
                "make_buffer must be a function that returns a ReplayBuffer, but is a "
                f"{type(make_buffer).__name__}.\nPass lambda: ReplayBuffer(storage=...)."
            )
        shards = whole("num_shards", num_shards, 1, MAX_SHARDS)
        timeout = None if timeout is None else real("timeout", timeout, 1e-3)
        own = Options(batch_size, device, pin_memory, prefetch, "td_error", 1, None, False, None)
        seed = seed_from(generator)
        Finisher(own, None, transform)  # refuses a bad transform before any actor starts
        options, recipe = actors.checked_options(options), recipes.recipe_of(make_buffer)
        with ExitStack() as cleanup:
            owner = new_id()
            arguments = [(recipe, number, owner) for number in range(shards)]
            handles = actors.spawn(Shard, arguments, options, cleanup, stay=True)
            cleanup.callback(actors.close_all, handles)
            fleet = Fleet(handles, [None] * shards, timeout)
            described = fleet.ask_all("describe")
            recipes.check_alike(described)
            sizes = [each["storage"]["max_size"] for each in described]
            theirs = described[0]["options"]
            own.batch_size = own.batch_size or theirs["batch_size"]
            own.priority_key = tuple(theirs["priority_key"])
            own.n_step, own.gamma = theirs["n_step"], theirs["gamma"]
            own.eviction, own.max_uses = theirs.get("eviction", "oldest"), theirs.get("max_uses")
            own = replace(own, time_offsets=saved_offsets(theirs))
            if "hindsight" in theirs:  # its functions are called where the batch is finished
                own.hindsight = actors.unpickled(fleet.ask("hindsight", {0: ()})[0])
            recipes.check_options(described[0], shards, own)
            sampler = actors.unpickled(fleet.ask("sampler", {0: ()})[0])()
            if own.max_uses:
                sampler.check(sum(sizes), own.batch_size, True)
            front = Front(fleet, described[0], sizes, own, sampler, seed)
            self._start(front, Finisher(own, None, transform), cleanup)

    def _start(self, front: Front, finisher: Finisher, cleanup: ExitStack) -> None:
        self._front, self._finisher, self._receiver = front, finisher, Receiver(front, finisher)
        self._options = front.options
        cleanup.callback(self._receiver.close)
        self._process = os.getpid()
        self._close = weakref.finalize(self, _clean_up, cleanup.pop_all(), self._process)

    def _enter(self) -> Front:
        if not self._close.alive:
            raise StateError(CLOSED)
        if os.getpid() != self._process:
            raise StateError("Ray can't be used after a fork. Pass the buffer to a Ray task.")
        self._front.fleet.report_losses()
        return self._front

    @property
    def sampler(self) -> Any:
        """One like the shards'. Its `beta` gives the weights of this process's samples."""
        return self._front.sampler.given

    @property
    def batch_size(self) -> int | None:
        """The batch size of iteration, and of `sample` without an argument."""
        return self._front.options.batch_size

    @property
    def nbytes(self) -> int:
        """The bytes held by all the shards, slack included."""
        return sum(self._enter().fleet.ask_all("nbytes"))

    def shard_lengths(self) -> list[int]:
        """The number of items in each shard."""
        fleet = self._enter().fleet
        fleet.ask_all("status")
        return [status.size for status in fleet.statuses]

    def __len__(self) -> int:
        return sum(self.shard_lengths())

    # Writing.

    def add(
        self, data: object, *, return_generation: bool = False, timeout: float | None = None
    ) -> Any:
        """Write one item, and return its index. The other arguments are `ReplayBuffer.extend`'s."""
        found = self._write(
            inputs.one_item(data, self._enter().known()), return_generation, timeout
        )
        return tuple(map(int, found)) if return_generation else int(found)

    def extend(
        self, data: object, *, return_generation: bool = False, timeout: float | None = None
    ) -> Any:
        """`ReplayBuffer.extend`. It returns once every shard has stored its part."""
        front = self._enter()
        items = inputs.many_items(data, front.known, front.rules.late)
        return self._write(items, return_generation, timeout)

    def _write(self, items: inputs.Incoming, generations: bool, timeout: float | None) -> Any:
        generations = flag("return_generation", generations)
        seconds = None if timeout is None else real("timeout", timeout)
        found = tuple(map(torch.from_numpy, self._enter().write(items, generations, seconds)))
        return found if generations else found[0]

    def update(self, index: object, entries: object, generation: object = None) -> Tensor:
        """`ReplayBuffer.update`. Each shard's part is atomic."""
        return torch.from_numpy(self._enter().update(index, entries, generation))

    def remove(self, index: object, generation: object = None) -> Tensor:
        """`ReplayBuffer.remove`. A batch that was prefetched may still have these items."""
        return torch.from_numpy(self._enter().remove(index, generation))

    def empty(self) -> None:
        """Drop every item. The keys, shapes and dtypes stay fixed."""
        fleet = self._enter().fleet
        self._receiver.restart()
        fleet.ask_all("empty")

    def update_priority(self, index: object, priority: object, generation: object = None) -> None:
        """`ReplayBuffer.update_priority`. It checks the values, and doesn't wait for the shards.

        This process's later calls see the new priorities.
        """
        if (front := self._enter()).prioritized:
            front.update_priority(index, priority, generation)

    def update_tensordict_priority(self, data: object) -> None:
        """`update_priority` from a sample to which the `priority_key` entry has been added."""
        if (front := self._enter()).prioritized:
            key = front.options.priority_key
            front.update_priority(*entries_to_update(data, key, front.prioritized, front.schema()))

    # Reading.

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls: the items with these indices, read at once."""
        from rlstore.buffer.fetched import fetch

        return fetch(self, RayReplayBuffer, indices)

    def __getitem__(self, index: object) -> Any:
        """A copy of the items with these indices, as stored."""
        return self._read(None, index)

    def slots(self, has: object = (), lacks: object = ()) -> Tensor:
        """`ReplayBuffer.slots`. Each shard's are oldest first, and the shards take turns."""
        front = self._enter()
        named = front.rules.late.named
        bits = named("has", inputs.as_keys(has)), named("lacks", inputs.as_keys(lacks))
        owners, slots, _ = front.by_age(False, *bits)
        return torch.from_numpy(slots + front.offsets[owners])

    def get(self, keys: object, index: object = None) -> Any:
        """`ReplayBuffer.get`."""
        chosen = inputs.as_keys(keys)
        if index is None:
            self._enter().schema_of(chosen)  # which refuses a buffer that was never written to
        return self._read(chosen, self.slots() if index is None else index)

    def _read(self, keys: tuple[Key, ...] | None, index: object) -> object:
        front = self._enter()
        if isinstance(index, slice):
            index = front.sliced(index)
        index = np.asarray(torch.as_tensor(inputs.integers("The index of a buffer", index)).cpu())
        owners, slots = front.located(index.ravel(), stored=True)
        if keys is not None and front.schema() is None:
            return self._finisher.items(nothing(index))[0]
        schema = front.schema_of(keys)
        payload: Payload = [blank_rows(part, 0) for part in schema.parts]
        info: Mapping[str, Array] = labels(schema, slots, slots)
        if index.size:
            groups = front.grouped(owners).items()
            calls = {i: (slots[rows], keys, int(front.offsets[i])) for i, rows in groups}
            drawn = merged(front, owners, front.fleet.ask("read", calls), keys)
            schema, payload, info = drawn.schema, drawn.payload, drawn.draw.info
        info = {} if keys is None else {name: a.reshape(index.shape) for name, a in info.items()}
        return self._finisher.items(Drawn(schema, payload, Draw(slots, index.shape, info)))[0]

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether `sample` would return a batch at once."""
        options = self._enter().options
        count = options.count(batch_size) if batch_size is not None or self.batch_size else 1
        return self._receiver.drawer.shortage(count) is None

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        keys: object = None,
        timeout: float | None = None,
    ) -> Any:
        """`ReplayBuffer.sample`, with the chances and weights of one buffer of all the items."""
        options, chosen = self._enter().options, None if keys is None else inputs.as_keys(keys)
        # A batch that is drawn ahead may go to a later call, which asks for more.
        informed = flag("return_info", return_info) or bool(options.prefetch)
        want = Want(options.count(batch_size), chosen, informed)
        batch = self._receiver.take(want, None if timeout is None else real("timeout", timeout))
        return batch[:2] if return_info else batch.data

    def __iter__(self) -> Iterator[Any]:
        """The batches of a new pass. They never end if the sampler draws with replacement."""
        return self._batches(
            self._receiver.batches(Want(self._enter().options.count(None), None, True))
        )

    def _batches(self, batches: Iterator[object]) -> Iterator[object]:
        for batch in batches:
            yield batch
            self._enter()

    # Saving.

    def save(self, path: Path) -> None:
        """Write a checkpoint, atomically, to a folder that all the shards' machines can reach."""
        saving.save(self._enter(), path)

    dumps = save

    def loads(self, path: Path) -> None:
        """Replace the items and priorities with those that a buffer like this one saved."""
        front = self._enter()
        self._receiver.restart()
        saving.load(front, path)

    def state_dict(self) -> NoReturn:
        """Refuse: the items needn't fit in this process. Use `save`."""
        raise UnsupportedError(
            "A RayReplayBuffer has no state_dict, since each shard writes its own items. Use "
            "save(path) and loads(path), with a folder that all the shards' machines can reach."
        )

    # Other processes, and the end.

    def __reduce__(self) -> tuple[object, ...]:
        front = self._enter()
        sampler = front.sampler.recipe()
        parts = (front.fleet, front.described, front.sizes.tolist(), front.options, sampler)
        return _received, (type(self), parts, self._finisher.transform)

    def _writer(self) -> "RayReplayBuffer":
        """The same buffer, without what a process that only writes may be unable to load."""
        front = self._enter()
        options = replace(front.options, device=None, pin_memory=False, prefetch=None)
        fleet = Fleet(front.fleet.shards, list(front.fleet.statuses), front.fleet.timeout)
        parts = (fleet, front.described, front.sizes.tolist(), options, front.sampler.recipe())
        return _received(RayReplayBuffer, parts, None)

    def close(self) -> None:
        """End the shards, if this process made them. A `scratch_dir` is kept."""
        if self._close.alive:
            self._close()
            for loss in self._front.fleet.losses:
                warnings.warn(loss, stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        front = self._front
        return (
            f"{type(self).__name__}({len(front.fleet)} shards, max_size={front.offsets[-1]:,} in "
            f"all, sampler={front.sampler!r}, batch_size={self.batch_size})"
        )


def _received(
    cls: type[RayReplayBuffer], parts: _Parts, transform: Transform | None
) -> RayReplayBuffer:
    """Each copy is a writer of its own, and has its own random numbers."""
    buffer, front = cls.__new__(cls), Front(*parts[:-1], parts[-1](), new_id())
    front.turn = new_id() % len(front.fleet)
    buffer._start(front, Finisher(front.options, None, transform), ExitStack())
    return buffer


def _clean_up(cleanup: ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child leaves the shards to its parent
        cleanup.close()

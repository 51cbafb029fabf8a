"""A buffer as JSON content and named arrays, and back."""

import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from rlstore.arguments import real, warn
from rlstore.atomic import always
from rlstore.buffer.core import Core
from rlstore.buffer.options import saved_offsets
from rlstore.buffer.resizing import copy_into
from rlstore.buffer.trajectories import environments_in
from rlstore.devices import CPU, saved_device
from rlstore.disk.manifest import LIVE, VERSION, Json, distrusted, version_of
from rlstore.disk.streams import Arrays, Chunked, Source
from rlstore.errors import ArgumentError
from rlstore.memory.base import Memory
from rlstore.samplers import slot_passes, trajectory_slices
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.custom import Custom
from rlstore.samplers.episodes import EpisodeSampler
from rlstore.samplers.fifo import FifoSampler
from rlstore.samplers.groups import GroupSampler
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.random import Random
from rlstore.samplers.slices import PrioritizedSliceSampler, SliceSampler
from rlstore.samplers.trajectories import saved_stride
from rlstore.samplers.uniform import RandomSampler
from rlstore.slots.base import LOADS
from rlstore.storage.base import Storage
from rlstore.storage.contents import Contents
from rlstore.storage.presets import LazyMemmapStorage, LazyTensorStorage, ListStorage
from rlstore.storage.saving import saved_slots

T = TypeVar("T")

KIND = "buffer"
SAMPLERS: dict[str, type[BaseSampler]] = {
    sampler.name: sampler
    for sampler in (
        RandomSampler,
        SamplerWithoutReplacement,
        PrioritizedSampler,
        SliceSampler,
        PrioritizedSliceSampler,
        EpisodeSampler,
        FifoSampler,
        trajectory_slices.SliceSampler,
        trajectory_slices.SliceSamplerWithoutReplacement,
        trajectory_slices.PrioritizedSliceSampler,
        slot_passes.SamplerWithoutReplacement,
        GroupSampler,
    )
}


def export(core: Core, transformed: bool, sink: Callable[[Json, dict[str, Chunked]], T]) -> T:
    """Hand the buffer to `sink`, which must have read the arrays by the time it returns."""
    core.drawer.catch_up()
    content = {
        "storage": core.storage.describe(),
        "sampler": {"type": core.sampler.name, "arguments": core.sampler.arguments()},
        "options": core.options.describe(),
        "transform": transformed,
        "random": core.random.state(),
        "balance": core.balance[0],
    }
    staged = core.options.time_offsets or core.options.hindsight
    if (
        staged
        or not core.intake.in_turn
        or core.sampler.name not in SAMPLERS
        or core.sampler.version > 1
    ):
        content["version"] = 2
    if core.prioritized and core.prioritized.annealed:
        content["annealed"] = True
    eras = core.generations.export()
    with core.storage.memory.in_order():
        return sink(content, core.storage.export() | core.drawer.export() | eras)


def as_state(content: Json, arrays: dict[str, Chunked]) -> dict[str, object]:
    """A state dict, which `torch.load(weights_only=True)` accepts."""
    tensors = {name: torch.from_numpy(array.collect()) for name, array in arrays.items()}
    return {
        "format": "rlstore",
        "version": version_of(content, arrays),
        "content": content,
        "arrays": tensors,
    }


def as_source(content: Json, arrays: dict[str, Chunked]) -> Source:
    """A copy for another process. It has no tensors, which torch would move to shared memory."""
    return Arrays(KIND, content, {name: array.collect() for name, array in arrays.items()})


def state_source(state: object) -> Source:
    """A `Source` that reads a state dict."""
    if not isinstance(state, Mapping) or state.get("format") != "rlstore":
        raise ArgumentError("This isn't what the state_dict() of an rlstore buffer returns.")
    if state["version"] > VERSION:
        raise ArgumentError(
            f"The state has format version {state['version']}, but this rlstore reads up to "
            f"{VERSION}. Upgrade rlstore."
        )
    arrays = {
        name: array if type(array) is np.ndarray else array.numpy(force=True)
        for name, array in state["arrays"].items()
    }
    return Arrays(KIND, state["content"], arrays)


def restore(core: Core, source: Source, others: bool) -> None:
    """Replace what `core` holds with a copy of `source`, or else change nothing.

    `others` says whether other processes may have the buffer.
    """
    content, sampler, storage = content_of(source), core.sampler, core.storage
    core.refuse_if_captured("a load replaces its columns")
    storage.check_saved(content["storage"])
    slots, balance = saved_slots(source, storage.max_size), 0.0
    alpha: float | None = None
    beta: float | None = None
    random = Random(core.random.seed, core.random.device)
    if source.kind == LIVE:  # a folder has only the items
        adopt, random = sampler.reset, core.random
    else:
        check_sampler(content, sampler)
        adopt = sampler.read(source, slots)
        random.restore(content["random"])
        balance = _balance(content)
        with distrusted():
            beta = real("beta", content["sampler"]["arguments"].get("beta", 0))
            if _is_annealed(content, sampler):
                alpha = real("alpha", content["sampler"]["arguments"]["alpha"], 0, 100)
    take_eras = core.generations.read(source, slots)
    if others and not random.same_stream(core.random):
        random = core.random  # another process may be drawing the stream that was saved
    loads = storage.slots.state[LOADS]

    def check(contents: Contents) -> None:
        core.intake.check_stored(contents.schema, bool(contents.linker))

    def take_the_rest() -> None:
        core.follow()
        if storage.slots.state[LOADS] == loads:
            return
        take_eras()
        core.random, core.balance[0] = random, balance
        core.forget(adopt)
        if core.prioritized and beta is not None:
            core.prioritized.beta = beta
        if core.prioritized and alpha is not None:
            core.prioritized.take_alpha(alpha, core.prioritized.peak)

    always(lambda: storage.restore(source, slots, check), take_the_rest)


def fill(core: Core, source: Source, keeps_beta: bool) -> None:
    """Give a new buffer the saved items.

    If it is like the saved buffer, they keep their slots. Otherwise they are written anew, oldest
    first. With `keeps_beta`, its sampler's own beta stays in force.
    """
    content, described = content_of(source), source.content["storage"]
    alike = source.kind == LIVE or _same_sampler(content, core.sampler)
    if (
        alike
        and core.storage.max_size == described["max_size"]
        and core.storage.linked == described["linked"]
    ):
        beta = core.prioritized.beta if core.prioritized else 0.0
        restore(core, source, others=False)
        if core.prioritized and keeps_beta:
            core.prioritized.beta = beta
        _count_environments(core, core.storage, source)
        return
    on_disk = core.storage.memory.is_mapped and not core.storage.memory.in_ram
    saved = (LazyMemmapStorage if on_disk else LazyTensorStorage)(described["max_size"])
    saved.memory = saved.memory if on_disk else Memory()

    def copy() -> None:
        saved.restore(source, saved_slots(source, saved.max_size), lambda _: None)
        copy_into(core, saved, source)
        _count_environments(core, saved, source)

    always(copy, saved.release)
    if source.kind != LIVE:
        core.balance[0] = _balance(content)
        if alike and core.sampler.name == Custom.name:  # the others' state is about slots
            core.sampler.read(source, core.slots)()


def _count_environments(core: Core, saved: Storage, source: Source) -> None:
    """Tell a slice sampler of `rlstore.torchrl` how many environments the saved steps are from."""
    if isinstance(core.sampler, trajectory_slices.SliceSampler):
        own, known = core.sampler.trajectories, "stride" in source.names()
        own.stride = saved_stride(source) if known else environments_in(saved, own)


def _balance(content: Json) -> float:
    with distrusted():
        return real("balance", content["balance"], -np.inf)


class Changes(NamedTuple):
    """The arguments of `rlstore.load` that take the place of saved ones."""

    transform: object = None
    scratch_dir: str | os.PathLike[str] | None = None
    device: torch.device | None = None
    max_size: int | None = None
    sampler: object = None
    hindsight: object = None  # False leaves a saved one out


def arguments_for(source: Source, changes: Changes) -> dict[str, Any]:
    """The arguments of a `ReplayBuffer` that can be filled from `source`."""
    content, (transform, _, device, _, sampler, hindsight) = content_of(source), changes
    arguments = {"transform": transform, "device": device, "sampler": sampler}
    if source.kind != LIVE:
        options = content["options"]
        arguments = {
            **options,
            "priority_key": tuple(options["priority_key"]),
            "time_offsets": saved_offsets(options),
            "device": device or (options["device"] and saved_device(options["device"])),
            "transform": transform,
            "sampler": saved_sampler(content) if sampler is None else sampler,
        }
        if "hindsight" in options and hindsight is None:
            saved = ", ".join(
                f"{name}={options['hindsight'][name]!r}" for name in ("strategy", "share")
            )
            raise ArgumentError(
                "This buffer had a Hindsight, whose reward_fn is code and wasn't saved. Pass "
                f"load(path, hindsight=Hindsight(reward_fn, {saved})), or hindsight=False to "
                "sample the steps as they are stored."
            )
        if content["transform"] and transform is None:
            warn("This buffer had a transform, which is code and wasn't saved. Pass it to load().")
    arguments["hindsight"] = None if hindsight is False else hindsight
    # The saved stream of numbers replaces this one, except in processes that join later.
    seed = zlib.crc32(repr(content.get("random")).encode())
    arguments["generator"] = torch.Generator().manual_seed(seed)
    return {**arguments, "storage": _storage(content["storage"], changes)}


def content_of(source: Source) -> Json:
    """The description of the buffer in `source`. Anything but a buffer is refused."""
    if source.kind not in (KIND, LIVE):
        raise ArgumentError(f"This is a {source.kind}, not a buffer. Open it with rlstore.load().")
    if source.kind == LIVE and not source.content:
        raise ArgumentError("This scratch_dir holds nothing: its storage was never written to.")
    return source.content


def saved_sampler(content: Json) -> BaseSampler:
    """A new sampler like the saved one."""
    name, arguments = content["sampler"]["type"], content["sampler"]["arguments"]
    if name == Custom.name:
        raise ArgumentError(
            f"This buffer drew with a {arguments['class']}, which is code and wasn't saved. Pass "
            "one to load(path, sampler=...), or pass any other sampler."
        )
    with distrusted():
        return SAMPLERS[name](**arguments)


def _is_annealed(content: Json, sampler: BaseSampler) -> bool:
    """Whether alpha was reassigned here or before the save, so that a load brings the saved one."""
    return bool((own := sampler.priorities) and (own.annealed or content.get("annealed")))


def _same_sampler(content: Json, sampler: BaseSampler, any_alpha: bool = False) -> bool:
    name, arguments = content["sampler"]["type"], content["sampler"]["arguments"]
    if name != Custom.name:
        arguments = saved_sampler(content).arguments()
    free = {"beta": 0, "alpha": 0} if any_alpha else {"beta": 0}
    return name == sampler.name and arguments | free == sampler.arguments() | free


def check_sampler(content: Json, sampler: BaseSampler) -> None:
    """Refuse a checkpoint whose sampler differs from `sampler` in more than what is annealed."""
    if not _same_sampler(content, sampler, _is_annealed(content, sampler)):
        own = content["sampler"]["type"] == Custom.name
        saved = content["sampler"]["arguments"]["class"] if own else repr(saved_sampler(content))
        raise ArgumentError(
            f"The saved buffer has {saved}, but this one has {sampler!r}. Nothing was changed.\n"
            "Give it the same sampler, or use rlstore.load(path, sampler=...)."
        )


def _storage(described: Json, changes: Changes) -> Storage:
    name, scratch_dir, device = described["type"], changes.scratch_dir, changes.device
    storage: Storage
    with distrusted():
        ListStorage(described["max_size"]).adopt(described)  # before a folder is made
    size = changes.max_size or described["max_size"]
    if scratch_dir is not None or name == LazyMemmapStorage.name:
        storage = LazyMemmapStorage(size, scratch_dir=scratch_dir)
    elif name == LazyTensorStorage.name:
        on_host = described["device"] == "cpu"
        place = CPU if on_host else device or saved_device(described["device"])
        compress = [tuple(key) for key in described.get("compress", ())]
        storage = LazyTensorStorage(size, device=place, compress=compress)
    else:
        storage = {ListStorage.name: ListStorage}[name](size)
    storage.adopt(described)
    return storage

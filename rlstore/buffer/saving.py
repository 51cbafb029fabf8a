"""A buffer as JSON content and named arrays, and back."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from rlstore.arguments import real
from rlstore.atomic import always
from rlstore.buffer.core import Core
from rlstore.columns.ring import LOADS
from rlstore.devices import CPU, saved_device
from rlstore.disk.manifest import LIVE, VERSION, distrusted
from rlstore.disk.streams import Arrays, Source, Stream
from rlstore.errors import ArgumentError, StateError
from rlstore.samplers.base import Sampler
from rlstore.samplers.episodes import EpisodeSampler
from rlstore.samplers.passes import SamplerWithoutReplacement
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.random import Random
from rlstore.samplers.slices import PrioritizedSliceSampler, SliceSampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.storage.base import Storage, saved_ring
from rlstore.storage.presets import LazyMemmapStorage, LazyTensorStorage, ListStorage

T = TypeVar("T")

KIND = "buffer"
SAMPLERS: dict[str, type[Sampler]] = {
    sampler.name: sampler
    for sampler in (
        RandomSampler,
        SamplerWithoutReplacement,
        PrioritizedSampler,
        SliceSampler,
        PrioritizedSliceSampler,
        EpisodeSampler,
    )
}


def export(
    core: Core, transformed: bool, sink: Callable[[dict[str, Any], dict[str, Stream]], T]
) -> T:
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
    eras = core.generations.export() if core.generations else {}
    with core.storage.memory.in_order():
        return sink(content, core.storage.export() | core.drawer.export() | eras)


def as_state(content: dict[str, Any], arrays: dict[str, Stream]) -> dict[str, Any]:
    """A state dict, which `torch.load(weights_only=True)` accepts."""
    tensors = {name: torch.from_numpy(stream.collect()) for name, stream in arrays.items()}
    return {"format": "rlstore", "version": VERSION, "content": content, "arrays": tensors}


def as_source(content: dict[str, Any], arrays: dict[str, Stream]) -> Source:
    """A copy for another process. It has no tensors, which torch would move to shared memory."""
    return Arrays(KIND, content, {name: stream.collect() for name, stream in arrays.items()})


def state_source(state: object) -> Source:
    if not isinstance(state, Mapping) or state.get("format") != "rlstore":
        raise ArgumentError("This isn't what the state_dict() of an rlstore buffer returns.")
    if state["version"] > VERSION:
        raise ArgumentError(
            f"The state has format version {state['version']}, but this rlstore reads up to "
            f"{VERSION}. Upgrade rlstore."
        )
    arrays = {name: tensor.numpy(force=True) for name, tensor in state["arrays"].items()}
    return Arrays(KIND, state["content"], arrays)


def restore(core: Core, source: Source, others: bool) -> None:
    """Replace what `core` holds with a copy of `source`, or else change nothing.

    `others` says whether other processes may have the buffer.
    """
    content, sampler, held = _content(source), core.sampler, core.storage.contents
    if held and held.board and held.board.captured:
        raise StateError(
            "A CUDA graph has captured a sample of this buffer, and would go on reading the items "
            "that a load replaces. Nothing was changed.\nLoad before the capture, or into a new "
            "buffer."
        )
    core.storage.check_saved(content["storage"])
    ring, beta, balance = saved_ring(source, core.ring.capacity), None, 0.0
    random = Random(core.random.seed, core.random.device)
    if source.kind == LIVE:  # a folder has only the items
        adopt, random = sampler.reset, core.random
    else:
        saved = _sampler(content)
        _check_sampler(saved, sampler)
        adopt, beta = sampler.read(source, ring), getattr(saved, "beta", None)
        random.restore(content["random"])
        with distrusted():
            balance = real("balance", content["balance"], -np.inf)
    take_eras = core.generations.read(source, ring) if core.generations else None
    if others and not random.same_stream(core.random):
        random = core.random  # another process may be drawing the stream that was saved
    loads = core.ring.state[LOADS]

    def take_the_rest() -> None:
        if core.ring.state[LOADS] == loads:
            return
        if take_eras:
            take_eras()
        core.random, core.balance[0] = random, balance
        core.forget(adopt)
        if core.prioritized and beta is not None:
            core.prioritized.beta = beta

    always(lambda: core.storage.restore(source, ring, core.check_stored), take_the_rest)


def arguments_for(
    source: Source, transform: object, scratch_dir: Any, device: object
) -> dict[str, Any]:
    """The arguments of a `ReplayBuffer` that `source` can be restored into."""
    content, arguments = _content(source), {"transform": transform, "device": device}
    if source.kind != LIVE:
        options = content["options"]
        arguments = {
            **options,
            "priority_key": tuple(options["priority_key"]),
            "device": device or (options["device"] and saved_device(options["device"])),
            "transform": transform,
            "sampler": _sampler(content),
        }
        if content["transform"] and transform is None:
            warnings.warn(
                "This buffer had a transform, which is code and wasn't saved. Pass it to load().",
                stacklevel=5,
            )
    # The saved stream of numbers replaces this one, except in processes that join later.
    seed = zlib.crc32(repr(content.get("random")).encode())
    arguments["generator"] = torch.Generator().manual_seed(seed)
    return {**arguments, "storage": _storage(content["storage"], scratch_dir, device)}


def _content(source: Source) -> dict[str, Any]:
    if source.kind not in (KIND, LIVE):
        raise ArgumentError(f"This is a {source.kind}, not a buffer. Open it with rlstore.load().")
    if source.kind == LIVE and not source.content:
        raise ArgumentError("This scratch_dir holds nothing: its storage was never written to.")
    return source.content


def _sampler(content: dict[str, Any]) -> Sampler:
    with distrusted():
        return SAMPLERS[content["sampler"]["type"]](**content["sampler"]["arguments"])


def _check_sampler(saved: Sampler, sampler: Sampler) -> None:
    ours, theirs = ({**each.arguments(), "beta": None} for each in (sampler, saved))
    if saved.name != sampler.name or ours != theirs:
        raise ArgumentError(
            f"The saved buffer has {saved!r}, but this one has {sampler!r}. Nothing was changed.\n"
            "Give it the same sampler. To draw the items another way, pass what "
            "rlstore.load(path) returns to this buffer's extend()."
        )


def _storage(described: dict[str, Any], scratch_dir: Any, device: object) -> Storage:
    name, size = described["type"], described["max_size"]
    storage: Storage
    with distrusted():
        ListStorage(size).adopt(described)  # before a folder is made
    if scratch_dir is not None or name == LazyMemmapStorage.name:
        storage = LazyMemmapStorage(size, scratch_dir=scratch_dir)
    elif name == LazyTensorStorage.name:
        on_host = described["device"] == "cpu"
        place: Any = CPU if on_host else device or saved_device(described["device"])
        storage = LazyTensorStorage(size, device=place)
    else:
        storage = {ListStorage.name: ListStorage}[name](size)
    storage.adopt(described)
    return storage

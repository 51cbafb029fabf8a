"""`make_buffer`: how it travels to the shards, and what it may return.

A recipe is that function, pickled.
"""

import inspect
import json
import time
from collections.abc import Callable

from rlstore.buffer.options import Options
from rlstore.buffer.replay import ReplayBuffer
from rlstore.disk.manifest import Json
from rlstore.distributed import actors
from rlstore.distributed.messages import agree
from rlstore.errors import ArgumentError, DiskError
from rlstore.kernels import fused
from rlstore.memory.base import Memory
from rlstore.samplers import slot_passes
from rlstore.samplers.custom import Custom
from rlstore.samplers.groups import GroupSampler
from rlstore.schema.rules import Rules

MAX_RECIPE = 90_000  # bytes; Ray keeps only small arguments where a restart is sure to find them
_CALLERS = ("device", "pin_memory", "prefetch")
_LOCAL = ("shared", "samples_per_insert")
_PATIENCE = 10.0  # seconds for which a killed process may still hold the lock of its folder
MAY_DIFFER = ("type", "device", "max_size", "entries")  # what shards and checkpoints may differ in


def recipe_of(make_buffer: object) -> bytes:
    recipe = actors.pickled(make_buffer, "make_buffer")
    if len(recipe) > MAX_RECIPE:
        raise ArgumentError(
            f"make_buffer takes {len(recipe):,} bytes with all that it refers to, but the limit is "
            f"{MAX_RECIPE:,}.\nHave it make an empty buffer, and write the items with extend()."
        )
    return recipe


def made(recipe: bytes, number: int, restarted: bool) -> ReplayBuffer:
    """The checked buffer of shard `number`, in that shard's actor."""
    make = actors.unpickled(recipe)
    deadline = time.monotonic() + _PATIENCE * restarted
    while True:
        try:
            buffer = make(number) if _takes_number(make) else make()
            break
        except DiskError as error:
            if time.monotonic() >= deadline:
                error.add_note(
                    f"This is shard {number}. Each needs a scratch_dir of its own: have "
                    "make_buffer take the shard's number."
                )
                raise
            time.sleep(0.2)
    _check(buffer)
    return buffer


def _takes_number(make: Callable[..., object]) -> bool:
    """Only a required argument gets it: one with a default is the caller's own."""
    try:
        inspect.signature(make).bind()
    except TypeError:
        return True
    return False


def _check(buffer: object) -> None:
    """Refuse a buffer that can't be a shard, and close it."""
    if not isinstance(buffer, ReplayBuffer):
        raise ArgumentError(
            f"make_buffer must return a ReplayBuffer, but returned a {type(buffer).__name__}."
        )
    options, storage = buffer._options, buffer.storage
    if fused.interpreted() and storage.memory.device is not None and not storage.contents:
        storage.memory = Memory()  # a shard never takes the device path
    given = [name for name in (*_CALLERS, *_LOCAL) if getattr(options, name)]
    given += ["transform"] if buffer._finisher.transform is not None else []
    if given:
        fix = "Leave it out" if given[0] in _LOCAL else "Pass it to RayReplayBuffer instead"
        fault = f"A shard's buffer can't have {given[0]}=. {fix}."
    elif buffer._core.sampler.flat_slices:
        fault = (
            "A shard can't have a slice sampler of rlstore.torchrl. Use rlstore.SliceSampler, "
            "which counts slices, in an rlstore.ReplayBuffer."
        )
    elif (style := getattr(buffer, "_style", None)) and style.is_needed:
        fault = (
            "A RayReplayBuffer has rlstore's conventions, so a shard can't have ndim=, dim_extend= "
            'or collate_fn=. Name a rollout\'s "time" dimension, or pass a transform= to it.'
        )
    elif storage.memory.device is not None:
        fault = (
            f"A shard's items travel through host memory, but its storage is on {storage.device}."
            " Keep it on the CPU, and pass RayReplayBuffer(device=...)."
        )
    elif storage.memory.durable and not getattr(storage, "_resume", True):
        fault = "A restarted shard must reopen its scratch_dir. Give its storage resume=True."
    else:
        return
    buffer.close()
    raise ArgumentError(fault)


def needs_one_shard(described: Json, shards: int) -> str | None:
    """What a shard's buffer has that is about all the items at once, if it has any such thing."""
    if described["sampler"]["type"] == GroupSampler.name:  # several shards have a way of their own
        return "groups" if shards == 1 else None
    if described["sampler"]["type"] == Custom.name:
        return "a Sampler of your own"
    if described["sampler"]["type"] == slot_passes.SamplerWithoutReplacement.name:
        return "a sampler of rlstore.torchrl"
    found = (
        f"{name}={json.dumps(described['options'][name])}"
        for name in ("max_uses", "eviction")
        if name in described["options"]
    )
    return next(found, None)


def check_options(described: Json, shards: int, options: Options) -> None:
    """Refuse a shard's arguments that don't go with the number of shards, or with prefetch."""
    if (what := needs_one_shard(described, shards)) and shards > 1:
        raise ArgumentError(
            f"With {what}, what happens to an item depends on all the others, so they must be in "
            "one shard. Pass num_shards=1."
        )
    if options.max_uses and options.prefetch:
        raise ArgumentError(
            "A shard counts an item's uses as it sends it, so with max_uses, batches that were "
            "prefetched would be lost with their process. Leave prefetch out."
        )


def check_alike(described: list[Json]) -> None:
    """Refuse shards that differ in their arguments or in their stored entries."""

    def arguments(each: Json) -> Json:
        storage = {k: v for k, v in each["storage"].items() if k not in MAY_DIFFER}
        return {"sampler": each["sampler"], **each["options"], **storage}

    first = arguments(described[0])
    for number, each in enumerate(described):
        for name in first | (own := arguments(each)):
            if (value := own.get(name)) != first.get(name):
                raise ArgumentError(
                    f"Shard {number} has {name}={value}, but shard 0 has {first.get(name)}. "
                    "Shards may differ only in the class of their storage, its max_size and its "
                    "scratch_dir."
                )
    entries = [each["storage"]["entries"] for each in described if each["storage"]["entries"]]
    late = Rules.restore(described[0]["storage"]).late
    if not all(agree(each, entries[0], late) for each in entries):
        raise ArgumentError(
            "The shards hold items with different keys, shapes or dtypes. Resume the scratch_dirs "
            "of one buffer, or use new ones."
        )

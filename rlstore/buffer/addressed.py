"""The calls that name stored items by their slots: to read, change or remove them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from rlstore.buffer import inputs
from rlstore.buffer.core import Core, Drawn, Keys, uncapturable
from rlstore.buffer.intake import Intake
from rlstore.buffer.stages import Request
from rlstore.errors import EmptyError, EntryError
from rlstore.kernels.fused import capturing
from rlstore.samplers.base import Draw
from rlstore.schema.gate import Leaves, Schema
from rlstore.schema.growing import GrowingSchema
from rlstore.schema.keys import Key, listed
from rlstore.schema.parts import Payload, select
from rlstore.storage.among import require
from rlstore.storage.contents import Contents

GENERATION = "index_generation"
NEVER_WRITTEN = "Nothing was ever written to the buffer, so it has no keys to show."


def _contents(core: Core) -> Contents:
    if capturing():
        raise uncapturable("Indexing a buffer")
    if core.storage.contents is None:
        raise EmptyError(NEVER_WRITTEN)
    return core.storage.contents


def slots_with(core: Core, has: Sequence[Key], lacks: Sequence[Key]) -> np.ndarray:
    """The slots of the items that have the late keys `has` and lack those in `lacks`, by age."""
    named = core.storage.late.named
    return by_keys(core, named("has", has), named("lacks", lacks))


def by_keys(core: Core, has: int, lacks: int) -> np.ndarray:
    """The slots of the items that have the late keys `has` and none in `lacks`, given as bits."""
    contents, slots = core.storage.contents, core.slots.by_age()
    if not (contents and has | lacks):
        return slots
    arrived = contents.arrived[slots]
    return slots[(arrived & has == has) & (arrived & lacks == 0)]


def read(core: Core, index: object) -> Drawn:
    """The whole items in the slots `index`, as they are stored."""
    slots, contents = inputs.slots_at(index, core.slots), _contents(core)
    require(contents, slots, None)
    return Drawn(contents.schema, contents.read(slots.ravel()), Draw(slots, slots.shape, {}))


def by_age(core: Core) -> tuple[Drawn, np.ndarray] | None:
    """Every item, oldest first, with the stream of each. It is None if there are no items."""
    slots = core.slots.by_age()
    return (read(core, slots), core.storage.streams(slots)) if len(slots) else None


def get(core: Core, keys: Sequence[Key], index: object) -> Drawn:
    """Some entries of the items in the slots `index`, or of all, with slots and generations."""
    slots = core.slots.by_age() if index is None else np.array(inputs.slots_at(index, core.slots))
    if index is not None and core.storage.contents is None:
        return nothing(slots)
    contents = _contents(core)
    schema, parts = contents.schema.only(tuple(keys))
    require(contents, slots, keys)
    draw = Draw(slots, slots.shape, labels(schema, slots, np.asarray(core.generations.of(slots))))
    return Drawn(schema, contents.read_parts(parts, slots.ravel()), draw)


def nothing(slots: np.ndarray) -> Drawn:
    """The empty result of `get` for no slots, in a buffer that hasn't been written to yet."""
    schema = Schema([], None)
    return Drawn(schema, [], Draw(slots, slots.shape, labels(schema, slots, slots.copy())))


def labels(schema: Schema, slots: np.ndarray, generations: np.ndarray) -> dict[str, np.ndarray]:
    """The slots and generations that `get` adds to the entries of `schema`.

    The generations are left out if a stored entry has their name.
    """
    stored = any(key[:1] == (GENERATION,) for key in schema.fields)
    return {"index": slots} if stored else {"index": slots, GENERATION: generations}


def assign(core: Core, index: object, data: object) -> None:
    """Replace whole items."""
    core.refuse_capture()
    slots, contents = inputs.slots_at(index, core.slots), core.storage.contents
    ignored = core.intake.added(contents.schema) if contents else core.intake.reserved
    leaves = inputs.replacements(data, slots.shape, ignored, core.storage.known())
    if contents is not None and slots.size:
        for stage in core.intake.stages:
            core.drawer.catch_up()  # before a stage follows the links
            draw = Draw(slots.ravel(), slots.shape, {})
            request = Request(contents.schema, draw, core.random, draw.slots)
            if stage.may_have_made(data, contents, core.chains, request):
                stage.check_update(data, contents.schema)
        schema = contents.schema.including(leaves)
        store(core, slots.ravel(), schema, None, schema.encode(leaves))


def update(core: Core, index: object, entries: object, generation: object) -> np.ndarray:
    """Replace some entries of the items that are still there, and return a mask of those."""
    core.refuse_capture()
    slots, generations = inputs.addresses(index, generation)
    present = core.generations.present(slots, generations)
    if slots.size and (contents := core.storage.contents):
        schema, keys, payload = encoded(core.intake, contents.schema, entries, slots.shape)
        kept = present.ravel().nonzero()[0]
        if len(kept) < slots.size:
            payload = [select(part, kept) for part in payload]
        store(core, slots.ravel()[kept], schema, keys, payload)
    return present


def encoded(
    intake: Intake, stored: Schema, entries: object, shape: tuple[int, ...]
) -> tuple[Schema, tuple[Key, ...], Payload]:
    """Check and encode the entries of an update, whose index has `shape`.

    Return the storage's schema after the update, the keys that it changes, and their payload.
    """
    entries = inputs.nested(entries)
    ignored = intake.added(stored, GENERATION)
    leaves: Leaves = inputs.replacements(entries, shape, ignored, stored.known)
    if () in leaves and () not in stored.fields:
        raise EntryError(
            f"The new values have no key, and the buffer has {listed(stored.fields)}. Nothing was "
            "changed.\nPass them in a dict: update(index, {key: values})."
        )
    stored = stored.including(leaves)
    # A late key that is nothing but None hasn't come yet.
    leaves = {k: x for k, x in leaves.items() if not (x.absent and k in stored.late.keys)}
    keys = tuple(key for key, leaf in leaves.items() if key in stored.fields or not leaf.absent)
    if isinstance(stored, GrowingSchema):
        stored.given(keys)
    schema, _ = stored.only(keys)
    for stage in intake.stages:
        stage.check_update(entries, schema)
    intake.rule.scores(schema, payload := schema.encode(leaves))
    return stored, keys, payload


def store(core: Core, slots: np.ndarray, whole: Schema, keys: Keys, payload: Payload) -> None:
    """Write the checked values of `keys`, or of all keys, to slots that hold items.

    `whole` is the storage's schema, with any late key that these are the first values of.
    """
    if not len(slots):
        return
    schema, parts = (whole, None) if keys is None else whole.only(keys)
    core.rule.check_change(slots, core.rule.scores(schema, payload))
    contents = core.storage.grow(whole)
    if keys and parts and (bits := whole.late.all and whole.late.needed(keys)):
        arrived = contents.arrived[slots]
        if (
            contents.memory.durable
            and all(map(whole.late.bit, keys))
            and not (arrived & bits).any()
        ):
            # Until their bits are set these values don't count, so they needn't be journalled.
            contents.assign(slots, payload, parts, unread=True)
            parts, payload = (), []
        parts, payload = (*parts, len(whole.parts) - 1), [*payload, arrived | bits]
    core.changing(slots, partial(contents.assign, slots, payload, parts))


def remove(core: Core, index: object, generation: object) -> np.ndarray:
    """Free the slots whose items are still there, and return a mask of those."""
    core.refuse_capture()
    core.intake.check_leaving(core.storage.linking, "remove()")
    slots, generations = inputs.addresses(index, generation)
    present = core.generations.present(slots, generations)
    if present.any():
        core.remove(np.unique(slots[present]))
    return present

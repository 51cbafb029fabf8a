"""Copies saved items into a buffer of another size, or one with another sampler."""

import numpy as np

from rlstore.buffer.core import Core
from rlstore.buffer.intake import Checked
from rlstore.disk.streams import Source
from rlstore.errors import ArgumentError
from rlstore.schema.rules import Rules, schema_for
from rlstore.slots.base import BASE, NEXT, NO_SLOTS, RUN, Stored
from rlstore.slots.ring import BACK, STREAM
from rlstore.slots.roster import Roster
from rlstore.storage.base import Storage
from rlstore.storage.contents import Contents
from rlstore.storage.links import BROKEN, START
from rlstore.storage.relinking import links_of

_RUN_BYTES = 32 << 20


def copy_into(core: Core, saved: Storage, source: Source) -> None:
    """Write the items of `saved`, which was read from `source`, to the new buffer of `core`.

    They are written oldest first, so its eviction rule says which are kept.
    """
    old, contents = saved.slots, saved.contents
    if contents is None:
        return
    core.intake.check_stored(contents.schema, core.storage.linked)
    if core.rule.waits and len(old) > core.slots.capacity:
        raise ArgumentError(
            f'The saved buffer has {len(old):,} items, and eviction="wait" drops none. Pass a '
            "max_size of at least that."
        )
    links = links_of(contents) if core.storage.linked else None
    rules = Rules.restore(saved.describe())
    schema = schema_for(rules, contents.schema.specs, core.storage.memory.device)
    skipped = max(len(old) - core.slots.capacity, 0) if core.rule.in_turn else 0
    step = min(max(_RUN_BYTES * len(old) // max(source.nbytes, 1), 1), RUN)
    origins = np.zeros(min(len(old), core.slots.capacity), np.int64)  # each new slot's old one
    runs = (run[at : at + step] for run in Stored(old, skipped) for at in range(0, len(run), step))
    arguments = source.content["sampler"]["arguments"] if "masses" in source.names() else {}
    inherits = bool(arguments.get("alpha"))  # the stored priority_key entries then don't count
    for slots in runs if len(old) else [NO_SLOTS]:  # even no items fix the keys
        streams = np.zeros_like(slots) if links is None else links[slots, STREAM]
        payload = contents.read(slots)
        new = core.write(
            Checked(schema, payload, streams, None, None, core.rule.scores(schema, payload))
            if inherits
            else core.intake.checked(schema, payload, streams)
        )
        origins[new[new >= 0]] = slots[new >= 0]
    if links is not None and core.storage.contents:
        _mark_unknown_starts(core.storage.contents, links[origins])
    if not core.intake.in_turn:
        if isinstance(old, Roster):
            core.roster().uses[: len(origins)] = old.uses[origins]
        core.slots.state[NEXT] += old.next - old.state[BASE] - len(old)  # a reservoir counts on
    if core.prioritized and arguments:
        masses = source.read("masses", (old.filled,), np.float64)[origins]
        (peak,) = source.read("peak", (1,), np.float64)
        core.prioritized.inherit(core.drawer, masses, peak, arguments["alpha"], arguments["eps"])


def _mark_unknown_starts(contents: Contents, links: np.ndarray) -> None:
    """A stream's first step here looks like an episode's first. `links` say whether it was."""
    firsts = np.unique(links[:, STREAM], return_index=True)[1]
    assert contents.links is not None
    contents.links.array[firsts[links[firsts, BACK] != START], BACK] = BROKEN

"""A storage's slots and columns as the arrays of a checkpoint, and back."""

from collections.abc import Sequence

import numpy as np

from rlstore.disk.streams import Chunked, Source
from rlstore.schema.gate import Schema
from rlstore.schema.keys import show
from rlstore.slots import roster
from rlstore.slots.base import STATE_SIZE, Slots
from rlstore.slots.ring import Ring
from rlstore.storage import journal
from rlstore.storage.contents import Contents
from rlstore.storage.repeats import Deduped


def arrays_of(slots: Slots, contents: Contents | None) -> dict[str, Chunked]:
    """The arrays that a checkpoint holds of a storage."""
    board = contents and contents.board
    arrays = board.export() if board else {}  # which brings the ring's counts up to date
    arrays |= slots.export()
    if contents is not None:
        for column in contents.columns:
            arrays |= column.export(slots)
        if contents.linker:
            arrays["tails"] = Chunked.of(contents.linker.tails())
    return arrays


def saved_slots(source: Source, capacity: int) -> Slots:
    """The checked slots of a checkpoint or of a live folder."""
    state = source.read("ring", (STATE_SIZE,), np.int64)
    if roster.NAME in source.names():
        return roster.Roster.read(source, capacity, state)
    ring = Ring(capacity, state)
    ring.recover()
    return ring


def check_sizes(schema: Schema, deduped: Sequence[Deduped], source: Source) -> None:
    """Refuse entries that claim other sizes than their arrays have, before any is allocated."""
    depths = {key: depth for key, _, depth in deduped}
    twins = {("next", *key) for key, twin, _ in deduped if twin}
    for key in schema.positions.keys() - twins:
        for position in schema.positions[key]:
            part = schema.parts[position]
            name = schema.names[position] + (".values" if part.rank or key in depths else "")
            if source.shape(name)[1:] != part.shape[1 if depths.get(key) else 0 :]:
                raise ValueError(f"the array {name!r} doesn't have the shape of {show(key)}")


def fill(contents: Contents, source: Source) -> None:
    """Read the saved rows and links into new `contents`, and check them."""
    for column in contents.columns:
        column.restore(source, contents.slots)
    names = source.names()
    contents.recover(
        source.read(journal.NAME, (None,), np.uint8) if journal.NAME in names else None
    )
    if contents.board:
        contents.board.restore(source)
    if contents.linker:
        tails = source.read("tails", (None, 2), np.int64) if "tails" in names else None
        if tails is not None and ((tails[:, 1] < 0) | (tails[:, 1] >= contents.slots.next)).any():
            raise ValueError("the array 'tails' names a step that was never written")
        contents.linker.resume(tails)

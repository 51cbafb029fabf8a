"""The links of a storage's steps, whether or not it keeps them."""

import numpy as np

from rlstore.errors import UnsupportedError
from rlstore.slots.base import BASE, FIRST, NEXT, NO_SLOTS
from rlstore.slots.ring import BACK, STREAM, Ring
from rlstore.storage.contents import Contents
from rlstore.storage.host_linker import HostLinker
from rlstore.storage.links import BROKEN, Basis

CHUNK = 1024  # steps that are read at a time


def ring_of(contents: Contents) -> Ring:
    """The slots of `contents`, if its steps are still consecutive."""
    if not isinstance(contents.slots, Ring):
        raise UnsupportedError(
            "Items have left this buffer out of turn, so its steps no longer make whole episodes."
        )
    return contents.slots


def links_of(contents: Contents) -> np.ndarray:
    """The stored links, or those that the steps would get if they were written again, in order."""
    if contents.linker:
        return contents.linker.table()
    stored, ring = ring_of(contents), Ring(contents.slots.capacity)
    ring.state[BASE] = ring.state[FIRST] = ring.state[NEXT] = stored.first
    basis, links = Basis(contents.schema), np.zeros((ring.capacity, 3), np.int64)
    linker = HostLinker(basis, ring, links, contents.memory, contents.parts)
    needed = sorted(set(basis.marks).union(*basis.guards))
    while ring.next < stored.next:
        slots = stored.by_age(ring.next, ring.next + CHUNK)
        read = dict(zip(needed, contents.read_parts(needed, slots), strict=True))
        payload = [read.get(position, NO_SLOTS) for position in range(len(contents.parts))]
        linked = linker.link(payload, ring.next, np.zeros(len(slots), np.int64), lambda _: None)
        links[slots] = linked.rows
        ring.state[NEXT] += len(slots)
        linker.commit(linked)
    if stored.first > stored.state[BASE] and ("is_init",) not in contents.schema.fields:
        # Steps have been evicted, so a stream's oldest one may be in the middle of an episode.
        slots = stored.by_age()
        links[slots[np.unique(links[slots, STREAM], return_index=True)[1]], BACK] = BROKEN
    return links

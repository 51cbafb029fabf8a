"""Finds the whole episodes in a storage, whether or not it keeps links."""

from itertools import compress

import numpy as np

from rlstore.columns.memory import Memory
from rlstore.columns.ring import BACK, BASE, FIRST, NEXT, STREAM, Ring
from rlstore.errors import EmptyError
from rlstore.samplers.chains import Chains
from rlstore.samplers.windows import STREAM_HINT
from rlstore.schema.parts import on_host
from rlstore.storage.contents import Contents
from rlstore.storage.host_linker import HostLinker
from rlstore.storage.links import BROKEN, Basis

CHUNK = 1024  # steps that are read at a time


def whole_episodes(contents: Contents) -> list[np.ndarray]:
    """The slots of each episode that is stored from its first step to its last, oldest first."""
    ring, memory = contents.ring, Memory()
    links = contents.linker.table() if contents.linker else _links(contents)
    chains = memory.change(lambda: Chains(ring, memory, lambda: links))
    chains.catch_up()
    starts = chains.episodes(range(ring.first, ring.next))
    slots, lengths = chains.unroll(starts[np.argsort((starts - ring.first) % ring.capacity)])
    stops = lengths.cumsum()
    cut = np.zeros(len(stops), bool)  # the episode went on
    for position in contents.schema.positions.get(("next", "cut"), ()):
        cut = on_host(*contents.read_parts([position], slots[stops - 1])).ravel().astype(bool)
    if cut.all():
        raise EmptyError(
            "No episode is stored whole, from its first step to one that is done: the longest "
            f"part of one has {chains.longest()} steps. Nothing was written.\n{STREAM_HINT}"
        )
    return list(compress(np.split(slots, stops[:-1]), ~cut))


def _links(contents: Contents) -> np.ndarray:
    """The links that the stored steps would get if they were written again, in order."""
    stored, ring = contents.ring, Ring(contents.ring.capacity)
    ring.state[BASE] = ring.state[FIRST] = ring.state[NEXT] = stored.first
    basis, links = Basis(contents.schema), np.zeros((ring.capacity, 3), np.int64)
    linker = HostLinker(basis, ring, links, contents.memory, contents.parts)
    needed = sorted(set(basis.marks).union(*basis.guards))
    while ring.next < stored.next:
        slots = stored.slots(ring.next, ring.next + CHUNK)
        read = dict(zip(needed, contents.read_parts(needed, slots), strict=True))
        payload = [read.get(position) for position in range(len(contents.parts))]
        linked = linker.link(payload, ring.next, np.zeros(len(slots), np.int64), lambda _: None)
        links[slots] = linked.rows
        ring.commit(len(slots))
        linker.commit(linked)
    if stored.first > stored.state[BASE] and ("is_init",) not in contents.schema.fields:
        # Steps have been evicted, so a stream's oldest one may be in the middle of an episode.
        slots = stored.slots()
        links[slots[np.unique(links[slots, STREAM], return_index=True)[1]], BACK] = BROKEN
    return links

"""Finds the whole episodes in a storage, whether or not it keeps links."""

from itertools import compress

import numpy as np

from rlstore.errors import EmptyError
from rlstore.memory.base import Memory
from rlstore.samplers.chains import Chains
from rlstore.samplers.windows import STREAM_HINT
from rlstore.schema.parts import on_host
from rlstore.storage.contents import Contents
from rlstore.storage.relinking import links_of, ring_of


def whole_episodes(contents: Contents) -> list[np.ndarray]:
    """The slots of each episode that is stored from its first step to its last, oldest first."""
    ring, links, memory = ring_of(contents), links_of(contents), Memory()
    chains = memory.change(lambda: Chains(ring, memory, lambda: links))
    chains.catch_up()
    starts = chains.episodes(range(ring.first, ring.next))
    slots, lengths = chains.unroll(starts[ring.numbers(starts).argsort()])
    stops = lengths.cumsum()
    cut = np.zeros(len(stops), bool)  # the episode went on
    for position in contents.schema.positions.get(("next", "cut"), ()):
        cut = on_host(contents.read_fixed(position, slots[stops - 1])).ravel().astype(bool)
    if cut.all():
        raise EmptyError(
            "No episode is stored whole, from its first step to one that is done: the longest "
            f"part of one has {chains.longest()} steps. Nothing was written.\n{STREAM_HINT}"
        )
    return list(compress(np.split(slots, stops[:-1]), ~cut))

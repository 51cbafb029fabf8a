"""The few integers that a storage keeps on its card, and what the host knows of them."""

import numpy as np
import torch

from rlstore.disk.streams import Chunked, Source
from rlstore.kernels.rows import upload
from rlstore.memory.base import Memory
from rlstore.schema.parts import on_host
from rlstore.slots import base as counters
from rlstore.slots.base import Slots

FIRST, NEXT, TRIED, FAILED, COUNTED, POSITIVE, REPLAYS = range(7)


class Board:
    """A storage's counters, as a tensor on its card, and the host's last knowledge of them.

    Kernels read and update `tensor`, so that neither a write nor a sample waits for the card.

    | Integer | Is |
    |---|---|
    | `FIRST`, `NEXT` | the ring's, for a draw that a CUDA graph replays |
    | `TRIED`, `FAILED` | the counts of links, for the steps before the number `COUNTED` |
    | `POSITIVE` | so many slots, at least, have a mass in the sampler's tree |
    | `REPLAYS` | how many draws CUDA graphs have made |
    """

    def __init__(self, memory: Memory, ring: Slots) -> None:
        self._ring = ring
        self.tensor = memory.tensor("board", (REPLAYS + 1,), torch.int64)
        self.address = self.tensor.data_ptr()
        self.unread = 0  # steps that were linked since the ring's counts were fetched
        self.positive = 0  # what the host can prove of `POSITIVE`
        self.captured = False  # whether a CUDA graph has the addresses of this storage

    def reset(self) -> None:
        """Start from the ring's counters, after its items were all replaced."""
        state = self._ring.state
        names = counters.FIRST, counters.NEXT, counters.TRIED, counters.FAILED, counters.NEXT
        values = np.array([state[name] for name in names])
        self.tensor[:POSITIVE] = upload(values, self.tensor.device)
        self.unread = 0

    def export(self) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds."""
        replays = self.fetch()[REPLAYS]
        return {"replays": Chunked.of(np.array([replays], np.int64))} if replays else {}

    def restore(self, source: Source) -> None:
        self.reset()
        if "replays" in source.names():
            self.tensor[REPLAYS] = int(source.read("replays", (1,), np.int64)[0])

    def fetch(self) -> list[int]:
        """Wait for the card, bring the host up to date, and return all the integers."""
        values, state = on_host(self.tensor).tolist(), self._ring.state
        state[counters.TRIED], state[counters.FAILED] = values[TRIED], values[FAILED]
        self.unread, self.positive = 0, values[POSITIVE]
        return values

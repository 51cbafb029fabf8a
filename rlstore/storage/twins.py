"""Holds the kernels that link steps against the host's loops, on one device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlstore.memory.base import DeviceMemory
from rlstore.schema.gate import read_leaves
from rlstore.schema.rules import Rules
from rlstore.storage.base import Storage
from rlstore.storage.repeats import Repeats

CAPACITY = 700


def storages(device: torch.device) -> tuple[Storage, Storage]:
    """Two empty storages: on the host, and on `device`."""
    host, card = (Storage(CAPACITY, Rules(None, None), Repeats(None, None)) for _ in range(2))
    host.name = card.name = "twin"
    card.memory = DeviceMemory(device)
    return host, card


def batches() -> Iterator[dict[str, Any]]:
    """Steps of interleaved streams that lap the ring. Some end an episode, and some skip a step."""
    rng, time = np.random.default_rng(0), np.zeros(9, np.float32)
    for count in (330, 9, 400):
        streams, now = rng.integers(len(time), size=count), np.empty((count, 1), np.float32)
        for step, stream in enumerate(streams):
            now[step] = time[stream]
            time[stream] += 1 + (rng.random() < 0.05)
        done, reward = rng.random(count) < 0.1, rng.integers(9, size=count).astype(np.float32)
        following = {"observation": now + 1, "done": done, "reward": reward}
        # The first two streams share a cell of the card's table.
        yield {"observation": now, "stream": streams * 65521 % 131043, "next": following}


def _unlabelled() -> Iterator[dict[str, Any]]:
    """The same steps with no "stream", an `is_init`, and observations of other widths."""
    for batch in batches():
        for level in (batch, batch["next"]):
            seen = level["observation"]
            level["observation"] = {
                "wide": seen.astype("f8"),
                "odd": seen.repeat(3, 1).astype("u1"),
            }
        batch["is_init"] = np.roll(batch["next"]["done"], 5)
        yield {key: value for key, value in batch.items() if key != "stream"}


def links_agree(device: torch.device) -> bool:
    """Whether the same writes give the same links, tails and counts."""
    for writes in (batches, _unlabelled):
        ours, theirs = (_written(storage, writes()) for storage in storages(device))
        if not all(np.array_equal(array, theirs[name]) for name, array in ours.items()):
            return False
    return True


def _written(storage: Storage, writes: Iterator[dict[str, Any]]) -> dict[str, np.ndarray]:
    storage.linked = True
    for batch in writes:
        schema = storage.infer(leaves := read_leaves(batch, 1))
        streams = np.arange(len(batch["next"]["done"])) % 3
        placement = storage.slots.place(len(streams))
        storage.write(schema, schema.encode(leaves), streams, None, placement)
    return {name: array.collect() for name, array in storage.export().items()}

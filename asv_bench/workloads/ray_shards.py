"""The pixels workload through a `RayReplayBuffer`: on Ray, or with its shards in this process."""

import importlib
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

import rlstore
from asv_bench.workloads import Operation, buffers, pixels

SIZE = pixels.SIZES["tensor"]
CALLS = 12
ITEM_BYTES = 5 * 4 + 3 * 32 * 32
ITEMS = {"sample": buffers.BATCH, "learn": buffers.BATCH, "extend": pixels.POPULATE}
SAMPLERS = {"sample": "random", "learn": "prioritized", "extend": "random"}


def recipe(job: str, shards: int) -> Any:
    """A function that an actor can run without importing this package."""
    size, prioritized = SIZE // shards, SAMPLERS[job] == "prioritized"
    batch_size, exponents = buffers.BATCH, {"alpha": pixels.ALPHA, "beta": pixels.BETA}
    return lambda: rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(size),
        sampler=rlstore.PrioritizedSampler(**exponents) if prioritized else None,
        batch_size=batch_size,
    )


def operation(job: str, buffer: Any) -> Operation:
    """`job` on any library's buffer. "learn" is a prioritized sample and its update."""
    buffer.extend(pixels.items(SIZE).clone())
    errors = torch.rand(buffers.BATCH)

    def learn() -> None:
        buffer.update_priority(buffer.sample(return_info=True)[1]["index"], errors)

    extend = partial(buffer.extend, pixels.items(pixels.POPULATE).clone())
    return {"sample": buffer.sample, "learn": learn, "extend": extend}[job]


def steady(run: Operation) -> Operation:
    """`CALLS` calls in a row, once warm.

    Ray frees objects a hundred at a time, and until it first does, each call touches new pages. It
    also tidies up after a call has returned, which in short turns would slow the next contender.
    """
    for _ in range(120):
        run()

    def several() -> None:
        for _ in range(CALLS):
            run()

    return several


def on_ray(job: str, shards: int) -> Operation:
    return steady(operation(job, rlstore.distributed.RayReplayBuffer(recipe(job, shards), shards)))


def carried(value: Any) -> Any:
    """`value`, pickled as Ray does it: arrays aren't copied."""
    arrays: list[pickle.PickleBuffer] = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=arrays.append), buffers=arrays)


def without_ray(job: str, shards: int) -> Operation:
    """All that rlstore does for `job`, on both sides, with plain calls in place of Ray's."""
    actors, buffer, fleet, shard = (
        importlib.import_module(f"rlstore.distributed.{name}")
        for name in ("actors", "buffer", "fleet", "shard")
    )

    class Here(fleet.Fleet):
        def _submit(self, shard: int, arguments: tuple[Any, ...], chunks: int) -> Any:
            if chunks > 1:
                return self.shards[shard].call_in_chunks(chunks, *carried(arguments))
            return carried(self.shards[shard].call(*carried(arguments)))

        def _answer(self, ticket: Any, timeout: float | None) -> Any:
            return ticket.reference

    try:
        make = actors.pickled(recipe(job, shards), "make_buffer")
    except rlstore.errors.ExtraError as error:
        raise NotImplementedError(error) from None
    here = Here([shard.Shard(make, i, 1) for i in range(shards)], [None] * shards, None)
    described: Mapping[str, Any] = here.ask_all("describe")[0]
    local = recipe(job, shards)()
    sampler = [local.sampler.recipe()] if hasattr(local.sampler, "recipe") else []  # not in 0.1
    parts = (here, described, [SIZE // shards] * shards, local._options, *sampler)
    return operation(job, buffer._received(buffer.RayReplayBuffer, parts, None))

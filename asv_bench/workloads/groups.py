"""A language model's rollouts in groups of 8: token ids, log-probabilities, a mask, a reward."""

from functools import partial
from itertools import count
from typing import Any

import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation

GROUP, BATCH = 8, 16  # a batch counts groups
ROWS, READ = 1024, 256  # of the rollouts whose lengths vary
JOBS = ["write", "late", "read"]
LATE = "ref_log_prob"


def fixed(groups: int) -> TensorDict:
    """Whole groups, numbered from 0, of rows that have 512 token ids and a reward."""
    rows = groups * GROUP
    entries = {
        "group": torch.arange(rows) // GROUP,
        "tokens": torch.randint(50_000, (rows, 512)),
        "reward": torch.rand(rows),
    }
    return TensorDict(entries, [rows])


def write_and_sample(buffer: Any, size: int) -> Operation:
    """Fill any library's `buffer` of `size` rows. A call writes a new group, and samples."""
    chunk, group, numbers = fixed(50), fixed(1), count(size)
    for _ in range(size // len(chunk)):
        buffer.extend(chunk)
        chunk["group"] += 50

    def run() -> object:
        group["group"].fill_(next(numbers))
        buffer.extend(group)
        return buffer.sample()

    return run


def replay(size: int) -> Operation:
    sampler = rlstore.GroupSampler(size=GROUP, oldest_first=False)
    storage = rlstore.LazyTensorStorage(size)
    buffer = rlstore.ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH)
    return write_and_sample(buffer, size)


def queue(waiting: int) -> Operation:
    """Write a group, score it and take it, behind `waiting` rows of groups that aren't ready."""
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(waiting + GROUP, late=["reward"]),
        sampler=rlstore.GroupSampler(size=GROUP),
        max_uses=1,
        eviction="wait",
    )
    older = torch.arange(waiting)  # half are whole but unscored, and the others have one member
    groups = torch.where(older < waiting // 2, older // GROUP, older)
    buffer.extend({"group": groups, "tokens": torch.zeros(waiting, 16, dtype=torch.int64)})
    group = {"group": torch.full((GROUP,), -1), "tokens": torch.randint(50_000, (GROUP, 16))}
    rewards = {"reward": torch.rand(GROUP)}

    def run() -> object:
        buffer.update(buffer.extend(group), rewards)
        return buffer.sample(1)

    return run


def rollouts() -> tuple[TensorDict, TensorDict]:
    """`ROWS` rollouts of 256 to 4,096 tokens as jagged tensors, and their late key."""
    lengths = torch.randint(256, 4097, (ROWS,), generator=torch.Generator().manual_seed(0))
    offsets, total = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), int(lengths.sum())
    jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=offsets)
    entries = {
        "group": torch.arange(ROWS) // GROUP,
        "tokens": jagged(torch.randint(50_000, (total,))),
        "log_prob": jagged(-torch.rand(total)),
        "mask": jagged(torch.rand(total) < 0.8),
        "reward": torch.rand(ROWS),
    }
    return TensorDict(entries, [ROWS]), TensorDict({LATE: jagged(-torch.rand(total))}, [ROWS])


def recipe(size: int, shared: bool) -> Any:
    """A function that an actor can run without importing this package."""
    late, group = [LATE], GROUP
    return lambda: rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(size, late=late),
        sampler=rlstore.GroupSampler(size=group, oldest_first=False),
        shared=shared,
    )


def moving(job: str, buffer: Any) -> Operation:
    """Write all the `rollouts`, give them all their late key, or read `READ` of them."""
    first, late = rollouts()
    for _ in range(3):  # until the pools have their size
        index, generation = buffer.extend(first, return_generation=True)
        buffer.update(index, late, generation)
    return {
        "write": partial(buffer.extend, first),
        "late": partial(buffer.update, index, late, generation),
        "read": partial(buffer.sample, READ // GROUP),
    }[job]


def shared(job: str) -> Operation:
    buffer = recipe(ROWS, True)()
    run = moving(job, buffer)

    def first_values() -> object:  # replacing values would also copy them to the journal
        buffer.storage.contents.arrived[:] = 0
        return run()

    return first_values if job == "late" else run


def on_ray(job: str, shards: int) -> Operation:
    size = ROWS if shards == 1 else ROWS * 5 // 4 // shards  # groups never spread quite evenly
    return moving(job, rlstore.distributed.RayReplayBuffer(recipe(size, False), shards))

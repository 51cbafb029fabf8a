"""Large batches beside torch's own threads, and what linking thousands of streams costs."""

from collections.abc import Iterator
from functools import partial

import torch

from asv_bench.rows import Faster, Race, Row, Within
from asv_bench.workloads import Operation, wide


def index_select(data: str, size: int) -> Operation:
    columns = wide.columns(data, "cpu", size)

    def run() -> list[torch.Tensor]:
        index = torch.randint(size, (wide.BATCHES[data],))
        return [column.index_select(0, index) for column in columns]

    return wide.on_threads(2, run)


def sample(data: str, size: int) -> Operation:
    return wide.on_threads(2, wide.sample(data, 1, "cpu", size))


def rows(device: str) -> Iterator[Row]:
    for data, size in [("Atari", wide.ATARI_SIZE), ("wide", wide.SIZE)]:
        contenders = {
            "rlstore": partial(sample, data, size),
            "index_select": partial(index_select, data, size),
        }
        yield Race(f"{data}: sample, two threads", contenders, [Faster(1, "index_select")])
    calls = {"write": (wide.write, 3), "sample": (partial(wide.sample, "wide"), 1.4)}
    for name, (call, times) in calls.items():
        linked, plain = (partial(call, n_step, "cpu", wide.SIZE) for n_step in (3, 1))
        contenders = {"rlstore": linked, "unlinked": plain}
        yield Race(f"wide: {name} with n_step=3", contenders, [Within(times, "unlinked")])

"""A write before every sample, in a full buffer of a million steps and in a tenth of that."""

from collections.abc import Iterator
from functools import partial

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row, Within
from asv_bench.workloads import Operation, control, episodes

SMALL = "100,000 steps"


def torchrl_slices(cache_values: bool, device: str = "cpu") -> Operation:
    data = _torchrl.data()
    sampler = data.SliceSampler(
        slice_len=episodes.LENGTH, end_key=("next", "done"), cache_values=cache_values
    )
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(control.SIZE, device=device),
        sampler=sampler,
        batch_size=episodes.SLICES * episodes.LENGTH,
    )
    steps = episodes.steps(device)
    return episodes.write_then_sample(episodes.filled(buffer, control.SIZE, steps), steps)


def rows(device: str) -> Iterator[Row]:
    for draw in episodes.DRAWS:
        ours = partial(episodes.write_and_sample, draw)
        contenders = {"rlstore": ours, SMALL: partial(ours, size=100_000)}
        targets: list[Faster | Within] = [Within(2, SMALL)]
        if draw == "slices":
            contenders["TorchRL"] = [partial(torchrl_slices, cached) for cached in (False, True)]
            targets.insert(0, Faster(20, "TorchRL"))
        yield Race(f"write 8 steps, sample {draw}", contenders, targets)
    contenders = {
        "rlstore": episodes.rare_windows,
        "common windows": partial(episodes.write_and_sample, "slices"),
    }
    yield Race("write 8 steps, sample rare slices", contenders, [Within(2, "common windows")])
    long, short = (partial(episodes.first_sample, length) for length in (1024, 8))
    contenders = {"rlstore": long, "slices of 8": short}
    yield Race("first sample of slices of 1,024", contenders, [Within(2, "slices of 8")])

"""A script's calls on `rlstore.torchrl`, beside the same calls on TorchRL."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import scripts


def rows(device: str) -> Iterator[Row]:
    for name, build in ("sample", scripts.sample), ("write 10 steps, sample", scripts.step):
        for sampler in scripts.SAMPLERS:
            ours = partial(build, sampler)
            contenders = {"rlstore": ours, "TorchRL": partial(ours, peer=True)}
            yield Race(f"{name}, {sampler}", contenders, [Faster(1, "TorchRL")])

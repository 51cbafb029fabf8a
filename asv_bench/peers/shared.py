"""What sharing costs a buffer that has one user."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import buffers, shared


def rows(device: str) -> Iterator[Row]:
    cases = product((shared.sample, shared.extend), shared.STORAGES, buffers.SAMPLERS)
    for workload, storage, sampler in cases:
        build = partial(workload, storage, sampler)
        contenders = {"rlstore": build, "unshared": partial(build, shared=False)}
        name = f"{workload.__name__} {storage}, {sampler}"
        yield Race(name, contenders, [Faster(0.7, "unshared")])

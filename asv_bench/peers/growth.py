"""Each workload at ten times its size: an item may cost no more time or memory than before."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Limit, Race, Row, Within
from asv_bench.workloads import growth

LINEAR = 2  # the time for an item may double as the data outgrows the caches
GROWING = 1.6  # a pool may be 1.4 times as large as its rows


def rows(device: str) -> Iterator[Row]:
    for name, job in growth.JOBS.items():
        contenders = {"rlstore": partial(job, 10), "usual size": partial(job, 1)}
        per = {"rlstore": growth.work(name, 10), "usual size": growth.work(name, 1)}
        yield Race(f"{name}, ten times", contenders, [Within(LINEAR, "usual size")], per)
    for data, times in product(growth.DATA, (1, 10)):
        if times > 1 or data != growth.SKEWED:
            name = f"peak memory to fill with {data}" + ", ten times" * (times > 1)
            limit = GROWING if "graphs" in data else 1.05
            yield Limit(name, partial(growth.bytes_per_byte, data, times), limit, "× the payload")

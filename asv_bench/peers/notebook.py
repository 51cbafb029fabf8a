"""The Q-learning notebook beside its own code as a script. Both start with no Numba cache."""

import statistics
from collections.abc import Iterator
from functools import cache

from asv_bench.rows import Limit, Row
from asv_bench.workloads import notebook


@cache
def measured() -> tuple[float, float]:
    """From three turns: the median seconds to the first sample, and the notebook over the script.

    A shared machine slows single runs by up to half, so the ratio is of each side's fastest.
    """
    turns = [(notebook.in_kernel()[1], notebook.as_script()) for _ in range(3)]
    return (
        statistics.median(times["first-sample"] - times["imports"] for times, _ in turns),
        min(times["end"] for times, _ in turns) / min(script for _, script in turns),
    )


def rows(device: str) -> Iterator[Row]:
    yield Limit("first sample after the imports, cold", lambda: measured()[0], 2.5, "s")
    yield Limit("time in a kernel over time as a script", lambda: measured()[1], 1.2, "×")

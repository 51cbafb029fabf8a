"""A step of a rollout, beside a `clone()` of its value."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Race, Row, Within
from asv_bench.workloads import workspace

SAME = 1.15  # "a step costs the same at any length", with room for noise


def rows(device: str) -> Iterator[Row]:
    short, long = workspace.LENGTHS
    contenders = {
        "rlstore": partial(workspace.rollout, short),
        "clone": lambda: workspace.value().clone,
    }
    name = "set, then read the whole variable, T={:,}".format
    yield Race(name(short), contenders, [Within(8, "clone")], per={"rlstore": short})
    earlier = f"T={short}"
    yield Race(
        name(long),
        {**contenders, "rlstore": partial(workspace.rollout, long), earlier: contenders["rlstore"]},
        [Within(8, "clone"), Within(SAME, earlier)],
        per={"rlstore": long, earlier: short},
    )

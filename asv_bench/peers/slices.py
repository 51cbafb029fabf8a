"""Slices with a burn-in or across episodes, beside plain ones."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Race, Row
from asv_bench.workloads import slices


def rows(device: str) -> Iterator[Row]:
    for option in "burn_in", "cross_episodes":
        contenders = {
            "rlstore": partial(slices.write_and_sample, option),
            "plain slices": partial(slices.write_and_sample, "plain"),
        }
        yield Race(f"write 8 steps, sample slices with {option}", contenders)

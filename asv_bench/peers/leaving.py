"""Each eviction rule beside the ring and a tenth of its size, and a small key beside large ones."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Race, Row, Within
from asv_bench.workloads import control, leaving

SMALL, RING, ALONE = "100,000 steps", "the ring", "with 1 byte beside it"


def rows(device: str) -> Iterator[Row]:
    for rule in leaving.RULES[1:]:
        contenders = {
            "rlstore": partial(leaving.write_and_sample, rule, control.SIZE),
            SMALL: partial(leaving.write_and_sample, rule, 100_000),
            RING: partial(leaving.write_and_sample, "oldest", control.SIZE),
        }
        yield Race(f"sample and write 256, {rule}", contenders, [Within(2, SMALL), Within(3, RING)])
    for call in ("get", "update"):
        large, small = (partial(leaving.small_key, call, size) for size in (56_448, 1))
        name = f"{call} one number beside 56,448 bytes"
        yield Race(name, {"rlstore": large, ALONE: small}, [Within(1.2, ALONE)])

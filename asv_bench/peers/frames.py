"""Atari steps with each frame stored once, beside a buffer that keeps them whole."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Limit, Race, Row, Within
from asv_bench.workloads import frames


def rows(device: str) -> Iterator[Row]:
    yield Limit("memory of real Pong steps", frames.pong_bytes, 7_700, "bytes a step")
    for layout, batch in product(["dedupe", "frame_stack"], [32, 256]):
        contenders = {
            "rlstore": partial(frames.sample, layout, batch=batch),
            "plain": partial(frames.sample, "plain", batch=batch),
        }
        yield Race(f"sample {batch}, {layout}", contenders, [Within(1.5, "plain")])
    for layout in "dedupe", "frame_stack":
        contenders = {
            "rlstore": partial(frames.extend, layout),
            "plain": partial(frames.extend, "plain"),
        }
        yield Race(f"write 8 steps, {layout}", contenders)

"""The buffer for Stable-Baselines3, beside its own, which takes 56,468 bytes for an Atari step.

With `optimize_memory_usage` that takes 28,244, and loses final observations and time limits.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Faster, Limit, Race, Row
from asv_bench.workloads import Operation, sb3

LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}


def race(name: str, build: Callable[..., Operation]) -> Race:
    theirs = [partial(build, peer=True), partial(build, peer=True, **LEAN)]
    return Race(name, {"rlstore": build, "SB3": theirs}, [Faster(1, "SB3")])


def rows(device: str) -> Iterator[Row]:
    yield Limit("memory of real Pong steps", sb3.pong_bytes, 7_700, "bytes a step")
    for data, envs in product(sb3.SIZES, [1, 8]):
        yield race(f"{data}: add, {envs} env{'s' * (envs > 1)}", partial(sb3.add, data, envs))
    for data, batch in [("control", 256), ("atari", 32), ("atari", 256)]:
        yield race(f"{data}: sample {batch}", partial(sb3.sample, data, batch))

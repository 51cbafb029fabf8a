"""The buffer for Stable-Baselines3, beside its own, which takes 56,468 bytes for an Atari step.

With `optimize_memory_usage` that takes 28,244, and loses final observations and time limits.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Faster, Limit, Race, Row
from asv_bench.workloads import Operation, sb3

UNTIMED = {"handle_timeout_termination": False}  # which SB3's optimize_memory_usage needs


def race(name: str, build: Callable[..., Operation], data: str) -> Race:
    """Control steps keep their time limits. Frames don't, so that SB3 has both its settings."""
    build = build if data == "control" else partial(build, **UNTIMED)
    leans = [False] if data == "control" else [False, True]
    theirs = [partial(build, peer=True, optimize_memory_usage=lean) for lean in leans]
    return Race(f"{data}: {name}", {"rlstore": build, "SB3": theirs}, [Faster(1, "SB3")])


def rows(device: str) -> Iterator[Row]:
    yield Limit("memory of real Pong steps", sb3.pong_bytes, 7_700, "bytes a step")
    for data, envs in product(sb3.SIZES, [1, 8]):
        yield race(f"add, {envs} env{'s' * (envs > 1)}", partial(sb3.add, data, envs), data)
    for data, batch in [("control", 256), ("atari", 32), ("atari", 256)]:
        yield race(f"sample {batch}", partial(sb3.sample, data, batch), data)

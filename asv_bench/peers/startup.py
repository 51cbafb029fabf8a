"""Import time and the first sample, each in fresh interpreters."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial

from asv_bench.rows import Limit, Row

FIRST_SAMPLE = """
import rlstore
rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(1000), sampler=rlstore.{}())
rb.extend({{"observation": torch.zeros(100, 4)}})
rb.sample(32)
"""


def fresh(code: str, setup: str = "", absent: str = "", **environment: str) -> float:
    """Seconds that `code` takes in a new interpreter. It must not import the module `absent`."""
    script = [
        f"import sys, time\n{setup}",
        f"start = time.perf_counter()\n{code}\nprint(time.perf_counter() - start, flush=True)",
        f"if {absent!r} in sys.modules: sys.exit('{absent} was imported')",
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(script)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout)


def import_milliseconds() -> float:
    return 1e3 * statistics.median(fresh("import rlstore", absent="torch") for _ in range(9))


def first_sample(sampler: str, **options: str) -> float:
    return fresh(FIRST_SAMPLE.format(sampler), "import torch, tensordict", **options)


@cache
def first_prioritized() -> tuple[float, float]:
    """Seconds with an empty Numba cache, and the median of three runs with that cache filled."""
    with tempfile.TemporaryDirectory() as folder:
        cold, *cached = (
            first_sample("PrioritizedSampler", NUMBA_CACHE_DIR=folder) for _ in range(4)
        )
    return cold, statistics.median(cached)


def rows(device: str) -> Iterator[Row]:
    yield Limit("import rlstore, which loads no torch", import_milliseconds, 30, "ms")
    yield Limit("first prioritized sample, cold", lambda: first_prioritized()[0], 2.5, "s")
    yield Limit("first prioritized sample, cached", lambda: first_prioritized()[1], 0.6, "s")
    uniform = partial(first_sample, "RandomSampler", absent="numba")
    yield Limit("first uniform sample, which loads no Numba", uniform, 0.6, "s")

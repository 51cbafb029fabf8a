"""Collecting from PettingZoo's environments, and taking their steps apart by agent."""

from asv_bench.timed import Timed
from asv_bench.workloads import agents


class Batch(Timed):
    """One batch of 200 frames from a `Collector`, with a network for each role."""

    params, param_names = (list(agents.MODULES), [1, 8]), ("task", "num_envs")
    calls, repeat = 1, (3, 10, 5.0)
    operation = staticmethod(agents.batches)


class PerAgent(Timed):
    """`per_agent` on a batch of Simple Spread, which has three agents in each frame."""

    params, param_names = ([200, 20_000],), ("frames",)
    calls = 1
    operation = staticmethod(agents.lives)

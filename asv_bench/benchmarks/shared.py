"""A shared buffer with one user."""

from asv_bench.timed import Timed
from asv_bench.workloads import shared


class Sample(Timed):
    """`sample` of 256 items from a full buffer."""

    params, param_names = (shared.STORAGES, ["random", "prioritized"]), ("storage", "sampler")
    operation = staticmethod(shared.sample)


class Extend(Timed):
    """`extend` with 400 items into a full ring."""

    params, param_names = (shared.STORAGES, ["random", "prioritized"]), ("storage", "sampler")
    operation = staticmethod(shared.extend)

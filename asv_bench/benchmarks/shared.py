"""A shared buffer with one user."""

from asv_bench.timed import Timed
from asv_bench.workloads import shared


class Sample(Timed):
    params, param_names = (shared.STORAGES, ["random", "prioritized"]), ("storage", "sampler")
    operation = staticmethod(shared.sample)


class Extend(Timed):
    params, param_names = (shared.STORAGES, ["random", "prioritized"]), ("storage", "sampler")
    operation = staticmethod(shared.extend)

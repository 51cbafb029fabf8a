"""Graphs of many sizes, in and out of a buffer."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import buffers, graphs


class Sample(Timed):
    """`sample` of 256 graphs out of 20,000."""

    params, param_names = (buffers.STORAGES, DEVICES), ("storage", "device")
    calls = 4
    operation = staticmethod(graphs.sample)


class Extend(Timed):
    """`extend` with a list of 100 graphs into a full ring of 1,000."""

    params, param_names = (buffers.STORAGES, DEVICES), ("storage", "device")
    calls = 2
    operation = staticmethod(graphs.extend)

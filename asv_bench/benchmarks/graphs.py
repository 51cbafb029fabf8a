"""Graphs of many sizes, in and out of a buffer."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import buffers, graphs


class Sample(Timed):
    params, param_names = (buffers.STORAGES, DEVICES), ("storage", "device")
    calls = 4
    operation = staticmethod(graphs.sample)


class Extend(Timed):
    params, param_names = (buffers.STORAGES, DEVICES), ("storage", "device")
    calls = 2
    operation = staticmethod(graphs.extend)

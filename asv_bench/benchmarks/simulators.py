"""Collecting from 1,024 narrow and 4,096 wide environments of batched tensors, and from envpool."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import simulators


class Batch(Timed):
    params, param_names = (list(simulators.SIZES), [1, 16], DEVICES), ("size", "steps", "device")
    calls = 2
    operation = staticmethod(simulators.batch)


class Pool(Timed):
    calls = 1
    operation = staticmethod(simulators.pool_batch)

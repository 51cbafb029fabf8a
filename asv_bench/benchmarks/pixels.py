"""Sample, iterate and populate for the nine pairs of storage and sampler."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import buffers, pixels

PAIRS = (buffers.STORAGES, buffers.SAMPLERS, DEVICES)
NAMES = ("storage", "sampler", "device")


class Sample(Timed):
    params, param_names = PAIRS, NAMES
    operation = staticmethod(pixels.sample)


class Iterate(Timed):
    params, param_names = PAIRS, NAMES
    operation = staticmethod(pixels.iterate)


class Populate(Timed):
    params, param_names = PAIRS, NAMES
    calls = 3
    operation = staticmethod(pixels.populate)

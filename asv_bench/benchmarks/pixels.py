"""Sample, iterate and populate for the nine pairs of storage and sampler."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import buffers, pixels

PAIRS = (buffers.STORAGES, buffers.SAMPLERS, DEVICES)
NAMES = ("storage", "sampler", "device")


class Sample(Timed):
    """`sample` of 256 items from a full buffer."""

    params, param_names = PAIRS, NAMES
    operation = staticmethod(pixels.sample)


class Iterate(Timed):
    """The next batch of 256 items in a loop over a full buffer."""

    params, param_names = PAIRS, NAMES
    operation = staticmethod(pixels.iterate)


class Populate(Timed):
    """Making a buffer, writing 400 items into it and dropping it."""

    params, param_names = PAIRS, NAMES
    calls = 3
    operation = staticmethod(pixels.populate)

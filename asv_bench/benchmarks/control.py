"""A full buffer of a million small steps."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import control


class Sample(Timed):
    """`sample` of 256 steps, drawn uniformly."""

    params, param_names = (DEVICES,), ("device",)
    calls = 30
    operation = staticmethod(control.sample)


class SampleAndUpdate(Timed):
    """`sample` of 256 steps by priority, then `update_priority` for them."""

    params, param_names = (DEVICES,), ("device",)
    operation = staticmethod(control.sample_and_update)


class Add(Timed):
    """`add` of one step, given as NumPy values."""

    params, param_names = (["random", "prioritized"], DEVICES), ("sampler", "device")
    calls = 100
    operation = staticmethod(control.add)


class SmallExtend(Timed):
    """`extend` by a dict of three NumPy arrays, each of 128 rows of 17 floats."""

    calls = 100
    operation = staticmethod(control.small_extend)

"""Atari steps, kept whole and with each frame stored once."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import frames


class Sample(Timed):
    """`sample` of 32 steps."""

    params, param_names = (list(frames.LAYOUTS), DEVICES), ("layout", "device")
    operation = staticmethod(frames.sample)


class Extend(Timed):
    """`extend` with 8 steps into a full ring."""

    params, param_names = (list(frames.LAYOUTS), DEVICES), ("layout", "device")
    calls = 5
    operation = staticmethod(frames.extend)

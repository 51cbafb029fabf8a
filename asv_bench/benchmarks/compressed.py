"""Atari steps whose frames are compressed, or stacked last."""

from asv_bench.timed import Timed
from asv_bench.workloads import compressed


class Sample(Timed):
    """`sample` of 256 compressed steps."""

    params, param_names = (compressed.SOURCES, compressed.LAYOUTS), ("frames", "layout")
    calls = 2
    operation = staticmethod(compressed.sample)


class Extend(Timed):
    """`extend` with 8 steps into a full ring of compressed ones."""

    params, param_names = (compressed.SOURCES, compressed.LAYOUTS), ("frames", "layout")
    calls = 5
    operation = staticmethod(compressed.extend)


class StackedLast(Timed):
    """`sample` of 256 uncompressed steps, whose frames are interleaved as `[84, 84, 4]`."""

    calls = 2
    operation = staticmethod(compressed.stacked_last)

"""A write, then a batch of slices with a burn-in or across episodes."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import slices


class WriteAndSample(Timed):
    """`extend` with 8 steps into a full ring of 100,000, then a `sample` of 32 slices of 32."""

    params, param_names = (["burn_in", "cross_episodes"], DEVICES), ("option", "device")
    calls = 8
    operation = staticmethod(slices.write_and_sample)

"""The buffers of `rlstore.torchrl`."""

from asv_bench.timed import Timed
from asv_bench.workloads import scripts


class Sample(Timed):
    """`sample` of 256 steps."""

    params, param_names = (scripts.SAMPLERS,), ("sampler",)
    operation = staticmethod(scripts.sample)


class Step(Timed):
    """`extend` with 10 steps, and `sample` of 256."""

    params, param_names = (scripts.SAMPLERS,), ("sampler",)
    calls = 5
    operation = staticmethod(scripts.step)

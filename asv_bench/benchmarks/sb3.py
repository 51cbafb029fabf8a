"""The buffer for Stable-Baselines3."""

from asv_bench.timed import Timed
from asv_bench.workloads import sb3


class Add(Timed):
    """`add` of one step of each environment to a full buffer."""

    params, param_names = (list(sb3.SIZES), [1, 8]), ("data", "envs")
    calls = 50
    operation = staticmethod(sb3.add)


class Sample(Timed):
    """`sample` from a buffer of 8 environments."""

    params, param_names = (["control", "atari"], [32, 256]), ("data", "batch")
    operation = staticmethod(sb3.sample)

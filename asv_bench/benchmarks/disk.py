"""Checkpoints of about 8 MB."""

from asv_bench.timed import Timed
from asv_bench.workloads import disk


class Save(Timed):
    """`save` of a whole buffer of about 8 MB."""

    params, param_names = (["pixels", "graphs"],), ("data",)
    calls = 1
    operation = staticmethod(disk.save)


class Load(Timed):
    """`load` of a whole buffer of about 8 MB."""

    params, param_names = (["pixels", "graphs"],), ("data",)
    calls = 1
    operation = staticmethod(disk.load)

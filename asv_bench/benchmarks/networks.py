"""Layers and attention on a `Ragged`, and graphs to and from PyG and through a DataLoader."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import networks


class Mlp(Timed):
    params, param_names = (DEVICES,), ("device",)
    calls = 1
    operation = staticmethod(networks.mlp)


class Attention(Timed):
    params, param_names = (networks.SIZES, DEVICES), ("sizes", "device")
    calls = 1
    operation = staticmethod(networks.attention)


class ToPyg(Timed):
    calls = 2
    operation = staticmethod(networks.to_pyg)


class FromPyg(Timed):
    calls = 2
    operation = staticmethod(networks.from_pyg)


class Loader(Timed):
    calls = 1
    operation = staticmethod(networks.loader)

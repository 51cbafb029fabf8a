"""Samples with hindsight, with chunks of actions, and from a mixture of two buffers."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, reading


class Hindsight(Timed):
    """`sample` of 256 of 100,000 steps in episodes of 50, four in five with a new goal."""

    params, param_names = (reading.STRATEGIES, DEVICES), ("strategy", "device")

    def operation(self, strategy: str, device: str) -> Operation:
        return reading.hindsight(strategy, device, size=100_000)


class Chunks(Timed):
    """`sample` of 32 steps, each with a 96 × 96 image and the next 50 actions."""

    params, param_names = (DEVICES,), ("device",)

    def operation(self, device: str) -> Operation:
        return reading.chunks("time_offsets", device, batch=32)


class Mixture(Timed):
    """`sample` of 256 control steps, half from each of two buffers."""

    params, param_names = (DEVICES,), ("device",)
    operation = staticmethod(reading.mixture)

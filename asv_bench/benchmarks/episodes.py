"""A write, then a batch of slices, an episode or n-step transitions."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, episodes


class WriteAndSample(Timed):
    params, param_names = (episodes.DRAWS, DEVICES), ("draw", "device")
    calls = 8

    def operation(self, draw: str, device: str) -> Operation:
        return episodes.write_and_sample(draw, device, size=100_000)

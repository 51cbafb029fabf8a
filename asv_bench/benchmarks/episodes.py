"""A write, then a batch of slices, an episode or n-step transitions."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, episodes


class WriteAndSample(Timed):
    """`extend` with 8 steps into a full ring of 100,000, then one `sample`."""

    params, param_names = (episodes.DRAWS, DEVICES), ("draw", "device")
    calls = 8

    def operation(self, draw: str, device: str) -> Operation:
        return episodes.write_and_sample(draw, device, size=100_000)


class FirstSample(Timed):
    """The first `sample` of slices after a million steps, which finds every window."""

    params, param_names = ([8, 128],), ("slice_len",)
    calls = 1
    operation = staticmethod(episodes.first_sample)

"""Batches on their way from a CPU storage to the learner, and peak memory on each device."""

import torch

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import device as workload


class Feed(Timed):
    """`sample` of 256 small images from a CPU storage onto the device, then one layer there."""

    params, param_names = (list(workload.ROUTES), DEVICES), ("route", "device")
    calls = 6  # more than the batches that are drawn ahead
    operation = staticmethod(workload.feed)


class Memory:
    """The rise of the peak memory on the device, while a buffer is filled and sampled once."""

    params, param_names = (list(workload.BUFFERS), DEVICES), ("data", "device")
    unit = "bytes"

    def setup(self, data: str, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise NotImplementedError("no CUDA device")

    def track_peak(self, data: str, device: str) -> int:
        return workload.peak_growth(data, device)

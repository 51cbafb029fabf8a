"""Thousands of streams at a time, and batches of many megabytes."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, wide

SIZE = 200_000


class Write(Timed):
    """`extend` with one step of each of 4,096 streams, into a full ring of 200,000."""

    params, param_names = ([1, 3], DEVICES), ("n_step", "device")
    calls = 4

    def operation(self, n_step: int, device: str) -> Operation:
        return wide.write(n_step, device, SIZE)


class Sample(Timed):
    """`sample` of 32,768 of 200,000 steps, on two threads."""

    params, param_names = ([1, 3], DEVICES), ("n_step", "device")
    calls = 1

    def operation(self, n_step: int, device: str) -> Operation:
        return wide.on_threads(2, wide.sample("wide", n_step, device, SIZE))


class SampleAtari(Timed):
    """`sample` of 256 of 4,000 steps with two stacks of four frames each, on two threads."""

    params, param_names = (DEVICES,), ("device",)
    calls = 1

    def operation(self, device: str) -> Operation:
        return wide.on_threads(2, wide.sample("Atari", 1, device, 4_000))

"""Items that leave out of turn, single keys, and a user's sampler."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, leaving


class WriteAndSample(Timed):
    """`sample` of 256 steps from a full buffer of 100,000, then `extend` with as many."""

    params, param_names = (leaving.RULES, DEVICES), ("rule", "device")

    def operation(self, rule: str, device: str) -> Operation:
        return leaving.write_and_sample(rule, 100_000, device)


class SmallKey(Timed):
    """`get` or `update` of one number for 256 items, each of which also has 7,056 bytes."""

    params, param_names = (["get", "update"],), ("call",)
    calls = 30

    def operation(self, call: str) -> Operation:
        return leaving.small_key(call, 7056)


class OwnSampler(Timed):
    """`sample` of 256 steps, by a user's sampler that draws among the newest 1,000."""

    calls = 30
    operation = staticmethod(leaving.own_sampler)

"""A step of a rollout: set a value, then read the whole variable."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, workspace


class SetThenRead(Timed):
    """One step of the rollout: set a value, then read the whole variable."""

    params, param_names = (workspace.LENGTHS, DEVICES), ("length", "device")
    calls = 1

    def operation(self, length: int, device: str) -> Operation:
        self.per = length
        return workspace.rollout(length, device)

"""The base class of the asv suite's timings."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from asv_bench import versions
from asv_bench.workloads import Operation

DEVICES = ["cpu", "cuda"]


def clock(device: str) -> Callable[[], float]:
    """A clock in seconds that first waits for the work queued on `device`."""
    if device == "cpu":
        return time.perf_counter

    def synchronised() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return synchronised


class Timed(ABC):
    """Times what `operation(*params)` returns. A subclass sets `params` and `param_names`.

    Its docstring, or else that of `operation`, tells the dashboard's reader what one operation is.

    asv runs `setup` before every sample and times one call of the `time_` method. So the operation
    is built once a process, the method loops, and the timer divides by the loop's length: results
    are seconds an operation. A parameter named "device" makes the timer synchronise, and skips the
    case where the device is missing. `operation` may raise `NotImplementedError` to skip a case.
    """

    params: Any = ()
    param_names: Any = ()
    calls = 10  # calls in one sample: choose it so that a sample takes 1 to 3 ms
    per = 1  # operations in one call, where a call is itself a loop
    repeat = (10, 40, 5.0)
    _built_for: tuple[Any, ...] | None = None

    @abstractmethod
    def operation(self, *params: Any) -> Operation:
        """Do the set-up and return the call to time."""

    def __init_subclass__(cls) -> None:
        # asv would hash only the methods below, and mix old results with a changed workload's.
        cls.version = versions.version(cls)

    def setup(self, *params: Any) -> None:
        if self._built_for == params:
            return
        device = dict(zip(self.param_names, params, strict=True)).get("device", "cpu")
        if device == "cuda" and not torch.cuda.is_available():
            raise NotImplementedError("no CUDA device")
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._operation = self.operation(*params)
        self._operation()
        self._built_for = params
        now, operations = clock(device), self.calls * self.per
        self.timer = lambda: now() / operations

    def time_per_op(self, *params: Any) -> None:
        operation = self._operation
        for _ in range(self.calls):
            operation()

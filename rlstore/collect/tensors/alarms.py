"""Checks of values on a device, whose results reach the host without a wait."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlstore.collect.tracks import cast_now
from rlstore.errors import DtypeError
from rlstore.schema.arrays import dtype_name
from rlstore.schema.cast import cast_with_changes
from rlstore.schema.keys import Key, show

Report = Callable[[], None]
"""Raises or warns."""


class _Alarm:
    """A flag on a device that stays raised, and a copy on the host that follows it."""

    report: Report

    @torch.inference_mode(False)  # a later batch may be collected outside that mode
    def __init__(self, device: torch.device) -> None:
        self.flag = torch.zeros((), dtype=torch.bool, device=device)
        self.copy = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=self.flag.is_cuda)
        self.raised = self.copy.numpy().data


class Alarms:
    """Reports each fault once, as soon as the host can see it.

    On the CPU that is in the call that finds it. A card may be some steps behind the host, so there
    it is in a later call for the same fault, or else in `settle`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alarms: dict[Hashable, _Alarm] = {}
        self.reported: set[Hashable] = set()

    def watch(self, fault: Hashable, mask: Tensor, report: Report) -> None:
        """Have `report` called if any of `mask` is true."""
        if fault in self.reported or mask.is_meta:
            return
        if (alarm := self._alarms.get(fault)) is None:
            alarm = self._alarms[fault] = _Alarm(self._device)
        alarm.report = report
        alarm.copy.copy_(alarm.flag.logical_or_(mask.any()), non_blocking=True)
        if alarm.raised[()]:
            self._report(fault)

    def settle(self) -> None:
        """Wait for the device, and report what the host hasn't seen yet."""
        for fault, alarm in self._alarms.items():
            if fault not in self.reported and not alarm.flag.is_cpu and alarm.flag.item():
                self._report(fault)

    def _report(self, fault: Hashable) -> None:
        self.reported.add(fault)
        self._alarms[fault].report()

    def cast(self, key: Key, values: Tensor, dtype: torch.dtype) -> Tensor:
        """`values` as `dtype`. It is a fault if that changes one."""
        if values.dtype is dtype:
            return values
        cast, changed = cast_with_changes(values, dtype)

        def report() -> None:
            cast_now(key, values, dtype)  # it shows the value, if that is among these
            raise DtypeError(
                f"In an earlier step, {show(key)} had a value that {dtype_name(dtype)} can't "
                "hold.\nConvert the value yourself, or choose a wider dtype."
            )

        if changed is not None:
            self.watch(("cast", key), changed, report)
        return cast

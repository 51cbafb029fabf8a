"""A memmap of 1,000 steps, which is dropped from the page cache before each call."""

from typing import Any

from asv_bench.timed import Timed
from asv_bench.workloads import Operation, cold, frames


class Cold(Timed):
    """`sample` of 32 steps, `add` of 256 one by one, or `save` of all 1,000."""

    params = (["sample", "add", "save"], ["plain", "frame_stack"])
    param_names = ("call", "layout")
    calls = 1

    def operation(self, call: str, layout: str) -> Operation:
        self._cold = cold.Cold(layout, frames.EPISODE)
        return getattr(self._cold, call)

    def setup(self, *params: Any) -> None:
        super().setup(*params)
        self._cold.evict()

"""The transfer in torch operations, for any device. It is the twin of the Triton kernel."""

from typing import Any

from torch import Tensor

from rlstore.kernels.rows import upload
from rlstore.schema.arrays import Array
from rlstore.schema.parts import Payload, on_host
from rlstore.transfer.base import C, Transfer


class TorchTransfer(Transfer[C]):
    """A transfer that makes one torch operation for each column, on any device.

    The slots cross between host and device only once.
    """

    def _gather(self, slots: Any) -> Payload:
        placed: dict[tuple[int, bool], Any] = {}
        rows = []
        for column, wanted in zip(self.columns, self._each(slots), strict=True):
            key = id(wanted), column.found_on_host
            if key not in placed:
                placed[key] = self._placed(wanted, column.found_on_host)
            rows.append(column.take(placed[key]))
        return rows

    def _placed(self, slots: Array, to_host: bool) -> Array:
        if to_host:
            return on_host(slots)
        assert self.memory.device is not None
        return slots if isinstance(slots, Tensor) else upload(slots, self.memory.device)

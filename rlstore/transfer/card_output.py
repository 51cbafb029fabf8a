"""Finishes a sample on its card in one upload and one launch, whatever the number of its keys."""

import math

import numpy as np
import torch
from torch import Tensor

from rlstore.kernels.fused import moves
from rlstore.kernels.rows import torch_dtype_of, upload
from rlstore.schema.arrays import Array
from rlstore.schema.field import Output


class CardOutput(Output):
    """An `Output` on a card, which hands out tensors at once and fills them all in `finish`."""

    __slots__ = ("_arrays", "_plan", "_targets")

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._arrays: list[np.ndarray] = []
        self._targets: list[Tensor] = []
        self._plan = moves.Moves()

    def numbers(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def later(self, array: Array) -> Tensor:
        if isinstance(array, Tensor):
            return array
        target = torch.empty(array.shape, dtype=torch_dtype_of(array.dtype), device=self.device)
        self._arrays.append(array)
        self._targets.append(target)
        return target

    def moved(self, values: Tensor, dim: int, dtype: torch.dtype) -> Tensor:  # type: ignore[override]
        count, before, after = len(values), values.shape[1 : dim + 1], values.shape[dim + 1 :]
        target, plan = values.new_empty((*before, count, *after)), self._plan
        across, width = math.prod(before), math.prod(after) * values.itemsize
        addresses = plan.keep(values), plan.keep(target)
        plan.add(moves.TRANSPOSE, *addresses, count * across, width, across)
        return target

    def finish(self) -> None:
        plan = self._plan
        if self._arrays:
            sources = plan.send(self._arrays, self.device)
            for source, target in zip(sources, self._targets, strict=True):
                plan.add(moves.COPY, source, target.data_ptr(), 1, target.nbytes)
        plan.run(self.device)

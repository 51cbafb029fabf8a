"""A variable whose elements all have one shape."""

from ctypes import memmove
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from rlstore.errors import CapacityError
from rlstore.schema.arrays import NATIVE, dtype_name
from rlstore.schema.leaves import Leaf
from rlstore.workspace.snapshot import DENSE, Snapshot
from rlstore.workspace.tape import Tape
from rlstore.workspace.variable import Numeric, own

_STRIDED = torch.strided


class Dense(Numeric):
    """A variable whose elements have one shape. Its tape is `[capacity, B, *element]`."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        data = snapshot.leaf.dense()
        self.values = Tape(data)
        self.shape, self.dtype = data.shape[1:], data.dtype
        self.numpy_dtypes = [NATIVE[data.dtype]] if data.is_cpu and data.dtype in NATIVE else []
        # A contiguous host tensor is its bytes, unless it is lazily conjugated or negated.
        self.step_bytes = self.values.nbytes(1) if data.is_cpu and not data.is_complex() else 0

    def ready(self, t: int, value: Any) -> bool:
        """Whether `copy_in` can take a user's value as it is. If so, room has been made.

        `ready` and `copy_in` are the fast path. Other values go through `reserve` and `put`.
        """
        if type(value) is Tensor:
            plain = (
                value.dtype is self.dtype
                and not (value.requires_grad or value.is_nested)
                and value.layout is _STRIDED
                and (value.is_cpu if self.step_bytes else value.device == self.device)
            )
        else:
            plain = type(value) is ndarray and value.dtype in self.numpy_dtypes
        tape = self.values
        if not (plain and value.shape == self.shape and t <= tape.length) or t in self.live:
            return False
        if t == tape.capacity or tape.low <= t < tape.high:
            try:
                self._make_room(t)
            except CapacityError:
                return False  # the general route tries again, and names the key
            return t not in self.live
        return True

    def copy_in(self, t: int, value: Any) -> None:
        tape, size = self.values, self.step_bytes
        if type(value) is ndarray:
            tape.array[t] = value
        elif size and value.is_contiguous() and not value.is_neg() and (source := value.data_ptr()):
            memmove(tape.address + t * size, source, size)  # a third of the time of the next line
        else:
            tape.alias[t] = value
        marks = self.marks
        if t == len(marks):
            tape.length = t + 1
            marks.append(DENSE)
        else:
            marks[t] = DENSE

    def get(self, t: int) -> Tensor:
        return self.live[t][0] if t in self.live else self.values.read_one(t)

    def read(self, start: int, stop: int) -> Tensor:
        if self.live and (tracked := self._tracked(start, stop)) is not None:
            return tracked
        return self.values.read(start, stop)

    def entry(self) -> Tensor:
        return self.read(0, len(self.marks))

    def step(self, t: int) -> Leaf:
        return Leaf(self.get(t), (self.batch,))

    def steps(self, start: int, stop: int) -> Leaf:
        return Leaf(self.read(start, stop), (stop - start, self.batch))

    def reserve(self, t: int, leaf: Leaf, earlier: object = None) -> Tensor:
        self._make_room(t)
        return own(leaf.dense().unsqueeze(0))

    def _make_room(self, t: int) -> None:
        self.split_graph()
        self.values.reserve(t, t + 1)

    def put(self, t: int, data: Tensor, mark: int) -> None:
        self._write(t, t, data)
        self._mark(t, mark)

    def describe(self) -> tuple[str, str, int]:
        nbytes = self.values.nbytes(len(self.marks))
        return dtype_name(self.dtype), self.spec.shape_text, nbytes

    def _span(self, t: int) -> tuple[int, int]:
        return t, t + 1

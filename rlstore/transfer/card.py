"""The transfer in one Triton kernel, whatever the number and the kinds of the columns."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from rlstore.columns.column import Column, Located
from rlstore.columns.table import as_table
from rlstore.kernels.fused import moves
from rlstore.kernels.fused.moves import Moves, span_table, strided_rows
from rlstore.memory.base import DeviceMemory, Memory
from rlstore.schema.parts import PartData, Payload, Rows, blank, on_host, select, sizes_of
from rlstore.transfer.base import NO_NOTE, C, Index, Note, StagedRows, Transfer, Undrawn


class CardTransfer(Transfer[C]):
    """A transfer that makes each call one Triton launch.

    One upload comes before the launch if the host has slots or spans to pass on.
    """

    def __init__(self, memory: Memory, columns: Sequence[C]) -> None:
        super().__init__(memory, columns)
        assert isinstance(memory, DeviceMemory)
        self._memory, self._device = memory, memory.device
        self._tables = [
            _CardTable(table.array)
            if (table := as_table(c)) and isinstance(table.array, Tensor)
            else None
            for c in columns
        ]

    def gather(self, slots: Index | list[Index], padding: np.ndarray | None = None) -> Payload:
        plan = Moves()
        payload: Payload
        if type(slots) is Undrawn:
            count = slots.out.shape[0]
            plan.add(moves.SLOTS, 0, slots.out.data_ptr(), count, 8)
            payload = [table.read(plan, moves.DRAWN, count, 0) for table in self._tables if table]
            plan.run(self._device, lottery=slots.lottery)
            return payload
        sent = _Sent()
        steps: list[Callable[[], PartData]] = []  # these need the addresses of what is sent
        for column, table, some in zip(self.columns, self._tables, self._each(slots), strict=True):
            if table:
                index = sent.slots(some, padding)
                steps.append(partial(table.read_at, plan, some.shape[0], index))
            elif (found := column.locate(some := on_host(some))) is not None:
                steps.append(_pooled(plan, sent, found, padding))
            else:
                rows = column.take(some)
                steps.append(partial(_same, rows if padding is None else blank(rows, padding)))
        sent.send(plan, self._device)
        payload = [step() for step in steps]
        plan.run(self._device)
        return payload

    def pick(self, payload: Payload, index: np.ndarray) -> Payload:
        plan = Moves()
        picked: Payload = []
        (address,) = plan.send([index], self._device)
        for part in payload:
            if isinstance(part, Tensor):
                plan.keep(rows := part.contiguous())
                picked.append(_CardTable(rows).read(plan, moves.GATHER, len(index), address))
            else:
                picked.append(select(part, index))
        plan.run(self._device)
        return picked

    def write(
        self: "CardTransfer[Column]",
        start: int,
        payload: StagedRows,
        count: int,
        note: Note = NO_NOTE,
    ) -> None:
        plan, capacity = Moves(), 1
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table:
                rows, stride = strided_rows(rows, table.width)
                plan.add(moves.AROUND, plan.keep(rows), table.address, count, table.width, stride)
                capacity = table.capacity
            else:
                self._plan_writes(plan, partial(column.write, start, rows))
        plan.run(self._device, ring=(start, capacity), note=note)

    def scatter(self: "CardTransfer[Column]", slots: np.ndarray, payload: StagedRows) -> None:
        plan = Moves()
        (index,) = plan.send([slots], self._device)
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table:
                source = plan.keep(rows.contiguous())
                plan.add(moves.SCATTER, source, table.address, len(slots), table.width, index)
            else:
                self._plan_writes(plan, partial(column.scatter, slots, rows))
        plan.run(self._device)

    def _plan_writes(self, plan: Moves, write: Callable[[], None]) -> None:
        """Let a column keep its books on the host, and add its copies on the card to `plan`."""
        for array, start, values in self._memory.deferring(write):
            pool, source = _CardTable(array), plan.keep(values.contiguous())
            plan.add(moves.COPY, source, pool.address + start * pool.width, 1, values.nbytes)


class _CardTable:
    """A contiguous tensor, with what a move needs to know of it worked out once."""

    def __init__(self, array: Tensor) -> None:
        self.array, self.address = array, array.data_ptr()
        self.capacity, self.shape = len(array), tuple(array.shape[1:])
        self.width = math.prod(self.shape) * array.itemsize

    def read(self, plan: Moves, how: tl.constexpr, count: int, extra: int) -> Tensor:
        """A new tensor of `count` rows, which `plan` will fill."""
        out = self.array.new_empty((count, *self.shape))
        plan.add(how, self.address, out.data_ptr(), count, self.width, extra)
        return out

    def read_at(self, plan: Moves, count: int, index: Callable[[], int]) -> Tensor:
        return self.read(plan, moves.GATHER, count, index())


class _Sent:
    """The host's arrays that a launch needs, which go to the card in one upload.

    Adding one returns a function that gives its address, once they have been sent.
    """

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._addresses: list[int] = []
        self._known: dict[int, Callable[[], int]] = {}

    def add(self, array: np.ndarray) -> Callable[[], int]:
        self._arrays.append(array)
        return partial(self._addresses.__getitem__, len(self._arrays) - 1)

    def slots(self, slots: np.ndarray | Tensor, padding: np.ndarray | None) -> Callable[[], int]:
        if isinstance(slots, Tensor):
            return slots.data_ptr
        if id(slots) not in self._known:
            marked = slots if padding is None else np.where(padding, -1, slots)
            self._known[id(slots)] = self.add(marked)
        return self._known[id(slots)]

    def send(self, plan: Moves, device: torch.device) -> None:
        if self._arrays:
            self._addresses += plan.send(self._arrays, device)


def _pooled(
    plan: Moves, sent: _Sent, found: Located, padding: np.ndarray | None
) -> Callable[[], PartData]:
    """The step that plans the read of a pool's rows."""
    pool, starts = _CardTable(found.values), found.spans[..., 0] % len(found.values)  # type: ignore[arg-type]
    if (shape := found.shape) is not None:  # frames of one size
        frames = starts if padding is None else np.where(padding[:, None], -1, starts)
        index = sent.add(frames.ravel())
        return lambda: pool.read_at(plan, frames.size, index).view(len(frames), *shape)
    extents = found.spans[:, 0, 1:] * (1 if padding is None else ~padding[:, None])
    sizes = sizes_of(extents)
    table = sent.add(span_table(starts[:, 0], sizes, pool.capacity))
    return lambda: Rows(pool.read(plan, moves.SPANS, int(sizes.sum()), table()), extents)


def _same(rows: PartData) -> PartData:
    return rows

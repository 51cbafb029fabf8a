"""The transfer in one Triton kernel, whatever the number and the kinds of the columns."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from rlstore.columns.column import Column, Located
from rlstore.columns.table import as_table
from rlstore.kernels.fused import moves
from rlstore.kernels.fused.moves import Moves, Source, span_table, strided_rows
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
            Source(t.array) if (t := as_table(c)) and isinstance(t.array, Tensor) else None
            for c in columns
        ]
        self._dense = [table for table in self._tables if table] if all(self._tables) else []

    def gather(self, slots: Index | list[Index], padding: np.ndarray | None = None) -> Payload:
        plan = Moves(self._device)
        payload: Payload
        if type(slots) is Undrawn:
            count = slots.out.shape[0]
            plan.add(moves.SLOTS, 0, slots.out.data_ptr(), count, 8)
            payload = [*plan.read(self._dense, moves.DRAWN, count, 0)]
            plan.run(slots.lottery)
            return payload
        if self._dense and type(slots) is Tensor:
            payload = [*plan.read(self._dense, moves.GATHER, slots.shape[0], slots.data_ptr())]
            plan.run()
            return payload
        sent = _Sent()
        steps: list[Callable[[], PartData]] = []  # these need the addresses of what is sent
        for column, table, some in zip(self.columns, self._tables, self._each(slots), strict=True):
            if table:
                index = sent.slots(some, padding)
                steps.append(partial(_gathered, plan, table, some.shape[0], index))
            elif (found := column.locate(some := on_host(some))) is not None:
                steps.append(_pooled(plan, sent, found, padding))
            else:
                rows = column.take(some)
                steps.append(partial(_same, rows if padding is None else blank(rows, padding)))
        sent.send(plan)
        payload = [step() for step in steps]
        plan.run()
        return payload

    def pick(self, payload: Payload, index: np.ndarray) -> Payload:
        plan = Moves(self._device)
        picked: Payload = []
        (address,) = plan.send([index])
        for part in payload:
            if isinstance(part, Tensor):
                plan.keep(rows := part.contiguous())
                picked += plan.read([Source(rows)], moves.GATHER, len(index), address)
            else:
                picked.append(select(part, index))
        plan.run()
        return picked

    def write(
        self: "CardTransfer[Column]",
        start: int,
        payload: StagedRows,
        count: int,
        note: Note = NO_NOTE,
    ) -> None:
        plan, capacity = Moves(self._device), 1
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table:
                rows, stride = strided_rows(rows, table.width)
                plan.add(moves.AROUND, plan.keep(rows), table.address, count, table.width, stride)
                capacity = table.capacity
            else:
                self._plan_writes(plan, partial(column.write, start, rows))
        plan.run(ring=(start, capacity), note=note)

    def scatter(self: "CardTransfer[Column]", slots: np.ndarray, payload: StagedRows) -> None:
        plan = Moves(self._device)
        (index,) = plan.send([slots])
        for column, table, rows in zip(self.columns, self._tables, payload, strict=True):
            if table:
                source = plan.keep(rows.contiguous())
                plan.add(moves.SCATTER, source, table.address, len(slots), table.width, index)
            else:
                self._plan_writes(plan, partial(column.scatter, slots, rows))
        plan.run()

    def _plan_writes(self, plan: Moves, write: Callable[[], None]) -> None:
        """Let a column keep its books on the host, and add its copies on the card to `plan`."""
        for array, start, values in self._memory.deferring(write):
            pool, source = Source(array), plan.keep(values.contiguous())
            plan.add(moves.COPY, source, pool.address + start * pool.width, 1, values.nbytes)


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

    def send(self, plan: Moves) -> None:
        if self._arrays:
            self._addresses += plan.send(self._arrays)


def _pooled(
    plan: Moves, sent: _Sent, found: Located, padding: np.ndarray | None
) -> Callable[[], PartData]:
    """The step that plans the read of a pool's rows."""
    pool, starts = Source(found.values), found.spans[..., 0] % len(found.values)  # type: ignore[arg-type]
    if (shape := found.shape) is not None:  # frames of one size
        frames = starts if padding is None else np.where(padding[:, None], -1, starts)
        index = sent.add(frames.ravel())
        return lambda: _gathered(plan, pool, frames.size, index).view(len(frames), *shape)
    extents = found.spans[:, 0, 1:] * (1 if padding is None else ~padding[:, None])
    sizes = sizes_of(extents)
    table = sent.add(span_table(starts[:, 0], sizes, pool.capacity))
    return lambda: Rows(plan.read([pool], moves.SPANS, int(sizes.sum()), table())[0], extents)


def _gathered(plan: Moves, source: Source, count: int, index: Callable[[], int]) -> Tensor:
    return plan.read([source], moves.GATHER, count, index())[0]


def _same(rows: PartData) -> PartData:
    return rows

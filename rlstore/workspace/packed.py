"""A variable whose elements are ragged or sparse rows."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from torch import Tensor

from rlstore.atomic import publish
from rlstore.ragged.agents import note_agents
from rlstore.ragged.jagged import jagged_of, shared_offsets
from rlstore.ragged.layout import Packed, offsets_of, row_order, units_of
from rlstore.ragged.sparse import to_sparse
from rlstore.ragged.tensor import Ragged
from rlstore.schema.arrays import dtype_name
from rlstore.schema.leaves import Leaf
from rlstore.schema.table import shape_text
from rlstore.workspace.snapshot import DENSE, Snapshot
from rlstore.workspace.specs import spread
from rlstore.workspace.tape import Tape
from rlstore.workspace.variable import Numeric, own

# A step's rows, where each of them will start on the tape, and where the first will.
_Reserved = tuple[Packed, Tensor, int]


class PackedVariable(Numeric):
    """A variable of ragged or sparse rows. Each tensor of their `Packed` is on a tape.

    `values` and `indices` are only appended to, and the rows of one step lie end to end in
    them. `starts`, `extents` and `shapes` have an entry for each of the T × B rows.
    Overwriting a step leaves its old rows there until they outweigh the rest.
    """

    of_agents = False  # whether its rows are the agents of a step, as its key says

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        packed = snapshot.leaf.rows
        self.dims: tuple[int, ...] = packed.dims
        self.carried = snapshot.leaf.carried
        self._hold(packed)
        # A step that was put together from several dense ones may not be dense itself.
        extents = packed.extents.reshape(len(self.marks), self.batch, packed.extents.shape[1])
        even = (extents == extents[:, :1]).flatten(1).all(1).numpy(force=True)
        even &= bool(self.batch and self.dims)
        self.marks[:] = np.where(even, snapshot.marks, snapshot.marks & ~np.uint8(DENSE)).tobytes()

    def _hold(self, packed: Packed) -> None:
        offsets = offsets_of(units_of(packed.extents))
        ends = offsets[:: self.batch].tolist() if self.batch else [0] * (len(self.marks) + 1)
        self.spans = list(pairwise(ends))
        self.used = ends[-1]  # the units that some step points at
        self.values, self.extents = Tape(packed.values), Tape(packed.extents)
        self.starts = Tape(offsets[:-1])
        self.indices = None if packed.indices is None else Tape(packed.indices)
        self.shapes = None if packed.shapes is None else Tape(packed.shapes)

    def get(self, t: int) -> Tensor:
        leaf = self.step(t)
        if isinstance(leaf.data, Tensor):
            return leaf.data
        data = leaf.rows
        if self.of_agents:
            note_agents(data.values)
        if len(self.dims) == 1:
            return jagged_of(data, shared_offsets(data.extents[:, 0]))
        return _batch_of(data, (self.batch,))

    def read(self, start: int, stop: int) -> Tensor:
        if self.shapes is None:
            return self._ragged(start, stop)
        return _batch_of(self._ragged(start, stop)._packed(), (stop - start, self.batch))

    def entry(self) -> Ragged:
        return self._ragged(0, len(self.marks))

    def step(self, t: int) -> Leaf:
        span, rows = self.spans[t], (t * self.batch, (t + 1) * self.batch)
        values = self.live[t] if t in self.live else self.values.read(*span)
        extents = self.extents.peek(*rows)
        if self.marks[t] & DENSE:
            order = row_order(self.dims, len(self.spec.shape))
            stored = values.reshape(self.batch, *extents[0].tolist(), *values.shape[1:])
            return Leaf(stored.permute(0, *(dim + 1 for dim in order)), (self.batch,))
        indices = self.indices.read(*span) if self.indices else None
        shapes = self.shapes.peek(*rows).clone() if self.shapes else None
        packed = Packed(values, extents.clone(), self.dims, indices, shapes)
        return Leaf(packed, (self.batch,), carried=self.carried)

    def steps(self, start: int, stop: int) -> Leaf:
        packed = self._ragged(start, stop)._packed()
        return Leaf(packed, (stop - start, self.batch), carried=self.carried)

    def _ragged(self, start: int, stop: int) -> Ragged:
        ragged = self._on_tapes(start, stop)
        if self.live and (tracked := self._tracked(start, stop)) is not None:
            return Ragged._from_packed(replace(ragged._packed(), values=tracked), ragged.shape)
        return ragged

    def _on_tapes(self, start: int, stop: int) -> Ragged:
        rows, units = (start * self.batch, stop * self.batch), self.values.length
        whole = Packed(
            self.values.read(0, units),
            self.extents.read(*rows),
            self.dims,
            self.indices.read(0, units) if self.indices else None,
            self.shapes.read(*rows) if self.shapes else None,
        )
        if self.of_agents:
            note_agents(whole.values)
        return Ragged._from_pool(whole, self.starts.read(*rows), (stop - start, self.batch))

    def reserve(self, t: int, leaf: Leaf, earlier: _Reserved | None = None) -> _Reserved:
        packed = leaf.packed(self.dims)
        self.split_graph()
        if self.values.length - self.used > self.used + self.starts.length:
            publish(self._hold, self._on_tapes(0, len(self.marks))._packed())
        end = self.values.length if earlier is None else earlier[2] + earlier[0].values.shape[0]
        for tape in filter(None, (self.values, self.indices)):
            tape.reserve(end, end + packed.values.shape[0])
        for table in filter(None, (self.starts, self.extents, self.shapes)):
            table.reserve(t * self.batch, (t + 1) * self.batch)
        units = units_of(packed.extents)
        if packed.values.requires_grad:
            packed = replace(packed, values=own(packed.values))
        return packed, units.cumsum(0).sub_(units).add_(end), end

    def put(self, t: int, data: _Reserved, mark: int) -> None:
        (packed, starts, end), row = data, t * self.batch
        self._write(t, end, packed.values)
        self.starts.write(row, starts, filler=end)
        self.extents.write(row, packed.extents)
        if self.indices and self.shapes and self.batch:
            assert packed.indices is not None and packed.shapes is not None
            self.indices.write(end, packed.indices)
            self.shapes.write(row, packed.shapes, filler=packed.shapes[0])
        self.spans.extend([(end, end)] * (t + 1 - len(self.spans)))
        (start, stop), units = self.spans[t], packed.values.shape[0]
        self.spans[t], self.used = (end, end + units), self.used + units - (stop - start)
        self._mark(t, mark if self.batch else mark & ~DENSE)

    def describe(self) -> tuple[str, str, int]:
        rows = self.starts.length
        shapes = self.shapes.peek(0, rows) if self.shapes else None
        sizes = Packed(self.values.peek(0, 0), self.extents.peek(0, rows), self.dims, None, shapes)
        nbytes = sum(tape.nbytes(self.used) for tape in (self.values, self.indices) if tape)
        dtype = dtype_name(self.spec.dtype) + (" sparse" if self.shapes else "")
        return dtype, shape_text(*spread([Leaf(sizes, (rows,))])), nbytes

    def _span(self, t: int) -> tuple[int, int]:
        return self.spans[t]


def _batch_of(packed: Packed, batch: tuple[int, ...]) -> Tensor:
    """Sparse rows of one shape as a COO tensor, and all other rows as a Ragged."""
    if packed.shapes is not None and bool((packed.shapes == packed.shapes[:1]).all()):
        return to_sparse(packed, batch)
    return Ragged._from_packed(packed, batch)

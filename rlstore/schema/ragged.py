"""Entries whose size varies in some dimensions."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ShapeError
from rlstore.ragged.agents import is_agents_outcome, note_agents
from rlstore.ragged.jagged import make_jagged
from rlstore.ragged.layout import Packed, stored_order
from rlstore.ragged.tensor import Ragged
from rlstore.schema.arrays import NATIVE, Array, is_plain
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf, Varying
from rlstore.schema.parts import Part, PartData, Payload, Rows


class RaggedField(Field):
    """A ragged entry, stored as one pooled part. A row has its varying dimensions first."""

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        super().__init__(spec, device)
        self.dims = spec.varying
        self.unit = spec.unit
        self.parts = (Part(self.unit, spec.dtype, len(self.dims)),)
        self._order = stored_order(self.dims, len(spec.shape))
        self._native = NATIVE.get(spec.dtype)
        self._of_agents = is_agents_outcome(spec.key, spec.unit)

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        dtype, shape = leaf.dtype(key), min(leaf.shapes())
        # A key declared without dimensions varies in 0, unless the value names its own.
        if not dims and isinstance(leaf.data, Packed) and (dims is None or leaf.carried):
            dims = leaf.data.dims
        dims = dims or (0,)
        if max(dims) >= len(shape):
            raise ShapeError(
                f"has shape {shape}, so its dimension {max(dims)} can't vary.\n"
                "In ragged=, name only the keys that vary, and count dimensions within one item."
            )
        sizes = tuple(None if dim in dims else size for dim, size in enumerate(shape))
        return Spec(key, "ragged", dtype, sizes)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._expect(leaf, "dense", "ragged")
        rows = leaf.data
        if rows is None:
            extents = torch.zeros(math.prod(leaf.batch), len(self.dims), dtype=torch.int64)
            rows = Packed(torch.empty(0, *self.unit, dtype=self.dtype), extents, self.dims)
        elif not (
            isinstance(rows, Packed)
            and rows.dims == self.dims
            and rows.values.shape[1:] == self.unit
        ):
            self._check_shapes(leaf.shapes())
            rows = leaf.packed(self.dims)
        payload.append(Rows(self._array(rows.values, self.dtype), rows.extents))  # type: ignore[arg-type]

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Rows | None:
        given = value.value if type(value) is Varying else value
        row: Array
        if batch:
            return None
        if type(given) is np.ndarray and given.dtype is self._native:
            row = given
        elif is_plain(given) and given.dtype is self.dtype and not given.is_meta:
            row = self._array(given, self.dtype)
        else:
            return None
        if row.ndim != len(self._order):
            return None
        row = (
            row.transpose(self._order) if isinstance(row, np.ndarray) else row.permute(self._order)
        )
        extents = row.shape[: len(self.dims)]
        if row.shape[len(self.dims) :] != self.unit:
            return None
        return Rows(row.reshape(math.prod(extents), *self.unit), np.array([extents], np.int64))

    def decode(self, parts: Iterator[PartData], batch: torch.Size, output: Output) -> Tensor:
        rows = next(parts)
        assert isinstance(rows, Rows)
        if len(batch) == len(self.dims) == 1:
            dim = self.dims[0]
            if dim:
                values = output.moved(rows.values, dim, self.dtype)
            else:
                values = output.tensor(rows.values, self.dtype)
            if self._of_agents:
                note_agents(values)
            offsets, shortest, longest = _offsets(rows.extents[:, 0], output)
            return make_jagged(values, offsets, dim, shortest, longest)
        values = output.tensor(rows.values, self.dtype)
        if batch:
            if self._of_agents:
                note_agents(values)
            packed = Packed(values, output.later(rows.extents), self.dims)
            return Ragged._from_packed(packed, batch)
        row = values.view((*rows.extents[0].tolist(), *self.unit))
        return row.movedim(tuple(range(len(self.dims))), self.dims).contiguous()


def _offsets(lengths: np.ndarray, output: Output) -> tuple[Tensor, int, int]:
    signature = lengths.tobytes()
    if signature not in output.offsets:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, out=offsets[1:])
        span = (0, 0)
        if len(lengths):  # a third of the time of min() and max()
            span = int(lengths[lengths.argmin()]), int(lengths[lengths.argmax()])
        output.offsets[signature] = (output.later(offsets), *span)
    return output.offsets[signature]

"""Sparse COO entries, kept as written: never densified and never coalesced."""

from collections.abc import Iterator

import numpy as np
import torch

from rlstore.errors import ShapeError
from rlstore.ragged.layout import Packed, unpack_rows
from rlstore.ragged.sparse import to_sparse
from rlstore.ragged.tensor import Ragged
from rlstore.schema.arrays import to_numpy
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf
from rlstore.schema.parts import Part, PartData, Payload, Rows


class SparseField(Field):
    """A sparse entry, stored as pooled indices and values, and its sparse dimensions' sizes.

    If those sizes vary, a batch can't be one sparse tensor, and is a `Ragged` of sparse rows.
    """

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        super().__init__(spec, device)
        self._unit = tuple(size or 0 for size in spec.shape[spec.sparse_dim :])
        self.parts = (
            Part((spec.sparse_dim,), torch.int64, 1),
            Part(self._unit, spec.dtype, 1),
            Part((spec.sparse_dim,), torch.int64, on_host=True),
        )

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        shapes, sparse_dim = leaf.shapes(), _rows(leaf)[1].shape[1]
        first = min(shapes)
        if dims is None:
            dims = tuple(d for d, size in enumerate(first) if any(s[d] != size for s in shapes))
        else:
            dims = dims or (0,)
        if dims and max(dims) >= sparse_dim:
            raise ShapeError(
                f"has {sparse_dim} sparse dimension(s), so its dimension {max(dims)} can't vary.\n"
                "Make that dimension sparse too."
            )
        sizes = tuple(None if dim in dims else size for dim, size in enumerate(first))
        return Spec(key, "sparse", leaf.dtype(key), sizes, sparse_dim)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._expect(leaf, "sparse")
        self._check_shapes(leaf.shapes())
        rows, indices, shapes = _rows(leaf)
        if indices.shape[1] != self.spec.sparse_dim:
            raise ShapeError(
                f"has {indices.shape[1]} sparse dimension(s), but this storage holds "
                f"{self.spec.sparse_dim}.\nBuild it with the same sparse_dim as the first write."
            )
        payload.append(Rows(self._array(indices, torch.int64), rows.extents))  # type: ignore[arg-type]
        payload.append(Rows(self._array(rows.values, self.dtype), rows.extents))  # type: ignore[arg-type]
        payload.append(to_numpy(shapes))

    def decode(self, parts: Iterator[PartData], batch: torch.Size, output: Output) -> torch.Tensor:
        indices, values, shapes = next(parts), next(parts), next(parts)
        assert isinstance(indices, Rows) and isinstance(values, Rows)
        assert not isinstance(shapes, Rows)
        for dim, size in enumerate(self.spec.shape[: self.spec.sparse_dim]):
            if size is not None:
                shapes[:, dim] = size  # padding steps have zeros here
        rows = Packed(
            output.tensor(values.values, self.dtype),
            output.numbers(values.extents),
            (),
            output.tensor(indices.values, torch.int64),
            output.numbers(np.ascontiguousarray(shapes)),
        )
        if not batch:
            return unpack_rows(rows)[0]
        if self.spec.varying:
            return Ragged._from_packed(rows, batch)
        return to_sparse(rows, batch, [n or 0 for n in self.spec.shape[: self.spec.sparse_dim]])


def _rows(leaf: Leaf) -> tuple[Packed, torch.Tensor, torch.Tensor]:
    rows = leaf.rows
    assert rows.indices is not None and rows.shapes is not None
    return rows, rows.indices, rows.shapes

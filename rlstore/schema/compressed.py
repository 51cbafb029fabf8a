"""Entries that are stored as LZ4 blocks."""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rlstore import kernels
from rlstore.errors import DiskError
from rlstore.schema import blocks
from rlstore.schema.arrays import numpy_dtype
from rlstore.schema.dense import DenseField
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key, show, twin_of
from rlstore.schema.leaves import Leaf, TextEntry
from rlstore.schema.parts import Part, PartData, Payload, Rows, on_host, sizes_of
from rlstore.schema.ragged import RaggedField
from rlstore.schema.recycling import Recycler
from rlstore.schema.stacks import StackedField

_MOST_KEPT = 64 << 20  # bytes of a batch up to which its memory is kept for the next


class CompressedField(Field):
    """A dense or ragged entry whose bytes are stored as LZ4 blocks, in host memory.

    Its first part is a pool of the blocks. Each frame of a stack has blocks of its own, so that a
    storage can share them between steps. A ragged entry's second part has the extents of its rows.
    """

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        super().__init__(spec, device)
        blocks.library("block")
        self._recycler = Recycler()
        rank, self._frames = len(spec.varying), spec.stack[0]
        if device is not None or (rank and spec.stack != (1, 0)):
            raise ValueError(f"{show(spec.key)} can't be stored compressed")
        if self._frames > 1:
            self._inner: Field = StackedField(spec, None)
        else:
            self._inner = (RaggedField if rank else DenseField)(spec.plain, None)
        self._shape, self._native = self._inner.parts[0].shape, numpy_dtype(spec.dtype)
        self._bytes = math.prod(self._shape) * spec.dtype.itemsize  # of an item, or a ragged unit
        if rank:
            self.parts = (Part((), torch.uint8, 1), Part((rank,), torch.int64))
        else:
            most = blocks.most_bytes(self._bytes // self._frames)
            self.parts = (Part((), torch.uint8, 1, most=most),)

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return (DenseField if dims is None else RaggedField).infer(key, leaf, dims)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._inner.encode(leaf, payload)
        if isinstance(part := payload.pop(), Rows):
            extents = on_host(part.extents)
            data, sizes = blocks.packed(_flat(on_host(part.values)), self._lengths(extents))
            payload += Rows(data, sizes[:, None]), extents
        else:
            payload.append(self._packed(on_host(part), len(part)))

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Rows | None:
        if self.spec.varying or (values := self._inner.as_it_is(value, batch)) is None:
            return None
        return self._packed(np.asarray(values, self._native), math.prod(batch))

    def _packed(self, values: np.ndarray, count: int) -> Rows[np.ndarray]:
        lengths = np.full(count * self._frames, self._bytes // self._frames)
        data, sizes = blocks.packed(_flat(values), lengths)
        return Rows(data, sizes.reshape(count, self._frames).sum(1, keepdims=True))

    def _lengths(self, extents: np.ndarray) -> np.ndarray:
        return sizes_of(extents) * self._bytes

    def frames(self, part: PartData) -> PartData:
        data, sizes = _rows(part)
        try:
            table = blocks.table_of(data, sizes, np.full(len(sizes), self._bytes), self._frames)
        except blocks.Damaged:
            raise self._damaged() from None
        stored = table[:, kernels.blocks.SIZE] + kernels.blocks.HEADER
        each = -(-self._bytes // self._frames // kernels.blocks.BLOCK)
        return Rows(data, stored.reshape(-1, each).sum(1, keepdims=True))

    def decode(
        self, parts: Iterator[PartData], batch: torch.Size, output: Output
    ) -> Tensor | TextEntry:
        return self._inner.decode(iter([self._unpacked(parts, output.unpacked)]), batch, output)

    def plain_part(self, parts: Iterator[PartData]) -> PartData:
        own = deepcopy(list(islice(parts, len(self.parts))))  # unpacking may overwrite them
        return self._inner.plain_part(iter([self._unpacked(iter(own), {})]))

    def _unpacked(
        self, parts: Iterator[PartData], earlier: dict[object, blocks.Unpacked]
    ) -> PartData:
        """The part of the inner field. `earlier` has what the same read has unpacked so far."""
        (data, sizes), key = _rows(next(parts)), self.spec.key
        extents: np.ndarray | None = next(parts) if self.spec.varying else None  # type: ignore[assignment]
        lengths = np.full(len(sizes), self._bytes) if extents is None else self._lengths(extents)
        # An entry and its twin have most frames in common. Only what was unpacked from these same
        # `parts` is sure to be unchanged.
        twin = earlier.pop((parts, twin_of(key)), None)
        try:
            if extents is not None and not np.array_equal(sizes > 0, lengths != 0):
                raise blocks.Damaged
            table = blocks.table_of(data, sizes, lengths, self._frames)
            found = blocks.unpacked(data, table, int(lengths.sum()), self._allocate, twin)
        except blocks.Damaged:
            raise self._damaged() from None
        earlier[parts, key] = found
        count = len(sizes) if extents is None else int(sizes_of(extents).sum())
        values = found.values.view(self._native).reshape(count, *self._shape)
        return values if extents is None else Rows(values, extents)

    def _allocate(self, nbytes: int) -> np.ndarray:
        recycler = self._recycler if nbytes <= _MOST_KEPT else Recycler()
        return recycler.empty((), (nbytes,), np.dtype(np.uint8))

    def _damaged(self) -> DiskError:
        return DiskError(
            f"A compressed frame of {show(self.spec.key)} is damaged, so it can't be read.\n"
            "Restore the buffer from a checkpoint. keys= and get() still read the other entries."
        )


def _flat(values: np.ndarray) -> np.ndarray:
    return np.require(values, requirements=["C", "W"]).reshape(-1).view(np.uint8)


def _rows(part: PartData) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a pooled part, and the size of each row."""
    assert isinstance(part, Rows)
    return _flat(on_host(part.values)), np.array(part.extents[:, 0])

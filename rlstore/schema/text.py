"""Entries of strings, and of other plain Python values."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch

from rlstore.errors import DtypeError
from rlstore.schema.cells import EMPTY, NONE, Cell, from_bytes, to_bytes, value_of
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key, as_objects
from rlstore.schema.leaves import Leaf, TextEntry, Whole, text_entry
from rlstore.schema.parts import Part, PartData, Payload, Rows
from rlstore.schema.reading import as_leaf


class TextField(Field):
    """A string entry, stored as one pooled part of UTF-8 bytes."""

    parts = (Part((), torch.uint8, 1, on_host=True),)

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return Spec.text(key)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._expect(leaf, "text")
        if leaf.has_objects:
            raise DtypeError(
                f"is {leaf.what}, but this storage holds only strings there.\n"
                f"Pass a string, or make the storage with {as_objects(self.spec.key)}."
            )
        payload.append(_rows(leaf.cells))

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Rows | None:
        return _rows([value]) if type(value) is str and not batch else None

    def cells(self, rows: PartData) -> list[Cell]:
        """The cell of each stored row."""
        assert isinstance(rows, Rows) and isinstance(rows.values, np.ndarray)
        data, offsets = rows.values.tobytes(), accumulate(rows.extents[:, 0].tolist(), initial=0)
        return [from_bytes(data[a:b]) for a, b in pairwise(offsets)]

    def decode(self, parts: Iterator[PartData], batch: torch.Size, output: Output) -> TextEntry:
        return text_entry(list(map(value_of, self.cells(next(parts)))), tuple(batch))


class ObjectField(TextField):
    """An entry of Python values: strings, bytes, None, and lists and dicts that JSON can hold."""

    @classmethod
    def claims(cls, key: Key, leaf: Leaf) -> bool:
        return leaf.has_objects

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return Spec.text(key)._replace(kind="object")

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        if leaf.data is None:
            leaf = leaf.filled(NONE if leaf.absent else EMPTY)
        self._expect(leaf, "text")
        payload.append(_rows(leaf.cells))

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Rows | None:
        leaf = as_leaf(value if type(value) is Whole else Whole(value), len(batch))
        return _rows(leaf.cells) if leaf.batch == batch else None


def _rows(cells: list[Cell]) -> Rows:
    encoded = list(map(to_bytes, cells))
    lengths = np.array(list(map(len, encoded)), np.int64)
    return Rows(np.frombuffer(bytearray().join(encoded), np.uint8), lengths[:, None])

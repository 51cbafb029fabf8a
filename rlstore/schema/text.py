"""String entries."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch

from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf, TextEntry, text_entry
from rlstore.schema.parts import Part, PartData, Payload, Rows

_CODEC = ("utf-8", "surrogatepass")  # any Python string survives, even half a surrogate pair


class TextField(Field):
    """A string entry, stored as one pooled part of UTF-8 bytes."""

    parts = (Part((), torch.uint8, 1, on_host=True),)

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return Spec.text(key)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._expect(leaf, "text")
        encoded = [string.encode(*_CODEC) for string in leaf.strings]
        lengths = np.array([len(string) for string in encoded], np.int64)
        payload.append(Rows(np.frombuffer(bytearray().join(encoded), np.uint8), lengths[:, None]))

    def decode(self, parts: Iterator[PartData], batch: torch.Size, output: Output) -> TextEntry:
        rows = next(parts)
        assert isinstance(rows, Rows) and isinstance(rows.values, np.ndarray)
        data, offsets = rows.values.tobytes(), accumulate(rows.extents[:, 0].tolist(), initial=0)
        return text_entry([data[a:b].decode(*_CODEC) for a, b in pairwise(offsets)], tuple(batch))

"""The schema of items that have late keys. It gains the entries of each with its first value."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch

from rlstore.errors import DtypeError, EntryError
from rlstore.schema.branches import trimmed
from rlstore.schema.brought import value_at
from rlstore.schema.cells import NONE
from rlstore.schema.field import Spec
from rlstore.schema.gate import Leaves, Schema, in_nested_order
from rlstore.schema.keys import Key, is_under, listed, show
from rlstore.schema.late import ARRIVED
from rlstore.schema.parts import Part, Payload, Rows, blank_rows
from rlstore.schema.reading import NOT_COME
from rlstore.schema.rules import Rules, schema_for
from rlstore.schema.tree import Known


class GrowingSchema(Schema):
    """A schema whose late entries may be missing from an item.

    A payload ends with one more part, which has the bits of the late keys that each item has. The
    parts of the others are blank. Neither the order of the entries nor the names of their columns
    depend on the order in which the late keys first came.
    """

    def __init__(self, rules: Rules, specs: Sequence[Spec], device: torch.device | None) -> None:
        self._rules, late = rules, rules.late
        by_key = {spec.key: spec for spec in trimmed(specs)}
        late.check_first(by_key)
        super().__init__([by_key[k] for k in in_nested_order(sorted(by_key, key=late.bit))], device)
        self.late, self._bits = late, {key: late.bit(key) for key in self.fields}
        self.seen = sum(set(self._bits.values()))
        self.known = _merged(self.known, rules.known)
        self.names = [*late.columns(k for k in self.fields for _ in self.positions[k]), ARRIVED]
        self.parts.append(Part((), torch.int64, on_host=True))

    def including(self, leaves: Leaves) -> Schema:
        for key in self.late.keys:
            leaf = leaves.get(key)
            if leaf is not None and leaf.kind == "text" and not leaf.absent and NONE in leaf.cells:
                raise DtypeError(
                    f"{show(key)} has None among its values. Nothing was written.\nThe key is "
                    f"late, so {NOT_COME}."
                )
        new = {
            key: leaf
            for key, leaf in leaves.items()
            if key not in self.fields and self.late.bit(key) & ~self.seen and not leaf.absent
        }
        return self.joined(self._rules.specs(new)) if new else self

    def joined(self, specs: Sequence[Spec]) -> Schema:
        new = [spec for spec in specs if self.late.bit(spec.key) & ~self.seen]
        return schema_for(self._rules, [*self.specs, *new], self._device) if new else self

    def only(self, keys: tuple[Key, ...]) -> tuple[Schema, tuple[int, ...]]:
        """`Schema.only`. A late key that has never had a value is taken, and has no entries."""
        if self.seen != self.late.all and keys not in self._subsets:
            keys = tuple(key for key in keys if not self._is_unseen(key))
        return super().only(keys)

    def _is_unseen(self, key: Key) -> bool:
        awaited = self.late.needed([key]) & ~self.seen
        return bool(awaited) and not any(is_under(own, key) for own in self.fields)

    def given(self, keys: Collection[Key]) -> int:
        """The bits of the late keys that a write of the entries `keys` brings.

        A write that has only some of the entries under a late key is refused.
        """
        bits = sum({self._bits.get(key, 0) for key in keys})
        if missing := [key for key, bit in self._bits.items() if bit & bits and key not in keys]:
            raise EntryError(
                f"The entries under the late key {self.late.listed(self.late.needed(missing))} "
                f"come together, but {listed(missing)} isn't given. Nothing was changed.\nGive "
                "them all, or name each in late=."
            )
        return bits

    def encode(self, leaves: Leaves) -> Payload:
        batch = next(iter(leaves.values())).batch
        brought = sum({self.late.bit(key) for key, leaf in leaves.items() if not leaf.absent})
        leaves = {k: leaf for k, leaf in leaves.items() if not self.late.bit(k) & ~brought}  # None
        bits = self.given(leaves)
        return self._padded(bits, self._having(bits)[0].encode(leaves), math.prod(batch))

    def encode_quickly(self, data: object, batch: tuple[int, ...]) -> Payload | None:
        values = (value_at(data, key) for key in self.late.keys)
        bits = sum(1 << i for i, value in enumerate(values) if value is not None) & self.seen
        if (payload := self._having(bits)[0].encode_quickly(data, batch)) is None:
            return None
        payload = self._padded(bits, payload, math.prod(batch))
        if not batch:
            for position in set(range(len(payload))).difference(self._having(bits)[1]):
                if not isinstance(part := payload[position], Rows):
                    payload[position] = part[0]
        return payload

    def widened(self, earlier: Schema, payload: Payload) -> Payload:
        """A payload of the schema that this one has grown from, as one of this."""
        parts, count = dict(zip(earlier.names, payload, strict=True)), len(payload[-1])
        layouts = zip(self.names, self.parts, strict=True)
        return [parts[name] if name in parts else blank_rows(part, count) for name, part in layouts]

    def _having(self, bits: int) -> tuple[Schema, tuple[int, ...]]:
        """`only`, for the entries of items that have just these late keys."""
        return self.only(tuple(key for key, bit in self._bits.items() if not bit & ~bits))

    def _padded(self, bits: int, payload: Payload, count: int) -> Payload:
        """The whole payload of `count` items, from the parts of `_having(bits)`."""
        given = dict(zip(self._having(bits)[1], payload, strict=True))
        given[len(self.parts) - 1] = np.full(count, bits, np.int64)
        return [given[i] if i in given else blank_rows(p, count) for i, p in enumerate(self.parts)]


def _merged(stored: Known, declared: Known) -> Known:
    """What is stored, and at the other keys what is declared."""
    if not (isinstance(stored, dict) and isinstance(declared, dict)):
        return stored
    return declared | {name: _merged(each, declared.get(name)) for name, each in stored.items()}

"""The schema of an item: its keys and their fields, as fixed by the first write."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict

from rlstore.errors import EntryError, Error, ShapeError
from rlstore.lazy import Deferred
from rlstore.ragged.layout import Packed
from rlstore.schema import life_totals
from rlstore.schema.arrays import Array, dtype_name, torch_dtype
from rlstore.schema.branches import branches_of, trimmed
from rlstore.schema.cells import NONE
from rlstore.schema.dense import DenseField
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import (
    MAX_KEYS,
    Key,
    about,
    as_key,
    as_objects,
    is_under,
    listed,
    show,
)
from rlstore.schema.late import Late
from rlstore.schema.leaves import Branch, Leaf, Whole
from rlstore.schema.parts import Payload, Rows, with_extents_on_host
from rlstore.schema.reading import as_leaf
from rlstore.schema.tensordicts import entries_of, new_tensordict
from rlstore.schema.text import ObjectField, TextField
from rlstore.schema.tree import Known, Nested, as_held, branches, flatten, is_absent, nest, numbered

# A kind that never `claims` a leaf can be given as a module and a name, and is then loaded on use.
KINDS: dict[str, type[Field] | tuple[Deferred, str]] = {
    "dense": DenseField,
    "ragged": (Deferred("rlstore.schema.ragged"), "RaggedField"),
    "sparse": (Deferred("rlstore.schema.sparse"), "SparseField"),
    "text": TextField,
    "stacked": (Deferred("rlstore.schema.stacks"), "StackedField"),
    "lz4": (Deferred("rlstore.schema.compressed"), "CompressedField"),
    "object": ObjectField,
}

Leaves = dict[Key, Leaf]
_MOST_SUBSETS = 256


def field_class(kind: str) -> type[Field]:
    found = KINDS[kind]
    return getattr(*found) if isinstance(found, tuple) else found


def claimant(key: Key, leaf: Leaf) -> str | None:
    """The kind that a first write stores `leaf` as in place of its own, if any."""
    for kind, field in KINDS.items():
        if not isinstance(field, tuple) and field.claims(key, leaf):
            return kind
    return None


def read_leaves(
    data: object, ndim: int, ignored: Collection[str] = (), known: Known = None
) -> Leaves:
    """Take `data` apart, and check that its leaves agree on their `ndim` batch dimensions."""
    leaves: Leaves = {}
    found: dict[Key, Branch] = {}
    raws = flatten(data, ndim, known=known, found=found)
    raws = {key: raw for key, raw in raws.items() if not (key and key[0] in ignored)}
    for key, value in raws.items():
        if value is None and ndim:
            continue
        try:
            leaf = as_leaf(value, ndim)
        except Error as error:
            raise about(key, error) from None
        if not isinstance(leaf.data, (torch.Tensor, Packed)) and is_absent(value):
            leaf = replace(leaf, absent=True)
        if found:
            leaf = replace(
                leaf, branches=tuple(found.get(key[:n], Branch()) for n in range(len(key)))
            )
        leaves[key] = leaf
        first = next(iter(leaves))
        if leaves[key].batch != leaves[first].batch:
            raise ShapeError(
                f"{show(key)} has batch size {leaves[key].batch}, but {show(first)} has "
                f"{leaves[first].batch}. Nothing was written.\n"
                "Give every key one value for each item, or use add() for a single item."
            )
    if leaves and len(leaves) < len(raws):  # a lone None stands for that of every item
        none = Leaf(None, next(iter(leaves.values())).batch, absent=True).filled(NONE)
        leaves = {key: leaves.get(key, none) for key in raws}
    for key in [key for key in leaves if key[-1:] == ("edge_index",)]:
        links, features = leaves[key].tensor, (*key[:-1], "edges")
        if features not in leaves and links is not None and not links.numel():
            leaves[features] = Leaf(None, leaves[key].batch, absent=True)  # as a Workspace has it
    return leaves


class Schema:
    """Turns items into checked payloads, and payloads into TensorDicts.

    `device` is where parts go: a torch device, or None for NumPy arrays.
    """

    late = Late()  # a `GrowingSchema` has some
    seen = 0  # the bits of the late keys that have had a value

    def __init__(
        self,
        specs: Sequence[Spec],
        device: torch.device | None,
        shared: Mapping[Key, Field] | None = None,  # the fields of the schema that this is part of
    ) -> None:
        self.specs = list(specs)
        self.fields: dict[Key, Field] = {
            spec.key: shared[spec.key] if shared else field_class(spec.kind)(spec, device)
            for spec in specs
        }
        self.branches = branches_of(trimmed(specs))
        self.parts = [part for field in self.fields.values() for part in field.parts]
        self.names = list(map(str, range(len(self.parts))))  # of each part's column
        self.positions: dict[Key, range] = {}  # of each field's parts in a payload
        stop = 0
        for key, field in self.fields.items():
            self.positions[key] = range(stop, stop := stop + len(field.parts))
        self._device = device
        self._subsets: dict[tuple[Key, ...], tuple[Schema, tuple[int, ...]]] = {}
        self._bare = self.fields.get(())
        self._nested = {} if self._bare else nest(self.fields)
        held = {key: Whole if f.spec.kind == "object" else f for key, f in self.fields.items()}
        self.known: Known = held[()] if self._bare else nest(held)

    def including(self, leaves: Leaves) -> "Schema":
        """This schema, with the entries of the late keys whose first values are in `leaves`."""
        return self

    def joined(self, specs: Sequence[Spec]) -> "Schema":
        """This schema, with those of `specs` that are of late keys which have had no value."""
        return self

    def only(self, keys: tuple[Key, ...]) -> tuple["Schema", tuple[int, ...]]:
        """The schema of the entries at or beneath `keys`, and the positions here of its parts."""
        if keys not in self._subsets:
            for key in keys:
                if key not in self.fields and not (
                    key and any(is_under(k, key) for k in self.fields)
                ):
                    raise EntryError(
                        f"The buffer has no key {show(key)}. Nothing was changed.\n"
                        + (
                            "Its items are bare values."
                            if self._bare
                            else f"It has {listed(self.fields)}."
                        )
                    )
            specs = [s for s in self.specs if any(is_under(s.key, key) for key in keys)]
            parts = tuple(position for spec in specs for position in self.positions[spec.key])
            if len(self._subsets) >= _MOST_SUBSETS:
                self._subsets.clear()
            self._subsets[keys] = Schema(specs, self._device, self.fields), parts
        return self._subsets[keys]

    def encode(self, leaves: Leaves) -> Payload:
        """The payload of a batch. This is the general route, which explains every refusal."""
        leaves = life_totals.fitted(leaves, self.fields)
        self._check_keys(
            [k for k, leaf in leaves.items() if k in self.fields or not leaf.absent],
            [k for k, leaf in leaves.items() if leaf.kind == "text"],
        )
        payload: Payload = []
        for key, field in self.fields.items():
            try:
                field.encode(leaves[key], payload)
            except Error as error:
                raise about(key, error) from None
            if leaves[key].python:
                field.check_rounding(leaves[key])
        return with_extents_on_host(payload)

    def encode_quickly(self, data: object, batch: tuple[int, ...]) -> Payload | None:
        """The fast path: the payload of a user's `data`, or None to leave it to `encode`.

        Only the values that need conversion are read into leaves. For one item, `batch` is empty,
        and the fixed parts have no batch dimension.
        """
        values: list[object] = []
        payload: Payload = []
        converted = False
        try:
            if self._bare or not _collect(self._nested, data, values):
                raw = flatten(data, len(batch), known=self.known)
                self._check_keys([k for k in raw if k in self.fields or not is_absent(raw[k])])
                values = [raw[key] for key in self.fields]
            for field, value in zip(self.fields.values(), values):  # noqa: B905
                if (part := field.as_it_is(value, batch)) is not None:
                    payload.append(part)
                elif parts := _converted(field, value, batch):
                    payload += parts
                    converted = True
                else:
                    return None
        except Error:
            return None
        return with_extents_on_host(payload) if converted else payload

    def decode(
        self,
        payload: Payload,
        batch: torch.Size,
        output: Output,
        names: list[str | None] | None = None,
    ) -> Any:
        """A TensorDict of batch size `batch`, or a bare value if that is what was written."""
        if self._bare:
            value = self._bare.decode(iter(payload), batch, output)
            return value if self._bare.spec.is_numeric else value.tolist()
        return _build(self._nested, iter(payload), batch, output, names)

    def _check_keys(self, keys: Collection[Key], texts: Collection[Key] = ()) -> None:
        missing = [key for key in self.fields if key not in keys]
        new = [key for key in keys if key not in self.fields]
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"has the new key {listed(new)}"] if new else []
        if faults:
            fix = f"Give every item the keys that the first write fixed: {listed(self.fields)}."
            if any(k[-1:] == ("edges",) and (*k[:-1], "edge_index") in self.fields for k in new):
                fix = (
                    "The first graphs written showed no edge features. Give a graph without edges "
                    "an empty array of them, such as edges=np.zeros((0, 3), np.float32)."
                )
            elif new and not missing:
                fix += " A key that was None then isn't among them: " + (
                    f"to store None too, make the storage with {as_objects(new[0])}."
                    if new[0] in texts
                    else "write a number or an array in place of None."
                )
            raise EntryError(f"The item {' and '.join(faults)}. Nothing was written.\n{fix}")

    def describe(self) -> list[dict[str, object]]:
        """The specs as JSON values."""
        return [
            {
                "key": list(spec.key),
                "kind": spec.kind,
                "dtype": dtype_name(spec.dtype),
                "shape": list(spec.shape),
                "sparse_dim": spec.sparse_dim,
                "parts": list(self.positions[spec.key]),
                **({} if spec == spec.plain else {"stack": list(spec.stack)}),
                **({"branches": [[list(s), n] for s, n in spec.branches]} if spec.branches else {}),
            }
            for spec in self.specs
        ]


def restore_specs(described: Sequence[Mapping[str, Any]]) -> list[Spec]:
    """Undo `Schema.describe`. Nonsense raises a KeyError, TypeError or ValueError."""
    specs = []
    for entry in described:
        key = as_key(tuple(entry["key"])) if entry["key"] or len(described) > 1 else ()
        dtype = torch_dtype(getattr(torch, entry["dtype"], None))
        above = tuple(Branch(tuple(shape), count) for shape, count in entry.get("branches", ()))
        spec = Spec(key, entry["kind"], dtype, tuple(entry["shape"]), entry["sparse_dim"], above)
        spec = spec._replace(stack=tuple(entry.get("stack", spec.stack)))
        sizes = [size for size in (*spec.shape, spec.sparse_dim, *spec.stack) if size is not None]
        sizes += [size for shape, count in above for size in (*shape, count)]
        fixed = spec.plain.kind == "dense" or not spec.is_numeric
        varies = not fixed and (spec.kind == "ragged" or bool(spec.varying))
        if (
            any(type(size) is not int or not 0 <= size < 2**63 for size in sizes)
            or spec.kind not in KINDS
            or spec.sparse_dim > len(spec.shape)
            or varies != bool(spec.varying)
        ):
            raise ValueError(f"the entry {show(key)} is malformed")
        specs.append(spec)
    keys = [spec.key for spec in specs]
    if not 0 < len(keys) <= MAX_KEYS or keys != in_nested_order(keys):
        raise ValueError("its keys don't form a tree")
    return specs


def in_nested_order(keys: Collection[Key]) -> list[Key]:
    """The keys, with those of one parent together."""
    return [()] if list(keys) == [()] else list(flatten(nest(dict.fromkeys(keys, 0)), 0))


def _converted(field: Field, value: object, batch: tuple[int, ...]) -> Payload:
    """One of a user's values as its field's parts, or none unless it is a leaf of `batch`."""
    parts: Payload = []
    ndim = len(batch)
    if ndim == 1:
        value = as_held(value, field.spec.key, field.spec, batch[0])
    if branches(value, ndim, field) is None and (leaf := as_leaf(value, ndim)).batch == batch:
        field.encode(leaf, parts)
        if leaf.python:
            field.check_rounding(leaf)
    return parts if batch else [part if isinstance(part, Rows) else part[0] for part in parts]


def _collect(fields: Nested[Field], value: object, values: list[object]) -> bool:
    """Append the values of nested dicts to `values`, in the order of `fields`.

    Return False unless `value` has just those keys, apart from any whose value is None.
    """
    if type(value) is not dict:
        if type(value) is TensorDict:
            value = entries_of(value)
        elif type(value) is tuple and tuple not in map(type, value):
            value = numbered(value)
        else:
            return False
    count = len(fields)
    if len(value) != count and sum(each is not None for each in value.values()) != count:
        return False
    for name, child in fields.items():
        entry = value.get(name)
        if entry is None:
            return False
        if type(child) is not dict:
            values.append(entry)
        elif not _collect(child, entry, values):
            return False
    return True


def _build(
    fields: Nested[Field],
    parts: Iterator[Array | Rows],
    batch: torch.Size,
    output: Output,
    names: list[str | None] | None,
) -> TensorDict:
    entries = {}
    for name, child in fields.items():
        if isinstance(child, dict):
            entries[name] = _build(child, parts, batch, output, names)
        else:
            entries[name] = child.decode(parts, batch, output)
    return new_tensordict(entries, batch, output.device, names and list(names))

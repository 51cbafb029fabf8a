"""What a storage declares about its entries, and the specs that this gives a first write."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlstore.arguments import flag
from rlstore.errors import ArgumentError, EntryError, Error, ShapeError
from rlstore.schema.arrays import dtype_name
from rlstore.schema.branches import trimmed
from rlstore.schema.cast import declare_dtypes
from rlstore.schema.field import Spec
from rlstore.schema.gate import Leaves, Schema, claimant, field_class, in_nested_order
from rlstore.schema.keys import (
    Declared,
    Key,
    about,
    as_objects,
    declare_ragged,
    show,
    twin_of,
)
from rlstore.schema.late import Late
from rlstore.schema.leaves import Leaf, Whole
from rlstore.schema.text import ObjectField
from rlstore.schema.tree import Known, nest


class Rules:
    """A storage's checked `ragged=`, `dtypes=`, `keep_batch_dims=` and `late=`.

    They steer the specs that the first write fixes.
    """

    def __init__(
        self, ragged: object, dtypes: object, keep_batch_dims: object = False, late: object = None
    ) -> None:
        objects = {}
        if isinstance(dtypes, Mapping):
            objects = {key: Whole for key, kind in dtypes.items() if kind is object or kind is str}
            dtypes = {key: kind for key, kind in dtypes.items() if key not in objects}
        self.dtypes, self.ragged = declare_dtypes(dtypes), declare_ragged(ragged)
        self.objects = Declared("dtypes", objects)
        self.keep_batch_dims = flag("keep_batch_dims", keep_batch_dims)
        self.late = Late(late)

    @property
    def known(self) -> Known:
        """The keys that are declared to hold Python objects, before a write has fixed any."""
        if not (declared := self.objects.values) or () in declared:
            return declared.get(())
        keys = {*declared, *(("next", *key) for key in declared)}
        return nest({k: Whole for k in keys if not any(k[:n] in keys for n in range(len(k)))})

    def allow_rounding(self, schema: Schema) -> Schema:
        """`schema`, whose fields no longer warn of rounding to a dtype that the user chose."""
        for key, field in schema.fields.items():
            if self._dtype(key) is not None:
                field.allow_rounding()
        return schema

    def infer(self, leaves: Leaves) -> list[Spec]:
        """The specs that a storage's first write fixes."""
        # Empty lists, and the features of no edges, show no dtype or shape, but their twins may.
        twins = {k: leaves.get(twin_of(k)) for k, leaf in leaves.items() if leaf.data is None}
        shown = leaves | {
            k: t for k, t in twins.items() if t and t.data is not None and not t.absent
        }
        shown = {k: leaf for k, leaf in shown.items() if not leaf.absent or self.objects.get(k)}
        leaves = {key: shown[key] for key in in_nested_order(shown)}
        if not leaves:
            raise EntryError("The item has no entries. Nothing was written.")
        for declared in (self.ragged, self.dtypes, self.objects):
            declared.check_used(leaves, [k for k in declared.values if self.late.needed([k])])
        return self.specs(leaves)

    def specs(self, leaves: Leaves) -> list[Spec]:
        """The specs that `leaves` fix, as the first values of their keys."""
        specs = [self._infer(key, leaf) for key, leaf in leaves.items()]
        if not self.keep_batch_dims:
            return specs
        return trimmed([spec._replace(branches=leaves[spec.key].branches) for spec in specs])

    def _infer(self, key: Key, leaf: Leaf) -> Spec:
        dims, dtype = self.ragged.get(key), self._dtype(key)
        if self.objects.get(key):
            return ObjectField.infer(key, leaf, dims)
        if leaf.data is None:
            return _of_empty_lists(key, dims, dtype)
        kind = "ragged" if leaf.kind == "dense" and dims is not None else leaf.kind
        try:
            spec = field_class(claimant(key, leaf) or kind).infer(key, leaf, dims)
        except Error as error:
            raise about(key, error) from None
        return spec if dtype is None or not spec.is_numeric else spec._replace(dtype=dtype)

    def _dtype(self, key: Key) -> torch.dtype | None:
        """The declared dtype. A graph's `edge_index` holds positions, and inherits none."""
        cover = self.dtypes.cover(key)
        if cover is None or (key[-1:] == ("edge_index",) and cover[-1:] != key[-1:]):
            return None
        return self.dtypes.values[cover]

    def check(self, specs: Sequence[Spec]) -> None:
        """Refuse stored specs that these declarations couldn't have given."""
        for spec in specs:
            dims, dtype = self.ragged.get(spec.key), self._dtype(spec.key)
            fits = dims is None or (dims == spec.varying if dims else bool(spec.varying))
            fits = not spec.is_numeric or (fits and dtype in (None, spec.dtype))
            if not fits or (self.objects.get(spec.key) and spec.kind != "object"):
                raise ArgumentError(
                    f"{show(spec.key)} is stored as {spec.dtype_text} {spec.shape_text}, "
                    "which isn't what ragged= and dtypes= ask for. Leave them out, or give the "
                    "ones that the data was written with."
                )

    def describe(self) -> dict[str, object]:
        """These as JSON values. Those that format 1 lacks are left out at their defaults."""
        newer = {
            "objects": [list(key) for key in self.objects.values],
            "keep_batch_dims": self.keep_batch_dims,
            "late": [list(key) for key in self.late.keys],
        }
        return {
            "ragged": [[list(key), list(dims)] for key, dims in self.ragged.values.items()],
            "dtypes": [[list(key), dtype_name(kind)] for key, kind in self.dtypes.values.items()],
            **{name: value for name, value in newer.items() if value},
        }

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> "Rules":
        dtypes = {tuple(key): getattr(torch, name) for key, name in described["dtypes"]}
        dtypes |= {tuple(key): object for key in described.get("objects", ())}
        rules = cls(None, dtypes, described.get("keep_batch_dims", False))
        dims = {tuple(key): tuple(map(int, dims)) for key, dims in described["ragged"]}
        rules.ragged = Declared("ragged", dims)
        rules.late = Late([tuple(key) for key in described.get("late", ())])
        return rules


def schema_for(rules: Rules, specs: Sequence[Spec], device: torch.device | None) -> Schema:
    """The schema of these entries, in a storage that has `rules`."""
    if not rules.late:
        return rules.allow_rounding(Schema(specs, device))
    from rlstore.schema.growing import GrowingSchema

    return rules.allow_rounding(GrowingSchema(rules, specs, device))


def _of_empty_lists(key: Key, dims: tuple[int, ...] | None, dtype: torch.dtype | None) -> Spec:
    """The spec of an entry whose first values show nothing. Declared, it is a list of numbers."""
    if dims in ((), (0,)) and dtype is not None:
        return Spec(key, "ragged", dtype, (None,))
    name = show(key) if key else "()"
    raise ShapeError(
        f"{show(key)} is an empty sequence, which shows no dtype or shape. Nothing was written.\n"
        "The first time, pass an empty array, such as np.zeros((0, 3), np.float32). Or make the "
        f"storage with ragged=[{name}], dtypes={{{name}: torch.int64}} for a list of numbers, or "
        f"with {as_objects(key)} for one of strings or messages."
    )

"""A workspace as a JSON-able description and plain tensors, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ArgumentError, Error
from rlstore.ragged.layout import Packed, owners_of, units_of
from rlstore.schema.arrays import to_numpy
from rlstore.schema.cells import Cell, from_bytes, to_bytes, value_of
from rlstore.schema.keys import Key, as_key, declare_ragged, show
from rlstore.schema.leaves import Leaf
from rlstore.workspace.layouts import Pins, settle, variable_of
from rlstore.workspace.snapshot import BLANK, DENSE, SKIPPED, UNWRITTEN, Snapshot
from rlstore.workspace.variables import Variables

_MARKS = (0, DENSE, SKIPPED, UNWRITTEN)
_PARTS = {
    "dense": ("marks", "values"),
    "ragged": ("marks", "values", "extents"),
    "sparse": ("marks", "values", "extents", "indices", "shapes"),
    "text": ("marks", "values", "extents"),
    "object": ("marks", "values", "extents"),
}


def dump(variables: Variables) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A description, and tensors that no later write changes: "i.p" is part p of variable i."""
    described, tensors = [], {}
    for i, (key, variable) in enumerate(variables.by_key.items()):
        with torch.no_grad():
            snapshot = variable.snapshot()
        leaf = snapshot.leaf
        dims = list(leaf.data.dims) if isinstance(leaf.data, Packed) else []
        described.append(
            {
                "key": list(key),
                "kind": "object" if leaf.has_objects else leaf.kind,
                "batch": variable.batch,
                "dims": dims,
                "guessed": bool(dims) and not leaf.carried,
            }
        )
        for part, tensor in zip(_PARTS[leaf.kind], _parts(snapshot), strict=True):
            tensors[f"{i}.{part}"] = tensor.detach().contiguous()
    pins = variables.pins and [[list(k), list(d)] for k, d in variables.pins.values.items()]
    newer = {"version": 2} if any(each["kind"] == "object" for each in described) else {}
    return {"ragged": pins, "variables": described, **newer}, tensors


def _parts(snapshot: Snapshot) -> tuple[Tensor, ...]:
    marks, data = torch.tensor(snapshot.marks), snapshot.leaf.data
    if isinstance(data, Tensor):
        return marks, data
    if isinstance(data, Packed):
        sparse = [part for part in (data.indices, data.shapes) if part is not None]
        return marks, data.values, data.extents, *sparse
    encoded = [to_bytes(cell) for cell in data or ()]
    values = torch.tensor(np.frombuffer(b"".join(encoded), np.uint8))
    return marks, values, torch.tensor([*map(len, encoded)], dtype=torch.int64).unsqueeze(1)


def restore(meta: Any, tensors: Mapping[str, Tensor]) -> Variables:
    """Undo `dump`, without copying the tensors or ever writing to them."""
    _require(isinstance(meta, dict) and isinstance(tensors, Mapping), "it isn't a pair of dicts")
    _require(isinstance(meta.get("variables"), list), "it has no list of variables")
    variables, restored, unused = Variables(_pins(meta.get("ragged"))), {}, dict(tensors)
    for i, described in enumerate(meta["variables"]):
        _require(isinstance(described, dict), f"variable {i} isn't described")
        key = _key(described.get("key"))
        _require(key not in restored, f"{show(key)} appears twice")
        kind = described.get("kind")
        _require(isinstance(kind, str) and kind in _PARTS, f"{show(key)} has the kind {kind!r}")
        parts = {part: unused.pop(f"{i}.{part}", None) for part in _PARTS[kind]}
        try:
            snapshot = settle(key, _snapshot(described, parts), variables.pins)
        except Error as error:
            raise ArgumentError(f"{show(key)} can't be restored: {error}") from None
        restored[key] = variable_of(snapshot)
    _require(not unused, f"no variable uses the tensors {list(unused)[:3]}")
    _require(len({each.batch for each in restored.values()}) < 2, "its batch sizes differ")
    variables.update(restored)
    return variables


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ArgumentError(f"The saved state of the workspace is damaged: {fault}.")


def _key(names: Any) -> Key:
    _require(isinstance(names, list), f"{names!r} isn't a key")
    return as_key(tuple(names))


def _pins(pairs: Any) -> Pins:
    if pairs is None:
        return None
    paired = isinstance(pairs, list) and all(type(p) is list and len(p) == 2 for p in pairs)
    _require(paired, f"ragged= is {pairs!r}")
    given = {() if names == [] else _key(names): dims for names, dims in pairs}
    pins = declare_ragged({key: dims for key, dims in given.items() if dims != []})
    pins.values = {key: pins.values.get(key, ()) for key in given}
    return pins


def _snapshot(described: dict[str, Any], parts: dict[str, Any]) -> Snapshot:
    for name, part in parts.items():
        plain = type(part) is Tensor and part.layout is torch.strided and not part.is_nested
        _require(plain and not part.is_meta and part.dim(), f"its {name} are missing")
    marks, values, width = parts["marks"], parts["values"], described.get("batch", -1)
    _require(marks.dtype is torch.uint8 and marks.dim() == 1, "its marks aren't bytes")
    marks = to_numpy(marks).copy()
    _require(np.isin(marks, _MARKS).all(), "a step has an unknown mark")
    _require(type(width) is int and 0 <= width < 2**40, f"its batch size is {width!r}")
    batch, kind = (len(marks), width), described["kind"]
    if kind == "dense":
        _require(values.shape[:2] == batch, f"its values don't begin with the sizes {batch}")
        return Snapshot(Leaf(values, batch), marks)

    dims: Any = described.get("dims") if kind == "ragged" else []
    if kind == "ragged":
        whole = isinstance(dims, list) and dims and all(type(dim) is int for dim in dims)
        rank = len(dims) + values.dim() - 1 if whole else 0
        _require(whole and dims == sorted({*dims} & {*range(rank)}), f"it varies in {dims!r}")
    rows = len(marks) * width
    extents = _table(parts, "extents", rows, max(len(dims), 1))
    counts = extents.cpu().double().prod(1)  # as int64, damaged sizes could wrap around
    _require(counts.sum() == len(values), "its extents don't add up to its values")
    _require(not counts.view(batch)[marks & BLANK > 0].any(), "a skipped step has values")
    if kind in ("text", "object"):
        leaf = Leaf(_cells(values, extents), batch)
        _require(kind == "object" or not leaf.has_objects, "its text isn't UTF-8")
        return Snapshot(leaf, marks)
    indices = shapes = None
    if kind == "sparse":
        sparse_dim = parts["shapes"].shape[-1]
        shapes = _table(parts, "shapes", rows, sparse_dim)
        indices = _table(parts, "indices", len(values), sparse_dim)
        sizes = shapes[owners_of(units_of(extents), len(values))]
        _require((indices < sizes).all(), "a sparse index is out of bounds")
    packed = Packed(values, extents, tuple(dims), indices, shapes)
    return Snapshot(Leaf(packed, batch, carried=not described.get("guessed")), marks)


def _table(parts: dict[str, Tensor], name: str, *shape: int) -> Tensor:
    """Sizes or indices, on the device of the values."""
    table = parts[name]
    _require(
        table.dtype is torch.int64 and table.shape == shape, f"its {name} aren't int64 {shape}"
    )
    _require((table >= 0).all(), f"some of its {name} are negative")
    return table.to(parts["values"].device)


def _cells(values: Tensor, extents: Tensor) -> list[Cell]:
    _require(values.dtype is torch.uint8 and values.dim() == 1, "its text isn't bytes")
    raw, ends = to_numpy(values).tobytes(), extents[:, 0].cumsum(0).tolist()
    try:
        cells = [from_bytes(raw[a:b]) for a, b in zip([0, *ends], ends)]  # noqa: B905
        for cell in cells:
            value_of(cell)
    except (ValueError, RecursionError):
        raise ArgumentError("Its saved text isn't UTF-8, or isn't JSON.") from None
    return cells

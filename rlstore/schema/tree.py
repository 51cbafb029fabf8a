"""Takes nested user values apart: dicts, TensorDicts, records, tuples, graphs and lists of them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlstore.arguments import warn
from rlstore.errors import EntryError, Error, ShapeError
from rlstore.lazy import Deferred
from rlstore.schema.arrays import is_plain
from rlstore.schema.cast import exact_cast
from rlstore.schema.cells import is_document
from rlstore.schema.field import Spec
from rlstore.schema.foreign import Stacked, plain, record_of
from rlstore.schema.keys import MAX_DEPTH, MAX_KEYS, Key, about, show
from rlstore.schema.leaves import ABSENT, Branch, Varying, Whole
from rlstore.schema.reading import AS_OBJECTS, as_leaf
from rlstore.schema.tensordicts import entries_of, time_dim_of

if TYPE_CHECKING:
    from rlstore.schema import geometric
else:
    geometric = Deferred("rlstore.schema.geometric")

T = TypeVar("T")

Nested: TypeAlias = dict[str, T | "Nested[T]"]
"""Dicts within dicts, with a T at each leaf."""


Known: TypeAlias = object
"""What is held at a key, which decides how a value that could mean two things is read.

It is None if nothing is yet, a dict of what is beneath the key, the class `Whole` for Python
objects, or else the field or variable that holds the leaf, which has a `spec`.
"""


class _Tuple(NamedTuple):
    """A tuple in a batch, until the size of the batch shows whether it is items or fields."""

    value: tuple[object, ...]
    held: Spec | None = None  # of its key, if that holds one value and not fields


class _Graph(NamedTuple):
    """The fields of Gymnasium's GraphInstance, which is recognised without importing it."""

    nodes: object
    edges: object
    edge_links: np.ndarray | None


def flatten(
    value: object,
    ndim: int,
    prefix: Key = (),
    known: Known = None,
    size: int | None = None,
    found: dict[Key, Branch] | None = None,
) -> dict[Key, object]:
    """The raw leaves of `value`, which has `ndim` batch dimensions, for `as_leaf` to read.

    `size` is that of the last batch dimension, if the caller knows it. `found` is given the
    TensorDicts that have a batch within one item.
    """
    leaves: dict[Key, object] = {}
    _flatten(value, ndim, prefix, known, leaves, found)
    return _decided(leaves, ndim, size) if ndim and _Tuple in map(type, leaves.values()) else leaves


def _flatten(
    value: object,
    ndim: int,
    key: Key,
    known: Known,
    leaves: dict[Key, object],
    found: dict[Key, Branch] | None,
) -> None:
    entries = None
    if known is Whole:
        value = value if value is None else Whole(value)
    elif ndim and key and known is None and type(value) is tuple and 0 < len(value) <= MAX_KEYS:
        value = _Tuple(value)
    elif ndim == 1 and _has_arrays(value) and hasattr(known, "spec"):
        value = _Tuple(value, known.spec)
    else:
        try:
            entries = branches(value, ndim, known)
        except Error as error:
            raise about(key, error) from None
    if entries is None:
        leaves[key] = value
        if len(leaves) > MAX_KEYS:
            raise EntryError(f"An item has more than the limit of {MAX_KEYS:,} keys.")
        return
    if len(key) >= MAX_DEPTH:
        raise EntryError(f"{show(key)} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if found is not None and any(branch := _branch(value, ndim, entries)):
        found[key] = branch
    for name, entry in entries.items():
        if not isinstance(name, str):
            raise EntryError(
                f"Keys are strings, but {show(key)} has the key {name!r}. Nothing was written.\n"
                "Use a string, and nest dicts for a nested key."
            )
        beneath = known.get(name) if type(known) is dict else None
        _flatten(entry, ndim, (*key, name), beneath, leaves, found)


def branches(value: Any, ndim: int, known: Known = None) -> Mapping[str, object] | None:
    """The named children of `value`, or None if it is a leaf."""
    if type(value) is dict:
        return value
    if type(value) is TensorDict:
        return _tensordict(value, ndim, known)
    if isinstance(value, (Tensor, float, int, str, bytes, Whole)) or value is None:
        return None
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}  # type: ignore[call-overload,index]
        return branches(list(value), ndim, known) if value.dtype == object and value.ndim else None  # type: ignore[arg-type]
    if isinstance(value, Varying):
        entries = branches(value.value, ndim, known)
        if entries is None:
            return None
        return {name: Varying(entry, value.dim) for name, entry in entries.items()}
    if isinstance(value, (list, tuple)):
        if getattr(value, "_fields", None) == _Graph._fields:
            return _graph(_Graph(*value), ndim)
        if hasattr(value, "_asdict"):
            return value._asdict()
        if isinstance(value, tuple) and _is_fields(value, ndim, known):
            return numbered(value)
        return _transposed(value, ndim, known)
    if type(value) is NonTensorData and geometric.is_batch(value.data):
        return geometric.fields_of(value.data, ndim)  # a TensorDict takes a Batch for one object
    if is_non_tensor(value):
        return branches(value.tolist(), ndim, known)
    if is_tensorclass(value):
        value = value.to_tensordict(retain_none=type(known) is dict and Whole in known.values())
    if isinstance(value, TensorDictBase):
        return _tensordict(value, ndim, known)
    if geometric.is_graph(value):
        return geometric.fields_of(value, ndim)
    if isinstance(value, Mapping):
        return value
    if (fields := record_of(value, ndim)) is not None:
        return fields
    if isinstance(value, Sequence) or getattr(value, "dtype", None) is np.dtype(object):
        return branches(plain(value), ndim, known)
    return None


def numbered(fields: Sequence[object]) -> dict[str, object]:
    """The fields of a tuple, under the keys "0", "1" and so on."""
    return {str(position): field for position, field in enumerate(fields)}


# Tuples.


def _is_fields(value: tuple[object, ...], ndim: int, known: Known) -> bool:
    """Whether a tuple is sure to be the fields of a value, rather than items or a sequence."""
    if type(known) is dict and "0" in known:
        nested = all(type(child) is dict for child in known.values())
        items = all(type(each) is tuple and len(each) == len(known) for each in value)
        return not (ndim and items and not (nested and _has_shape(value, known)))
    if ndim or known is not None or not 0 < len(value) <= MAX_KEYS:
        return False
    if is_document(value):
        return len(set(map(type, value))) > 1
    return _batch_size(list(value), 0) is None


def _has_shape(value: object, known: Known) -> bool:
    """Whether the tuples within `value` are nested just as the `known` keys are."""
    if type(known) is not dict or "0" not in known:
        return type(value) is not tuple
    alike = type(value) is tuple and len(value) == len(known)
    return alike and all(map(_has_shape, value, known.values()))  # type: ignore[call-overload]


def _batch_size(value: object, ndim: int) -> tuple[int, ...] | None:
    """The batch size of `value`, or None if it can't be read with `ndim` batch dimensions."""
    try:
        raws = [raw for raw in flatten(value, ndim).values() if raw is not None]
        sizes = {as_leaf(raw, ndim).batch for raw in raws}
    except Error:
        return None
    return sizes.pop() if len(sizes) == 1 else None


def _decided(leaves: dict[Key, object], ndim: int, size: int | None) -> dict[Key, object]:
    """`leaves`, with each `_Tuple` read as items if that fits the batch, and else as fields."""
    leaves = {
        key: as_held(raw.value, key, raw.held, size) if type(raw) is _Tuple and raw.held else raw
        for key, raw in leaves.items()
    }
    readings = {
        key: (list(raw.value), _as_fields(numbered(raw.value)))
        for key, raw in leaves.items()
        if type(raw) is _Tuple
    }
    if not readings:
        return leaves
    sizes = {
        key: [batch and batch[-1] for batch in (_batch_size(each, ndim) for each in both)]
        for key, both in readings.items()
    }
    others = (_batch_size(raw, ndim) for key, raw in leaves.items() if key not in readings)
    given = size or next((batch[-1] for batch in others if batch), None)
    # With nothing else to go by, all the tuples are items, or all are fields.
    options = [given] if given else [n for n in next(iter(sizes.values())) if n]
    options = [n for n in options if all(n in pair for pair in sizes.values())] or options
    decided: dict[Key, object] = {}
    for key, raw in leaves.items():
        if key not in readings:
            decided[key] = raw
            continue
        as_items, as_fields = (n in options for n in sizes[key])
        if as_fields and (not as_items or sizes[key][0] != options[0]):
            decided |= flatten(readings[key][1], ndim, key)
            continue
        if as_fields:
            fix = "{str(i): field for i, field in enumerate(value)}"
            _warn_of_fields(key, len(readings[key][0]), fix)
        decided |= flatten(readings[key][0], ndim, key)
    return decided


def _has_arrays(value: object) -> TypeGuard[tuple[Any, ...]]:
    """Whether `value` is a tuple of several numeric arrays, or dense tensors on one device."""
    if type(value) is not tuple or len(value) < 2:
        return False
    if all(type(each) is np.ndarray for each in value):
        return all(each.dtype.kind in "biufc" for each in value)
    dense = all(type(each) is Tensor and is_plain(each) for each in value)
    return dense and len({each.device for each in value}) == 1


def as_held(value: object, key: Key, spec: Spec, size: int | None = None) -> object:
    """`value`, or one stacked array if it is a tuple of the fields of an entry that is one array.

    An entry may have been written as a tuple, such as `(14, 10, False)`, and stored as one array. A
    vectorised environment gives the same fields as one array each. These are stacked unless they
    could be the `size` items of the batch.
    """
    if not _has_arrays(value):
        return value
    count, shape, is_numpy = len(value), tuple(value[0].shape), type(value[0]) is np.ndarray
    if not (shape and spec.shape[:1] in ((count,), (None,))):
        return value
    if any(each.shape != shape for each in value):
        return value
    if shape[0] == count:
        _warn_of_fields(key, count, f"{'np' if is_numpy else 'torch'}.stack(value, 1)")
        return list(value)
    if size == count or spec.shape != (count, *shape[1:]):
        return value
    return np.stack(value, 1) if is_numpy else torch.stack(value, 1)


def _warn_of_fields(key: Key, count: int, fix: str) -> None:
    warn(
        f"{show(key)} is a tuple of {count} values, which is read as so many items. It could also "
        "be so many fields, each with a value for every item, as a vectorised Tuple space gives.\n"
        f"For items, pass list(value). For fields, pass {fix}."
    )


def _as_fields(value: object) -> object:
    """`value`, with each tuple of batches within it as a dict."""
    if type(value) is dict:
        return {name: _as_fields(entry) for name, entry in value.items()}
    if type(value) is not tuple:
        return value
    if any(isinstance(each, (str, int, float, np.generic)) for each in value):
        return list(value)
    return numbered(list(map(_as_fields, value)))


# TensorDicts and lists.


def _tensordict(data: TensorDictBase, ndim: int, known: Known) -> Mapping[str, object]:
    entries: Mapping[str, object]
    time_dim = time_dim_of(data)
    if isinstance(data, LazyStackedTensorDict):
        if ndim <= data.stack_dim != time_dim and _are_unlike(data.tensordicts, ndim, known):
            return numbered(data.tensordicts)
        elements = data.tensordicts if data.stack_dim == 0 else data.unbind(0)
        entries = _transposed(Stacked(elements), ndim, known) or {}
    else:
        entries = entries_of(data)
    if time_dim is None or time_dim < ndim:
        return entries
    # An item with a time dimension is an episode, and episodes differ in length.
    constant = {n: e.data for n, e in entries.items() if type(e) is NonTensorData and not ndim}
    return {name: Varying(entry, time_dim - ndim) for name, entry in entries.items()} | constant


def _are_unlike(members: Sequence[TensorDictBase], ndim: int, known: Known) -> bool:
    """Whether the members of a lazy stack differ in their keys or shapes, now or as stored."""
    if type(known) is dict and "0" in known:
        return any("0" not in member.keys() for member in members)  # noqa: SIM118
    shapes = [
        {key: getattr(raw, "shape", None) for key, raw in flatten(member, ndim).items()}
        for member in members
    ]
    return any(each != shapes[0] for each in shapes)


def _branch(value: Any, ndim: int, entries: Mapping[str, object]) -> Branch:
    """The batch within one item of a value whose children are `entries`."""
    while isinstance(value, list) and value and ndim:
        value, ndim = value[0], ndim - 1
    is_batch = type(value) is not dict and (
        isinstance(value, TensorDictBase) or is_tensorclass(value)
    )
    if not is_batch or len(value.batch_size) <= ndim:
        return Branch()
    sizes, time_dim = tuple(value.batch_size), time_dim_of(value)
    if isinstance(value, LazyStackedTensorDict) and value.stack_dim >= ndim and "0" in entries:
        return Branch(sizes[ndim : value.stack_dim], len(entries))
    stop = time_dim if time_dim is not None and time_dim >= ndim else None
    return Branch(tuple(takewhile(lambda size: size >= 0, sizes[ndim:stop])))


def _transposed(elements: Sequence[object], ndim: int, known: Known) -> Mapping[str, object] | None:
    """Turn a list of dicts into a dict of lists. None if the elements are leaves."""
    if not len(elements):  # an empty Sequence of dicts, if that is what the key holds
        return dict.fromkeys(known, elements) if type(known) is dict and not ndim else None
    if ndim == 0 and type(elements[0]) in (list, tuple):
        return None
    inner = max(ndim - 1, 0)
    first = branches(elements[0], inner, known)
    if first is None or (ndim == 0 and type(known) is not dict and is_document(elements)):
        return None
    dicts = [first]
    # The first element says how the others are read.
    known = {name: known.get(name) if type(known) is dict else None for name in first}
    for position, element in enumerate(elements[1:], 1):
        each = branches(element, inner, known)
        if each is None:
            raise EntryError(
                f"has a {type(element).__name__} at position {position}, but keys at 0.\n"
                + AS_OBJECTS
            )
        dicts.append(each)
    # Inside one item, a plain list is a Sequence value, whose length varies.
    kind = list if ndim == 0 and not isinstance(elements, Stacked) else Stacked
    names = dict.fromkeys(name for each in dicts for name in each)
    return {name: kind(_under(dicts, name)) for name in names}


def _under(dicts: list[Mapping[str, object]], name: str) -> list[object]:
    """The value that each of `dicts` has under `name`. Some may lack it if none has a value."""
    try:
        return [each[name] for each in dicts]
    except KeyError:
        if all(each.get(name, ABSENT) is ABSENT for each in dicts):
            return [ABSENT] * len(dicts)
        if all(each.get(name) is None for each in dicts):
            return [None] * len(dicts)
        position = next(i for i, each in enumerate(dicts) if name not in each)
        raise EntryError(
            f"lacks {name!r} at position {position} of its list, but has it elsewhere.\n"
            f"Give every element the same keys. {AS_OBJECTS}"
        ) from None


def _graph(graph: _Graph, ndim: int) -> Mapping[str, object]:
    if ndim:
        raise ShapeError("is one graph where a batch is expected.\nPass a list of graphs.")
    links = graph.edge_links
    if links is None or (np.ndim(links) and not len(links)):
        links = np.zeros((0, 2), np.int64)
    if np.ndim(links) != 2 or np.shape(links)[1] != 2:
        raise ShapeError(f"has edge_links of shape {tuple(np.shape(links))}, not (E, 2).")
    edge_index: np.ndarray | Tensor
    if isinstance(links, np.ndarray) and np.can_cast(links.dtype, np.int64):
        edge_index = links.T.astype(np.int64, copy=False)
    else:
        edge_index = exact_cast(as_leaf(links, 1).dense(), torch.int64).T
    entries = {"nodes": Varying(graph.nodes, 0), "edge_index": Varying(edge_index, 1)}
    if graph.edges is not None:
        return {**entries, "edges": Varying(graph.edges, 0)}
    return entries if len(links) else {**entries, "edges": ABSENT}


def is_absent(value: object) -> bool:
    """Whether a raw leaf is nothing but None, or the edge features of graphs without edges."""
    if isinstance(value, (list, tuple)):
        return bool(value) and all(is_absent(element) for element in value)
    if isinstance(value, Varying):
        return is_absent(value.value)
    if isinstance(value, (NonTensorData, NonTensorStack)) or (
        isinstance(value, np.ndarray) and value.dtype == object
    ):
        return is_absent(value.tolist())
    return value is ABSENT or value is None


def nest(leaves: Mapping[Key, T]) -> Nested[T]:
    """Undo `flatten`: nested dicts with `leaves` at their keys."""
    root: Nested[T] = {}
    for key, leaf in leaves.items():
        node = root
        for name in key[:-1]:
            branch = node.setdefault(name, {})
            if not isinstance(branch, dict):
                raise TypeError(f"{show(key)} is under another entry")
            node = branch
        node[key[-1]] = leaf
    return root

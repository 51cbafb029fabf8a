"""Takes nested user values apart: dicts, TensorDicts, tensorclasses, graphs and lists of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlstore.errors import EntryError, Error, ShapeError
from rlstore.schema.cast import exact_cast
from rlstore.schema.geometric import geometric_fields, is_batch, is_geometric
from rlstore.schema.keys import MAX_DEPTH, MAX_KEYS, Key, about, show
from rlstore.schema.leaves import ABSENT, Stacked, Varying, as_leaf
from rlstore.schema.tensordicts import entries_of, time_dim_of

T = TypeVar("T")

Nested: TypeAlias = dict[str, T | "Nested[T]"]
"""Dicts within dicts, with a T at each leaf."""


class _Graph(NamedTuple):
    """The fields of Gymnasium's GraphInstance, which is recognised without importing it."""

    nodes: object
    edges: object
    edge_links: np.ndarray | None


def flatten(value: object, ndim: int, prefix: Key = ()) -> dict[Key, object]:
    """The raw leaves of `value`, which has `ndim` batch dimensions, for `as_leaf` to read."""
    leaves: dict[Key, object] = {}
    _flatten(value, ndim, prefix, leaves)
    return leaves


def _flatten(value: object, ndim: int, key: Key, leaves: dict[Key, object]) -> None:
    try:
        entries = branches(value, ndim)
    except Error as error:
        raise about(key, error) from None
    if entries is None:
        leaves[key] = value
        if len(leaves) > MAX_KEYS:
            raise EntryError(f"An item has more than the limit of {MAX_KEYS:,} keys.")
        return
    if len(key) >= MAX_DEPTH:
        raise EntryError(f"{show(key)} is nested deeper than the limit of {MAX_DEPTH} levels.")
    for name, entry in entries.items():
        if not isinstance(name, str):
            raise EntryError(
                f"Keys are strings, but {show(key)} has the key {name!r}. Nothing was written.\n"
                "Use a string, and nest dicts for a nested key."
            )
        _flatten(entry, ndim, (*key, name), leaves)


def branches(value: Any, ndim: int) -> Mapping[str, object] | None:
    """The named children of `value`, or None if it is a leaf."""
    if type(value) is dict:
        return value
    if isinstance(value, (Tensor, float, int, str)):
        return None
    if isinstance(value, np.ndarray):
        return _transposed(list(value), ndim) if value.dtype == object and value.ndim else None
    if isinstance(value, Varying):
        entries = branches(value.value, ndim)
        if entries is None:
            return None
        return {name: Varying(entry, value.dim) for name, entry in entries.items()}
    if isinstance(value, (list, tuple)):
        if getattr(value, "_fields", None) == _Graph._fields:
            return _graph(_Graph(*value), ndim)
        return value._asdict() if hasattr(value, "_asdict") else _transposed(value, ndim)
    if type(value) is NonTensorData and is_geometric(value.data) and is_batch(value.data):
        return geometric_fields(value.data, ndim)  # a TensorDict takes a Batch for one object
    if is_non_tensor(value):
        return branches(value.tolist(), ndim)
    if is_tensorclass(value):
        value = value.to_tensordict(retain_none=False)
    if isinstance(value, TensorDictBase):
        return _tensordict(value, ndim)
    if is_geometric(value):
        return geometric_fields(value, ndim)
    return value if isinstance(value, Mapping) else None


def _tensordict(data: TensorDictBase, ndim: int) -> Mapping[str, object]:
    entries: Mapping[str, object]
    if isinstance(data, LazyStackedTensorDict):
        elements = data.tensordicts if data.stack_dim == 0 else data.unbind(0)
        entries = _transposed(Stacked(elements), ndim) or {}
    else:
        entries = entries_of(data)
    time_dim = time_dim_of(data)
    if time_dim is None or time_dim < ndim:
        return entries
    # An item with a time dimension is an episode, and episodes differ in length.
    constant = {n: e.data for n, e in entries.items() if type(e) is NonTensorData and not ndim}
    return {name: Varying(entry, time_dim - ndim) for name, entry in entries.items()} | constant


def _transposed(elements: Sequence[object], ndim: int) -> Mapping[str, object] | None:
    """Turn a list of dicts into a dict of lists. None if the elements are leaves."""
    if not len(elements) or (ndim == 0 and type(elements[0]) in (list, tuple)):
        return None
    inner = max(ndim - 1, 0)
    first = branches(elements[0], inner)
    if first is None:
        return None
    dicts = [first]
    for position, element in enumerate(elements[1:], 1):
        each = branches(element, inner)
        if each is None:
            if not (inner == 0 and isinstance(element, tuple) and not element):
                raise EntryError(
                    f"has a {type(element).__name__} at position {position}, but keys at 0."
                )
            each = dict.fromkeys(first, ())  # an empty Sequence of dicts
        dicts.append(each)
    # Inside one item, a plain list is a Sequence value, whose length varies.
    kind = tuple if ndim == 0 and not isinstance(elements, Stacked) else Stacked
    names = dict.fromkeys(name for each in dicts for name in each)
    return {name: kind(_under(dicts, name)) for name in names}


def _under(dicts: list[Mapping[str, object]], name: str) -> list[object]:
    try:
        return [each[name] for each in dicts]
    except KeyError:
        if all(each.get(name, ABSENT) is ABSENT for each in dicts):
            return [ABSENT] * len(dicts)
        position = next(i for i, each in enumerate(dicts) if name not in each)
        raise EntryError(
            f"lacks {name!r} at position {position} of its list, but has it elsewhere.\n"
            "Give every element the same keys."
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
    """Whether a raw leaf stands for the edge features of graphs without edges, and no more."""
    if isinstance(value, Stacked):
        return bool(value) and all(is_absent(element) for element in value)
    return value is ABSENT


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

"""Gymnasium's values as bundles, one for each leaf of their space, and back.

A value comes *batched*, as a vector environment or a stacked Sequence has it, or as a list of
*singles*. Dense bundles may share the environment's memory. Ragged rows never do.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlstore.collect.bundles import Bundle, Limits, SpaceLeaf, numbers, patched, rows_of
from rlstore.errors import DtypeError, EntryError, RangeError, ShapeError, UnsupportedError
from rlstore.schema.arrays import torch_dtype
from rlstore.schema.cells import cell_of, is_document, value_of
from rlstore.schema.field import Spec
from rlstore.schema.foreign import record_of
from rlstore.schema.keys import Key, show, with_subject


class Layout(ABC):
    """Converts the values of one space to and from bundles.

    Unless a subclass says otherwise, a batched value is a tuple of singles.
    """

    leaves: list[SpaceLeaf]

    @property
    def specs(self) -> list[Spec]:
        return [leaf.spec for leaf in self.leaves]

    @abstractmethod
    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        """The bundles of a list of values."""

    @abstractmethod
    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        """Undo `gather`, in new memory."""

    def read(self, batched: Any, count: int | None) -> list[Bundle]:
        """The bundles of `count` values, or of any number."""
        if count not in (None, len(batched)):
            key = show(self.leaves[0].key)
            raise ShapeError(f"{key} has {len(batched)} values for {count} environment(s).")
        return self.gather(batched)

    def build(self, bundles: Iterator[Bundle]) -> object:
        """Undo `read`, in new memory."""
        return tuple(self.scatter(bundles))


def layout_of(space: spaces.Space, key: Key) -> Layout:
    if isinstance(space, spaces.Discrete):
        low = int(space.start)
        return _Array(space, key, (low, low + int(space.n) - 1))
    if isinstance(space, spaces.MultiDiscrete):
        return _Array(space, key, (space.start, space.start + (space.nvec - 1)))
    if isinstance(space, spaces.MultiBinary):
        return _Array(space, key, (0, 1))
    if isinstance(space, spaces.Box):
        return _Array(space, key)
    if isinstance(space, (spaces.Dict, spaces.Tuple)) and len(space.spaces):
        return _Composite(space, key)
    if isinstance(space, spaces.Text):
        return _Text(key)
    if isinstance(space, _Documents):
        return _Objects(key, list)
    if isinstance(space, spaces.Sequence):
        is_text = all(spec.kind == "text" for spec in layout_of(space.feature_space, key).specs)
        return _Objects(key, tuple) if is_text else _Sequence(space, key)
    if isinstance(space, spaces.Graph):
        return _Graph(space, key)
    if isinstance(space, spaces.OneOf):
        return _OneOf(space, key)
    empty = isinstance(space, (spaces.Dict, spaces.Tuple))
    if isinstance(space, spaces.Space) and not empty and (standard := _standard(space)) is not None:
        return _Custom(layout_of(standard, key))
    raise UnsupportedError(
        f"{show(key)} has the space {space!r}, which can't be collected.\nWrap the environment to "
        "give one of Gymnasium's spaces, or a space of strings or of arrays of one shape."
    )


class _Documents(spaces.Space):
    """The space of lists with strings in them, such as chat messages."""


class _Records(spaces.Dict):
    """The space of a dataclass, or of another record. `kind` makes one from its fields."""

    kind: Callable[..., object]


def space_like(value: object) -> spaces.Space | None:
    """The widest space of values like `value`, if any. An empty array stands for any length."""
    if isinstance(value, str):
        return spaces.Text(1)
    if isinstance(value, Mapping):
        members = {name: space_like(member) for name, member in value.items()}
        return spaces.Dict(list(members.items())) if _all_there(members.values()) else None
    if (fields := record_of(value, 0)) is not None:
        if not isinstance(plain := space_like(fields), spaces.Dict):
            return None
        records = _Records(list(plain.spaces.items()))
        records.kind = type(value)
        return records
    if isinstance(value, tuple):
        parts = list(map(space_like, value))
        return spaces.Tuple(parts) if _all_there(parts) else None
    if (array := numbers(value)) is None:
        return _Documents() if isinstance(value, list) and is_document(value) else None
    if array.shape[:1] == (0,):
        return spaces.Sequence(spaces.Box(0, 1, array.shape[1:], array.dtype), stack=True)
    return spaces.Box(0, 1, array.shape, array.dtype)


def _all_there(parts: Collection[spaces.Space | None]) -> bool:
    return bool(parts) and all(part is not None for part in parts)


def _standard(custom: spaces.Space) -> spaces.Space | None:
    """A space of Gymnasium's for the values of a custom one, by its shape and dtype or a sample."""
    dtype = custom.dtype
    if dtype is not None and dtype.kind in "biuf" and custom.shape is not None:
        return space_like(np.zeros(custom.shape, dtype))
    if dtype is None or dtype.kind != "U":
        with suppress(NotImplementedError):
            return space_like(copy.deepcopy(custom).sample())
    return space_like("")


class _Array(Layout):
    """A Box or a discrete space, whose values are arrays of one shape."""

    def __init__(self, space: spaces.Space, key: Key, limits: Limits | None = None) -> None:
        leaf = SpaceLeaf(Spec(key, "dense", torch_dtype(space.dtype), tuple(space.shape)), limits)
        self.leaves, self._array = [leaf], leaf.array

    def read(self, batched: object, count: int | None) -> list[Bundle]:
        return [self._array(batched, count)]

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        return [self._array(singles, None)]

    def build(self, bundles: Iterator[Bundle]) -> object:
        return next(bundles).copy()

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        return list(next(bundles).copy())


class _Composite(Layout):
    """A Dict, or a Tuple, whose keys become "0", "1" and so on. A record can stand for a dict."""

    def __init__(self, space: spaces.Space, key: Key) -> None:
        self._key, self._named = key, isinstance(space, spaces.Dict)
        self._kind = space.kind if isinstance(space, _Records) else None
        members = space.spaces.items() if self._named else enumerate(space.spaces)
        self._parts = {name: layout_of(part, (*key, str(name))) for name, part in members}
        self.leaves = [leaf for part in self._parts.values() for leaf in part.leaves]

    def _members(self, value: Any) -> Sequence[object]:
        if self._named and type(value) is not dict:
            value = record_of(value, 0) or value
        try:
            if len(value) == len(self._parts):
                return [value[name] for name in self._parts]
        except (LookupError, TypeError):
            pass
        got = f"has the keys {list(value)}" if isinstance(value, dict) else f"is {value!r:.80}"
        raise EntryError(
            f"{show(self._key)} {got}, but its space has the keys {list(self._parts)}.\n"
            "Correct the value or the space."
        )

    def _joined(self, members: Sequence[object]) -> object:
        if not self._named:
            return tuple(members)
        fields = dict(zip(self._parts, members, strict=True))
        return self._kind(**{str(n): v for n, v in fields.items()}) if self._kind else fields

    def read(self, batched: object, count: int | None) -> list[Bundle]:
        pairs = zip(self._parts.values(), self._members(batched), strict=True)
        return [bundle for part, member in pairs for bundle in part.read(member, count)]

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        members = [self._members(single) for single in singles]
        parts = enumerate(self._parts.values())
        return [bundle for i, part in parts for bundle in part.gather([m[i] for m in members])]

    def build(self, bundles: Iterator[Bundle]) -> object:
        return self._joined([part.build(bundles) for part in self._parts.values()])

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        members = [part.scatter(bundles) for part in self._parts.values()]
        if len({len(member) for member in members}) > 1:
            raise _uneven(self._key, members)
        return [self._joined(single) for single in zip(*members, strict=True)]


class _Custom(Layout):
    """A custom space. Its values are those of `layout`, but Gymnasium batches them as a tuple."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.leaves = layout, layout.leaves

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        return self._layout.gather(singles)

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        return self._layout.scatter(bundles)


class _OneOf(Layout):
    """A OneOf. It has "index" and the keys "0", "1" and so on, all blank but the chosen one."""

    def __init__(self, space: spaces.Space, key: Key) -> None:
        self._key = key
        self._index = _Array(spaces.Discrete(len(space)), (*key, "index"), (0, len(space) - 1))
        self._parts = [layout_of(part, (*key, str(i))) for i, part in enumerate(space.spaces)]
        self.leaves = [leaf for part in (self._index, *self._parts) for leaf in part.leaves]

    def gather(self, singles: Sequence[Any]) -> list[Bundle]:
        for single in singles:
            if not (isinstance(single, (tuple, list)) and len(single) == 2):
                raise DtypeError(
                    f"{show(self._key)} is {single!r:.80}, but its space is OneOf.\n"
                    "Return a pair: the index of a member, and its value."
                )
        bundles = self._index.gather([single[0] for single in singles])
        index = np.asarray(bundles[0])
        if len(outside := index[(index < 0) | (index >= len(self._parts))]):
            raise RangeError(
                f"{show(self._key)} has the index {outside[0]}, but its space has "
                f"{len(self._parts)} members.\nCorrect the value or the space."
            )
        for i, part in enumerate(self._parts):
            blanks = [leaf.blank(len(singles)) for leaf in part.leaves]
            if len(rows := np.flatnonzero(index == i)):
                patched(blanks, rows, part.gather([singles[row][1] for row in rows.tolist()]))
            bundles += blanks
        return bundles

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        index = np.asarray(next(bundles))
        chosen = []
        for i, part in enumerate(self._parts):
            own = rows_of([next(bundles) for _ in part.leaves], np.flatnonzero(index == i))
            chosen.append(iter(part.scatter(iter(own))))
        return [(i, next(chosen[i])) for i in index]


class _Text(Layout):
    """A space of strings."""

    def __init__(self, key: Key) -> None:
        self.leaves = [SpaceLeaf(Spec.text(key))]

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        for single in singles:
            if not isinstance(single, str):
                key = show(self.leaves[0].key)
                raise DtypeError(
                    f"{key} is a {type(single).__name__}, but its space is Text.\nReturn a string. "
                    "A custom space of numbers needs a shape and a dtype, or a sample()."
                )
        return [list(map(str, singles))]

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        return list(self.gather(list(map(value_of, next(bundles))))[0])


class _Objects(Layout):
    """Lists of strings or of messages, each stored whole. The environment takes them as `kind`."""

    def __init__(self, key: Key, kind: Callable[[list[object]], object]) -> None:
        self.leaves, self._kind = [SpaceLeaf(Spec.text(key))], kind

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        try:
            return [list(map(cell_of, singles))]
        except DtypeError as error:
            raise with_subject(self.leaves[0].key, error) from None

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        values = map(value_of, next(bundles))
        return [self._kind(value) if isinstance(value, list) else value for value in values]


class _Elements:
    """Any number of elements of a dense space: one ragged row for each of its leaves."""

    def __init__(self, space: spaces.Space, key: Key) -> None:
        self._key, self.layout = key, layout_of(space, key)
        if not all(spec.kind == "dense" for spec in self.layout.specs):
            raise UnsupportedError(
                f"{show(key)} has a varying number of elements of the space {space!r}, which vary "
                "in size themselves.\nWrap the environment to join them, and give their lengths."
            )
        self.leaves = []
        for leaf in self.layout.leaves:
            spec = Spec(leaf.key, "ragged", leaf.spec.dtype, (None, *leaf.spec.shape))
            self.leaves.append(SpaceLeaf(spec, leaf.limits))

    def read(self, value: Any, stacked: bool = True) -> Sequence[Bundle]:
        if value is None or not stacked:
            rows = self.layout.gather(() if value is None else tuple(value))
        else:
            rows = [row.copy() for row in self.layout.read(value, None)]
        return self.even(rows)

    def even(self, rows: Sequence[Bundle]) -> Sequence[Bundle]:
        if len(rows) > 1 and len({len(row) for row in rows}) > 1:
            raise _uneven(self._key, rows)
        return rows


def _uneven(key: Key, rows: Sequence[Sized]) -> ShapeError:
    return ShapeError(
        f"The entries of {show(key)} have the lengths {[len(row) for row in rows]}.\n"
        "Give each one value for every element."
    )


class _Sequence(Layout):
    """A Sequence of numeric elements, which become ragged rows."""

    def __init__(self, space: spaces.Space, key: Key) -> None:
        self._elements, self._stacked = _Elements(space.feature_space, key), space.stack
        self.leaves = self._elements.leaves

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        rows = [self._elements.read(single, self._stacked) for single in singles]
        return [list(bundle) for bundle in zip(*rows, strict=True)]

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        layout = self._elements.layout
        singles = map(self._elements.even, zip(*[next(bundles) for _ in self.leaves], strict=True))
        if self._stacked:
            return [layout.build(iter(rows)) for rows in singles]
        return [tuple(layout.scatter(iter(rows))) for rows in singles]


class _Graph(Layout):
    """A Graph. It has "nodes", "edge_index" and, if the space has edge features, "edges"."""

    def __init__(self, space: spaces.Space, key: Key) -> None:
        self._key, self._nodes = key, _Elements(space.node_space, (*key, "nodes"))
        self._links = SpaceLeaf(Spec((*key, "edge_index"), "ragged", torch.int64, (2, None)))
        self._edges = (
            None if space.edge_space is None else _Elements(space.edge_space, (*key, "edges"))
        )
        edges = self._edges.leaves if self._edges else []
        self.leaves = [*self._nodes.leaves, self._links, *edges]

    def gather(self, singles: Sequence[object]) -> list[Bundle]:
        return [list(bundle) for bundle in zip(*map(self._rows_of, singles), strict=True)]

    def _rows_of(self, graph: object) -> list[Bundle]:
        if not isinstance(graph, spaces.GraphInstance):
            raise DtypeError(
                f"{show(self._key)} is a {type(graph).__name__}, but its space is Graph.\n"
                "Return a gymnasium.spaces.GraphInstance."
            )
        links = self._links.array(() if graph.edge_links is None else graph.edge_links, None)
        edges = self._edges.read(graph.edges) if self._edges else []
        if edges and len(edges[0]) != len(links):
            raise ShapeError(
                f"{show(self._key)} has {len(edges[0])} edges, but {len(links)} edge_links.\n"
                "Give each edge its features and its link."
            )
        if not edges and graph.edges is not None and np.size(graph.edges):
            raise ShapeError(
                f"{show(self._key)} has edge features, but its space has none.\n"
                "Give the Graph space an edge_space."
            )
        return [*self._nodes.read(graph.nodes), links.copy(), *edges]

    def scatter(self, bundles: Iterator[Bundle]) -> Sequence[object]:
        graphs = []
        for single in zip(*[next(bundles) for _ in self.leaves], strict=True):
            rows = iter(single)
            nodes, links = self._nodes.layout.build(rows), next(rows).copy()
            edges = self._edges.layout.build(rows) if self._edges else None
            graph = spaces.GraphInstance(nodes, *((edges, links) if len(links) else (None, None)))
            self._rows_of(graph)  # its checks
            graphs.append(graph)
        return graphs

"""Gymnasium's values as columns, one for each leaf of their space, and back.

A value comes *batched*, as a vector environment or a stacked Sequence has it, or as a list of
*singles*. Dense columns may share the environment's memory. Ragged rows never do.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlstore.collect.entries import Column, Entry
from rlstore.errors import DtypeError, EntryError, ShapeError, UnsupportedError
from rlstore.schema.keys import Key, show


class Layout(ABC):
    """The leaves of a space. By default, a batched value is a tuple of singles."""

    entries: list[Entry]

    @abstractmethod
    def gather(self, singles: Sequence[Any]) -> list[Column]:
        """The columns of a list of values."""

    @abstractmethod
    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        """Undo `gather`, in new memory."""

    def read(self, batched: Any, count: int | None) -> list[Column]:
        """The columns of `count` values, or of any number."""
        if len(batched) != count:
            key = show(self.entries[0].key)
            raise ShapeError(f"{key} has {len(batched)} values for {count} environment(s).")
        return self.gather(batched)

    def build(self, columns: Iterator[Column]) -> Any:
        """Undo `read`, in new memory."""
        return tuple(self.scatter(columns))


def layout_of(space: Any, key: Key) -> Layout:
    if isinstance(space, spaces.Discrete):
        low = int(space.start)
        return _Array(Entry(key, (), space.dtype, limits=(low, low + int(space.n) - 1)))
    if isinstance(space, spaces.MultiDiscrete):
        limits = space.start, space.start + (space.nvec - 1)
        return _Array(Entry(key, tuple(space.shape), space.dtype, limits=limits))
    if isinstance(space, spaces.MultiBinary):
        return _Array(Entry(key, tuple(space.shape), space.dtype, limits=(0, 1)))
    if isinstance(space, spaces.Box):
        return _Array(Entry(key, tuple(space.shape), space.dtype))
    if isinstance(space, (spaces.Dict, spaces.Tuple)) and len(space.spaces):
        return _Group(space, key)
    if isinstance(space, spaces.Text):
        return _Text(key)
    if isinstance(space, spaces.Sequence):
        return _Sequence(space, key)
    if isinstance(space, spaces.Graph):
        return _Graph(space, key)
    raise UnsupportedError(
        f"{show(key)} has the space {space!r}, which can't be collected.\nWrap the environment to "
        "give Box, Discrete, MultiDiscrete, MultiBinary, Text, Sequence or Graph spaces, alone or "
        "in a Dict or a Tuple."
    )


class _Array(Layout):
    def __init__(self, entry: Entry) -> None:
        self.entries = [entry]
        self._array = entry.array

    def read(self, batched: Any, count: int | None) -> list[Column]:
        return [self._array(batched, count)]

    def gather(self, singles: Sequence[Any]) -> list[Column]:
        return [self._array(singles, None)]

    def build(self, columns: Iterator[Column]) -> Any:
        return next(columns).copy()

    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        return list(self.build(columns))


class _Group(Layout):
    """A Dict, or a Tuple, whose keys become "0", "1" and so on."""

    def __init__(self, space: Any, key: Key) -> None:
        self._key, self._named = key, isinstance(space, spaces.Dict)
        members = space.spaces.items() if self._named else enumerate(space.spaces)
        self._parts = {name: layout_of(part, (*key, str(name))) for name, part in members}
        self.entries = [entry for part in self._parts.values() for entry in part.entries]

    def _members(self, value: Any) -> list[Any]:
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

    def _joined(self, members: Sequence[Any]) -> Any:
        return dict(zip(self._parts, members, strict=True)) if self._named else tuple(members)

    def read(self, batched: Any, count: int | None) -> list[Column]:
        pairs = zip(self._parts.values(), self._members(batched), strict=True)
        return [column for part, member in pairs for column in part.read(member, count)]

    def gather(self, singles: Sequence[Any]) -> list[Column]:
        members = [self._members(single) for single in singles]
        parts = enumerate(self._parts.values())
        return [column for i, part in parts for column in part.gather([m[i] for m in members])]

    def build(self, columns: Iterator[Column]) -> Any:
        return self._joined([part.build(columns) for part in self._parts.values()])

    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        members = [part.scatter(columns) for part in self._parts.values()]
        if len({len(member) for member in members}) > 1:
            raise _uneven(self._key, members)
        return [self._joined(single) for single in zip(*members, strict=True)]


class _Text(Layout):
    def __init__(self, key: Key) -> None:
        self.entries = [Entry(key, (), None)]

    def gather(self, singles: Sequence[Any]) -> list[Column]:
        for single in singles:
            if not isinstance(single, str):
                key = show(self.entries[0].key)
                raise DtypeError(f"{key} is a {type(single).__name__}, but its space is Text.")
        return [list(map(str, singles))]

    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        return list(next(columns))


class _Rows:
    """Any number of elements of a dense space: one ragged row for each of its leaves."""

    def __init__(self, space: Any, key: Key) -> None:
        self._key, self.layout = key, layout_of(space, key)
        if not all(entry.dense for entry in self.layout.entries):
            raise UnsupportedError(
                f"{show(key)} has a varying number of elements of the space {space!r}, which vary "
                "in size themselves.\nWrap the environment to pad them, or to join them and give "
                "their lengths."
            )
        self.entries = [replace(entry, dim=0) for entry in self.layout.entries]

    def read(self, value: Any, stacked: bool = True) -> list[np.ndarray]:
        if value is None or not stacked:
            rows = self.layout.gather(() if value is None else tuple(value))
        else:
            rows = [row.copy() for row in self.layout.read(value, None)]
        return self.even(rows)

    def even(self, rows: Any) -> Any:
        if len(rows) > 1 and len({len(row) for row in rows}) > 1:
            raise _uneven(self._key, rows)
        return rows


def _uneven(key: Key, rows: Sequence[Any]) -> ShapeError:
    return ShapeError(
        f"The entries of {show(key)} have the lengths {[len(row) for row in rows]}.\n"
        "Give each one value for every element."
    )


class _Sequence(Layout):
    def __init__(self, space: Any, key: Key) -> None:
        self._rows, self._stacked = _Rows(space.feature_space, key), space.stack
        self.entries = self._rows.entries

    def gather(self, singles: Sequence[Any]) -> list[Column]:
        rows = [self._rows.read(single, self._stacked) for single in singles]
        return [list(column) for column in zip(*rows, strict=True)]

    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        layout = self._rows.layout
        singles = map(self._rows.even, zip(*[next(columns) for _ in self.entries], strict=True))
        if self._stacked:
            return [layout.build(iter(rows)) for rows in singles]
        return [tuple(layout.scatter(iter(rows))) for rows in singles]


class _Graph(Layout):
    """`nodes`, `edge_index` and, if the space has edge features, `edges`."""

    def __init__(self, space: Any, key: Key) -> None:
        self._key, self._nodes = key, _Rows(space.node_space, (*key, "nodes"))
        self._links = Entry((*key, "edge_index"), (2,), np.dtype(np.int64), dim=1)
        self._edges = None if space.edge_space is None else _Rows(space.edge_space, (*key, "edges"))
        edges = self._edges.entries if self._edges else []
        self.entries = [*self._nodes.entries, self._links, *edges]

    def gather(self, singles: Sequence[Any]) -> list[Column]:
        return [list(column) for column in zip(*map(self._rows_of, singles), strict=True)]

    def _rows_of(self, graph: Any) -> list[np.ndarray]:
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

    def scatter(self, columns: Iterator[Column]) -> list[Any]:
        graphs = []
        for single in zip(*[next(columns) for _ in self.entries], strict=True):
            rows = iter(single)
            nodes, links = self._nodes.layout.build(rows), next(rows).copy()
            edges = self._edges.layout.build(rows) if self._edges else None
            graph = spaces.GraphInstance(nodes, *((edges, links) if len(links) else (None, None)))
            self._rows_of(graph)  # its checks
            graphs.append(graph)
        return graphs

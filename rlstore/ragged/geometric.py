"""Graphs that are stored by field, as a `Batch` of PyTorch Geometric.

The rules for joining are those of PyG's `Data` and `HeteroData`, applied to all graphs at once.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, EntryError, ShapeError
from rlstore.extras import require
from rlstore.ragged.graphs import joined_edges
from rlstore.ragged.layout import (
    Packed,
    offsets_of,
    owners_of,
    rank_of,
    row_shapes,
    row_text,
    span_of,
    sparse_tensor,
    with_dims,
)
from rlstore.ragged.operations import describe, is_ours
from rlstore.ragged.packed import pack_dense
from rlstore.ragged.segments import Segments
from rlstore.ragged.sparse import pack_sparse

_OF_NODES = ("x", "feat", "pos", "batch", "node_type", "n_id")  # by which PyG counts the nodes
_FROM_GYMNASIUM = {"nodes": "x", "edges": "edge_attr"}

Fields = dict[str, Any]


class _Joined(NamedTuple):
    """An attribute of a Batch, with what PyG needs to take it apart again."""

    value: Any
    bounds: Any
    increments: Any = None


def to_pyg(graphs: Mapping[str, object]) -> Any:
    """The PyTorch Geometric `Batch` of the graphs in a TensorDict or dict, row-major.

    `graphs` is what a buffer or a Workspace returns for a `Data`, a `HeteroData` or a Gymnasium
    `GraphInstance`, whose `nodes` and `edges` become `x` and `edge_attr`.
    """
    pyg = require("torch_geometric.data", "pyg", "to_pyg")
    if not isinstance(graphs, Mapping):
        raise ArgumentError(f"graphs must be a TensorDict or a dict, but is {describe(graphs)}.")
    shape = _batch_shape(graphs)
    if shape is None:
        raise ArgumentError("graphs has no ragged entry. Give a TensorDict, with its batch size.")
    fields, count = _opened(graphs, shape), math.prod(shape)
    typed = {name: each for name, each in fields.items() if type(each) is dict}
    mixed = bool(typed) and "edge_index" not in fields and _node_counts(fields) is None
    batch = pyg.Batch(_base_cls=pyg.HeteroData if mixed else pyg.Data)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = count, {}, {}

    def fill(
        key: str | tuple[str, str, str] | None, own: Fields, sizes: Sequence[Tensor], of_nodes: bool
    ) -> None:
        store = batch.stores[0] if key is None else batch[key]
        joined = _joined_fields(own, count, sizes)
        store.update(joined.value)
        for records, new in (
            (batch._slice_dict, joined.bounds),
            (batch._inc_dict, joined.increments),
        ):
            records.update(new if key is None else {key: new})
        if of_nodes and (nodes := _node_counts(own)) is not None:
            store.ptr = offsets_of(nodes)
            store.batch = owners_of(nodes, int(store.ptr[-1]))
            if "num_nodes" in own:
                store._num_nodes, store.num_nodes = nodes.tolist(), len(store.batch)

    if not mixed:
        fill(None, fields, [_counted(fields, "graphs")], True)
        return batch
    fill(None, {name: each for name, each in fields.items() if name not in typed}, (), False)
    for source, entries in typed.items():
        if "edge_index" in entries:
            raise EntryError(f"The graphs are in {source!r}. Call to_pyg(graphs[{source!r}]).")
        relations = {name: each for name, each in entries.items() if _is_relation(each)}
        if own := {name: each for name, each in entries.items() if name not in relations}:
            fill(source, own, (), True)
        for relation, targets in relations.items():
            for target, own in targets.items():
                ends = (source, target) if any("index" in name for name in own) else ()
                sizes = [_counted(typed.get(end, {}), f"The node type {end!r}") for end in ends]
                fill((source, relation, target), own, sizes, False)
    return batch


def _is_relation(entry: object) -> bool:
    return type(entry) is dict and all(type(each) is dict for each in entry.values())


def _batch_shape(value: object) -> tuple[int, ...] | None:
    """That of a TensorDict, or of the first ragged entry of a dict."""
    if isinstance(value, Tensor):
        return (
            tuple(value.shape) if is_ours(value) else (value.size(0),) if value.is_nested else None
        )
    if hasattr(value, "batch_size"):
        return tuple(value.batch_size)
    shapes = map(_batch_shape, value.values()) if isinstance(value, Mapping) else ()
    return next((shape for shape in shapes if shape is not None), None)


def _opened(graphs: Mapping[str, Any], shape: tuple[int, ...]) -> Fields:
    """Each entry as `Packed` rows, or as a tensor or a list with one element for each graph."""
    fields: Fields = {}
    for key in graphs.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
        value, name = graphs[key], key
        if isinstance(value, Tensor):
            if key in _FROM_GYMNASIUM and "nodes" in graphs and "x" not in graphs:
                name = _FROM_GYMNASIUM[key]
            fields[name] = _opened_tensor(name, value, shape)
        elif isinstance(value, Mapping):
            fields[name] = _opened(value, shape)
        else:
            fields[name] = [value]
            for _ in shape:
                fields[name] = [each for part in fields[name] for each in part]
    return fields


def _opened_tensor(name: str, value: Tensor, shape: tuple[int, ...]) -> Packed | Tensor:
    rows = Segments(value, name, sparse=True) if is_ours(value) or value.is_nested else None
    if (found := tuple(rows.batch if rows else value.shape[: len(shape)])) != shape:
        raise ShapeError(f"{name!r} has batch shape {found}, but the graphs have {shape}.")
    if rows:
        return rows.packed
    if value.is_sparse:
        return pack_sparse(value, len(shape))
    each = value.reshape(math.prod(shape), *value.shape[len(shape) :])
    # Graphs of one size may be stored densely, and so is every entry of a single graph.
    named = name in (*_OF_NODES, "face") or name.startswith(("node_", "edge_"))
    return pack_dense(each, (0,)) if each.dim() > 1 and (named or not shape) else each


def _node_counts(fields: Fields) -> Tensor | None:
    if isinstance(fields.get("num_nodes"), Tensor):
        return fields["num_nodes"].flatten().long()
    rows = {name: each for name, each in fields.items() if isinstance(each, Packed)}
    names = [name for name in rows if name in _OF_NODES] or [n for n in rows if "node" in n]
    return row_shapes(rows[names[0]])[:, 0] if names else None


def _counted(fields: Fields, what: str) -> Tensor:
    counts = _node_counts(fields)
    if counts is None:
        raise EntryError(
            f"{what} has no x, pos or num_nodes, by which to count the nodes. Add one."
        )
    return counts


def _joined_fields(fields: Fields, count: int, sizes: Sequence[Tensor]) -> _Joined:
    """`sizes` are the node counts that the fields' indices refer to: none, one or two tensors."""
    parts = {}
    for name, each in fields.items():
        if type(each) is dict:  # such as the next graph, which has nodes of its own
            own = _node_counts(each)
            parts[name] = _joined_fields(each, count, sizes if own is None else [own])
        elif isinstance(each, Packed):
            parts[name] = _joined(name, each, sizes) if each.dims else _joined_sparse(name, each)
        elif name != "num_nodes":
            parts[name] = _Joined(each, torch.arange(count + 1))
    return _Joined(*({name: part[i] for name, part in parts.items()} for i in range(3)))


def _joined(name: str, rows: Packed, sizes: Sequence[Tensor]) -> _Joined:
    indexes = bool(sizes) and ("index" in name or name == "face")
    dim = rank_of(rows) - 1 if indexes else 0
    starts = [each.cumsum(0) - each for each in sizes] if indexes else []
    increments = torch.stack(starts, 1)[..., None] if len(starts) == 2 else next(iter(starts), None)
    if indexes and name == "edge_index":
        pairs, counts = joined_edges(rows, sizes)
        return _Joined(pairs, offsets_of(counts), increments)
    try:
        rows = with_dims(rows, (dim,))
    except ShapeError as error:
        raise ShapeError(
            f"PyTorch Geometric joins {name!r} along dimension {dim}, but its rows are "
            f"{row_text(rows)}. Leave it out, as in to_pyg(graphs.exclude({name!r}))."
        ) from error
    values, counts = rows.values, rows.extents[:, 0]
    if "batch" in name and values.dim() == 1:  # numbers of groups, which go on from graph to graph
        owners = owners_of(counts, len(values))
        groups = values.new_zeros(len(counts)).scatter_reduce_(0, owners, values + 1, "amax")
        increments = groups.cumsum(0) - groups
    if increments is not None:
        steps = increments.index_select(0, owners_of(counts, len(values)))
        steps = steps.squeeze(-1) if steps.dim() > 1 else steps.view(-1, *[1] * (values.dim() - 1))
        values = values + steps
    return _Joined(values.movedim(0, dim).contiguous(), offsets_of(counts), increments)


def _joined_sparse(name: str, rows: Any) -> _Joined:
    """Adjacency matrices lie along a diagonal, and other sparse rows one below the other."""
    joins = 2 if "adj" in name or "edge_index" in name else 1
    bounds = torch.constant_pad_nd(rows.shapes[:, :joins].cumsum(0), (0, 0, 1, 0))
    indices = rows.indices.clone()
    indices[:, :joins] += bounds.index_select(0, owners_of(rows.extents[:, 0], len(indices)))
    others = [span_of(sizes)[1] for sizes in rows.shapes[:, joins:].unbind(1)]
    shape = (*bounds[-1].tolist(), *others, *rows.values.shape[1:])
    return _Joined(sparse_tensor(indices.t().contiguous(), rows.values, shape), bounds)

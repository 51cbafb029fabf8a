"""A batch of graphs as the one disjoint graph that graph networks take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlstore.errors import DtypeError, RangeError, ShapeError
from rlstore.ragged.layout import Packed, holds_integers, owners_of, rank_of, row_shapes, with_dims
from rlstore.ragged.segments import Segments, check_same_batch
from rlstore.ragged.tracing import fails


def batch_graphs(nodes: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join graphs with rows `nodes` `[n, ...]` and `edge_index` `[2, E]`, row-major.

    Returns `(x, edge_index, batch)` as PyTorch Geometric does: all the nodes, the int64 edges
    renumbered to point into `x`, and the graph of each node. `x` may be a view of `nodes`.
    """
    node_rows, edge_rows = Segments(nodes, "nodes"), Segments(edge_index, "edge_index")
    check_same_batch(node_rows, edge_rows)
    try:
        vertices = with_dims(node_rows.packed, (0,))
    except ShapeError as error:
        raise ShapeError(
            "The rows of nodes must be [n, ...] and differ in n alone, "
            f"but they vary in dimensions {node_rows.packed.dims}."
        ) from error
    x, node_counts = vertices.values, vertices.extents[:, 0]
    pairs, _ = joined_edges(edge_rows.packed, [node_counts])
    return x, pairs, owners_of(node_counts, x.shape[0])


def joined_edges(edges: Packed, node_counts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The edges of all graphs, checked and renumbered as `[2, total]`, and how many each has.

    `node_counts` is one tensor `[graphs]`, or two if sources and targets are different nodes.
    """
    pairs, edge_counts = _edges(edges)
    graphs = owners_of(edge_counts, pairs.shape[1])

    def for_each_edge(per_graph: Sequence[Tensor]) -> Tensor:
        ends = [each.index_select(0, graphs) for each in per_graph]
        return torch.stack(ends) if len(ends) == 2 else ends[0].unsqueeze(0)

    limits = for_each_edge(node_counts)
    # Either term is negative for an edge outside its graph, and then so is their bitwise or.
    slack = pairs | (limits - 1 - pairs)
    if fails((slack >= 0).all(), "edge_index has an edge that points outside its graph."):
        edge = int((slack < 0).any(0).nonzero()[0])
        raise RangeError(
            f"edge_index has the edge {tuple(pairs[:, edge].tolist())} in graph "
            f"{int(graphs[edge])}, which has {' and '.join(map(str, limits[:, edge].tolist()))} "
            "nodes. Number the nodes of each graph from 0."
        )
    return pairs + for_each_edge([each.cumsum(0) - each for each in node_counts]), edge_counts


def _edges(packed: Packed) -> tuple[Tensor, Tensor]:
    """All edges as int64 `[2, total]`, and how many each graph has."""
    values = packed.values
    if not holds_integers(values):
        raise DtypeError(f"edge_index must hold integers, but is {values.dtype}.")
    if packed.dims != (1,) or values.shape[1:] != (2,):
        # Rows that happen to be equally long may have been packed along another dimension.
        shapes = row_shapes(packed)
        wrong = shapes[shapes[:, 0] != 2] if rank_of(packed) == 2 else shapes
        if len(wrong):
            raise ShapeError(
                f"The rows of edge_index must be [2, E], but one is {wrong[0].tolist()}. "
                "If they are [E, 2], transpose them."
            )
        if not len(shapes):
            return shapes.new_empty(2, 0), shapes.new_empty(0)
        packed = with_dims(packed, (1,))
    return packed.values.t().long().contiguous(), packed.extents[:, 0]

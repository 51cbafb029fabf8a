"""A batch of graphs as the one disjoint graph that graph networks take."""

import torch
from torch import Tensor

from rlstore.errors import DtypeError, RangeError, ShapeError
from rlstore.ragged.layout import Packed, owners_of, rank_of, row_shapes, with_dims
from rlstore.ragged.segments import Segments, check_same_batch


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
    pairs, edge_counts = _edges(edge_rows.packed)
    x, node_counts = vertices.values, vertices.extents[:, 0]

    graphs = owners_of(edge_counts, pairs.shape[1])
    limits = node_counts.index_select(0, graphs)
    if pairs.numel() and (int(pairs.min()) < 0 or int((pairs - limits).max()) >= 0):
        edge = int(((pairs < 0) | (pairs >= limits)).any(0).nonzero()[0])
        raise RangeError(
            f"edge_index has the edge {tuple(pairs[:, edge].tolist())} in graph "
            f"{int(graphs[edge])}, which has {int(limits[edge])} nodes. "
            "Number the nodes of each graph from 0."
        )
    firsts = (node_counts.cumsum(0) - node_counts).index_select(0, graphs)
    return x, pairs + firsts, owners_of(node_counts, len(x))


def _edges(packed: Packed) -> tuple[Tensor, Tensor]:
    """All edges as int64 `[2, total]`, and how many each graph has."""
    values = packed.values
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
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

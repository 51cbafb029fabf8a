"""Batches of tensors whose sizes differ, and the operations to learn from them."""

from rlstore.ragged.attention import segment_attention
from rlstore.ragged.categorical import RaggedCategorical
from rlstore.ragged.geometric import to_pyg
from rlstore.ragged.graphs import batch_graphs
from rlstore.ragged.rows import broadcast_rows, cat_rows, lengths, slice_rows
from rlstore.ragged.segments import (
    map_values,
    segment_log_softmax,
    segment_max,
    segment_mean,
    segment_softmax,
    segment_sum,
)
from rlstore.ragged.tensor import Ragged

__all__ = [
    "Ragged",
    "RaggedCategorical",
    "batch_graphs",
    "broadcast_rows",
    "cat_rows",
    "lengths",
    "map_values",
    "segment_attention",
    "segment_log_softmax",
    "segment_max",
    "segment_mean",
    "segment_softmax",
    "segment_sum",
    "slice_rows",
    "to_pyg",
]

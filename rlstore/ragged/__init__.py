"""Batches of tensors whose sizes differ, and the operations to learn from them."""

from rlstore.ragged.categorical import RaggedCategorical
from rlstore.ragged.graphs import batch_graphs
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
    "map_values",
    "segment_log_softmax",
    "segment_max",
    "segment_mean",
    "segment_softmax",
    "segment_sum",
]

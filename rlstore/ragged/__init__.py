"""Batches of tensors whose sizes differ, and the operations to learn from them.

Names resolve on first use, since every buffer imports `ragged.layout` and most need no more.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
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
_MODULES = "tensor", "segments", "rows", "attention", "categorical", "graphs", "geometric"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'rlstore.ragged' has no attribute {name!r}")
    # All at once, so that none is left to be imported while `torch.compile` traces.
    for module in _MODULES:
        found = vars(import_module(f"{__name__}.{module}"))
        globals().update({each: found[each] for each in __all__ if each in found})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


def _rebuild(*parts: object) -> object:
    """Lets `torch.load` open a saved `Ragged` before the class has been imported."""
    return import_module(f"{__name__}.tensor")._rebuild(*parts)


torch.serialization.add_safe_globals([(_rebuild, f"{__name__}.tensor._rebuild")])

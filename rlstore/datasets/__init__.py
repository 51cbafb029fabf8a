"""Offline data: Minari's datasets into buffers, and back. Minari is imported at the first call."""

from rlstore.datasets.reading import from_minari
from rlstore.datasets.writing import to_minari

__all__ = ["from_minari", "to_minari"]

"""Batches of tensors whose sizes differ, and the operations to learn from them."""

from rlstore.ragged.tensor import Ragged

__all__ = ["Ragged"]

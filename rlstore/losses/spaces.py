"""Reading `action_space=`. Spaces are known by their attributes, so Gymnasium isn't imported."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import ArgumentError, ShapeError
from rlstore.kernels.scan_launch import is_watched
from rlstore.ragged.operations import is_dense


def box_of(space: object) -> tuple[np.ndarray, np.ndarray]:
    """`(low, high)` of a Box."""
    if not (hasattr(space, "low") and hasattr(space, "high")):
        raise ArgumentError(f"action_space must be a Gymnasium Box, but is {space!r:.80}.")
    return space.low, space.high


def size_of(space: object) -> int:
    """How many numbers an action has, in a Box or in a Dict or Tuple of them."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return math.prod(box_of(space)[0].shape)
    return sum(map(size_of, parts.values() if isinstance(parts, Mapping) else parts))


def as_bounds(bounds: Iterable[object], name: str) -> tuple[Tensor, Tensor]:
    """`(low, high)` as float64 tensors of one shape, on the CPU."""
    try:
        low, high = torch.broadcast_tensors(
            *(
                torch.as_tensor(np.array(x) if isinstance(x, np.ndarray) else x, device="cpu")
                for x in bounds
            )
        )
        if bool((low < high).all()):
            return low.double().clone(), high.double().clone()
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ArgumentError(f"{name} must give a low that is below a high, but is {bounds!r:.200}.")


def is_seen_within(values: Tensor, low: float, high: float) -> bool:
    """A short cut past a check: True if `values` can be read at once, and lie in [low, high]."""
    if not values.is_cpu or is_watched() or not values.numel():
        return False
    lowest, highest = values.aminmax()
    return low <= lowest.item() and highest.item() <= high


def check_fits(bound: Tensor, action: object) -> None:
    """Refuse actions whose last dimensions aren't those of their bounds."""
    if is_dense(action) and bound.ndim and action.shape[-bound.ndim :] != bound.shape:
        raise ShapeError(
            f'"action" has shape {tuple(action.shape)}, but must end in the action space\'s '
            f"{tuple(bound.shape)}."
        )

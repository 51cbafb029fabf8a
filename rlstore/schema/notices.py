"""Warnings about writes that are stored, but perhaps not as their writer meant."""

import os
import sys
import warnings
from types import FrameType

import torch
from torch import Tensor

EXACT = 2.0**24  # float32 holds every whole number up to this
_LARGEST_COUNT = 2.0**63  # a larger number is a bound, such as 1e30, and not a time or an id
_FEW = 100  # numbers that Python compares sooner than NumPy's calls return
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Warn at the user's line, however deep within the package this is called."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def spoilt_by_float32(values: Tensor) -> float | None:
    """The first of these float64 values whose whole part float32 changes, if there is one."""
    if values.dtype is not torch.float64:
        return None
    numbers = values.numpy().ravel()
    if numbers.size < _FEW and all(-EXACT <= number <= EXACT for number in numbers.tolist()):
        return None
    large = numbers[(abs(numbers) > EXACT) & (abs(numbers) < _LARGEST_COUNT)]
    spoilt = large[large.astype("f4") != large.round()]
    return float(spoilt[0]) if len(spoilt) else None

"""Triton kernels, each of which does in one launch what would take many torch operations.

This module decides whether they run, and doesn't import Triton. The others do, so import one only
after `usable` has said yes, and from inside the check that `usable` is given.
"""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch

from rlstore.errors import ArgumentError, ExtraError

Check = Callable[[torch.device], bool]
"""Runs some kernels and their twin on a device, and says whether their results agree."""

_MODES = ("auto", "torch", "interpret")
_verdicts: dict[tuple[Check, torch.device], bool] = {}
_checking = threading.RLock()
_on_trial: set[tuple[Check, torch.device]] = set()  # by the thread that has that lock


@cache
def mode() -> str:
    """The setting `RLSTORE_KERNELS`, which is read once."""
    value = os.environ.get("RLSTORE_KERNELS") or "auto"
    if value not in _MODES:
        raise ArgumentError(f"RLSTORE_KERNELS is {value!r}. Set it to auto, torch or interpret.")
    if value == "interpret" and find_spec("triton") is None:
        raise ExtraError("RLSTORE_KERNELS=interpret needs Triton. Install it, or unset that.")
    return value


def interpreted() -> bool:
    """Whether the CPU stands in for a card, with the kernels in Triton's interpreter."""
    return mode() == "interpret"


def usable(check: Check, device: torch.device) -> bool:
    """Whether to run the kernels that `check` covers on `device`, rather than their twin.

    On a card, `check` runs once. If it raises or finds a difference, there is one warning.
    """
    if mode() != "auto":
        return interpreted() and device.type == "cpu"
    if device.type != "cuda":
        return False
    if (check, device) not in _verdicts:
        if capturing():  # the check would be recorded, and its results couldn't be read
            return False
        with _checking:
            if (check, device) in _on_trial:  # a check runs the very code that asks
                return True
            if (check, device) not in _verdicts:
                _judge(check, device)
    return _verdicts[check, device]


def _judge(check: Check, device: torch.device) -> None:
    fault = None
    if installed := _has_triton():
        try:
            _on_trial.add((check, device))
            with torch.inference_mode(False), torch.no_grad():
                fault = None if check(device) else "their results differ from their twin's"
        except Exception as error:
            fault = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        finally:
            _on_trial.discard((check, device))
    _verdicts[check, device] = installed and not fault
    if fault:
        _warn(f"The Triton kernels of {check.__module__} fail on {device} ({fault})")


@cache
def _has_triton() -> bool:
    if not (found := find_spec("triton") is not None):
        _warn("Triton isn't installed")
    return found


def _warn(reason: str) -> None:
    warnings.warn(
        f"{reason}, so rlstore uses torch operations, which are slower. "
        "RLSTORE_KERNELS=torch chooses them without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def capturing() -> bool:
    """Whether this thread's CUDA work is being recorded into a graph, rather than run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

"""The check of a `device=` argument."""

import torch

from rlstore.errors import ArgumentError

CPU = torch.device("cpu")


def as_device(value: object) -> torch.device:
    """The device that `value` names, with its index, if this machine has it."""
    if value == "cpu" or value == CPU:
        return CPU
    try:
        device = torch.empty(0, device=torch.device(value)).device  # type: ignore[call-overload]
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"device={value!r} can't be used here: {reason}") from error
    if device.type == "meta":
        raise ArgumentError("device='meta' holds no values. Name a real device.")
    return device


def saved_device(name: object) -> torch.device:
    """`as_device` for the device that a checkpoint names."""
    try:
        return as_device(name)
    except ArgumentError:
        raise ArgumentError(
            f'This was saved for the device {name!r}, which isn\'t here. Pass load(device="cpu").'
        ) from None

"""Runs the inverse of TorchRL's transforms, which is what they do to a write."""

from typing import Any

from tensordict import is_tensor_collection
from torch import nn

from rlstore.arguments import a_callable
from rlstore.buffer.options import Transform
from rlstore.buffer.transforms import acts_on_writes, parts_of


def for_buffer(transform: Transform) -> Transform:
    """`transform`, checked. A module is put in evaluation mode, as TorchRL's buffers do."""
    return (
        transform.eval() if isinstance(transform, nn.Module) else a_callable("transform", transform)
    )


def undone(transform: Transform, data: object) -> object:
    """`data` after the inverses, last first. It is None if one of them holds it back."""
    for part in reversed(list(parts_of(transform))):
        # TorchRL's base class would take anything but a TensorDict for the value of one key.
        if hasattr(part, "inv") and (is_tensor_collection(data) or acts_on_writes(part)):
            data = part.inv(data)
        if data is None:
            break
    return data


class Inverted:
    """A transform that acts on writes as `transform` would on samples, and the other way round."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __call__(self, batch: object) -> object:
        return undone(self.transform, batch)

    def inv(self, data: Any) -> object:
        # Transforms set entries of what they are given, which here is the caller's.
        return self.transform(data.copy() if is_tensor_collection(data) else data)

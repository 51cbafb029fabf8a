"""Reads the arguments that hold several whole variables: TensorDicts and dicts."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase, is_tensorclass

from rlstore.errors import ArgumentError, ShapeError
from rlstore.schema.keys import Key, as_key
from rlstore.schema.tensordicts import time_dim_of
from rlstore.workspace.variables import Variables


def time_first(data: Any) -> TensorDictBase:
    """A TensorDict with batch size `[T, B]`. Time is the dimension so named, else the first."""
    if is_tensorclass(data) and not isinstance(data, type):
        data = data.to_tensordict(retain_none=False)
    if not isinstance(data, TensorDictBase):
        raise ArgumentError(f"Expected a TensorDict, but got a {type(data).__name__}.")
    if data.batch_dims < 2:
        raise ShapeError(
            f"A workspace has batch size [T, B], but this TensorDict has {[*data.batch_size]}."
            "\nSet its batch_size, or call .unsqueeze(1) for a batch of one."
        )
    if time := time_dim_of(data):
        data = data.permute(time, *(dim for dim in range(data.batch_dims) if dim != time))
    return data


def whole_leaves(data: object, held: Variables) -> dict[Key, object]:
    """The raw `[T, B]` leaves of a TensorDict, or of a dict whose keys may be tuples."""
    if isinstance(data, TensorDictBase) or not isinstance(data, Mapping):
        return held.flatten(time_first(data), 2, ())
    leaves: dict[Key, object] = {}
    for key, value in data.items():
        leaves |= held.flatten(value, 2, as_key(key))
    return leaves

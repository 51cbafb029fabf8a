"""Reads the types of other libraries, without importing them, as dicts, lists and arrays."""

import dataclasses
from array import array
from collections import UserString, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstore.errors import DtypeError


class Stacked(list[object]):
    """The values that several items have for one key: dense, unless their sizes differ."""


def record_of(value: Any, ndim: int) -> Mapping[str, object] | None:
    """The fields of a record: a dataclass, an attrs or pydantic object, a pandas frame or row."""
    kind = type(value)
    if kind.__module__.partition(".")[0] == "pandas" and hasattr(value, "axes"):
        labels = value.axes[-1]
        named = value.ndim > ndim and len(labels) and all(isinstance(n, str) for n in labels)
        return dict(value.items()) if named and labels.is_unique else None
    if _is_array(value) or isinstance(value, (type, Enum)):
        return None
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif hasattr(kind, "__pydantic_fields__"):
        return dict(value)
    else:
        return None
    return {name: getattr(value, name) for name in names}


def plain(value: object) -> object:
    """The array, list, bytes or constant that `value` stands for, or else `value` itself."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, UserString):
        return value.data
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, deque) and len(value) == value.maxlen:  # a stack of frames
        return Stacked(value)
    if _is_array(value):
        try:
            return np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DtypeError(
                f"is a {type(value).__name__} that NumPy can't read: {error!s:.200}\n"
                "Convert it to a tensor or a NumPy array."
            ) from None
    is_list = isinstance(value, Sequence) and not isinstance(value, (str, bytes, list, tuple))
    return list(value) if is_list else value  # type: ignore[call-overload]


def _is_array(value: object) -> bool:
    kind = type(value)
    return kind in (array, memoryview) or any(
        hasattr(kind, name) for name in ("__array__", "__array_interface__")
    )

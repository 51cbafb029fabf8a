"""Finds the late keys that a user's items bring, before those items are taken apart."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from tensordict import TensorDict

from rlstore.schema.keys import Key
from rlstore.schema.late import Late
from rlstore.schema.tensordicts import entries_of


def evened(late: Late, items: list[object]) -> tuple[list[object], np.ndarray | None]:
    """Items that all have the same late keys, and the bits of those that each came with.

    An item borrows what it lacks from another, so that the list can be read as one batch. The
    bits are None if no item had to.
    """
    values = [[value_at(item, key) for key in late.keys] for item in items]
    bits = [sum(1 << i for i, each in enumerate(own) if each is not None) for own in values]
    if len(set(bits)) < 2 or any(_entries(item) is None for item in items):
        return items, None
    for key, column in zip(late.keys, zip(*values, strict=True), strict=True):
        if (lent := next((each for each in column if each is not None), None)) is not None:
            pairs = zip(items, column, strict=True)
            items = [_with(item, key, lent) if own is None else item for item, own in pairs]
    return items, np.array(bits, np.int64)


def value_at(data: object, key: Key) -> object:
    """What nested dicts or TensorDicts have at `key`. It is None for any other form."""
    for name in key:
        entries = entries_of(data) if type(data) is TensorDict else data
        data = entries.get(name) if type(entries) is dict else None
    return data


def _with(data: object, key: Key, value: object) -> object:
    """The entries of `data`, as nested dicts that also have `value` at `key`."""
    if not key:
        return value
    if (entries := {} if data is None else _entries(data)) is None:
        return data
    return {**entries, key[0]: _with(entries.get(key[0]), key[1:], value)}


def _entries(data: object) -> Mapping[str, object] | None:
    """The top level of a dict, or of a TensorDict that has no batch size for a dict to lose."""
    if type(data) is TensorDict:
        return None if cast(TensorDict, data).batch_size else entries_of(data)
    return data if type(data) is dict else None

"""The dtype in which each entry comes out."""

from collections.abc import Mapping

import torch

from rlstore.collect.entries import Entry
from rlstore.errors import ArgumentError
from rlstore.schema.arrays import torch_dtype
from rlstore.schema.keys import Declared, Key

Dtypes = Declared[torch.dtype]


def declare_dtypes(dtypes: object) -> Dtypes:
    if dtypes is not None and not isinstance(dtypes, Mapping):
        raise ArgumentError(f"dtypes must be a dict from keys to dtypes, but is {dtypes!r}.")
    return Declared("dtypes", {key: torch_dtype(kind) for key, kind in (dtypes or {}).items()})


def dtype_of(key: Key, entry: Entry, dtypes: Dtypes) -> torch.dtype:
    """The one declared for `key`, else float32 for any float, else that of the space."""
    declared = dtypes.get(key)
    if declared is None and key[:2] == ("next", "agents"):
        declared = dtypes.get(("next", *key[2:]))
    return declared or (torch.float32 if entry.dtype.kind == "f" else torch_dtype(entry.dtype))

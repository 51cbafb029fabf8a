"""The dtype in which each entry comes out."""

import torch

from rlstore.schema.field import Spec
from rlstore.schema.keys import Declared

Dtypes = Declared[torch.dtype]


def dtype_of(spec: Spec, dtypes: Dtypes) -> torch.dtype:
    """The one declared for the entry, else float32 for any float, else that of its spec."""
    key = spec.key
    declared = dtypes.get(key)
    if declared is None and key[:2] == ("next", "agents"):
        declared = dtypes.get(("next", *key[2:]))
    return declared or (torch.float32 if spec.dtype.is_floating_point else spec.dtype)

"""The dtype in which each entry comes out."""

import torch

from rlstore.arguments import warn
from rlstore.schema.cast import spoilt_by_float32
from rlstore.schema.field import Spec
from rlstore.schema.keys import Declared, Key, show

Dtypes = Declared[torch.dtype]


def dtype_of(spec: Spec, dtypes: Dtypes) -> torch.dtype:
    """The one declared for the entry, else float32 for any float, else that of its spec."""
    declared = _declared(spec.key, dtypes)
    return declared or (torch.float32 if spec.dtype.is_floating_point else spec.dtype)


def _declared(key: Key, dtypes: Dtypes) -> torch.dtype | None:
    declared = dtypes.get(key)
    if declared is None and key[:2] == ("next", "agents"):
        declared = dtypes.get(("next", *key[2:]))
    return declared


def check_rounding(key: Key, values: torch.Tensor, dtypes: Dtypes) -> None:
    """Warn if float32 spoils values from an info, such as timestamps, unless it is declared.

    The text is the same each time, so Python shows it once for each line that collects.
    """
    if "info" not in key or not values.is_cpu or _declared(key, dtypes):
        return
    if spoilt_by_float32(values) is not None:
        warn(
            f"{show(key)} is stored as float32, which changes whole numbers above 16,777,216, such "
            "as some of its values.\nTo keep them, use a Collector with "
            f"dtypes={{{show(key)}: torch.float64}}."
        )

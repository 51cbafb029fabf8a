"""What a Ragged needs in order to be handled rightly by a TensorDict, which this never imports.

A TensorDict takes a Ragged for a tensor with one number for each element of the batch, and has no
hook through which to tell it otherwise. So a few of its functions are wrapped. Their results for
every other entry stay the same.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlstore.ragged.operations import is_dense, is_ours, refuse
from rlstore.ragged.tracing import constant

if TYPE_CHECKING:
    from tensordict import TensorDictBase


@constant
def adapt() -> bool:
    """Wrap tensordict's functions if it is in use, and say whether it is."""
    in_use = "tensordict" in sys.modules
    if in_use:
        _wrap_functions()
    return in_use


@cache
def _wrap_functions() -> None:
    tensordict = sys.modules["tensordict"]
    _wrap_broadcasting(tensordict.utils)
    _wrap_printing(tensordict.utils)
    _wrap_methods(tensordict.TensorDictBase)


def _wrap_broadcasting(utils: ModuleType) -> None:
    """Have `td * weights` and `td.where(mask, other)` give each row its own value.

    A TensorDict lines such an operand up with each entry by `expand_as_right`. Left dense, it
    couldn't be told from a vector of features, if the two sizes happened to be equal.
    """
    from rlstore.ragged.rows import broadcast_rows

    def by_rows(expand: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def expand_for_entry(*arguments: Tensor) -> Tensor:
            expanded, entry = expand(*arguments), arguments[-1]
            if is_ours(entry) and is_dense(expanded) and entry._pool.indices is None:
                return broadcast_rows(expanded, entry)
            return expanded

        return expand_for_entry

    # The second is the first with a cache, which tensordict has from 0.16 on.
    names = [
        name for name in ("expand_as_right", "_expand_as_right_by_shape") if name in vars(utils)
    ]
    wrapped = {name: by_rows(vars(utils)[name]) for name in names}
    exporters = (utils.__name__, "tensordict.tensordict")  # from which other programs take it
    for path, module in list(sys.modules.items()):
        if path.startswith("tensordict.") and path not in exporters:
            used = [name for name in names if vars(module).get(name) is vars(utils)[name]]
            vars(module).update({name: wrapped[name] for name in used})


def _wrap_printing(utils: ModuleType) -> None:
    printed_shape: Any = getattr(utils, "_compact_shape", None)

    def compact_shape(td: "TensorDictBase", entry: Tensor) -> tuple[object, ...]:
        shape = printed_shape(td, entry)
        return (*shape, f"Ragged{entry._spans()}") if is_ours(entry) else shape

    vars(utils)["_compact_shape"] = compact_shape


def _wrap_methods(base: type["TensorDictBase"]) -> None:
    pad, allocate = base.to_padded_tensor, base.memmap_like

    @wraps(pad)
    def to_padded_tensor(
        self: "TensorDictBase", padding: float = 0.0, *args: object, **kwargs: object
    ) -> "TensorDictBase":
        def padded(entry: Tensor) -> Tensor:
            return entry.padded(padding)[0] if is_ours(entry) else entry

        if _holds_ragged(self):
            self = self.apply(padded, filter_empty=False)
        return pad(self, padding, *args, **kwargs)

    @wraps(allocate)
    def memmap_like(self: "TensorDictBase", *args: object, **kwargs: object) -> "TensorDictBase":
        if _holds_ragged(self):
            refuse("memmap_like")
        return allocate(self, *args, **kwargs)

    base.to_padded_tensor, base.memmap_like = to_padded_tensor, memmap_like


def _holds_ragged(td: "TensorDictBase") -> bool:
    found: list[bool] = []
    # Unlike `values`, `apply` doesn't join the members of a lazy stack, whose sizes may differ.
    td.apply(lambda entry: found.append(is_ours(entry)), filter_empty=True)
    return any(found)

"""What a Ragged needs in order to be handled rightly by a TensorDict, which this never imports.

A TensorDict takes a Ragged for a tensor with one number for each element of the batch, and has no
hook through which to tell it otherwise.
"""

import sys
from collections.abc import Iterator
from functools import cache, wraps
from os.path import dirname, join
from typing import Any

from torch import Tensor
from torch._guards import TracingContext

from rlstore.ragged.operations import is_ours
from rlstore.ragged.tracing import constant

_HERE = join(dirname(__file__), "")


def adapt() -> None:
    """If tensordict is in use, have it print a Ragged's rows, and pad them in `to_padded_tensor`.

    Its results for every other entry stay the same.
    """
    if "tensordict" in sys.modules:
        _wrap_functions()


@cache
def _wrap_functions() -> None:
    tensordict = sys.modules["tensordict"]
    pad = tensordict.TensorDictBase.to_padded_tensor
    printed_shape: Any = getattr(tensordict.utils, "_compact_shape", None)

    @wraps(pad)
    def to_padded_tensor(self: Any, padding: float = 0.0, *args: Any, **kwargs: Any) -> Any:
        def padded(entry: Tensor) -> Tensor:
            return entry.padded(padding)[0] if is_ours(entry) else entry

        if any(is_ours(entry) for entry in self.values(True, True)):
            self = self.apply(padded, filter_empty=False)
        return pad(self, padding, *args, **kwargs)

    def compact_shape(td: Any, entry: Tensor) -> tuple[object, ...]:
        shape = printed_shape(td, entry)
        return (*shape, f"Ragged{entry._spans()}") if is_ours(entry) else shape

    tensordict.TensorDictBase.to_padded_tensor = to_padded_tensor
    tensordict.utils._compact_shape = compact_shape


@constant
def called_by_tensordict() -> bool:
    """Whether the operation now running on a Ragged was called by a method of a TensorDict.

    `td * weights` and `td.where(mask, other)` hand each entry a tensor of the batch's shape. It
    can't be told from a vector of features by its shape, if the two sizes happen to be equal.
    """
    tensordict = sys.modules.get("tensordict")
    if tensordict is None:
        return False
    caller = next((file for file in _calling_files() if not file.startswith(_HERE)), "")
    package = tensordict.__path__[0]
    return caller.startswith(join(package, "")) and not caller.startswith(join(package, "nn"))


def _calling_files() -> Iterator[str]:
    """The file of each call in progress, innermost first: in a trace, of each traced call."""
    if TracingContext.try_get() is not None:
        yield from (frame.filename for frame in reversed(TracingContext.extract_stack()))
        return
    frame: Any = sys._getframe()
    while frame is not None:
        yield frame.f_code.co_filename
        frame = frame.f_back

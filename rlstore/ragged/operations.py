"""Which torch operations a `Ragged` takes, by name, and how it refuses the others."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from rlstore.errors import UnsupportedError


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move elements without looking at them, so they can be applied to row numbers.
REARRANGEMENTS = _names("""
    T mT t broadcast_to chunk expand flatten flip gather index_select masked_select moveaxis
    movedim narrow permute ravel repeat repeat_interleave reshape roll select split
    split_with_sizes squeeze swapaxes swapdims take take_along_dim tensor_split tile transpose
    unbind unflatten unfold unsqueeze view __reversed__
""")
LIKE_ANOTHER = _names("expand_as reshape_as view_as")
JOINS = _names("cat concat concatenate stack")
CONVERSIONS = _names("""
    to type type_as cpu cuda xpu bfloat16 bool byte cdouble cfloat char double float half int long
    short
""")
# Questions that the batch shape answers, and those that the values answer.
OF_BATCH = _names("""
    dim ndimension nelement numel size __len__ __dir__ is_contiguous is_nested is_sparse
    is_sparse_csr is_mkldnn is_quantized layout names has_names grad
""")
OF_VALUES = _names("""
    requires_grad grad_fn is_leaf get_device is_complex is_cpu is_cuda is_floating_point
    is_inference is_meta is_mps is_pinned is_shared is_signed is_xpu
""")

# Torch turns a TypeError in an operator into NotImplemented, and `==` would then be False.
_COMPARISONS = _names("eq ne lt le gt ge contains neg pos abs invert bool setitem")
_ARITHMETIC = _names("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")


def name_of(func: Any) -> str:
    """The name of a torch function, method or property."""
    name = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        owner = func.__self__
        attribute = getattr(owner, "fget", owner).__name__
        return attribute if name == "__get__" else f"{attribute} = ..."
    return name


def is_dense(value: object) -> bool:
    """Whether `value` is an ordinary strided tensor."""
    if not isinstance(value, Tensor) or hasattr(value, "_packed"):
        return False
    return not value.is_nested and value.layout == torch.strided


def describe(value: object) -> str:
    """What kind of thing `value` is, for a message."""
    if type(value) is Tensor:
        kind = "nested" if value.is_nested else "dense" if is_dense(value) else "sparse"
        return f"a {kind} tensor"
    return f"a {type(value).__name__}"


def refuse(name: str) -> NoReturn:
    """Raise the error for an operation that a Ragged doesn't have."""
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or "=" in name or name == "__setitem__":
        raise UnsupportedError(
            f"A Ragged is read-only, so it doesn't support `{name}`. Build a new one with "
            "rlstore.ragged.map_values, torch.cat or Ragged.from_list."
        )
    raise UnsupportedError(
        f"A Ragged doesn't support `{name}`: its elements are tensors of different sizes. Convert "
        "it with .rows(), .nested() or .padded(), or compute with map_values and the segment "
        "operations in rlstore.ragged."
    )


def refuse_operators(cls: type) -> None:
    """Make every Python operator on `cls` raise, except indexing."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        return lambda *args: refuse(name)

    arithmetic = {side + name for name in _ARITHMETIC for side in ("", "r", "i")}
    for name in _COMPARISONS | arithmetic:
        setattr(cls, f"__{name}__", refusal(f"__{name}__"))

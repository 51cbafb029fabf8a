"""Which torch operations a `Ragged` takes, by name, and what it advises for the others."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeGuard

import torch
from torch import Tensor

from rlstore.errors import UnsupportedError
from rlstore.ragged.tracing import constant

if TYPE_CHECKING:
    from rlstore.ragged.tensor import Ragged


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move elements without looking at them, so they can be applied to row numbers.
REARRANGEMENTS = _names("""
    T mT t broadcast_to chunk expand flatten flip gather index_select masked_select moveaxis
    movedim narrow permute ravel repeat repeat_interleave reshape roll select split
    split_with_sizes squeeze swapaxes swapdims take take_along_dim tensor_split tile transpose
    unbind unflatten unfold unsqueeze view __reversed__ __getitem__
""")
LIKE_ANOTHER = _names("expand_as reshape_as view_as")
JOINS = _names("cat concat concatenate stack")
CONVERSIONS = _names("""
    to type type_as cpu cuda xpu bfloat16 bool byte cdouble cfloat char double float half int long
    short
""")
# Questions that the batch shape answers, and those that the values answer.
OF_BATCH = _names("""
    dim size nelement __dir__ is_contiguous is_sparse is_sparse_csr is_mkldnn is_quantized layout
    names has_names grad
""")
OF_VALUES = _names("""
    requires_grad grad_fn is_leaf get_device is_complex is_cpu is_cuda is_floating_point
    is_inference is_meta is_mps is_pinned is_shared is_signed is_xpu element_size
""")

ARITHMETIC = _names("add sub mul truediv floordiv mod pow and or xor lshift rshift")
# Each element of the result depends on the operands' elements at the same place alone.
ELEMENTWISE = (
    _names("""
        abs absolute acos acosh add addcdiv addcmul angle arccos arcsin arctan arctan2 asin asinh
        atan atan2 atanh bernoulli bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh
        deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 float_power floor floor_divide
        fmax fmin fmod frac ge greater greater_equal gt heaviside hypot isclose isfinite isinf isnan
        isneginf isposinf le lerp less less_equal lgamma log log10 log1p log2 logaddexp logical_and
        logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply
        nan_to_num ne neg negative not_equal positive pow rad2deg reciprocal remainder round rsqrt
        rsub sgn sign signbit sin sinc sinh sqrt square sub subtract tan true_divide trunc where
        xlogy special_entr special_expit special_logit special_xlogy
        full_like ones_like rand_like randn_like zeros_like empty_like
        alpha_dropout celu dropout elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
        log_sigmoid mish relu relu6 rrelu selu sigmoid silu softplus softshrink softsign tanh
        tanhshrink threshold _threshold
        __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __neg__ __pos__ __abs__ __invert__ __rdiv__
    """)
    | {f"__{name}__" for name in ARITHMETIC}
    | {f"__r{name}__" for name in ARITHMETIC}
)
# Where these take their `inplace` argument.
INPLACE_AT = {
    **dict.fromkeys(_names("hardsigmoid hardswish mish relu relu6 selu silu"), 1),
    **dict.fromkeys(_names("celu elu leaky_relu"), 2),
    **dict.fromkeys(_names("alpha_dropout dropout hardtanh threshold _threshold"), 3),
    "rrelu": 4,
}
# These act on the last dimensions of a row, or add one after them.
LAYERS = _names("""
    linear matmul __matmul__ layer_norm rms_norm embedding one_hot prelu softmax softmin log_softmax
    glu normalize
""")

_FOR_ROWS = (
    "Use rlstore.ragged.{0}(x) within each row, map_values(lambda v: v.{1}(-1), x) over the "
    "features, or x.values().{1}() on all the values."
)
_ADVICE = {
    **{name: _FOR_ROWS.format(f"segment_{name}", name) for name in ("sum", "mean")},
    **dict.fromkeys(_names("nansum count_nonzero"), _FOR_ROWS.format("segment_sum", "sum")),
    **dict.fromkeys(_names("max amax"), _FOR_ROWS.format("segment_max", "amax")),
    **dict.fromkeys(
        _names("min amin"), _FOR_ROWS.format("segment_max", "amin") + " Negate x for segment_max."
    ),
    **dict.fromkeys(_names("all any"), "Leave out dim, or count with rlstore.ragged.segment_sum."),
    **dict.fromkeys(
        _names("argmax multinomial"),
        "Use the mode or a sample of rlstore.ragged.RaggedCategorical, or map_values for features.",
    ),
    "logsumexp": "Use rlstore.ragged.RaggedCategorical or segment_log_softmax.",
    **dict.fromkeys(
        _names("__getitem__ masked_select"),
        "It can't be an index or a mask. Look rows up with torch.nn.functional.embedding(x, "
        "table), or filter them with Ragged.from_padded(x.padded()[0], mask=keep.padded()[0]).",
    ),
    # Such an operation is refused only if a jagged operand took the call first.
    **dict.fromkeys(ELEMENTWISE, "Convert the jagged operands with Ragged.from_nested."),
    **dict.fromkeys(
        _names("scaled_dot_product_attention multi_head_attention_forward"),
        "Use rlstore.ragged.segment_attention.",
    ),
    **dict.fromkeys(_names("equal allclose"), "Use (x == y).all() or torch.isclose(x, y).all()."),
    **dict.fromkeys(_names("hstack vstack"), "Use torch.cat, or rlstore.ragged.cat_rows."),
    **dict.fromkeys(
        _names("pad pad_sequence"),
        "Use x.padded() or td.to_padded_tensor(); to add rows, torch.cat.",
    ),
    "scale_grad_by_freq": "Turn it off, or use rlstore.ragged.map_values(embedding, x).",
    "one_hot": "Give num_classes.",
    "where(condition)": "Give it both of the values to choose from.",
    "requires_grad_": "Use rlstore.ragged.map_values(lambda v: v.detach().requires_grad_(), x).",
    "backward": "Reduce it to a number first, as in x.values().sum().backward().",
}
_NEED_ONE_BLOCK = _names(
    "copy_ bytes untyped_storage data_ptr is_neg is_conj stride storage_offset memmap_like"
)
_NOT_ONE_BLOCK = (
    "A Ragged isn't one block of memory, so it can't be copied in place, measured in bytes, or go "
    "through TensorDict's save, memmap and consolidate. Save with torch.save(td, path) or "
    "Workspace.from_tensordict(td).save(path), or make it dense with td.to_padded_tensor() or "
    "x.padded(). To replace entries, use td.set(key, x) or td.update(other)."
)
_READ_ONLY = (
    "It is read-only. Compute a new one, as in x = x + 1, torch.where, torch.cat or "
    "Ragged.from_list, and put it in a TensorDict with td.set(key, x)."
)
_OTHERWISE = (
    "Its elements are tensors of different sizes. Call it on each row's fixed dimensions through "
    "rlstore.ragged.map_values, or convert with .values(), .rows(), .nested() or .padded()."
)


@constant
def name_of(func: Callable[..., object]) -> str:
    """The name of a torch function, method or property."""
    name = getattr(func, "__name__", "this function")
    if name in ("__get__", "__set__"):
        owner = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(owner, "fget", owner).__name__
        return attribute if name == "__get__" else f"{attribute} = ..."
    return name


class Ours:
    """A base of `Ragged` alone. torch 2.11 can trace `isinstance` of it, but not `hasattr`."""


def is_ours(value: object) -> TypeGuard["Ragged"]:
    """Whether `value` is a `Ragged`, for the modules that its own module imports."""
    return isinstance(value, Ours)


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is an ordinary strided tensor."""
    if not isinstance(value, Tensor) or is_ours(value):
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
    writes = (name.endswith("_") and not name.endswith("__")) or "=" in name
    if name in _NEED_ONE_BLOCK:  # calls that a TensorDict makes, whose names the user never wrote
        raise UnsupportedError(_NOT_ONE_BLOCK)
    advice = _ADVICE.get(name, _READ_ONLY if writes else _OTHERWISE)
    raise UnsupportedError(f"A Ragged doesn't support `{name}`. {advice}")

"""The two physical forms that every kind of entry is stored in, and operations on them.

A fixed part is an array `[n, *shape]`. A pooled part is `Rows`. The parts of all the entries of
n items, in order, are a payload. Everything here works on NumPy arrays and on device tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, final, overload

import numpy as np
import torch
from torch import Tensor

from rlstore import kernels
from rlstore.kernels import fused
from rlstore.kernels.rows import put_rows, take_rows, take_spans, upload, uploads
from rlstore.schema.arrays import NATIVE, Array, ArrayT, numpy_dtype, to_numpy, to_tensor

_RUN_BYTES = 1 << 19  # so that a copy stays in the processor's cache
_SMALL = 1 << 16  # bytes up to which a copy and a memcmp cost less than a comparison in NumPy


class Part(NamedTuple):
    """The layout of one part."""

    shape: tuple[int, ...]  # of a row if fixed, else of one unit of a row
    dtype: torch.dtype
    rank: int = 0  # the number of extents that a pooled row has; 0 for a fixed part
    on_host: bool = False  # stays in host memory when the storage is on a device
    most: int = 0  # the most units in a frame, if a row is compressed frames of one size


_Values = TypeVar("_Values", bound=Array, covariant=True)


@final
class Rows(NamedTuple, Generic[_Values]):
    """Rows of different sizes, laid end to end. Row i has `prod(extents[i])` units."""

    values: _Values  # [units, *Part.shape]
    extents: np.ndarray  # int64 [n, Part.rank]. From `Field.encode` it may still be a tensor


PartData = Array | Rows[Array]
"""The values of one part for n items: an array if the part is fixed, and `Rows` if it is pooled."""

Payload = list[PartData]
"""The values of n items: one element for each part of a schema, in the schema's order."""


def sizes_of(extents: np.ndarray) -> np.ndarray:
    """The number of units in each row."""
    return extents[..., 0] if extents.shape[-1] == 1 else extents.prod(-1)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each row starts when rows of these sizes lie end to end."""
    return sizes.cumsum() - sizes


def unit_index(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The position of every unit of the rows at `starts`."""
    index = (starts - starts_of(sizes)).repeat(sizes)
    index += np.arange(len(index))
    return index


def beside(index: Array, array: ArrayT) -> ArrayT:
    """`index`, moved to where `array` lives. An upload doesn't wait for the device."""
    if not isinstance(array, Tensor):
        return on_host(index)
    if isinstance(index, Tensor):
        return index
    return upload(index, array.device)


def on_host(array: Array) -> np.ndarray:
    """`array` in NumPy. For a device tensor, this waits for the device."""
    return array.numpy(force=True) if isinstance(array, Tensor) else array


def all_on_host(*arrays: Array | None) -> list[Any]:
    """Each tensor in NumPy. Those on one device come in one copy, so with one wait."""
    found: list[Any] = list(arrays)
    away = []
    for i, array in enumerate(arrays):
        if array is not None and type(array) is not np.ndarray:
            if _is_away(found[i]):
                away.append(i)
            else:
                found[i] = to_numpy(found[i])
    if not away:
        return found
    if len(away) > 1 and len({found[i].device for i in away}) == 1:
        away.sort(key=lambda i: -found[i].itemsize)  # so that each is aligned
        data = on_host(torch.cat([_flat_bytes(found[i].detach()) for i in away]))
        for i in away:
            size, dtype = found[i].nbytes, numpy_dtype(found[i].dtype)
            found[i], data = data[:size].view(dtype).reshape(found[i].shape), data[size:]
    return [to_numpy(array) if isinstance(array, Tensor) else array for array in found]


def _is_away(tensor: Tensor) -> bool:
    return not tensor.is_cpu or fused.interpreted()


def with_extents_on_host(payload: Payload) -> Payload:
    """`payload`, changed in place so that its extents are NumPy arrays, after one wait."""
    if pooled := [(i, part) for i, part in enumerate(payload) if type(part) is Rows]:
        extents = all_on_host(*[part.extents for _, part in pooled])
        for (i, part), found in zip(pooled, extents, strict=True):
            payload[i] = Rows(part.values, found)
    return payload


def uploaded(payload: Payload, parts: Sequence[Part], device: torch.device) -> Payload:
    """`payload` with its values on `device`. Those that are on the host go in one copy."""
    values = [part.values if type(part) is Rows else part for part in payload]
    behind = [
        i
        for i, array in enumerate(values)
        if not (parts[i].on_host or (isinstance(array, Tensor) and array.device == device))
    ]
    if not behind:
        return payload
    arrays = [to_numpy(each) if isinstance(each := values[i], Tensor) else each for i in behind]
    payload = list(payload)
    for i, tensor in zip(behind, uploads(arrays, device), strict=True):
        tensor, part = to_tensor(tensor, parts[i].dtype), payload[i]
        payload[i] = Rows(tensor, part.extents) if type(part) is Rows else tensor
    return payload


@overload
def select(part: Array, index: np.ndarray) -> Array: ...
@overload
def select(part: Rows[Array], index: np.ndarray) -> Rows[Array]: ...
def select(part: PartData, index: np.ndarray) -> PartData:
    """A copy of the rows of `part` at `index`."""
    if type(part) is np.ndarray:
        return part.take(on_host(index), 0)
    if not isinstance(part, Rows):
        return take_rows(part, beside(index, part))
    sizes = sizes_of(part.extents)
    values, spans = part.values, (starts_of(sizes)[index], sizes[index])
    if type(values) is np.ndarray and values.flags.carray and kernels.started():
        return Rows(take_spans(values, *spans), part.extents[index])
    return Rows(select(values, unit_index(*spans)), part.extents[index])


def runs_of(count: int, like: PartData) -> list[slice]:
    """`count` rows like those of the part `like`, cut up so that a copy of each run is small."""
    values, rows = like if type(like) is Rows else (like, like)
    if count < 2 or count * values.nbytes <= _RUN_BYTES * len(rows):
        return [slice(None)]
    step = max(_RUN_BYTES * len(rows) // max(values.nbytes, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def last_rows(part: PartData, count: int) -> PartData:
    """A view of the last `count` rows of `part`."""
    if not isinstance(part, Rows):
        return part[len(part) - count :]
    values, extents = part.values, part.extents[len(part.extents) - count :]
    return Rows(values[len(values) - int(sizes_of(extents).sum()) :], extents)


def blank(part: PartData, mask: np.ndarray) -> PartData:
    """`part` with zeros, or empty rows, where `mask` is set. A fixed part is changed in place."""
    if not isinstance(part, Rows):
        zeros = part.new_zeros if isinstance(part, Tensor) else partial(np.zeros, dtype=part.dtype)
        index = np.flatnonzero(mask)
        put_rows(part, beside(index, part), zeros((len(index), *part.shape[1:])))
        return part
    kept = np.flatnonzero(~mask.repeat(sizes_of(part.extents)))
    return Rows(select(part.values, kept), part.extents * ~mask[:, None])


def blank_rows(part: Part, count: int) -> PartData:
    """`count` rows of `part` that are zeros, or empty if their size varies."""
    values = np.zeros((0 if part.rank else count, *part.shape), numpy_dtype(part.dtype))
    return Rows(values, np.zeros((count, part.rank), np.int64)) if part.rank else values


def as_batch(part: PartData, layout: Part) -> PartData:
    """The part of one item as that of a batch of one."""
    if type(part) is Rows:
        return part
    if (type(part) is np.ndarray and part.dtype is NATIVE.get(layout.dtype)) or isinstance(
        part, Tensor
    ):
        return part[None]
    return np.array([part], numpy_dtype(layout.dtype))


def same_rows(a: PartData, b: PartData) -> np.ndarray:
    """For each i, whether row i of `a` and row i of `b` have the same shape and bytes."""
    if type(a) is np.ndarray and a.nbytes <= _SMALL and a.tobytes() == b.tobytes():  # type: ignore[union-attr]
        return np.ones(len(a), bool)
    on_the_host = type(a) is Rows and type(a.values) is np.ndarray
    if on_the_host and all(x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True)):  # type: ignore[union-attr]
        return np.ones(len(a[1]), bool)
    flags, answer = compared(a, b)
    return answer(on_host(flags))


def compared(a: PartData, b: Any) -> tuple[Array, Callable[[np.ndarray], np.ndarray]]:
    """`same_rows` without a wait, where `b` has the same form as `a`.

    Return flags that are where the values are, and the function that makes the answer from them.
    """
    if not isinstance(a, Rows):
        return (_bytes(a) == _bytes(b)).all(1), np.asarray
    same = (a.extents == b.extents).all(1)
    pairs = np.flatnonzero(same)
    if len(pairs) < len(same):
        a, b = select(a, pairs), select(b, pairs)

    def answer(units: np.ndarray) -> np.ndarray:
        differing = np.flatnonzero(~units)
        same[pairs[sizes_of(a.extents).cumsum().searchsorted(differing, "right")]] = False
        return same

    on_device = isinstance(a.values, Tensor)
    return compared(a.values, b.values)[0] if on_device else same_rows(a.values, b.values), answer


def _bytes(array: ArrayT) -> ArrayT:
    """A fixed part as `[n, words]` integers, so that NaN equals NaN and 0.0 isn't -0.0."""
    count = len(array)
    width = array.nbytes // count if count else 0
    word = next(size for size in (8, 4, 2, 1) if width % size == 0)
    if isinstance(array, Tensor):
        return _flat_bytes(array).reshape(count, width)
    return np.ascontiguousarray(array).reshape(-1).view(f"u{word}").reshape(count, width // word)


def _flat_bytes(tensor: Tensor) -> Tensor:
    flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.is_neg():  # `contiguous` would keep one element's stride
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)

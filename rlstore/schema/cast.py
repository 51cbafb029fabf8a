"""Casts that keep the value, apart from rounding between float types."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError
from rlstore.schema.arrays import dtype_name, torch_dtype
from rlstore.schema.keys import Declared

EXACT = 2.0**24  # float32 holds every whole number up to this
_LARGEST_COUNT = 2.0**63  # a larger number is a bound, such as 1e30, and not a time or an id
_FEW = 100  # numbers that Python compares sooner than NumPy's calls return


def declare_dtypes(dtypes: object) -> Declared[torch.dtype]:
    """Parse `dtypes=`."""
    if dtypes is not None and not isinstance(dtypes, Mapping):
        raise ArgumentError(f"dtypes must be a dict from keys to dtypes, but is {dtypes!r}.")
    return Declared("dtypes", {key: torch_dtype(kind) for key, kind in (dtypes or {}).items()})


def exact_cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` as `dtype`, or raise a DtypeError that shows one which would change."""
    if values.dtype is dtype:
        return values
    cast, changed = cast_with_changes(values, dtype)
    if changed is not None and changed.any():
        first = int(changed.reshape(-1).nonzero()[0])
        raise DtypeError(
            f"has the {dtype_name(values.dtype)} value {values.reshape(-1)[first].item()!r}, "
            f"which its dtype, {dtype_name(dtype)}, can't hold.\n"
            "Convert the value yourself, or have the first write or dtypes= fix a wider dtype."
        )
    return cast


def cast_with_changes(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The cast, and a mask of the values that it changed (None if it can change none)."""
    if values.dtype is torch.bool:
        return values.to(dtype), None
    if values.is_complex() or dtype.is_complex:
        return _cast_complex(values, dtype)
    cast = values.to(dtype)
    if values.is_floating_point():
        source = _computable(values)
        if dtype.is_floating_point:
            return cast, _overflowed(source, cast)
        return cast, (_computable(cast.to(values.dtype)) != source) | _outside(source, dtype)
    changed = cast.to(values.dtype) != values
    if dtype.is_floating_point:
        return cast, changed | _outside(_computable(cast), values.dtype)
    # Between signed and unsigned types a value can wrap around and back again.
    if values.dtype.is_signed != dtype.is_signed:
        changed |= (values if values.dtype.is_signed else cast) < 0
    return cast, changed


def spoilt_by_float32(values: Tensor) -> float | None:
    """The first of these float64 values whose whole part float32 changes, if there is one."""
    if values.dtype is not torch.float64:
        return None
    numbers = values.numpy().ravel()
    if numbers.size < _FEW and all(-EXACT <= number <= EXACT for number in numbers.tolist()):
        return None
    large = numbers[(abs(numbers) > EXACT) & (abs(numbers) < _LARGEST_COUNT)]
    spoilt = large[large.astype("f4") != large.round()]
    return float(spoilt[0]) if len(spoilt) else None


def _cast_complex(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if not values.is_complex():
        real, changed = cast_with_changes(values, dtype.to_real())
        return real.to(dtype), changed
    values = values.resolve_conj()
    if dtype.is_complex:
        cast = values.to(dtype)
        return cast, _overflowed(torch.view_as_real(values), torch.view_as_real(cast)).any(-1)
    real, changed = cast_with_changes(values.real, dtype)
    return real, values.imag != 0 if changed is None else changed | (values.imag != 0)


def _overflowed(source: Tensor, cast: Tensor) -> Tensor:
    if cast.itemsize == 1:  # some 8-bit floats saturate instead of becoming infinite
        return source.abs() > torch.finfo(cast.dtype).max
    return cast.isinf() > source.isinf()


def _outside(floats: Tensor, dtype: torch.dtype) -> Tensor:
    """Where floats lie beyond an integer type, and converting them is undefined."""
    if dtype is torch.bool:
        return (floats < 0) | (floats > 1)
    limits = torch.iinfo(dtype)
    return ~((floats >= float(limits.min)) & (floats < float(limits.max + 1)))


def _computable(values: Tensor) -> Tensor:
    """Small floats lack operations, and would round the limits they are compared with."""
    return values.float() if values.itemsize < 4 else values

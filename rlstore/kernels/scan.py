"""The reverse scan x[t] = a[t] + c[t] * x[t + 1] on the CPU, and the estimators built on it.

The loops take addresses, because making NumPy views of the tensors takes longer than a short scan
and leaves their storage unresizable. `scan_launch` alone calls them, and vouches for the memory.

Every loop begins with the same arguments. `zero` has the float type. The memory holds
`[rows, steps, width]`, and the loop does the `size` elements from `start`, which are whole rows.
An input is an address (an int) or one number for all elements (a float). A loop returns False,
with its results unfinished, if gamma or lambda is out of range. `scan_torch` has their twins.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rlstore.kernels.intrinsics import Call, Lowering
from rlstore.kernels.jit import compiled

Input = int | float
_WIDE = 8  # from this width on, one time step fills a vector register
_BYTE = np.uint8(0)


@intrinsic
def _open(typing: object, source: types.Type, zero: types.Type, start: types.Type) -> Lowering:
    """An address as a pointer to element `start`, or a number as itself, in the type of `zero`."""
    result = types.CPointer(zero) if isinstance(source, types.Integer) else zero

    def build(*call: *Call) -> ir.Value:
        context, builder, _, args = call
        if result is zero:
            return context.cast(builder, args[0], source, zero)
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(result)), [args[2]])

    return result(source, zero, start), build


@intrinsic
def _at(typing: object, source: types.Type, i: types.Type) -> Lowering:
    """Element `i` of what `_open` returned."""
    if isinstance(source, types.CPointer):
        return source.dtype(source, i), lambda _, b, __, args: b.load(b.gep(args[0], [args[1]]))
    return source(source, i), lambda _, __, ___, args: args[0]


@compiled
def _weigh(weight: np.floating, value: np.floating) -> np.floating:
    """`weight * value`, but zero for a weight of zero even if the value is NaN or infinite."""
    product = weight * value
    return weight if weight == 0 else product


@compiled
def _unless(stop: int, rate: np.floating) -> np.floating:
    return np.float32(0) if stop else rate


@compiled
def _is_rate(rate: np.floating) -> np.bool_:
    return (rate >= np.float32(0)) & (rate <= np.float32(1))


@compiled
def _scan(size: int, steps: int, width: int, x: np.ndarray, c: np.ndarray) -> None:
    """Turn `x` from the terms a into their scan. A zero in `c` cuts off all that follows it."""
    if width >= _WIDE:
        # A time step at a time: its columns are adjacent, so this vectorises.
        for row in range(0, size, steps * width):
            for now in range(row + (steps - 2) * width, row - 1, -width):
                for i in range(now, now + width):
                    x[i] += _weigh(c[i], x[i + width])
        return

    # Four sequences at a time: a step of one must wait for the one after, but not for the others.
    count = size // steps

    def end_of(sequence: int) -> int:
        # A short last group repeats its last sequence, which then gets the same values twice.
        sequence = sequence if sequence < count else count - 1
        return (sequence // width * steps + steps - 1) * width + sequence % width

    for first in range(0, count, 4):
        i, j, k, m = end_of(first), end_of(first + 1), end_of(first + 2), end_of(first + 3)
        p, q, r, s = x[i], x[j], x[k], x[m]
        for _ in range(steps - 1):
            i, j, k, m = i - width, j - width, k - width, m - width
            p = x[i] + _weigh(c[i], p)
            q = x[j] + _weigh(c[j], q)
            r = x[k] + _weigh(c[k], r)
            s = x[m] + _weigh(c[m], s)
            x[i], x[j], x[k], x[m] = p, q, r, s


@compiled
def scan(
    zero: np.floating, start: int, size: int, steps: int, width: int, a: Input, c: Input, out: int
) -> bool:
    """The scan alone."""
    terms, x = _open(a, zero, start), _open(out, zero, start)
    for i in range(size):
        x[i] = terms[i]
    _scan(size, steps, width, x, _open(c, zero, start))
    return True


@compiled
def td0(
    zero: np.floating,
    start: int,
    size: int,
    steps: int,
    width: int,
    gamma: Input,
    done: Input,
    terminated: Input,
    reward: Input,
    next_value: Input,
    value: Input,
    out: int,
) -> bool:
    """The one-step return, less `value`."""
    g, stop = _open(gamma, zero, start), _open(terminated, _BYTE, start)
    r, x = _open(reward, zero, start), _open(out, zero, start)
    v, next_v = _open(value, zero, start), _open(next_value, zero, start)
    valid = True
    for i in range(size):
        valid &= _is_rate(_at(g, i))
        x[i] = r[i] + _weigh(_unless(stop[i], _at(g, i)), next_v[i]) - _at(v, i)
    return valid


@compiled
def td_lambda(
    zero: np.floating,
    start: int,
    size: int,
    steps: int,
    width: int,
    gamma: Input,
    lmbda: Input,
    done: Input,
    terminated: Input,
    reward: Input,
    next_value: Input,
    value: Input,
    out: int,
    scratch: int,
) -> bool:
    """The lambda-return, less `value`."""
    g, lam = _open(gamma, zero, start), _open(lmbda, zero, start)
    end, stop = _open(done, _BYTE, start), _open(terminated, _BYTE, start)
    r, v, next_v = (
        _open(reward, zero, start),
        _open(value, zero, start),
        _open(next_value, zero, start),
    )
    x, c = _open(out, zero, start), _open(scratch, zero, start)
    valid = True
    for i in range(size):
        valid &= _is_rate(_at(g, i)) & _is_rate(_at(lam, i))
        decay = _unless(end[i] | stop[i], _at(g, i) * _at(lam, i))
        x[i] = r[i] + _weigh(_unless(stop[i], _at(g, i)) - decay, _at(next_v, i))
        c[i] = decay
    for last in range((steps - 1) * width, size, steps * width):
        for i in range(last, last + width):
            x[i] = r[i] + _weigh(_unless(stop[i], _at(g, i)), _at(next_v, i))
    _scan(size, steps, width, x, c)
    for i in range(size):
        x[i] -= _at(v, i)
    return valid


@compiled
def gae(
    zero: np.floating,
    start: int,
    size: int,
    steps: int,
    width: int,
    gamma: Input,
    lmbda: Input,
    done: Input,
    terminated: Input,
    reward: Input,
    next_value: Input,
    value: Input,
    advantage: int,
    target: int,
) -> bool:
    """The scan of the TD errors, and its sum with `value`."""
    step = (gamma, done, terminated, reward, next_value, value)
    valid = td0(zero, start, size, steps, width, *step, advantage)
    g, lam, v = _open(gamma, zero, start), _open(lmbda, zero, start), _open(value, zero, start)
    end, stop = _open(done, _BYTE, start), _open(terminated, _BYTE, start)
    x, y = _open(advantage, zero, start), _open(target, zero, start)
    for i in range(size):
        valid &= _is_rate(_at(lam, i))
        y[i] = _unless(end[i] | stop[i], _at(g, i) * _at(lam, i))
    _scan(size, steps, width, x, y)
    for i in range(size):
        y[i] = x[i] + v[i]
    return valid


@compiled
def vtrace(
    zero: np.floating,
    start: int,
    size: int,
    steps: int,
    width: int,
    gamma: Input,
    done: Input,
    terminated: Input,
    reward: Input,
    next_value: Input,
    value: Input,
    rho: Input,
    trace: Input,
    advantage: int,
    target: int,
) -> bool:
    """The policy-gradient advantage and the V-trace target."""
    step = (gamma, done, terminated, reward, next_value, value)
    valid = td0(zero, start, size, steps, width, *step, target)
    g, weight, c = _open(gamma, zero, start), _open(rho, zero, start), _open(trace, zero, start)
    end, stop = _open(done, _BYTE, start), _open(terminated, _BYTE, start)
    r, v, next_v = (
        _open(reward, zero, start),
        _open(value, zero, start),
        _open(next_value, zero, start),
    )
    x, y = _open(advantage, zero, start), _open(target, zero, start)
    for i in range(size):
        y[i] = _weigh(weight[i], y[i])
        x[i] = _weigh(_unless(end[i] | stop[i], _at(g, i)), c[i])
    _scan(size, steps, width, y, x)
    for i in range(size):
        y[i] += v[i]
    # The value that follows each step: its successor's target, or at an end its own next value.
    for i in range(size - width):
        own, successor = next_v[i], y[i + width]
        x[i] = own if end[i] else successor
    for last in range((steps - 1) * width, size, steps * width):
        for i in range(last, last + width):
            x[i] = next_v[i]
    for i in range(size):
        x[i] = _weigh(weight[i], r[i] + _weigh(_unless(stop[i], _at(g, i)), x[i]) - v[i])
    return valid

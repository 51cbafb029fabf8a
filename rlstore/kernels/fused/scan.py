"""Each estimator as one kernel: its checks, its terms, the reverse scan and its results.

A program works back through time, a tile of `[STEPS, COLUMNS]` at a time, with the latest step
first. Few long sequences are split in time among programs. None waits for another: each first looks
ahead for the next end of an episode in all its sequences, and starts from there.

An input is `(number,)`, or a tensor with its strides along time, rows and columns. `at` is
`(step, row, column, real)`, which broadcast to a tile, and is read only where `real`.
"""

import triton
import triton.language as tl

_RATE = tl.constexpr(" must be a number from 0 to 1, or a tensor of such numbers")
_LIMIT = tl.constexpr(" must be a number of at least 0, or a tensor of such numbers")
_FLAGS = tl.constexpr(" must hold booleans, or only 0 and 1")
_STREAMS = tl.constexpr(
    '"stream" changes along time within an episode, so GAE would join two environments'
)
_OVERFLOW = tl.constexpr(
    "The estimates overflow float16, which ends at 65504. Call .float() on the reward"
)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def estimate(
    gamma: tl.tensor,
    lmbda: tl.tensor,
    rho_thresh: tl.tensor,
    c_thresh: tl.tensor,
    done: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    step_mask: tl.tensor,
    stream: tl.tensor,
    reward: tl.tensor,
    next_state_value: tl.tensor,
    state_value: tl.tensor,
    log_pi: tl.tensor,
    log_mu: tl.tensor,
    result: tl.tensor,
    target: tl.tensor,
    sizes: tl.tensor,
    LOOP: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Program (i, j) gives the results of span j of time, in tile i of the sequences.

    The loop "scan" is x[t] = reward[t] + gamma[t] * x[t + 1], for any gamma.
    """
    FLOAT: tl.constexpr = tl.float64 if result[0].dtype.element_ty.is_fp64() else tl.float32
    steps, rows, width, span = sizes[0], sizes[1], sizes[2], sizes[3]
    sequence = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, column = sequence // width, sequence % width
    back = tl.arange(0, STEPS)[:, None]
    start = tl.program_id(1).to(tl.int64) * span
    stop = tl.minimum(start + span, steps)
    top = (stop + STEPS - 1) // STEPS * STEPS

    if LOOP != "td0":
        unended = (row < rows).to(tl.int32)
        while (top < steps) & (tl.max(unended) > 0):
            top += STEPS
            ahead = (top - 1 - back, row, column, (top - 1 - back < steps) & (row < rows))
            if LOOP == "scan":
                cut = _read(gamma, ahead) == 0
            else:
                cut = _ends(done, terminated, truncated, ahead)[0]
            unended = tl.where(tl.max(cut.to(tl.int32), 0)[None, :] > 0, 0, unended)

    later = tl.zeros((1, COLUMNS), FLOAT)
    while top > start:
        step = top - 1 - back
        real, followed = (step < steps) & (row < rows), (step + 1 < steps) & (row < rows)
        at, after = (step, row, column, real), (step + 1, row, column, followed)
        own = (step, row, column, real & (step < stop))
        r = _read(reward, at).to(FLOAT)
        if LOOP == "scan":
            x = _scan(r, tl.where(followed, _read(gamma, at).to(FLOAT), 0), later)
            _write(result, own, x)
        else:
            g = _rate(gamma, at, 1.0, "gamma" + _RATE).to(FLOAT)
            v, next_v = _read(state_value, at).to(FLOAT), _read(next_state_value, at).to(FLOAT)
            end, final = _ends(done, terminated, truncated, at)
            end, kept = end | ~followed, real
            if len(step_mask) > 1:
                kept = _flag(step_mask, at, "step_mask" + _FLAGS)
                end = end | ~kept | (_read(step_mask, after) == 0)
            if len(stream) > 1:
                tl.device_assert(end | (_read(stream, at) == _read(stream, after)), _STREAMS)
            discount = tl.where(final, 0, g)
            error = r + _weigh(discount, next_v) - v

            if LOOP == "td0":
                x = error
                _write(result, own, x)
            elif LOOP == "vtrace":
                ratio = tl.exp(_read(log_pi, at).to(FLOAT) - _read(log_mu, at).to(FLOAT))
                rho = _rate(rho_thresh, at, _INFINITY, "rho_thresh" + _LIMIT).to(FLOAT)
                c = _rate(c_thresh, at, _INFINITY, "c_thresh" + _LIMIT).to(FLOAT)
                rho, c = tl.where(ratio > rho, rho, ratio), tl.where(ratio > c, c, ratio)
                a, decay = _weigh(rho, error), _weigh(tl.where(end, 0, g), c)
                next_x = _scan_of_next(a, decay, later)
                x = a + _weigh(decay, next_x)
                following = tl.where(end, next_v, next_x + _read(state_value, after).to(FLOAT))
                _write(result, own, _weigh(rho, r + _weigh(discount, following) - v))
                _write(target, own, x + v)
            else:
                decay = tl.where(end, 0, g * _rate(lmbda, at, 1.0, "lmbda" + _RATE).to(FLOAT))
                if LOOP == "gae":
                    x = _scan(error, decay, later)
                    _write(result, own, tl.where(kept, x, 0))
                    _write(target, own, tl.where(kept, x + v, 0))
                else:
                    x = _scan(r + _weigh(discount - decay, next_v), decay, later)
                    _write(result, own, x - v)
        if LOOP != "td0":
            later = _earliest(x)
        top -= STEPS


@triton.jit
def _read(source: tl.tensor, at: tl.tensor) -> tl.tensor:
    """A tile of an input. Half precision becomes float32."""
    if len(source) == 1:
        values = tl.broadcast_to(source[0], at[3].shape)
    else:
        values = tl.load(_addresses(source, at), at[3])
        if values.dtype.is_fp16() or values.dtype.is_bf16():
            values = values.to(tl.float32)
        values = tl.where(at[3], values, 0)
    return values


@triton.jit
def _write(result: tl.tensor, at: tl.tensor, values: tl.tensor) -> None:
    narrow = values.to(result[0].dtype.element_ty)
    if narrow.dtype.is_fp16():
        overflows = (tl.abs(narrow.to(tl.float32)) == _INFINITY) & (tl.abs(values) != _INFINITY)
        tl.device_assert(~(overflows & at[3]), _OVERFLOW)
    tl.store(_addresses(result, at), narrow, at[3])


@triton.jit
def _addresses(tensor: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tensor[0] + (at[0] * tensor[1] + (at[1] * tensor[2] + at[2] * tensor[3]))


@triton.jit
def _rate(source: tl.tensor, at: tl.tensor, HIGH: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    values = _read(source, at)
    if len(source) > 1:
        tl.device_assert((values >= 0) & (values <= HIGH), RULE)
    return values


@triton.jit
def _flag(source: tl.tensor, at: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    values = _read(source, at)
    if len(source) > 1:
        tl.device_assert((values == 0) | (values == 1), RULE)
    return values != 0


@triton.jit
def _ends(done: tl.tensor, terminated: tl.tensor, truncated: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Where an episode ends, and where it ends with nothing to bootstrap from."""
    end, cut = _flag(done, at, "done" + _FLAGS), _flag(truncated, at, "truncated" + _FLAGS)
    final = end & ~cut
    if len(terminated) > 1:
        final = _flag(terminated, at, "terminated" + _FLAGS)
    return end | cut | final, final


@triton.jit
def _weigh(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`weight * value`, but zero for a weight of zero even if the value is NaN or infinite."""
    return tl.where(weight == 0, weight, weight * value)


@triton.jit
def _join(later_a: tl.tensor, later_c: tl.tensor, a: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The terms of two stretches of time as those of one."""
    return a + _weigh(c, later_a), _weigh(c, later_c)


@triton.jit
def _scan(a: tl.tensor, c: tl.tensor, later: tl.tensor) -> tl.tensor:
    """x[t] = a[t] + c[t] * x[t + 1] in a tile, where `later` is the x that follows the tile."""
    total, weight = tl.associative_scan((a, c), 0, _join)
    return total + _weigh(weight, later)


@triton.jit
def _join_twice(
    later_a: tl.tensor,
    later_c: tl.tensor,
    _later_short_a: tl.tensor,
    _later_short_c: tl.tensor,
    a: tl.tensor,
    c: tl.tensor,
    short_a: tl.tensor,
    short_c: tl.tensor,
) -> tl.tensor:
    """`_join`, and the same for the stretch that stops short of its earliest step."""
    a, c = _join(later_a, later_c, a, c)
    short_a, short_c = _join(later_a, later_c, short_a, short_c)
    return a, c, short_a, short_c


@triton.jit
def _scan_of_next(a: tl.tensor, c: tl.tensor, later: tl.tensor) -> tl.tensor:
    """The x[t + 1] of `_scan`. Shifting its result instead would run out of registers."""
    nothing = tl.zeros(a.shape, a.dtype)
    _, _, total, weight = tl.associative_scan((a, c, nothing, nothing + 1), 0, _join_twice)
    return total + _weigh(weight, later)


@triton.jit
def _earliest(tile: tl.tensor) -> tl.tensor:
    is_earliest = tl.arange(0, tile.shape[0])[:, None] == tile.shape[0] - 1
    return tl.sum(tl.where(is_earliest, tile, 0), 0)[None, :]

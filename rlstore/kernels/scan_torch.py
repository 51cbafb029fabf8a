"""The twins of `scan`'s loops and of `fused.scan`, in differentiable torch operations.

A scan takes O(log T) launches and O(size) memory or 100 MB, and never waits for the device. Each
function takes its twin's inputs, as numbers and tensors of one shape, and the time dimension.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlstore.kernels import scan_card
from rlstore.kernels.scan_launch import is_transformed, launch, plain

Rate = Tensor | float
Scan = Callable[[Tensor, Tensor, int], Tensor]
_MOST_TERMS = 1 << 22  # that a round of `scan_by_windows` may hold: about 100 MB


def _weigh(weight: Rate, value: Tensor) -> Tensor:
    """`weight * value`, but zero for a weight of zero even if the value is NaN or infinite."""
    if not isinstance(weight, Tensor):
        return weight * value if weight else torch.zeros_like(value)
    # A finite value still counts in the gradient of a weight that happens to be zero.
    unused = value.nan_to_num(0.0, 0.0, 0.0) if weight.requires_grad else 0.0
    return weight * torch.where(weight == 0, unused, value)


def _unless(stop: Tensor, rate: Rate, like: Tensor) -> Tensor:
    return torch.where(stop, like.new_zeros(()), rate)


def _shifted(x: Tensor, dim: int, by: int) -> Tensor:
    """Step t of the result is step t + by of `x`, or zero if there is none."""
    by = min(by, x.shape[dim])
    gap = [0, 0] * (x.ndim - 1 - dim) + [-by, by]
    return torch.nn.functional.pad(x, gap)


def scan_by_doubling(a: Tensor, c: Tensor, dim: int) -> Tensor:
    """The Hillis-Steele scan: after each round, every step has summed twice as many terms."""
    x, span, steps = a, 1, a.shape[dim]
    while span < steps:
        x = x + _weigh(c, _shifted(x, dim, span))
        if 2 * span < steps:
            c = _weigh(c, _shifted(c, dim, span))
        span *= 2
    return x if steps > 1 else x.clone()


def scan_by_windows(a: Tensor, c: Tensor, dim: int, radix: int) -> Tensor:
    """The same with `radix` terms a round: fewer launches, for `radix` times the memory."""
    x, c, span, steps = a.movedim(dim, -1), c.movedim(dim, -1), 1, a.shape[dim]
    while span < steps:
        reach = (min(radix, -(-steps // span)) - 1) * span
        # Term k of step t is x[t + (k + 1) * span], weighed by the rates up to c[t + k * span].
        windows = torch.nn.functional.pad(torch.stack([x, c]), (0, reach)).unfold(-1, reach + 1, 1)
        if span > 1:  # a slice of everything has no rule in a vectorised Jacobian
            windows = windows[..., ::span]
        # CUDA's cumulative operations are many times faster along a short first dimension.
        terms, rates = windows.movedim(-1, 1).unbind()
        weights = rates.cumprod(0)
        # A weight of 0 stays so, unless a NaN or an infinity that it cuts off follows.
        cut = (weights == 0).cummax(0).values
        x = x + (weights[:-1] * terms[1:]).masked_fill_(cut[:-1], 0.0).sum(0)
        span += reach
        if span < steps:
            c = weights[-1].masked_fill(cut[-1], 0.0)
    return x.movedim(-1, dim).contiguous() if steps > 1 else a.clone()


class _Scan(torch.autograd.Function):
    """The scan as one step for autograd, whose backward pass is a second scan.

    So no round of the first scan has to be kept.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, c: Tensor, dim: int) -> Tensor:
        x = _scan_values(a, c, dim)
        ctx.dim = dim
        ctx.save_for_backward(c, x if ctx.needs_input_grad[1] else None)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        c, x = ctx.saved_tensors
        dim = ctx.dim
        # The adjoint y[t] = grad[t] + c[t - 1] * y[t - 1] is the same scan with time reversed.
        grad_a = scan(grad.flip(dim), _shifted(c.flip(dim), dim, 1), dim).flip(dim)
        if not ctx.needs_input_grad[1]:
            return grad_a, None, None
        later = _shifted(x, dim, 1)
        later = torch.where(c == 0, later.nan_to_num(0.0, 0.0, 0.0), later)
        return grad_a, grad_a * later, None


def _scan_values(a: Tensor, c: Tensor, dim: int) -> Tensor:
    if scan_card.is_on_card(a):
        if results := scan_card.estimate("scan", {"gamma": c, "reward": a}, dim, a.dtype):
            return results[0]
    elif a.is_cpu:
        a, c = plain(a), plain(c)
        if results := launch("scan", (a, c), "tt", a, dim, 1):
            return results[0]
    if torch.compiler.is_compiling() or not 0 < 4 * a.numel() <= _MOST_TERMS:
        return scan_by_doubling(a, c, dim)
    steps = max(a.shape[dim], 2)
    rounds = math.ceil(math.log(steps, min(_MOST_TERMS // a.numel(), 32)))
    return scan_by_windows(a, c, dim, math.ceil(steps ** (1 / rounds)))


def scan(a: Tensor, c: Tensor, dim: int) -> Tensor:
    """x[t] = a[t] + c[t] * x[t + 1] along `dim`. A zero in `c` cuts off all that follows it."""
    if is_transformed():
        return scan_by_doubling(a, c, dim)
    if torch.is_grad_enabled() and (a.requires_grad or c.requires_grad):
        return _Scan.apply(a, c, dim)
    return _scan_values(a, c, dim)


def merge_flags(
    done: Tensor, terminated: Tensor | None, truncated: Tensor | None, mask: Tensor | None, dim: int
) -> tuple[Tensor, Tensor]:
    """`(done, terminated)` from the flags that there are. Padding, where not `mask`, is done."""
    if terminated is None:
        terminated = done if truncated is None else done & ~truncated
    if truncated is not None:
        done = done | truncated
    if mask is not None:
        done = done | ~(mask & mask.roll(-1, dim))
    return done, terminated


def clip_ratios(log_pi: Tensor, log_mu: Tensor, rho: Rate, c: Rate) -> tuple[Tensor, Tensor]:
    """V-trace's two weights: the ratio π / μ, but at most `rho`, and at most `c`."""
    log_ratio = log_pi - log_mu

    def clipped(limit: Rate) -> Tensor:
        # Clipping before `exp` keeps the gradient finite where the ratio would overflow.
        if isinstance(limit, Tensor):
            return log_ratio.clamp_max(limit.log()).exp()
        return log_ratio.clamp_max(math.log(limit) if limit else -math.inf).exp()

    weight = clipped(rho)
    same = isinstance(rho, float) and isinstance(c, float) and rho == c
    return weight, weight if same else clipped(c)


def _ends(done: Tensor, terminated: Tensor, dim: int) -> Tensor:
    """Where nothing follows: a step that is done or terminated, or the last of its sequence."""
    return ~_shifted(torch.ones_like(done), dim, 1) | done | terminated


def _less(total: Tensor, value: Rate) -> Tensor:
    return total - value if isinstance(value, Tensor) or value else total


def _error(gamma: Rate, stop: Tensor, reward: Tensor, next_value: Tensor, value: Rate) -> Tensor:
    return _less(reward + _weigh(gamma, torch.where(stop, 0.0, next_value)), value)


def td0(
    gamma: Rate,
    done: Tensor,
    terminated: Tensor,
    reward: Tensor,
    next_value: Tensor,
    value: Rate,
    dim: None,
) -> list[Tensor]:
    return [_error(gamma, terminated, reward, next_value, value)]


def td_lambda(
    gamma: Rate,
    lmbda: Rate,
    done: Tensor,
    terminated: Tensor,
    reward: Tensor,
    next_value: Rate,
    value: Rate,
    dim: int,
    scan: Scan = scan,
) -> list[Tensor]:
    decay = _unless(_ends(done, terminated, dim), gamma * lmbda, reward)
    if isinstance(next_value, Tensor):
        weight = _unless(terminated, gamma, reward) - decay
        reward = reward + _weigh(weight, next_value)
    return [_less(scan(reward, decay, dim), value)]


def gae(
    gamma: Rate,
    lmbda: Rate,
    done: Tensor,
    terminated: Tensor,
    reward: Tensor,
    next_value: Tensor,
    value: Tensor,
    dim: int,
    scan: Scan = scan,
) -> list[Tensor]:
    error = _error(gamma, terminated, reward, next_value, value)
    advantage = scan(error, _unless(done | terminated, gamma * lmbda, reward), dim)
    return [advantage, advantage + value]


def vtrace(
    gamma: Rate,
    done: Tensor,
    terminated: Tensor,
    reward: Tensor,
    next_value: Tensor,
    value: Tensor,
    rho: Tensor,
    trace: Tensor,
    dim: int,
    scan: Scan = scan,
) -> list[Tensor]:
    ends = _ends(done, terminated, dim)
    error = _weigh(rho, _error(gamma, terminated, reward, next_value, value))
    target = scan(error, _weigh(gamma, torch.where(ends, 0.0, trace)), dim) + value
    following = torch.where(ends, next_value, _shifted(target, dim, 1))
    return [_weigh(rho, _error(gamma, terminated, reward, following, value)), target]

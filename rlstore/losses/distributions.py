"""`TanhNormal`: a Gaussian, squashed into bounds."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import softplus

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.losses.batch import widened
from rlstore.losses.spaces import is_seen_within
from rlstore.ragged.operations import describe, is_dense
from rlstore.returns.checks import holds

_LOG_SCALE = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


class TanhNormal(Distribution):
    """A Gaussian squashed into bounds: tanh(x) for x ~ N(`loc`, `scale`), over [`low`, `high`].

    The last dimension is the action's, and log-probabilities sum over it. The bounds are numbers,
    or arrays with one value for each of its elements. Actions have the type of `loc`. If that is
    half precision, all else is computed in float32.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    has_rsample = True
    _half: torch.dtype | None = None  # the type of an action, where it isn't that of `self.loc`

    def __init__(
        self, loc: Tensor, scale: Tensor | ArrayLike, low: Any = -1.0, high: Any = 1.0
    ) -> None:
        if not is_dense(loc) or not loc.is_floating_point() or not loc.ndim:
            found = f"{loc.dtype} {tuple(loc.shape)}" if is_dense(loc) else describe(loc)
            raise DtypeError(f"loc must be a floating tensor [..., action size], but is {found}.")
        given = loc
        if loc.itemsize < 4:
            self._half, loc = loc.dtype, loc.float()
        self.loc, self.scale = loc, _like(loc, "scale", scale)
        if type(low) in (int, float) and type(high) in (int, float):
            ordered = 0 < high - low < math.inf
        else:
            low, high = widened(_like(given, "low", low)), widened(_like(given, "high", high))
            ordered = holds((low < high) & (high - low < math.inf), "low must be below high")
        if not ordered:
            raise ArgumentError(
                f"The bounds must be finite, with low < high, but are {low}, {high}."
            )
        rule = "TanhNormal needs a finite loc and a positive scale"
        # One comparison tests both: loc − loc is NaN unless loc is finite.
        plain = loc.detach() if loc.requires_grad else loc
        if not holds(self.scale > plain - plain, rule):
            raise ArgumentError(f"{rule}. Has the network diverged, or is scale a log-scale?")
        self.low, self.high = low, high
        self._middle, self._radius = (high + low) / 2, (high - low) / 2
        self._stretched = isinstance(low, Tensor) or (low, high) != (-1, 1)
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), 1)

    @property
    def deterministic_sample(self) -> Tensor:
        """The squashed `loc`: the median, which is the action to evaluate a policy by."""
        return self._squashed(self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._squashed(self.loc.addcmul(self.scale, self._noise(sample_shape)))

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A draw and its log-probability, which stays exact where tanh rounds to ±1."""
        noise = self._noise(sample_shape)
        x = self.loc.addcmul(self.scale, noise)
        return self._squashed(x), self._log_density(x, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        """An action on a bound, where the density is 0, counts as one just inside it."""
        if value.shape[-self.loc.ndim :] != self.loc.shape:
            raise ShapeError(
                f"Actions must end in the shape {tuple(self.loc.shape)}, "
                f"but have shape {tuple(value.shape)}."
            )
        unit = widened(value)
        if self._stretched:
            unit = (unit - self._middle) / self._radius
        coarsest = value if value.itemsize < 4 and value.is_floating_point() else unit
        margin = torch.finfo((coarsest if unit.is_floating_point() else self.loc).dtype).resolution
        rule = "Actions must be within the bounds of the TanhNormal"
        inside = is_seen_within(unit, margin - 1, 1 - margin)
        if not (inside or holds(unit.abs() <= 1 + max(margin, 1e-4), rule)):
            raise ArgumentError(
                f"{rule}, {self.low} and {self.high}, but range from {value.min():g} to "
                f"{value.max():g}. Give it the action space's low and high."
            )
        x = (unit if inside else unit.clamp(margin - 1, 1 - margin)).atanh()
        return self._log_density(x, (x - self.loc) / self.scale)

    def __repr__(self) -> str:
        return f"TanhNormal(shape={tuple(self.loc.shape)}, low={self.low}, high={self.high})"

    def _noise(self, sample_shape: Sequence[int]) -> Tensor:
        loc = self.loc
        return torch.randn((*sample_shape, *loc.shape), dtype=loc.dtype, device=loc.device)

    def _squashed(self, x: Tensor) -> Tensor:
        action = x.tanh()
        if self._stretched:
            action = (action * self._radius + self._middle).clamp(self.low, self.high)
        return action if self._half is None else action.to(self._half)

    def _log_density(self, x: Tensor, noise: Tensor) -> Tensor:
        """log N(x) − log |da/dx|, where −log(1 − tanh²x) = 2x + 2·log(1 + e⁻²ˣ) − 2·log 2."""
        radius, constant = self._radius, _LOG_SCALE
        if isinstance(radius, Tensor):
            spread = self.scale.log() + radius.log()
        else:
            spread, constant = self.scale.log(), constant + math.log(radius)
        # Each operation costs more than its arithmetic, so factors ride on `value` and `alpha`.
        surprise = spread.addcmul(noise, noise, value=0.5).add(x, alpha=-2)
        total = surprise.add(softplus(x, beta=-2), alpha=4).sum(-1)
        return torch.rsub(total, -constant * x.shape[-1])


def _like(loc: Tensor, name: str, value: Tensor | ArrayLike) -> Tensor:
    """`value` as a tensor that broadcasts to `loc`."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=loc.dtype)
    if value.shape != loc.shape:
        sizes = zip(reversed(value.shape), reversed(loc.shape), strict=False)
        if value.ndim > loc.ndim or any(size not in (1, full) for size, full in sizes):
            raise ShapeError(
                f"{name} has shape {tuple(value.shape)}, which doesn't broadcast to loc's "
                f"{tuple(loc.shape)}."
            )
    alike = value.dtype is loc.dtype and value.device == loc.device
    return value if alike else value.to(loc.device, loc.dtype)

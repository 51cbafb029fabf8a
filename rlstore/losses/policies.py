"""What the losses ask of a distribution: draws, the stored action's probability, the entropy."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.losses.batch import Batch, widened
from rlstore.ragged.operations import is_dense
from rlstore.returns.checks import holds

_OVERFLOW = (
    "actor_network's log-probabilities overflow float16. Call .float() on what it gives its "
    "distribution, or use bfloat16."
)


def draw(
    policy: Distribution, shape: torch.Size, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """A reparameterised action for each step of `shape`, or `count` of them, and log π of it."""
    if not policy.has_rsample:
        raise ArgumentError(
            f"This loss differentiates through actions, but a {type(policy).__name__} has no "
            "rsample(). Use a continuous distribution, such as TanhNormal."
        )
    draws = torch.Size(() if count is None else (count,))
    if hasattr(policy, "rsample_and_log_prob"):
        action, log_prob = policy.rsample_and_log_prob(draws)
    else:
        action = policy.rsample(draws)
        log_prob = policy.log_prob(action)
    return action, _one_a_step(log_prob, draws + shape)


def stored_log_prob(policy: Distribution, batch: Batch) -> Tensor:
    """log π(a|s) of the batch's actions."""
    action = batch.action()
    if is_dense(action):
        shape = policy.batch_shape + policy.event_shape
        if action.shape != shape:
            if action.shape != (*shape, 1) and (*action.shape, 1) != shape:
                raise ShapeError(
                    f'"action" has shape {tuple(action.shape)}, but actor_network\'s actions have '
                    f"shape {tuple(shape)}."
                )
            action = action.reshape(shape)
        if batch.mask is not None:  # padding needn't be an action that the policy could take
            real = batch.mask.reshape(*batch.shape, *[1] * (action.ndim - len(batch.shape)))
            action = torch.where(real, action, policy.sample())
    try:
        log_prob = policy.log_prob(action)
    except (ValueError, IndexError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "out of bounds" not in str(error):
            raise
        raise ArgumentError(f'"action" doesn\'t fit actor_network: {error!s:.400}') from error
    return _one_a_step(log_prob, batch.shape)


def entropy(policy: Distribution, shape: torch.Size, samples: int) -> Tensor:
    """H[π(·|s)]: exact if the distribution knows it, and otherwise the mean of `samples` draws."""
    try:
        return _one_a_step(policy.entropy(), shape)
    except NotImplementedError:
        return -draw(policy, shape, samples)[1].mean(0)


def _one_a_step(log_prob: Tensor, shape: torch.Size) -> Tensor:
    if log_prob.dtype is torch.float16 and not holds(log_prob.abs() != torch.inf, _OVERFLOW):
        raise DtypeError(_OVERFLOW)
    if log_prob.shape == shape:
        return widened(log_prob)
    if log_prob.shape == (*shape, 1):
        return widened(log_prob.squeeze(-1))
    raise ShapeError(
        f"actor_network's log-probabilities must have the shape {tuple(shape)}, one for each "
        f"step, but have {tuple(log_prob.shape)}. If an action has several numbers, sum over them "
        "with torch.distributions.Independent."
    )

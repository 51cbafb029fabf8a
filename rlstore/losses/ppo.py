"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import flag, real
from rlstore.errors import ArgumentError
from rlstore.losses.batch import Batch, widened
from rlstore.losses.on_policy import ActorCriticLoss
from rlstore.losses.policies import Policy
from rlstore.losses.spaces import is_seen_within
from rlstore.ragged.operations import is_dense
from rlstore.returns.checks import holds
from rlstore.schema.keys import NestedKey


class ClipPPOLoss(ActorCriticLoss):
    """The loss of proximal policy optimisation, with clipping (Schulman et al., 2017).

    `"loss_objective"` = −min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A), with ρ = π(a|s) / π_old(a|s).

    log π_old is the stored `"action_log_prob"`, or the sum of those that the actor wrote for the
    parts of an action. The other terms are `A2CLoss`'s.

    Args:
        clip_epsilon: ε.
        normalize_advantage: scale each batch's advantages to mean 0 and variance 1.

    The other arguments are as for `A2CLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        clip_epsilon: float = 0.2,
        normalize_advantage: bool = False,
        gamma: float | None = None,
        lmbda: float = 0.95,
        entropy_bonus: bool = True,
        entropy_coeff: float = 0.01,
        samples_mc_entropy: int = 1,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        clip_value: float | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            actor_network, critic_network, gamma, lmbda, loss_critic_type, clip_value, reduction
        )
        self._set_coefficients(entropy_bonus, entropy_coeff, samples_mc_entropy, critic_coeff)
        self.clip_epsilon = real("clip_epsilon", clip_epsilon, 0, 0.999)
        self.normalize_advantage = flag("normalize_advantage", normalize_advantage)
        self._log_prob_keys = list(getattr(actor_network, "log_prob_keys", ["action_log_prob"]))
        self._log_prob_key = self._log_prob_keys[0]  # all that a pickle of 0.1 has

    def forward(self, data: TensorDictBase) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`."""
        batch, advantage = self._open(data)
        if self.normalize_advantage:
            advantage = _normalised(advantage, batch)
        policy = Policy(self.actor_network, batch.now)
        log_ratio = batch.real(policy.stored_log_prob() - self._old_log_prob(batch, policy))
        epsilon = self.clip_epsilon
        ratio, is_clipped = clipped_ratio(log_ratio, advantage, epsilon, epsilon)
        return self._result(
            {
                "loss_objective": batch.reduce(-advantage * ratio),
                **self._other_terms(batch, policy),
                "clip_fraction": batch.mean(is_clipped.to(ratio.dtype)),
                "kl_approx": -batch.mean(log_ratio.detach()),
            }
        )

    def _old_log_prob(self, batch: Batch, policy: Policy) -> Tensor:
        """The stored log π_old, summed over the numbers and the parts of an action."""
        log_probs = []
        for key in self._stored_keys(batch, policy):
            fix = "Collect with an actor that has return_log_prob=True."
            log_prob = batch.now.get(key, fix)
            rank = len(batch.shape)
            if is_dense(log_prob) and log_prob.ndim > rank and log_prob.shape in policy.unsummed:
                log_prob = batch.real(widened(log_prob.detach()).flatten(rank).sum(-1))
            else:
                log_prob = batch.number(key)
            rule = f"{batch.now.name(key)} must be finite"
            if not (is_seen_within(log_prob, -1e30, 1e30) or holds(log_prob.isfinite(), rule)):
                raise ArgumentError(
                    f"{rule}, but isn't. It is NaN for a Collector's init_random_frames: leave "
                    'those steps out, or mark them False in "step_mask".'
                )
            log_probs.append(log_prob)
        return sum(log_probs[1:], log_probs[0])

    def _stored_keys(self, batch: Batch, policy: Policy) -> Sequence[NestedKey]:
        """Where log π_old is: as the actor declares, beside each part, or summed in one entry."""
        if ("action",) in policy.parts and len(policy.parts) == 1:
            return [self._log_prob_key]
        declared = self._log_prob_keys
        beside = [(*key[:-1], f"{key[-1]}_log_prob") for key in policy.parts]
        if len(set(declared)) < len(declared):  # each head has overwritten the one before
            declared = beside
        for keys in (declared, beside, ["action_log_prob"]):
            if all(batch.now.find(key) is not None for key in keys):
                return keys
        return declared


def clipped_ratio(
    log_ratio: Tensor, advantage: Tensor, below: float, above: float
) -> tuple[Tensor, Tensor]:
    """The factor of A in min(ρ·A, clip(ρ, 1 − below, 1 + above)·A), and where ρ is out of range.

    The minimum caps ρ where A > 0 and floors it where A < 0. Doing so before exp keeps a huge ratio
    from putting NaN into the gradient.
    """
    drift = log_ratio.detach()
    clipped = drift.clamp(math.log1p(-below), math.log1p(above))
    held = torch.where(advantage < 0, drift < clipped, drift > clipped)
    return torch.where(held, clipped, log_ratio).exp(), clipped != drift


def _normalised(advantage: Tensor, batch: Batch) -> Tensor:
    """Mean 0 and deviation 1 over the real steps. A single step has neither, and is left alone."""
    if advantage.numel() == 1:
        return advantage
    if batch.mask is None:
        return (advantage - advantage.mean()) / advantage.std().clamp_min(1e-6)
    count = batch.mask.sum()
    centred = batch.real(advantage - batch.mean(advantage))
    deviation = (centred.square().sum() / (count - 1).clamp_min(1)).sqrt()
    return torch.where(count > 1, centred / deviation.clamp_min(1e-6), advantage)

"""What the policy-gradient losses share: advantages, the critic's term and the entropy bonus."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import flag, one_of, real, whole
from rlstore.errors import ArgumentError, EntryError
from rlstore.losses import networks
from rlstore.losses.base import DISTANCES, Loss, Terms
from rlstore.losses.batch import Batch, cast
from rlstore.losses.policies import Policy, check_policy
from rlstore.ragged.operations import is_dense
from rlstore.returns.gae import GAE
from rlstore.schema.tensordicts import time_dim_of

_FROM_GAE = "Fill it with rlstore.GAE, or give the loss a gamma and steps with a time dimension."


class OnPolicyLoss(Loss):
    """The base of the policy-gradient losses, which read `"advantage"` and `"value_target"`.

    Given `gamma`, such a loss can estimate both itself.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None,
        gamma: float | None,
        lmbda: float,
        loss_critic_type: str,
        clip_value: float | None,
        reduction: str,
    ) -> None:
        super().__init__(reduction)
        self.actor_network = check_policy(actor_network)
        if critic_network is not None:
            networks.check_network("critic_network", critic_network, "state_value")
        elif gamma is not None:
            raise ArgumentError("gamma is for estimating advantages, which needs a critic_network.")
        self.critic_network = critic_network
        self.gamma = None if gamma is None else real("gamma", gamma, 0, 1)
        self.lmbda = real("lmbda", lmbda, 0, 1)
        self.loss_critic_type = one_of("loss_critic_type", loss_critic_type, DISTANCES)
        self.clip_value = None if clip_value is None else real("clip_value", clip_value, 1e-30)

    def _open(self, data: TensorDictBase) -> tuple[Batch, Tensor]:
        """The batch, and its advantages."""
        batch = Batch(data, self.reduction, prioritized=False)
        if self.gamma is not None and batch.now.find("advantage") is None:
            if time_dim_of(data) is None:
                raise EntryError(
                    'The batch has no "advantage", and no dimension named "time" to estimate it '
                    "along. Call rlstore.GAE before flattening or shuffling the steps."
                )
            estimate = GAE(gamma=self.gamma, lmbda=self.lmbda, value_network=self.critic_network)
            data = data.copy()
            if is_dense(reward := data.get(("next", "reward"), None)):
                # Rewards in float32 make the estimates so, whatever the critic's precision.
                wide = torch.promote_types(reward.dtype, torch.float32)
                data.set(("next", "reward"), cast(reward, wide))
            batch = Batch(estimate(data), self.reduction, prioritized=False)
        return batch, batch.number("advantage", _FROM_GAE)

    def _critic_loss(self, batch: Batch) -> Tensor:
        """d(V(s), R). With `clip_value`, no less than if V had moved only that far."""
        value = networks.value("critic_network", self.critic_network, "state_value", batch.now)
        target = cast(batch.number("value_target", _FROM_GAE), value.dtype)
        distance = DISTANCES[self.loss_critic_type]
        terms = distance(value, target)
        if self.clip_value is not None:
            fix = "clip_value needs the value at collection: have the policy call the critic too."
            old = batch.number("state_value", fix).to(value.dtype)
            near = old + (value - old).clamp(-self.clip_value, self.clip_value)
            terms = torch.maximum(terms, distance(near, target))
        return batch.reduce(terms)


class ActorCriticLoss(OnPolicyLoss):
    """A policy-gradient loss with the terms `"loss_critic"` and `"loss_entropy"`.

    Each is already multiplied by its coefficient.
    """

    def _set_coefficients(
        self, entropy_bonus: bool, entropy_coeff: float, samples: int, critic_coeff: float
    ) -> None:
        self.entropy_bonus = flag("entropy_bonus", entropy_bonus)
        self.entropy_coeff = real("entropy_coeff", entropy_coeff)
        self.samples_mc_entropy = whole("samples_mc_entropy", samples)
        self.critic_coeff = real("critic_coeff", critic_coeff)

    def _other_terms(self, batch: Batch, policy: Policy) -> Terms:
        terms = {}
        if self.entropy_bonus:
            entropy = policy.entropy(self.samples_mc_entropy)
            reduced = batch.reduce(entropy)
            terms["loss_entropy"] = reduced * -self.entropy_coeff
            terms["entropy"] = (
                reduced if self.reduction == "mean" else batch.mean(entropy)
            ).detach()
        if self.critic_network is not None:
            loss = self._critic_loss(batch)
            terms["loss_critic"] = loss if self.critic_coeff == 1 else loss * self.critic_coeff
        return terms

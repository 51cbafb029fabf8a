"""Advantage actor-critic (Mnih et al., 2016)."""

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlstore.losses.on_policy import ActorCriticLoss
from rlstore.losses.policies import Policy


class A2CLoss(ActorCriticLoss):
    """The loss of advantage actor-critic (Mnih et al., 2016).

    `"loss_objective"` = −A·log π(a|s), `"loss_entropy"` = −c₁·H[π] and `"loss_critic"` = c₂·d(V(s),
    R).

    Args:
        actor_network: π, a probabilistic module.
        critic_network: V, which writes `"state_value"`. With None there is no `"loss_critic"`.
        gamma, lmbda: given `gamma`, the loss runs `GAE` on a batch that has no `"advantage"` A
            and `"value_target"` R.
        entropy_bonus, entropy_coeff: whether there is a `"loss_entropy"`, and c₁.
        samples_mc_entropy: the draws that estimate an entropy which has no formula.
        critic_coeff: c₂.
        loss_critic_type: the distance d: `"l2"`, `"l1"` or `"smooth_l1"`.
        clip_value: V gains nothing by moving further than this from the stored `"state_value"`.
        reduction: `"mean"`, `"sum"` or `"none"`, over the steps.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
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

    def forward(self, data: TensorDictBase) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`."""
        batch, advantage = self._open(data)
        policy = Policy(self.actor_network, batch.now)
        objective = batch.reduce(-advantage * policy.stored_log_prob())
        return self._result({"loss_objective": objective, **self._other_terms(batch, policy)})

"""REINFORCE, with a learned baseline or none (Williams, 1992)."""

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlstore.losses.on_policy import OnPolicyLoss
from rlstore.losses.policies import Policy


class ReinforceLoss(OnPolicyLoss):
    """The loss of REINFORCE (Williams, 1992).

    `"loss_actor"` = −A·log π(a|s) and, with a critic, `"loss_value"` = d(V(s), R).

    The arguments are as for `A2CLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        gamma: float | None = None,
        lmbda: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        clip_value: float | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            actor_network, critic_network, gamma, lmbda, loss_critic_type, clip_value, reduction
        )

    def forward(self, data: TensorDictBase) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`."""
        batch, advantage = self._open(data)
        policy = Policy(self.actor_network, batch.now)
        terms = {"loss_actor": batch.reduce(-advantage * policy.stored_log_prob())}
        if self.critic_network is not None:
            terms["loss_value"] = self._critic_loss(batch)
        return self._result(terms)

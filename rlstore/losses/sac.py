"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from collections.abc import Sequence

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.policies import Policy
from rlstore.losses.temperature import TemperedLoss
from rlstore.schema.keys import NestedKey


class SACLoss(TemperedLoss):
    """The loss of soft actor-critic (Haarnoja et al., 2018). With a′ ~ π(·|s′) and ã ~ π(·|s):

    - `"loss_qvalue"` = Σᵢ d(Qᵢ(s, a), r + γ·(minⱼ Q′ⱼ(s′, a′) − α·log π(a′|s′)))
    - `"loss_actor"` = α·log π(ã|s) − minᵢ Qᵢ(s, ã)
    - `"loss_alpha"` = −log α·(log π(ã|s) + `target_entropy`)

    Args:
        actor_network: π, a probabilistic module whose distribution has `rsample`.
        qvalue_network: a critic that reads `"action"` and writes `"state_action_value"`, or a
            list of such.
        num_qvalue_nets: the number of critics, by default 2. A single one is copied, with new
            weights.
        delay_qvalue: keep target networks Q′, which an updater moves.
        alpha_init, min_alpha, max_alpha: the first value of the temperature α, and its limits.
        fixed_alpha: don't learn α.
        target_entropy, action_space: the entropy that α aims at. `"auto"` is minus the size of
            an action in that Gymnasium space.
        gamma, loss_function, priority_key, reduction: as for `DQNLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_space: object = None,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        loss_function: str = "smooth_l1",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self._add_networks(actor_network, qvalue_network, num_qvalue_nets, 2, delay_qvalue)
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_space
        )

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, only the
        critics' terms are computed.
        """
        batch, alpha = self._open(data), self.alpha
        delayed = self._delayed("qvalue_network")
        with bootstrapping(self.actor_network, delayed):
            next_policy = Policy(self.actor_network, batch.next)
            next_action, next_log_prob = next_policy.draw()
            next_value = delayed.values(batch.next, next_action).amin(0)
            target = batch.backup(batch.of_next(next_value - alpha * next_log_prob), self.gamma)
        values = self.qvalue_network.values(
            batch.now, batch.action(like=batch.of_next(next_action))
        )
        terms = {"loss_qvalue": batch.reduce(self._distance(values, target).sum(0)), "alpha": alpha}
        if actor:
            policy = Policy(self.actor_network, batch.now)
            action, log_prob = policy.draw()
            value = self.qvalue_network.constant_values(batch.now, action).min(0).values
            terms["loss_actor"] = batch.reduce(alpha * log_prob - value)
            terms["loss_alpha"] = self.log_alpha * batch.reduce(self._spare_entropy(log_prob))
            terms["entropy"] = -batch.mean(log_prob.detach())
        return self._close(data, batch, values, target, terms)

"""Randomized ensembled double Q-learning (Chen et al., 2021)."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import whole
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.ensembles import values_of
from rlstore.losses.policies import Policy
from rlstore.losses.targets import is_capturing
from rlstore.losses.temperature import TemperedLoss
from rlstore.schema.keys import NestedKey


class REDQLoss(TemperedLoss):
    """The loss of randomized ensembled double Q-learning (Chen et al., 2021).

    It is SAC with many critics. With M a random subset of `sub_sample_len` of them:

    - `"loss_qvalue"` = meanᵢ d(Qᵢ(s, a), r + γ·(min over j ∈ M of Q′ⱼ(s′, a′) − α·log π(a′|s′)))
    - `"loss_actor"` = α·log π(ã|s) − meanᵢ Qᵢ(s, ã)
    - `"loss_alpha"` = −α·(log π + `target_entropy`), over the draws at both s and s′

    Call it with `actor=False` on the updates that train only the critics.

    Args:
        actor_network, qvalue_network, delay_qvalue: as for `SACLoss`.
        num_qvalue_nets: the number of critics, by default 10.
        alpha_init, min_alpha, max_alpha, fixed_alpha, action_space: as for `SACLoss`.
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
        sub_sample_len: int = 2,
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        loss_function: str = "smooth_l1",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self._add_networks(actor_network, qvalue_network, num_qvalue_nets, 10, delay_qvalue)
        self.sub_sample_len = whole("sub_sample_len", sub_sample_len, 1, len(self.qvalue_network))
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_space
        )

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, only the
        critics' terms are computed.
        """
        batch, alpha = self._open(data), self.alpha
        delayed, subset = self._subset()
        with bootstrapping(self.actor_network, *delayed):
            next_policy = Policy(self.actor_network, batch.next)
            next_action, next_log_prob = next_policy.draw()
            next_values = values_of(delayed, batch.next, next_action)
            next_value = (next_values if subset is None else next_values[subset]).amin(0)
            target = batch.backup(batch.of_next(next_value - alpha * next_log_prob), self.gamma)
        values = self.qvalue_network.values(
            batch.now, batch.action(like=batch.of_next(next_action))
        )
        terms = {"loss_qvalue": batch.reduce(self._distance(values, target)), "alpha": alpha}
        if actor:
            policy = Policy(self.actor_network, batch.now)
            action, log_prob = policy.draw()
            value = self.qvalue_network.constant_values(batch.now, action)
            terms["loss_actor"] = batch.reduce(alpha * log_prob - value)
            both = torch.stack([log_prob.detach(), batch.of_next(next_log_prob)])
            terms["loss_alpha"] = self.log_alpha.exp() * batch.reduce(self._spare_entropy(both))
            terms["entropy"] = -batch.mean(both)
        return self._close(data, batch, values, target, terms)

    def _subset(self) -> tuple[list[nn.Module], Tensor | None]:
        """The target critics to run, and the positions of M among them unless they are just M.

        A compiled or captured graph can't choose what it runs, so there all run.
        """
        critics = list(self._delayed("qvalue_network"))
        is_graph = torch.compiler.is_compiling() or is_capturing()
        order = torch.randperm(len(critics), device=self.log_alpha.device if is_graph else "cpu")
        subset = order[: self.sub_sample_len]
        return (critics, subset) if is_graph else ([critics[i] for i in subset.tolist()], None)

"""Implicit Q-learning (Kostrikov et al., 2022)."""

from collections.abc import Sequence

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import real
from rlstore.losses import networks
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.batch import States
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.ensembles import critics_from
from rlstore.losses.policies import Policy, check_policy
from rlstore.losses.targets import target_of
from rlstore.schema.keys import NestedKey

_LARGEST_WEIGHT = 100


class IQLLoss(OffPolicyLoss):
    """The loss of implicit Q-learning (Kostrikov et al., 2022).

    With A = minᵢ Q′ᵢ(s, a) − V(s), τ = `expectile` and β = `temperature`, an inverse one:

    - `"loss_value"` = |τ − 1(A < 0)|·A²
    - `"loss_qvalue"` = Σᵢ d(Qᵢ(s, a), r + γ·V(s′))
    - `"loss_actor"` = −min(exp(β·A), 100)·log π(a|s)

    Args:
        actor_network: π, a probabilistic module.
        qvalue_network, num_qvalue_nets: as for `SACLoss`.
        value_network: V, which writes `"state_value"`.
        gamma, loss_function, priority_key, reduction: as for `DQNLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        temperature: float = 1.0,
        expectile: float = 0.5,
        loss_function: str = "smooth_l1",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self.actor_network = check_policy(actor_network)
        self.qvalue_network = critics_from(qvalue_network, num_qvalue_nets, 2, actor_network)
        self.value_network = networks.check_network("value_network", value_network, "state_value")
        self.target_qvalue_network = target_of("qvalue_network", self.qvalue_network, "", True)
        self._bootstrap_from(value_network)
        self.temperature = real("temperature", temperature)
        self.expectile = real("expectile", expectile, 0, 1)

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, the actor's
        term is left out.
        """
        batch = self._open(data)
        if actor:  # first, since this checks the action's shape
            policy = Policy(self.actor_network, batch.now)
            log_prob = policy.stored_log_prob()
        action = batch.action()
        critics = self._delayed("qvalue_network")
        with bootstrapping(critics, self.value_network):
            delayed = critics.values(batch.now, action).amin(0)
            target = batch.backup(batch.of_next(self._v(batch.next)), self.gamma)
        values = self.qvalue_network.values(batch.now, action)
        advantage = delayed - self._v(batch.now)
        side = (self.expectile - (advantage < 0).to(advantage.dtype)).abs_()
        terms = {
            "loss_qvalue": batch.reduce(self._distance(values, target).sum(0)),
            "loss_value": batch.reduce(side * advantage.square()),
        }
        if actor:
            weight = (advantage.detach() * self.temperature).exp_().clamp_max_(_LARGEST_WEIGHT)
            terms["loss_actor"] = batch.reduce(weight.neg_() * log_prob)
            terms["entropy"] = -batch.mean(log_prob.detach())
        return self._close(data, batch, values, target, terms)

    def _v(self, states: States) -> Tensor:
        return networks.value("value_network", self.value_network, "state_value", states)

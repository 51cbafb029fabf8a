"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.losses import networks
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.batch import States
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.targets import target_of
from rlstore.schema.keys import NestedKey


class DDPGLoss(OffPolicyLoss):
    """The loss of deep deterministic policy gradients (Lillicrap et al., 2016).

    `"loss_value"` = d(Q(s, a), r + γ·Q′(s′, μ′(s′))) and `"loss_actor"` = −Q(s, μ(s)).

    Args:
        actor_network: μ, which writes `"action"`.
        value_network: Q, which reads `"action"` and writes `"state_action_value"`.
        delay_actor, delay_value: keep a target network of that one, which an updater moves.
        gamma, loss_function, priority_key, reduction: as for `DQNLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        delay_actor: bool = False,
        delay_value: bool = True,
        loss_function: str = "l2",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self.actor_network = networks.check_network("actor_network", actor_network, "action")
        self.value_network = networks.check_network(
            "value_network", value_network, "state_action_value", reads="action"
        )
        self.target_actor_network = target_of(
            "actor_network", actor_network, "delay_actor", delay_actor
        )
        self.target_value_network = target_of(
            "value_network", value_network, "delay_value", delay_value
        )
        self._bootstrap_from(actor_network, value_network)

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, only the
        critics' terms are computed.
        """
        batch = self._open(data)
        mu, delayed = self._delayed("actor_network"), self._delayed("value_network")
        with bootstrapping(mu, delayed):
            next_action = _mu(mu, batch.next)
            next_value = _q(delayed, batch.next, next_action)
            target = batch.backup(batch.of_next(next_value), self.gamma)
        value = _q(self.value_network, batch.now, batch.action(like=batch.of_next(next_action)))
        terms = {"loss_value": batch.reduce(self._distance(value, target))}
        if actor:
            action = _mu(self.actor_network, batch.now)
            with networks.held_constant(self.value_network):
                terms["loss_actor"] = -batch.reduce(_q(self.value_network, batch.now, action))
        return self._close(data, batch, value, target, terms)


def _mu(network: nn.Module, states: States) -> Tensor:
    return networks.output("actor_network", network, "action", states)


def _q(network: nn.Module, states: States, action: object) -> Tensor:
    return networks.value("value_network", network, "state_action_value", states, action)

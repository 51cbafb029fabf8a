"""Deep Q-learning (Mnih et al., 2015) and its double form (van Hasselt et al., 2016)."""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import flag
from rlstore.errors import ArgumentError
from rlstore.losses import networks
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.batch import NestedKey, States
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.choices import ActionValues, Encoding
from rlstore.losses.targets import target_of


class DQNLoss(OffPolicyLoss):
    """The loss of deep Q-learning (Mnih et al., 2015).

    `"loss"` = d(Q(s, a), r + γ·Q′(s′, a′)), where a′ maximises Q′, or Q if `double_dqn`.

    `value_network` writes `"action_value"`: `[*batch, n]`, or a ragged row for each step. Actions
    are indices or one-hot. `action_space`, if given, is checked against both.
    """

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        delay_value: bool = True,
        action_space: object = None,
        loss_function: str = "l2",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self.value_network = networks.check_network("value_network", value_network, "action_value")
        self.target_value_network = target_of(
            "value_network", value_network, "delay_value", delay_value
        )
        self.double_dqn = flag("double_dqn", double_dqn)
        if double_dqn and not delay_value:
            raise ArgumentError("double_dqn=True needs a target network: leave delay_value True.")
        self._encoding = Encoding(action_space)

    def forward(self, data: TensorDictBase) -> TensorDict:
        batch = self._open(data)
        value = self._values(self.value_network, batch.now).of_stored(batch)
        target = batch.backup(self._next_value(batch.next), self.gamma)
        loss = batch.reduce(self._distance(value, target))
        return self._close(data, batch, value, target, {"loss": loss})

    def _next_value(self, states: States) -> Tensor:
        delayed = self._delayed("value_network")
        if not self.double_dqn:
            with bootstrapping(delayed):
                return self._values(delayed, states).highest()
        online = self.value_network
        with bootstrapping(delayed, online):
            return self._values(delayed, states).at(self._values(online, states).best())

    def _values(self, network: nn.Module, states: States) -> ActionValues:
        values = networks.output("value_network", network, "action_value", states)
        return ActionValues(values, states.shape, self._encoding)

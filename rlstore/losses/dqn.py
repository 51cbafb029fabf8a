"""Deep Q-learning (Mnih et al., 2015) and its double form (van Hasselt et al., 2016)."""

import warnings

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import flag
from rlstore.errors import ArgumentError
from rlstore.losses import networks
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.batch import Batch, States
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.choices import ActionValues, Encoding
from rlstore.losses.targets import target_of
from rlstore.schema.keys import Key, NestedKey, as_key

_NO_NEXT_MASK = (
    'The steps have an action mask, but their "next" has none, so DQNLoss bootstraps from illegal '
    'actions too. Store the next state\'s mask under "next", or pass action_mask_key=None.'
)


class DQNLoss(OffPolicyLoss):
    """The loss of deep Q-learning (Mnih et al., 2015).

    `"loss"` = d(Q(s, a), r + γ·Q′(s′, a′)), where a′ maximises Q′, or Q if `double_dqn`.

    Args:
        value_network: writes `"action_value"`: `[*batch, n]`, or a ragged row for each step.
        gamma: the discount γ.
        delay_value: keep a target network Q′, which an updater moves. If False, Q′ is Q.
        action_space: if given, the values and the actions are checked against it. Actions are
            indices or one-hot.
        action_mask_key: if the next state has this entry, a′ is among the actions that it
            allows, and with none Q′ is 0.
        loss_function: the distance d: `"l2"`, `"l1"` or `"smooth_l1"`.
        priority_key: where in the batch the absolute errors are written.
        reduction: `"mean"`, `"sum"` or `"none"`, over the steps.
    """

    action_mask_key: Key | None = ("action_mask",)

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        delay_value: bool = True,
        action_space: object = None,
        action_mask_key: NestedKey | None = "action_mask",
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
        self.action_mask_key = None if action_mask_key is None else as_key(action_mask_key)
        self._bootstrap_from(value_network)

    def forward(self, data: TensorDictBase) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`.
        """
        batch = self._open(data)
        values = networks.output("value_network", self.value_network, "action_value", batch.now)
        value = ActionValues(values, batch.shape, self._encoding).of_stored(batch)
        target = batch.backup(self._next_value(batch), self.gamma)
        loss = batch.reduce(self._distance(value, target))
        return self._close(data, batch, value, target, {"loss": loss})

    def _next_value(self, batch: Batch) -> Tensor:
        delayed, online = self._delayed("value_network"), self.value_network
        with bootstrapping(delayed, *[online] * self.double_dqn):
            values = self._next_values(delayed, batch)
            chooser = self._next_values(online, batch) if self.double_dqn else values
            mask = self._mask_in(batch.outcome)
            if mask is None:
                if not torch.compiler.is_compiling() and self._mask_in(batch.now) is not None:
                    warnings.warn(_NO_NEXT_MASK, stacklevel=2)
                return values.at(chooser.best()) if self.double_dqn else values.highest()
            has_choice = chooser.restrict(batch.outcome.name(mask), batch.outcome.find(mask))
            return values.at(chooser.best()).where(has_choice, 0)

    def _next_values(self, network: nn.Module, batch: Batch) -> ActionValues:
        values = networks.output("value_network", network, "action_value", batch.next)
        return ActionValues(batch.of_next(values), batch.shape, self._encoding)

    def _mask_in(self, states: States) -> Key | None:
        """The key of the action mask, which may also be in the observation or the info."""
        if self.action_mask_key is not None:
            for place in ((), ("observation",), ("info",)):
                if states.find(key := place + self.action_mask_key) is not None:
                    return key
        return None

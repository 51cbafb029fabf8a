"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import real
from rlstore.errors import ArgumentError
from rlstore.losses import networks
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.ensembles import critics_from
from rlstore.losses.spaces import as_bounds, box_of, check_fits
from rlstore.losses.targets import target_of
from rlstore.ragged.segments import map_values
from rlstore.returns.episodes import is_ragged
from rlstore.schema.keys import NestedKey


class TD3Loss(OffPolicyLoss):
    """The loss of twin delayed DDPG (Fujimoto et al., 2018).

    `"loss_qvalue"` = Σᵢ d(Qᵢ(s, a), r + γ·minⱼ Q′ⱼ(s′, ã)) and `"loss_actor"` = −Q₁(s, μ(s)).

    ã is μ′(s′) plus noise of deviation `policy_noise`, cut at `±noise_clip`, and is kept within
    `action_space` or `bounds`. Call it with `actor=False` on the steps that leave the actor alone.

    Args:
        actor_network: μ, which writes `"action"`.
        qvalue_network, num_qvalue_nets: as for `SACLoss`.
        action_space, bounds: one of the two: a Gymnasium space, or `(low, high)`.
        delay_actor, delay_qvalue: keep target networks of those, which an updater moves.
        gamma, loss_function, priority_key, reduction: as for `DQNLoss`.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_space: object = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        loss_function: str = "smooth_l1",
        priority_key: NestedKey = "td_error",
        reduction: str = "mean",
    ) -> None:
        super().__init__(gamma, loss_function, priority_key, reduction)
        self.actor_network = networks.check_network("actor_network", actor_network, "action")
        self.qvalue_network = critics_from(qvalue_network, num_qvalue_nets, 2, actor_network)
        self.target_actor_network = target_of(
            "actor_network", actor_network, "delay_actor", delay_actor
        )
        self.target_qvalue_network = target_of(
            "qvalue_network", self.qvalue_network, "delay_qvalue", delay_qvalue
        )
        self._bootstrap_from(actor_network, *self.qvalue_network)
        self.policy_noise = real("policy_noise", policy_noise)
        self.noise_clip = real("noise_clip", noise_clip)
        if (action_space is None) == (bounds is None):
            raise ArgumentError("TD3Loss takes one of action_space and bounds=(low, high).")
        name = "action_space" if bounds is None else "bounds"
        self._add_bounds(*as_bounds(box_of(action_space) if bounds is None else bounds, name))

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, only the
        critics' terms are computed.
        """
        batch = self._open(data)
        mu, delayed = self._delayed("actor_network"), self._delayed("qvalue_network")
        with bootstrapping(mu, delayed):
            aim = networks.output("actor_network", mu, "action", batch.next)
            noisy = map_values(self._smoothed, aim) if is_ragged(aim) else self._smoothed(aim)
            next_value = delayed.values(batch.next, noisy).amin(0)
            target = batch.backup(batch.of_next(next_value), self.gamma)
        values = self.qvalue_network.values(batch.now, batch.action(like=batch.of_next(aim)))
        terms = {"loss_qvalue": batch.reduce(self._distance(values, target).sum(0))}
        if actor:
            action = networks.output("actor_network", self.actor_network, "action", batch.now)
            first = self.qvalue_network.constant_values(batch.now, action, members=[0])
            terms["loss_actor"] = -batch.reduce(first.squeeze(0))
        return self._close(data, batch, values, target, terms)

    def _smoothed(self, action: Tensor) -> Tensor:
        check_fits(self.low, action)
        noise = torch.randn_like(action).mul_(self.policy_noise)
        noise.clamp_(-self.noise_clip, self.noise_clip)
        return noise.add_(action).clamp_(self.low.to(action.dtype), self.high.to(action.dtype))

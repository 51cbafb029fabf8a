"""Conservative Q-learning, in its CQL(H) form for continuous actions (Kumar et al., 2020)."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlstore.arguments import flag, real, whole
from rlstore.errors import ArgumentError
from rlstore.losses.base import Terms
from rlstore.losses.batch import Batch, cast, widened
from rlstore.losses.bootstrapping import bootstrapping
from rlstore.losses.policies import Policy
from rlstore.losses.spaces import as_bounds, box_of, check_fits
from rlstore.losses.temperature import TemperedLoss
from rlstore.ragged.operations import describe, is_dense
from rlstore.schema.keys import NestedKey


class CQLLoss(TemperedLoss):
    """The loss of conservative Q-learning (Kumar et al., 2020).

    It has SAC's terms, and a penalty on the values of actions that the data doesn't have:

    - `"loss_cql"` = `min_q_weight`·Σᵢ (T·log Σₖ exp((Qᵢ(s, aₖ) − log p(aₖ)) / T) − Qᵢ(s, a)),
      over `num_random` actions each from the uniform distribution, π(·|s) and π(·|s′)
    - `"loss_actor_bc"` = α·log π(ã|s) − log π(a|s), which stands in for `"loss_actor"` early on
    - `"loss_alpha_prime"`, if `with_lagrange`: it weights the penalty so as to hold each critic's
      at `lagrange_thresh`

    Args:
        actor_network, qvalue_network, num_qvalue_nets, delay_qvalue: as for `SACLoss`.
        action_space: the bounded `Box` from which the uniform actions are drawn.
        temperature: T.
        max_q_backup: bootstrap from the best of `num_random` next actions.
        deterministic_backup: leave the entropy out of the bootstrapped value.
        alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy: as for `SACLoss`.
        gamma, loss_function, priority_key, reduction: as for `DQNLoss`.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_space: object,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        num_random: int = 10,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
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
        low, high = as_bounds(box_of(action_space), "action_space")
        self._log_volume = float((high - low).log().sum())
        if not math.isfinite(self._log_volume):
            raise ArgumentError(f"CQL draws uniform actions, but {action_space} is unbounded.")
        self._add_bounds(low, high)
        self.temperature = real("temperature", temperature, 1e-30)
        self.min_q_weight = real("min_q_weight", min_q_weight)
        self.num_random = whole("num_random", num_random)
        self.max_q_backup = flag("max_q_backup", max_q_backup)
        self.deterministic_backup = flag("deterministic_backup", deterministic_backup)
        self.with_lagrange = flag("with_lagrange", with_lagrange)
        self.lagrange_thresh = real("lagrange_thresh", lagrange_thresh, -math.inf)
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(self._number(0.0))

    def forward(self, data: TensorDictBase, *, actor: bool = True) -> TensorDict:
        """The terms to minimise and the figures to log, for the steps in `data`.

        It writes the errors into `data`, under `priority_key`. With `actor=False`, only the
        critics' terms are computed.
        """
        batch, alpha = self._open(data), self.alpha
        with torch.set_grad_enabled(actor and torch.is_grad_enabled()):
            policy = Policy(self.actor_network, batch.now)
        with bootstrapping(self.actor_network, self._delayed("qvalue_network")):
            next_policy = Policy(self.actor_network, batch.next)
            proposals, log_densities = self._proposals(batch, policy, next_policy)
            target = batch.backup(
                batch.of_next(self._next_value(batch, next_policy, alpha)), self.gamma
            )
        stored = batch.action(like=proposals[0]).unsqueeze(0)
        every = self.qvalue_network.values_of_many(batch.now, torch.cat([stored, proposals]))
        values, proposed = every[:, 0], every[:, 1:]
        soft_max = ((proposed - log_densities) / self.temperature).logsumexp(1) * self.temperature
        terms = {
            "loss_qvalue": batch.reduce(self._distance(values, target).sum(0)),
            **self._penalty(batch, self.min_q_weight * (soft_max - values)),
            "alpha": alpha,
        }
        if actor:
            action, log_prob = policy.draw()
            value = self.qvalue_network.constant_values(batch.now, action).min(0).values
            cloned = policy.stored_log_prob()
            terms["loss_actor"] = batch.reduce(alpha * log_prob - value)
            terms["loss_actor_bc"] = batch.reduce(alpha * log_prob - cloned)
            terms["loss_alpha"] = self.log_alpha * batch.reduce(self._spare_entropy(log_prob))
            terms["entropy"] = -batch.mean(log_prob.detach())
        return self._close(data, batch, values, target, terms)

    def _next_value(self, batch: Batch, next_policy: Policy, alpha: Tensor) -> Tensor:
        delayed = self._delayed("qvalue_network")
        if self.max_q_backup:
            actions, _ = next_policy.draw(self.num_random)
            return delayed.values_of_many(batch.next, actions).amax(1).amin(0)
        action, log_prob = next_policy.draw()
        value = delayed.values(batch.next, action).amin(0)
        return value if self.deterministic_backup else value - alpha * log_prob

    def _proposals(
        self, batch: Batch, policy: Policy, next_policy: Policy
    ) -> tuple[Tensor, Tensor]:
        """The actions aₖ, `[3 · num_random, *batch, ...]`, and their log-densities."""
        action, log_prob = policy.draw(self.num_random)
        if not is_dense(action):
            raise ArgumentError(
                f"CQLLoss draws uniform actions from one Box, but actor_network's action is "
                f"{describe(action)}. Give it one distribution over all the numbers of an action."
            )
        later, later_log_prob = (batch.of_next(x, 1) for x in next_policy.draw(self.num_random))
        draws = [(action, log_prob), (later, later_log_prob)]
        check_fits(self.low, action)
        share = widened(torch.rand_like(action))
        low, high = cast(self.low, share.dtype), cast(self.high, share.dtype)
        uniform = cast(low + (high - low) * share, action.dtype)
        draws.append((uniform, torch.full_like(log_prob, -self._log_volume)))
        return torch.cat([a for a, _ in draws]), torch.cat([p for _, p in draws])

    def _penalty(self, batch: Batch, gaps: Tensor) -> Terms:
        if not self.with_lagrange:
            return {"loss_cql": batch.reduce(gaps.sum(0))}
        excess = gaps - self.lagrange_thresh
        multiplier = self.log_alpha_prime.exp().clamp_max(1e6)
        # A multiplier's step shouldn't grow with the batch, so "sum" averages here.
        reduce = batch.reduce if self.reduction == "none" else batch.mean
        return {
            "loss_cql": multiplier.detach() * batch.reduce(excess.sum(0)),
            "loss_alpha_prime": -multiplier * reduce(excess.detach().mean(0)),
        }

"""What SAC, REDQ and CQL share: a stochastic actor, critics, and the entropy temperature α."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from rlstore.arguments import flag, real
from rlstore.errors import ArgumentError
from rlstore.losses.base import OffPolicyLoss
from rlstore.losses.ensembles import critics_from
from rlstore.losses.policies import check_policy
from rlstore.losses.spaces import size_of
from rlstore.losses.targets import target_of


class TemperedLoss(OffPolicyLoss):
    """A loss that learns `log_alpha`, so as to hold the policy's entropy at `target_entropy`."""

    log_alpha: Tensor

    def _add_networks(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        count: int | None,
        default: int,
        delay: bool,
    ) -> None:
        self.actor_network = check_policy(actor, draws=True)
        self.qvalue_network = critics_from(critics, count, default, actor)
        self.target_qvalue_network = target_of(
            "qvalue_network", self.qvalue_network, "delay_qvalue", delay
        )
        self._bootstrap_from(actor, *self.qvalue_network)

    def _add_temperature(
        self,
        alpha_init: float,
        min_alpha: float | None,
        max_alpha: float | None,
        fixed_alpha: bool,
        target_entropy: float | str,
        action_space: object,
    ) -> None:
        low = 0.0 if min_alpha is None else real("min_alpha", min_alpha)
        high = math.inf if max_alpha is None else real("max_alpha", max_alpha, low)
        if not real("alpha_init", alpha_init, low, high):
            raise ArgumentError("alpha_init must be above 0, since its logarithm is learned.")
        self._log_limits = (math.log(low) if low else -math.inf, math.log(high))
        log_alpha = self._number(math.log(alpha_init))
        if flag("fixed_alpha", fixed_alpha):
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        if target_entropy != "auto":
            self.target_entropy = real("target_entropy", target_entropy, -math.inf)
        elif action_space is None:
            raise ArgumentError(
                'target_entropy="auto" is minus the size of an action. '
                "Pass action_space=env.action_space, or a number for target_entropy."
            )
        else:
            self.target_entropy = -float(size_of(action_space))

    @property
    def alpha(self) -> Tensor:
        """α, as a constant. Reading it brings `log_alpha` back within its limits."""
        log_alpha = self.log_alpha.data
        if self._log_limits != (-math.inf, math.inf):
            log_alpha.clamp_(*self._log_limits)
        return log_alpha.exp()

    def _spare_entropy(self, log_prob: Tensor) -> Tensor:
        """H − H̄, from the draws. Minimising α times this raises α while the entropy is too low."""
        return -self.target_entropy - log_prob.detach()

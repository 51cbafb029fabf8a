"""TorchRL's other names for a buffer."""

from typing import Any

from rlstore.buffer.replay import ReplayBuffer
from rlstore.errors import ArgumentError
from rlstore.samplers.prioritized import PrioritizedSampler

TensorDictReplayBuffer = ReplayBuffer


class TensorDictPrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that makes its own `PrioritizedSampler`.

    Args:
        alpha, beta, eps, reduction: as for `PrioritizedSampler`.
        kwargs: the other arguments of `ReplayBuffer`.
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str | float = "max",
        **kwargs: Any,
    ) -> None:
        if "sampler" in kwargs:
            raise ArgumentError("This buffer makes its own sampler. To pass one, use ReplayBuffer.")
        sampler = PrioritizedSampler(alpha=alpha, beta=beta, eps=eps, reduction=reduction)
        super().__init__(sampler=sampler, **kwargs)

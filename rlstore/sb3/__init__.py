"""A replay buffer for Stable-Baselines3, and for scripts that use its buffer alone."""

from rlstore.extras import require

require("stable_baselines3", "sb3", "rlstore.sb3")

from rlstore.sb3.buffer import ReplayBuffer  # noqa: E402

__all__ = ["ReplayBuffer"]

"""Training language models without padding: packed calls, micro-batches and group advantages."""

from rlstore.tokens.advantages import group_advantage
from rlstore.tokens.budget import split_by_budget
from rlstore.tokens.packing import pack, token_log_probs

__all__ = ["group_advantage", "pack", "split_by_budget", "token_log_probs"]

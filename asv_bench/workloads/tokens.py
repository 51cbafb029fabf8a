"""Rollouts of a language model: rows of 256 to 4,096 tokens, and logits over 50,257 words."""

from importlib import import_module

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from asv_bench.workloads import Operation, segments

ROWS, RANKS, BUDGET = 8192, 8, 16_384
VOCABULARY = 50_257
MICRO_BATCH = [100, 30, 250, 132]  # the lengths of the rows whose logits are timed


def lengths(rows: int = ROWS) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(256, 4097, rows))


def ragged(values: Tensor, counts: Tensor) -> Tensor:
    return segments.in_form("Ragged", values, counts.to(values.device))


def split() -> Operation:
    """Split 8,192 rows among 8 ranks, in micro-batches of at most 16,384 tokens."""
    counts, split_by_budget = lengths(), import_module("rlstore.tokens").split_by_budget
    return lambda: split_by_budget(counts, BUDGET, ranks=RANKS)


def pack() -> Operation:
    """Make the arguments of a model's call on 8 rows."""
    counts = lengths(8)
    tokens = ragged(torch.randint(VOCABULARY, (int(counts.sum()),)), counts)
    function = import_module("rlstore.tokens").pack
    return lambda: function(tokens)


def logits_and_ids(passes: str, device: str) -> tuple[Tensor, Tensor]:
    logits = torch.randn(1, sum(MICRO_BATCH), VOCABULARY, device=device)
    ids = torch.randint(VOCABULARY, (sum(MICRO_BATCH),), device=device)
    return logits.requires_grad_(passes != "forward"), ids


def log_probs(passes: str, device: str = "cpu") -> Operation:
    """The log-probabilities of 512 tokens, and perhaps the gradient of their logits."""
    logits, ids = logits_and_ids(passes, device)
    tokens = ragged(ids, torch.tensor(MICRO_BATCH))
    function = import_module("rlstore.tokens").token_log_probs
    return segments.timed(lambda: function(logits, tokens), logits, passes)


def advantage() -> Operation:
    """The advantages of 128 groups of 8."""
    reward, function = torch.rand(128, 8), import_module("rlstore.tokens").group_advantage
    return lambda: function(reward)


def grpo(passes: str, device: str = "cpu") -> Operation:
    """`GRPOLoss` with its KL term on 8 rows, and perhaps its backward pass."""
    counts = lengths(8)
    new, old, reference = (-torch.rand(int(counts.sum()), device=device) for _ in range(3))
    entries = {"log_prob": old, "ref_log_prob": reference, "mask": old < -0.2}
    batch = TensorDict({key: ragged(values, counts) for key, values in entries.items()}, [8])
    batch["advantage"] = torch.randn(8, device=device)
    log_prob = ragged(new.requires_grad_(passes != "forward"), counts)
    loss = import_module("rlstore.losses").GRPOLoss(kl_coeff=0.01)

    def call() -> Tensor:
        terms = loss(log_prob, batch)
        return terms["loss_objective"] + terms["loss_kl"]

    return segments.timed(call, new, passes)

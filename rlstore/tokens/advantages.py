"""Advantages that compare each rollout with the others of its prompt."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlstore.arguments import one_of
from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.operations import describe, is_dense
from rlstore.returns.checks import holds


def group_advantage(reward: Tensor | ArrayLike, *, method: str = "grpo") -> Tensor:
    """How much better each reward is than its group's, for rewards `[n, size]` or `[n, size, 1]`.

    The `method` is one of:

    - `"grpo"`: (r − mean) / (unbiased std + 1e-6) (Shao et al., 2024)
    - `"dr_grpo"`: r − mean (Liu et al., 2025)
    - `"rloo"`: r − the mean of the other members (Ahmadian et al., 2024)

    The result has the shape of `reward`, and is float32 unless that is float64.
    """
    one_of("method", method, ("grpo", "dr_grpo", "rloo"))
    rewards = _checked(reward)
    # The mean of equal floats may differ from them by a rounding error, which "grpo" would
    # magnify. Their differences from one of them are exactly 0.
    shifted = rewards - rewards[:, :1]
    centred = shifted - shifted.mean(1, keepdim=True)
    others = rewards.shape[1] - 1
    if method == "grpo":
        return centred / (centred.norm(dim=1, keepdim=True) / others**0.5 + 1e-6)
    return centred if method == "dr_grpo" else centred * ((others + 1) / others)


def _checked(reward: Tensor | ArrayLike) -> Tensor:
    """`reward` as finite floats of at least single precision, in groups of at least two."""
    if not isinstance(reward, Tensor):
        try:
            reward = torch.tensor(reward)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DtypeError(f"reward must be numbers [groups, size]: {error}") from error
    if not is_dense(reward) or reward.is_complex():
        raise DtypeError(
            f"reward must be a dense tensor of real numbers, but is {describe(reward)} of "
            f"{reward.dtype}. Add up rewards for single tokens with rlstore.ragged.segment_sum."
        )
    if reward.ndim < 2 or reward.shape[2:] not in ((), (1,)) or reward.shape[1] < 2:
        raise ShapeError(
            "reward must have the shape [groups, size] or [groups, size, 1], with a size of at "
            f"least 2, but has {tuple(reward.shape)}. If the members of each group are "
            "consecutive, pass reward.reshape(-1, size)."
        )
    reward = reward.to(torch.promote_types(reward.dtype, torch.float32))
    finite, rule = reward.isfinite(), "reward must be finite"
    if not holds(finite, rule):
        group, member = (~finite).nonzero()[0, :2].tolist()
        raise ArgumentError(
            f"{rule}, but is {reward[group, member].item()} for member {member} of group {group}. "
            "Give a rollout that couldn't be scored a number, or leave its group out."
        )
    return reward

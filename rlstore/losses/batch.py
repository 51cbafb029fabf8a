"""A batch as the losses read it: checked entries, and the weight of each step."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError
from rlstore.ragged.operations import describe, is_dense
from rlstore.returns.checks import as_flags, holds
from rlstore.returns.history import OF_THE_STEP, History, needs_history
from rlstore.schema.keys import Key, NestedKey, listed, show
from rlstore.schema.tensordicts import find_at, new_tensordict


def path_of(key: NestedKey) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return value if value.dtype is dtype else value.to(dtype)


def widened(value: Tensor) -> Tensor:
    """`value`, in float32 if it is in half precision, where a loss would overflow or round away."""
    return value.float() if value.itemsize < 4 and value.is_floating_point() else value


def per_step(value: object, shape: torch.Size, name: Callable[[], str]) -> Tensor:
    """`value` in the batch's `shape`. It may have a last dimension of 1, and no other.

    Half precision becomes float32.
    """
    if not is_dense(value):
        raise DtypeError(f"{name()} must be a dense tensor, but is {describe(value)}.")
    if value.shape == shape:
        return widened(value)
    if value.shape == (*shape, 1):
        return widened(value.squeeze(-1))
    raise ShapeError(
        f"{name()} must have one number for each step, in shape {tuple(shape)} or "
        f"{(*shape, 1)}, but has shape {tuple(value.shape)}. If all its dimensions count steps, "
        "make them the TensorDict's batch_size."
    )


class States:
    """The inputs of networks: the root of a batch, or what is under its "next"."""

    def __init__(self, data: TensorDictBase, prefix: Key = ()) -> None:
        self.data, self.prefix, self.shape = data, prefix, data.batch_size
        self.mask: Tensor | None = None

    def find(self, key: NestedKey) -> Any:
        """The entry, or None."""
        return find_at(self.data, (*self.prefix, key) if type(key) is str else (*self.prefix, *key))

    def get(self, key: NestedKey, fix: str = "") -> Any:
        entry = self.find(key)
        if entry is None:
            keys = listed(map(path_of, self.data.keys(True, True))) or "none"
            message = f"The loss needs {self.name(key)}, but the keys are: {keys}. {fix}"
            raise EntryError(message.rstrip())
        return entry

    def stored(self, key: NestedKey) -> Any:
        """An action or a part of one, as a constant."""
        entry = self.filled(self.get(key), key)
        return entry.detach() if entry.requires_grad else entry

    def filled(self, entry: Any, key: NestedKey) -> Any:
        """An input of a network, in which padded steps have a real step's floats and action mask.

        Masking the output isn't enough: a backward pass multiplies 0 by any NaN that padding gave.
        """
        if self.mask is None:
            return entry
        if type(entry) is TensorDict:
            return entry.named_apply(lambda name, part: self.filled(part, name))
        if not is_dense(entry) or not (entry.is_floating_point() or "action_mask" in path_of(key)):
            return entry
        first = self.mask.flatten().byte().argmax(0, keepdim=True)
        rest = entry.shape[len(self.shape) :]
        real = entry.reshape(self.mask.numel(), *rest).index_select(0, first)[0].detach()
        real = real.nan_to_num(0, 0, 0)  # for a batch without real steps
        return entry.where(self.mask.reshape((*self.shape, *[1] * len(rest))), real)

    def name(self, key: NestedKey) -> str:
        return show((*self.prefix, *path_of(key)))


class Batch:
    """The steps that a loss was called on. Every number read here has the batch's shape.

    Numbers of padded steps read as 0, so that what they hold reaches neither a loss nor a gradient.
    """

    def __init__(self, data: TensorDictBase, reduction: str, prioritized: bool) -> None:
        if not isinstance(data, TensorDictBase):
            raise DtypeError(
                f"A loss takes a TensorDict, but got a {type(data).__name__}. "
                "For a Workspace, pass ws.to_tensordict()."
            )
        if type(data) is not TensorDict:  # a lazy stack would stack an entry at every read
            data = data.to_tensordict()
        self.shape, self.reduction = data.batch_size, reduction
        if not self.shape.numel():
            raise ShapeError(f"The batch has no steps: its batch size is {tuple(self.shape)}.")
        self.now, self.next = States(data), States(data, ("next",))
        self.outcome = self.next  # it has the reward and the flags, whatever `next` becomes
        self._history: History | None = None
        self.mask = self.now.mask = self.next.mask = self._flags(self.now, "step_mask")
        self.weight = None
        if prioritized and self.now.find("priority_weight") is not None:
            self.weight = self.number("priority_weight")
            rule = '"priority_weight" must be finite and at least 0'
            if not holds((self.weight >= 0) & (self.weight < torch.inf), rule):
                raise ArgumentError(f"{rule}, but is {self.weight}.")
        self._shares: dict[torch.dtype, Tensor] = {}

    def remember(self, keys: Collection[NestedKey]) -> None:
        """Make `next` a `History`, if networks that read `keys` need one. Its shape may differ."""
        data = self.now.data
        if not needs_history(data, keys):
            return
        keys = [key for key in keys if path_of(key)[0] != "action"]
        for key in keys:
            for states in (self.now,) if key in OF_THE_STEP else (self.now, self.next):
                states.get(key, "A network reads it.")
        self._history = History(data, keys)
        states = self._history.states
        entries = new_tensordict({"next": states}, states.batch_size, data.device, states.names)
        self.next = States(entries, ("next",))
        self.next.mask = self._flags(self.next, "step_mask")

    def of_next(self, value: Tensor, leading: int = 0) -> Tensor:
        """`value`, which a network gave for `next`, in the batch's shape."""
        return value if self._history is None else self._history.pick(value, leading)

    def number(self, key: NestedKey, fix: str = "") -> Tensor:
        """An entry with one number a step, as a constant."""
        value = per_step(self.now.get(key, fix), self.shape, lambda: self.now.name(key))
        return self.real(value.detach() if value.requires_grad else value)

    def real(self, value: Tensor) -> Tensor:
        """`value`, with 0 at padded steps."""
        return value if self.mask is None else value.masked_fill(~self.mask, 0)

    def action(self, like: object = None) -> Any:
        """The stored action. If `like` is a dense tensor, it must have that shape."""
        action = self.now.stored("action")
        if is_dense(like) and is_dense(action) and action.shape != like.shape:
            raise ShapeError(
                f'"action" has shape {tuple(action.shape)}, but actor_network\'s actions have '
                f"shape {tuple(like.shape)}."
            )
        return action

    def backup(self, next_value: Tensor, gamma: float) -> Tensor:
        """r + γⁿ·V′, with V′ = 0 after termination. n is "steps_to_next_obs", or else 1."""
        next_value = widened(next_value)  # half precision would round a discount near 1 away
        reward = cast(self.number(("next", "reward")), next_value.dtype)
        future = self.real(next_value.masked_fill(self._terminated(), 0))
        if self.now.find("steps_to_next_obs") is None:
            return reward.add(future, alpha=gamma)
        return reward.addcmul(gamma ** self.number("steps_to_next_obs").to(future.dtype), future)

    def reduce(self, terms: Tensor) -> Tensor:
        """One loss from `[*members, *batch]` terms, by the loss's reduction."""
        if self.reduction == "mean":
            return self.mean(terms)
        terms = self.real(terms)
        if self.weight is not None:
            terms = terms * self.weight.to(terms.dtype)
        return terms.sum() if self.reduction == "sum" else terms

    def mean(self, terms: Tensor) -> Tensor:
        """Σ w·term / Σ w over the real steps, and 0 if there are none. Members are averaged."""
        if self.mask is None and self.weight is None:
            return terms.mean()
        total = (self.real(terms) * self._share(terms.dtype)).sum()
        members = terms.numel() // self.shape.numel()
        return total if members == 1 else total / members

    def _share(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._shares:
            weight: Any = self.mask if self.weight is None else self.weight
            weight = weight.to(torch.promote_types(dtype, torch.float32))
            self._shares[dtype] = weight / weight.sum().clamp_min(torch.finfo(weight.dtype).tiny)
        return self._shares[dtype]

    def _flags(self, states: States, key: str) -> Tensor | None:
        entry = states.find(key)
        if entry is None:
            return None
        flags = per_step(entry, states.shape, lambda: states.name(key))
        return flags if flags.dtype is torch.bool else as_flags(states.name(key), flags)

    def _terminated(self) -> Tensor:
        terminated = self._flags(self.outcome, "terminated")
        if terminated is not None:
            return terminated
        done = self._flags(self.outcome, "done")
        if done is None:
            return self.outcome.get("terminated", '("next", "done") would do too.')
        truncated = self._flags(self.outcome, "truncated")
        return done if truncated is None else done & ~truncated

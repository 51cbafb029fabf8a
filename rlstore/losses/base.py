"""What all losses share, and what the off-policy ones add: targets and errors for priorities."""

from collections.abc import Callable
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlstore.arguments import one_of, real
from rlstore.errors import StateError
from rlstore.losses.batch import Batch, cast
from rlstore.losses.networks import is_made_by
from rlstore.losses.targets import hold_statistics, pairs_of
from rlstore.returns.history import OF_THE_STEP
from rlstore.returns.lives import advise_per_agent
from rlstore.schema.keys import NestedKey, as_key, show
from rlstore.schema.tensordicts import new_tensordict, put_entries

Terms = dict[str, Tensor]

# The operators behind `torch.nn.functional`, whose wrappers take longer than they do. 0 is "none".
_OPERATORS: Any = torch._C._nn
DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l2": lambda value, target: _OPERATORS.mse_loss(value, target, 0),
    "l1": lambda value, target: (value - target).abs(),
    "smooth_l1": lambda value, target: _OPERATORS.smooth_l1_loss(value, target, 0, 1.0),
}
_NO_BATCH = torch.Size()


class Loss(nn.Module):
    """The base of all losses: a module from a TensorDict of steps to one of terms and figures."""

    def __init__(self, reduction: str) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, ("mean", "sum", "none"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            advise_per_agent(error, args[0] if args else kwargs.get("data"))
            raise

    @staticmethod
    def _result(terms: Terms) -> TensorDict:
        return new_tensordict(terms, _NO_BATCH)


class OffPolicyLoss(Loss):
    """A loss that regresses Q(s, a) on a bootstrapped target, and writes how far off it was."""

    _history_keys: dict[NestedKey, bool] | None = None  # with whether each must be stored

    def __init__(
        self, gamma: float, loss_function: str, priority_key: object, reduction: str
    ) -> None:
        super().__init__(reduction)
        self.gamma = real("gamma", gamma, 0, 1)
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        self.priority_key = as_key(priority_key)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for _, target in pairs_of(self):
            hold_statistics(target)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert as any module does, but keep the loss's own tensors out of half precision.

        An optimizer's steps would be rounded away from a temperature in half precision.
        """

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_half = result.is_floating_point() and result.itemsize < 4
            return tensor.float().to(result.device) if is_half else result

        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(convert, recurse=False)

    def _device(self) -> torch.device | None:
        return next((parameter.device for parameter in self.parameters()), None)

    def _number(self, value: float) -> Tensor:
        """`value` on the networks' device, in the default float type or else float32."""
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return torch.tensor(value, dtype=dtype, device=self._device())

    def _add_bounds(self, low: Tensor, high: Tensor) -> None:
        """Keep the bounds of an action. Some devices have no float64, so it is the networks'."""
        is_double = any(parameter.dtype is torch.float64 for parameter in self.parameters())
        for name, bound in (("low", low), ("high", high)):
            bound = bound if is_double else bound.float()
            self.register_buffer(name, bound.to(self._device()), persistent=False)

    def _open(self, data: TensorDictBase) -> Batch:
        batch = Batch(data, self.reduction, prioritized=True)
        if data.is_locked:
            raise StateError(
                f"The loss writes {show(self.priority_key)}, but the TensorDict is locked. "
                "Pass data.copy()."
            )
        if self._history_keys:
            needed = self._history_keys.items()
            batch.remember([k for k, must in needed if must or batch.next.find(k) is not None])
        return batch

    def _bootstrap_from(self, *networks: TensorDictModuleBase) -> None:
        """Name the networks that are run on next states, which may need a `History` of those."""
        keys = {key: not is_made_by(net, key) for net in networks for key in net.in_keys}
        self._history_keys = keys if any(key in OF_THE_STEP for key in keys) else None

    def _delayed(self, name: str) -> TensorDictModuleBase:
        """The target of the network `name`, or that network itself if it has none."""
        target = self._modules.get(f"target_{name}")
        return self._modules[name] if target is None else target

    def _distance(self, value: Tensor, target: Tensor) -> Tensor:
        """For each step, and for each critic if `value` has a dimension of them."""
        target = target if target.ndim == value.ndim else target.expand_as(value)
        return DISTANCES[self.loss_function](cast(value, target.dtype), target)

    def _close(
        self, data: TensorDictBase, batch: Batch, value: Tensor, target: Tensor, terms: Terms
    ) -> TensorDict:
        """Write |Q − y|, the largest among the critics, now that nothing else can fail."""
        error = (value.detach() - target).abs_()
        if error.ndim > target.ndim:
            error = error.amax(0)
        error, key = batch.real(error), self.priority_key
        if type(data) is TensorDict and len(key) == 1 and data.device in (None, error.device):
            put_entries(data, {key[0]: error})  # it has the batch's shape
        else:
            data.set(key, error)
        return self._result(terms)

"""The values of discrete actions, as a dense table or as a ragged row for each step."""

import torch
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, RangeError, ShapeError
from rlstore.losses.batch import Batch, cast
from rlstore.losses.spaces import is_seen_within
from rlstore.ragged.operations import describe, is_dense
from rlstore.ragged.segments import Segments, check_same_rows
from rlstore.returns.checks import holds
from rlstore.returns.episodes import is_ragged

_KINDS = {"categorical": False, "one_hot": True, "one-hot": True}


class Encoding:
    """What `action_space` says of actions. None stands for what it leaves open."""

    def __init__(self, space: object) -> None:
        self.one_hot: bool | None = None
        self.count: int | None = None
        self.start = 0
        if isinstance(space, str) and space in _KINDS:
            self.one_hot = _KINDS[space]
        elif hasattr(space, "n") and hasattr(space, "start"):
            self.count, self.start = int(space.n), int(space.start)
        elif space is not None:
            raise ArgumentError(
                'action_space must be a Gymnasium Discrete, "categorical" or "one_hot", '
                f"but is {space!r:.80}."
            )


class ActionValues:
    """Q(s, ·) for each step. A ragged row with no actions has the value 0."""

    def __init__(self, values: Tensor, shape: torch.Size, encoding: Encoding) -> None:
        self.shape, self.encoding = shape, encoding
        self.rows = Segments(values, "action_value") if is_ragged(values) else None
        if self.rows is not None:
            fits = self.rows.batch == shape and self.rows.values.shape[1:].numel() == 1
            self.values = self.rows.values.flatten()
        elif is_dense(values):
            fits = values.ndim > 0 and values.shape[:-1] == shape
            fits = fits and encoding.count in (None, values.shape[-1])
            self.values = values
        else:
            raise DtypeError(f'"action_value" must be a tensor, but is {describe(values)}.')
        if not fits:
            raise ShapeError(
                f'value_network\'s "action_value" must have a row of {encoding.count or "n"} '
                f"values for each step of the batch size {tuple(shape)}, but has shape "
                f"{tuple(values.shape)}."
            )

    def restrict(self, name: str, mask: Tensor) -> Tensor:
        """Put −∞ where `mask` isn't above 0, and return whether each step has an action left."""
        rows = self.rows
        if rows is not None and is_ragged(mask):
            given = Segments(mask, name)
            check_same_rows(rows, given)
            legal = given.values.flatten() > 0
        elif is_dense(mask) and rows is None:
            legal = mask > 0
        else:
            legal = None
        if legal is None or legal.shape != self.values.shape:
            found = f"has shape {tuple(mask.shape)}" if is_dense(mask) else f"is {describe(mask)}"
            wanted = f"shape {tuple(self.values.shape)}" if rows is None else "ragged rows"
            raise ShapeError(
                f'{name} must have a flag for each action, as "action_value" has in its {wanted}, '
                f"but {found}. If it is something else, pass DQNLoss(..., action_mask_key=None)."
            )
        self.values = self.values.where(legal, -torch.inf)
        return legal.any(-1) if rows is None else (rows.sum(legal.long()) > 0).view(self.shape)

    def highest(self) -> Tensor:
        return self.values.amax(-1) if self.rows is None else self.at(self.best())

    def best(self) -> Tensor:
        """The index of the highest value. For an empty row it is 0."""
        rows = self.rows
        if rows is None:
            return self.values.argmax(-1)
        total = len(self.values)
        beaten = self.values < rows.spread(rows.extreme(self.values, "amax", -torch.inf))
        places = torch.arange(total, device=beaten.device) - rows.spread(self._starts(rows))
        first = rows.extreme(places.masked_fill(beaten, total), "amin", total)
        return first.masked_fill(rows.units == 0, 0).view(self.shape)

    def at(self, index: Tensor) -> Tensor:
        rows = self.rows
        if rows is None:
            return self.values.gather(-1, index.unsqueeze(-1)).squeeze(-1)
        places = (self._starts(rows) + index.flatten()).masked_fill(rows.units == 0, -1)
        return torch.constant_pad_nd(self.values, (0, 1))[places].view(self.shape)

    def of_stored(self, batch: Batch) -> Tensor:
        """Q(s, a) of the batch's actions, and 0 at padded steps."""
        return batch.real(self.at(self._index(batch)))

    @staticmethod
    def _starts(rows: Segments) -> Tensor:
        return rows.units.cumsum(0) - rows.units

    def _index(self, batch: Batch) -> Tensor:
        action, one_hot = batch.action(), self.encoding.one_hot
        if not is_dense(action):
            raise DtypeError(f'"action" must be a dense tensor, but is {describe(action)}.')
        if not one_hot and action.shape in (self.shape, (*self.shape, 1)):
            return self._checked(action if action.shape == self.shape else action[..., 0], batch)
        if one_hot is False or self.rows is not None or action.shape != self.values.shape:
            indices = [] if one_hot else [f"indices of shape {tuple(self.shape)}"]
            dense = one_hot is not False and self.rows is None
            rows = [f"one-hot of shape {tuple(self.values.shape)}"] if dense else []
            raise ShapeError(
                f'"action" must be {" or ".join(indices + rows) or "indices, for ragged values"}, '
                f"but has shape {tuple(action.shape)}."
            )
        peak, index = action.max(-1)
        valid = (peak == 1) & (action.count_nonzero(-1) == 1)
        rule = 'A one-hot "action" must have a single 1 in each row'
        if not holds(valid if batch.mask is None else valid | ~batch.mask, rule):
            raise ArgumentError(f"{rule}, but one is {action[batch.real(~valid)][0].tolist()}.")
        return index

    def _checked(self, action: Tensor, batch: Batch) -> Tensor:
        if action.is_floating_point() or action.is_complex():
            raise DtypeError(
                f'"action" must hold integer indices, but is {action.dtype}. Store it as int64.'
            )
        start = self.encoding.start
        index = batch.real(action.long() - start if start else cast(action, torch.int64))
        count = self.values.shape[-1] if self.rows is None else self.rows.units.view(self.shape)
        if isinstance(count, int) and is_seen_within(index, 0, count - 1):
            return index
        valid = (index >= 0) & (index < count)
        rule = '"action" must be one of the actions that value_network rates'
        if not holds(valid if batch.mask is None else valid | ~batch.mask, rule):
            wrong = batch.real(~valid)
            available = count if isinstance(count, int) else int(count[wrong][0])
            raise RangeError(
                f"{rule}, but is {int(action[wrong][0])} at a step with {available} actions, "
                f"counted from {start}."
            )
        return index

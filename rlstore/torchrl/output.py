"""Gives a batch the containers, flags and labels that TorchRL's buffers give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.buffer.core import Core, Drawn
from rlstore.buffer.options import Transform
from rlstore.buffer.output import Finisher
from rlstore.errors import ArgumentError
from rlstore.samplers.trajectory_slices import END, MASK, START, TrajectorySampler
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key
from rlstore.schema.tensordicts import entries_of, put_entries
from rlstore.torchrl.forms import Form, restored

Labels = dict[Any, Any]
"""What a sampler says of a batch, by TorchRL's keys, which may be nested."""


@dataclass
class Style:
    """What a buffer of this module knows beyond what any buffer does. A pickle keeps it."""

    ndim: int = 1
    dim_extend: int = 0
    collate_fn: Callable[[Any], Any] | None = None
    as_list: bool = False  # whether `collate_fn` is given a list of items
    generations: bool = False  # whether every sample has them
    form: Form | None = None
    names: tuple[str | None, ...] = ()  # of an item's own batch dimensions
    written_before: int = 0  # items that count as written, although the buffer was emptied since


class StyledFinisher(Finisher):
    """A `Finisher` for TorchRL's conventions. If `labelled`, the labels are put in the batch."""

    def __init__(self, core: Core, transform: Transform | None, labelled: bool) -> None:
        super().__init__(core.options, core.storage.memory.device, transform)
        self.style, self._labelled = Style(), labelled
        self._slices = core.sampler if isinstance(core.sampler, TrajectorySampler) else None

    def sample(self, drawn: Drawn, ahead: bool = False) -> tuple[object, Labels]:
        batch, info = self.items(drawn, ahead)
        if isinstance(batch, TensorDictBase) and (self._slices or not self._labelled):
            batch.exclude(*drawn.draw.info, inplace=True)
        labels: Labels = info
        if self._slices:
            labels = _slice_labels(self._slices, batch, info, drawn.stored or drawn.schema)
        shown = self.presented(batch, labels, bool(self._slices) or self.style.generations, True)
        if self._slices:
            labels["index"] = (labels["index"][..., 0],)
        return shown, labels

    def presented(self, batch: Any, labels: Labels, missing: bool, several: bool) -> Any:
        """A batch, or one item, as the caller gets it. `missing` says that it lacks the labels."""
        style = self.style
        if style.names and isinstance(batch, TensorDictBase) and batch.ndim >= len(style.names):
            batch.names = [*batch.names[: -len(style.names)], *style.names]
        if self._labelled and missing:
            _label(batch, labels)
        if style.collate_fn is None or not several:
            batch = restored(style.form, batch)
        elif style.as_list:
            items = batch if isinstance(batch, list) else batch.unbind(0)
            batch = style.collate_fn([restored(style.form, item) for item in items])
        else:
            batch = style.collate_fn(restored(style.form, batch))
        if self.transform is not None:
            if (batch := self.transform(batch)) is None:
                raise ArgumentError("The transform returned None. Have it return the batch.")
            if self._labelled and isinstance(batch, TensorDictBase):
                # A transform that selects keys mustn't lose them.
                kept = batch.keys(include_nested=True)
                _label(batch, {key: value for key, value in labels.items() if key not in kept})
        return batch


def _label(batch: object, labels: Labels) -> None:
    """Put `labels` in `batch`, each repeated over the batch dimensions that it lacks."""
    if not isinstance(batch, TensorDictBase):
        return
    shape = batch.batch_size
    for key, value in labels.items():
        if value.ndim < len(shape) and value.shape == shape[: value.ndim]:
            value = value.reshape(*value.shape, *[1] * (len(shape) - value.ndim)).expand(shape)
        *above, name = (key,) if isinstance(key, str) else key
        group = _stored(batch, above)
        if type(group) is TensorDict and _fits(group, value):
            put_entries(group, {name: value})
        elif value.shape[: len(shape)] == shape:
            batch.set(key, value)


def _stored(batch: Any, key: Sequence[str]) -> Any:
    """`batch.get(key, None)`, without the cost of its checks."""
    for name in key:
        batch = entries_of(batch).get(name) if isinstance(batch, TensorDictBase) else None
    return batch


def _fits(batch: TensorDict, value: Tensor) -> bool:
    """Whether `value` can be put in `batch` unchecked."""
    placed = batch.device in (None, value.device) and not batch.is_locked
    return placed and value.shape[: batch.ndim] == batch.batch_size


def _slice_labels(
    sampler: TrajectorySampler, batch: Any, info: dict[str, Tensor], schema: Schema
) -> Labels:
    """TorchRL's flags for the slices that `info` describes, joined with those in `batch`."""
    labels: Labels = dict(info)
    starts, ends = labels.pop(START), labels.pop(END).unsqueeze(-1)
    labels["index"] = labels["index"].unsqueeze(-1)
    if MASK in labels:
        labels["collector", "mask"] = labels.pop(MASK)

    def mark(key: Key, marks: Tensor, always: bool = True) -> None:
        stored = _stored(batch, key)
        if stored is not None:
            marks = marks.reshape(*starts.shape, *[1] * (stored.ndim - starts.ndim))
            labels[_plain(key)] = torch.logical_or(stored, marks).to(stored.dtype)
        elif always and key not in schema.fields:  # else `keys=` has left it out
            labels[_plain(key)] = marks.clone()

    if sampler.in_rows:
        if sampler.slice_end_key:
            labels[_plain(sampler.slice_end_key)] = ends
    elif key := sampler.truncated_key:
        mark(key, ends)
        mark((*key[:-1], "done"), ends)
        mark((*key[:-1], "terminated"), torch.zeros_like(ends))
    if sampler.init_key:
        mark(sampler.init_key, starts, always=False)
    return labels


def _plain(key: Key) -> str | Key:
    return key if len(key) > 1 else key[0]

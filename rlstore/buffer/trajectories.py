"""What a buffer does for the slice samplers of `rlstore.torchrl`.

It tells them how many environments a write has, and marks their slices in a batch.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.arguments import warn
from rlstore.buffer.core import Core, Drawn
from rlstore.buffer.inputs import Incoming
from rlstore.buffer.options import Transform
from rlstore.buffer.output import Finisher
from rlstore.errors import Error, ShapeError
from rlstore.samplers.trajectories import UNKNOWN, Trajectories
from rlstore.samplers.trajectory_slices import END, MASK, START, SliceSampler
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, as_nested_key
from rlstore.schema.parts import on_host
from rlstore.schema.tensordicts import find_at, put_entries
from rlstore.slots.ring import BACK
from rlstore.storage.base import Storage
from rlstore.storage.links import BROKEN, Basis
from rlstore.storage.relinking import links_of, ring_of

T = TypeVar("T")
Labels = dict[Any, Any]
"""What a sampler says of a batch, by TorchRL's keys, which may be nested."""


def write_in_turns(core: Core, write: Callable[[object], T], data: object) -> T:
    """`write(data)`, if it has steps of as many environments as the stored ones are from."""
    assert isinstance(core.sampler, SliceSampler)
    trajectories = core.sampler.trajectories
    known, stride = trajectories.stride, _stride(data) if isinstance(data, Incoming) else 1
    if stride and stride != known:
        if len(core.slots) and known != UNKNOWN:
            raise ShapeError(
                f"The stored steps are from {known} environments, but this write has {stride}. "
                "Nothing was written.\nFor slices, every write has the same environments, in the "
                "same order."
            )
        trajectories.stride = stride
    return write(data)


def _stride(items: Incoming) -> int:
    """How many environments take turns in `items`. It is 0 if there are no items."""
    streams = items.streams
    if not streams.any():
        return min(len(streams), 1)
    return _turns(streams, lambda: ("stream",) in items.leaves(lambda: None))


def _turns(streams: np.ndarray, told_apart: Callable[[], bool]) -> int:
    """How many `streams` take turns. If they don't, 1 will do for steps that are `told_apart`."""
    stride = len(np.unique(streams))
    if (streams[stride:] == streams[:-stride]).all():
        return stride
    if told_apart():
        return 1
    raise ShapeError(
        "These steps are from several environments that don't take turns. Nothing was written.\n"
        "Use rlstore.SliceSampler, which follows each of them."
    )


def environments_in(storage: Storage, trajectories: Trajectories) -> int:
    """How many environments take turns in steps that were written for another sampler.

    Their streams say so, if those were kept. Otherwise they must be seen to be one environment's.
    """
    contents, slots = storage.contents, storage.slots.by_age()
    if contents is None or len(slots) < 2:
        return 1
    stream = contents.schema.fields.get(("stream",))
    named = trajectories.has_ids(contents.schema) or stream is not None
    streams = storage.streams(slots)
    if stream and stream.spec.is_one_integer and not storage.linked:
        streams = on_host(contents.read_dense(("stream",), slots)).ravel()
    if (stride := _turns(streams, lambda: named)) > 1 or named:
        return stride
    ring_of(contents)
    advice = (
        "For several, write them as [environments, time] to a storage of rlstore.torchrl with "
        "ndim=2, or name their ids in traj_key=."
    )
    try:
        back = links_of(contents)[slots, BACK] if Basis(contents.schema).guards else None
    except Error:  # they lack what links are made from
        back = None
    if back is None and not storage.linked:
        warn(
            "These steps have no ids, and no next observations that show which follows which, so "
            f"they are taken to be one environment's.\n{advice}"
        )
    if back is not None and (broken := np.count_nonzero(back[1:] == BROKEN)) > (back > 0).sum():
        raise ShapeError(
            f"{broken} of these {len(slots)} steps don't continue the step before them, so they "
            f"aren't one environment's, and slices would join different ones.\n{advice}"
        )
    return 1


class SliceFinisher(Finisher):
    """A `Finisher` that sets the flags of the slices that `rlstore.torchrl`'s samplers draw."""

    def __init__(self, core: Core, transform: Transform | None) -> None:
        super().__init__(core.options, core.storage.memory.device, transform)
        self._slices = core.sampler if isinstance(core.sampler, SliceSampler) else None

    def items(self, drawn: Drawn, ahead: bool = False) -> tuple[object, Labels]:
        batch, labels = super().items(drawn, ahead)
        if self._slices is None or START not in labels:  # the items were named, not drawn
            return batch, labels
        if isinstance(batch, TensorDictBase):
            batch.exclude(*drawn.draw.info, inplace=True)
        labels = _slice_labels(self._slices, batch, labels, drawn.stored or drawn.schema)
        self._mark(batch, labels)
        return batch, labels

    def _mark(self, batch: object, labels: Labels) -> None:
        put_labels(batch, labels)


def put_labels(batch: object, labels: Labels) -> None:
    """Put `labels` in `batch`, each repeated over the batch dimensions that it lacks."""
    if not isinstance(batch, TensorDictBase):
        return
    shape = batch.batch_size
    for key, value in labels.items():
        if value.ndim < len(shape) and value.shape == shape[: value.ndim]:
            value = value.reshape(*value.shape, *[1] * (len(shape) - value.ndim)).expand(shape)
        *above, name = (key,) if isinstance(key, str) else key
        group = find_at(batch, tuple(above))
        if type(group) is TensorDict and _fits(group, value):
            put_entries(group, {name: value})
        elif value.shape[: len(shape)] == shape:
            batch.set(key, value)


def _fits(batch: TensorDict, value: Tensor) -> bool:
    """Whether `value` can be put in `batch` unchecked."""
    placed = batch.device in (None, value.device) and not batch.is_locked
    return placed and value.shape[: batch.ndim] == batch.batch_size


def _slice_labels(
    sampler: SliceSampler, batch: Any, info: dict[str, Tensor], schema: Schema
) -> Labels:
    """TorchRL's flags for the slices that `info` describes, joined with those in `batch`."""
    labels: Labels = dict(info)
    starts, ends = labels.pop(START), labels.pop(END).unsqueeze(-1)
    if MASK in labels:
        labels["collector", "mask"] = labels.pop(MASK)

    def mark(key: Key, marks: Tensor, always: bool = True) -> None:
        stored = find_at(batch, key)
        if stored is not None:
            marks = marks.reshape(*starts.shape, *[1] * (stored.ndim - starts.ndim))
            labels[as_nested_key(key)] = torch.logical_or(stored, marks).to(stored.dtype)
        elif always and key not in schema.fields:  # else `keys=` has left it out
            labels[as_nested_key(key)] = marks.clone()

    if sampler.in_rows:
        if sampler.slice_end_key:
            labels[as_nested_key(sampler.slice_end_key)] = ends
    elif key := sampler.truncated_key:
        mark(key, ends)
        mark((*key[:-1], "done"), ends)
        mark((*key[:-1], "terminated"), torch.zeros_like(ends))
    if sampler.init_key:
        mark(sampler.init_key, starts, always=False)
    return labels

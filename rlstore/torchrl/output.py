"""Gives a batch the containers, flags and labels that TorchRL's buffers give it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase

from rlstore.buffer.core import Core, Drawn
from rlstore.buffer.options import Transform
from rlstore.buffer.output import transformed
from rlstore.buffer.trajectories import Labels, SliceFinisher, put_labels
from rlstore.torchrl.forms import Form, restored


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
    environments: int = 0  # of each write with `ndim` > 1: 0 before the first, -1 if that varied
    written_before: int = 0  # items that count as written, although the buffer was emptied since

    @property
    def is_needed(self) -> bool:
        """Whether it holds an argument that a buffer of the root would ignore."""
        return self.ndim > 1 or self.dim_extend > 0 or self.collate_fn is not None


class StyledFinisher(SliceFinisher):
    """A `Finisher` for TorchRL's conventions. If `labelled`, the labels are put in the batch."""

    def __init__(self, core: Core, transform: Transform | None, labelled: bool) -> None:
        super().__init__(core, transform)
        self.style, self._labelled = Style(), labelled

    def _mark(self, batch: object, labels: Labels) -> None:
        labels["index"] = labels["index"].unsqueeze(-1)  # `presented` puts them in the batch

    def sample(self, drawn: Drawn, ahead: bool = False) -> tuple[object, Labels]:
        batch, labels = self.items(drawn, ahead)
        if isinstance(batch, TensorDictBase) and not (self._slices or self._labelled):
            batch.exclude(*drawn.draw.info, inplace=True)
        shown = self.presented(batch, labels, bool(self._slices) or self.style.generations, True)
        if self._slices:
            labels["index"] = (labels["index"][..., 0],)
        return shown, labels

    def presented(self, batch: Any, labels: Labels, missing: bool, several: bool) -> Any:
        """A batch, or one item, as the caller gets it: labelled, in its containers and transformed.

        `missing` says that the labels aren't in it yet, and `several` that it is a batch.
        """
        style = self.style
        if style.names and isinstance(batch, TensorDictBase) and batch.ndim >= len(style.names):
            batch.names = [*batch.names[: -len(style.names)], *style.names]
        if self._labelled and missing:
            put_labels(batch, labels)
        if style.collate_fn is None or not several:
            batch = restored(style.form, batch)
        elif style.as_list:
            items = batch if isinstance(batch, list) else batch.unbind(0)
            batch = style.collate_fn([restored(style.form, item) for item in items])
        else:
            batch = style.collate_fn(restored(style.form, batch))
        if self.transform is not None:
            batch = transformed(self.transform, batch)
            if self._labelled and isinstance(batch, TensorDictBase):
                # A transform that selects keys mustn't lose them.
                kept = batch.keys(include_nested=True)
                put_labels(batch, {key: value for key, value in labels.items() if key not in kept})
        return batch

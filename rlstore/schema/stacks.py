"""Stacks of frames that don't lie along an entry's first dimension, one frame to each position."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlstore import kernels
from rlstore.schema.arrays import Array, numpy_dtype
from rlstore.schema.dense import DenseField
from rlstore.schema.field import Field, Output, Spec
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Leaf
from rlstore.schema.parts import Part, PartData, Payload

_MOST_UNROLLED = 48  # words in a pixel of a stack, up to which a loop is compiled for its layout


class StackedField(Field):
    """A dense entry whose frames are stacked or joined along one dimension, as `spec.stack` says.

    Its one part is `[frames, *the shape of a frame]`, so that a storage finds each frame whole.
    """

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        super().__init__(spec, device)
        (frames, dim), shape = spec.stack, spec.unit
        if frames < 1 or not 0 <= dim < len(shape) or shape[dim] % frames:
            raise ValueError(f"{spec.shape_text} isn't a stack of {frames} along dimension {dim}")
        frame = (*shape[:dim], shape[dim] // frames, *shape[dim + 1 :])
        self.parts = (Part((frames, *frame), spec.dtype),)
        self._dense = DenseField(spec.plain, device)
        # A stack is `[runs, frames, width]`: each frame gives `width` elements in its turn.
        self._layout = math.prod(shape[:dim]), frames, math.prod(frame[dim:])

    @classmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        return DenseField.infer(key, leaf, dims)

    def encode(self, leaf: Leaf, payload: Payload) -> None:
        self._dense.encode(leaf, payload)
        payload[-1] = self._apart(payload[-1])  # type: ignore[arg-type]

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Array | None:
        if (stacks := self._dense.as_it_is(value, batch)) is None:
            return None
        if not isinstance(stacks, Tensor):
            stacks = np.asarray(stacks, numpy_dtype(self.dtype))
        return self._apart(stacks) if batch else self._apart(stacks[None])[0]

    def _apart(self, stacks: Array) -> Array:
        frames = _swapped(stacks, *self._layout, joins=False)
        return frames.reshape(len(stacks), *self.parts[0].shape)

    def decode(self, parts: Iterator[PartData], batch: torch.Size, output: Output) -> Tensor:
        stacks = self.plain_part(parts)
        return output.tensor(stacks.reshape((*batch, *self._dense.shape)), self.dtype)

    def plain_part(self, parts: Iterator[PartData]) -> Array:
        frames: Array = next(parts)  # type: ignore[assignment]
        stacks = _swapped(frames, *self._layout, joins=True)
        return stacks.reshape((len(frames), *self._dense.shape))


def _swapped(array: Array, runs: int, frames: int, width: int, joins: bool) -> Array:
    """Turn items of `[runs, frames, width]` into `[frames, runs, width]`, or back if `joins`."""
    if runs == 1 or frames == 1:
        return array
    array = array.reshape(len(array), *((frames, runs) if joins else (runs, frames)), width)
    if isinstance(array, Tensor):
        return array.transpose(1, 2).contiguous()
    word = math.gcd(width * array.itemsize, 8)
    words = width * array.itemsize // word
    if not (array.size and frames * words <= _MOST_UNROLLED):
        return np.ascontiguousarray(array.swapaxes(1, 2))
    # NumPy moves a few bytes at a time at a tenth of the speed of this loop.
    source = np.require(array, requirements=["C", "W"]).reshape(-1).view(f"u{word}")
    out = np.empty_like(source)
    loop = kernels.stacks.join if joins else kernels.stacks.part
    loop(source, runs, (0,) * frames, (0,) * words, out)
    return out.view(array.dtype)

"""`Leaf`: the values of one key in a batch, as a dense tensor, as packed rows or as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from tensordict import NonTensorData, NonTensorStack
from torch import Tensor

from rlstore.errors import DtypeError, ShapeError
from rlstore.lazy import Deferred
from rlstore.ragged.layout import Packed, row_shapes, unpack_rows, with_dims
from rlstore.schema.cast import exact_cast
from rlstore.schema.cells import NONE, Cell
from rlstore.schema.keys import Key

if TYPE_CHECKING:
    from rlstore.ragged import packed
else:
    packed = Deferred("rlstore.ragged.packed")

ABSENT: object = type("Absent", (), {"__repr__": lambda _: "ABSENT"})()
"""The edge features of a graph without edges: an empty row if the key exists, else nothing."""

TextEntry: TypeAlias = NonTensorData | NonTensorStack
"""Strings or other Python values, as a TensorDict holds them."""


class Branch(NamedTuple):
    """The batch of a TensorDict within one item."""

    shape: tuple[int, ...] = ()  # the sizes of its batch dimensions
    members: int = 0  # if it is a lazy stack of so many unlike members, which are keys "0", "1", …


class Whole:
    """A value whose elements are Python objects, each stored whole, whatever is in it."""

    def __init__(self, value: object) -> None:
        self.value = value


class Varying:
    """A value that is ragged in dimension `dim` of an element, whatever its size this time."""

    def __init__(self, value: object, dim: int) -> None:
        self.value, self.dim = value, dim


@dataclass(slots=True, eq=False, repr=False)
class Leaf:
    """A value for each element of `batch`. It may share the user's memory and graph.

    `data` is one of:
    - a strided tensor `[*batch, *element]`;
    - `Packed` ragged or sparse rows, row-major;
    - text: a flat list of cells, which are strings or other Python values;
    - None, when every element is an empty sequence, so that dtype and rank are unknown.
    """

    data: Tensor | Packed | list[Cell] | None
    batch: tuple[int, ...]
    python: bool = False  # written as Python numbers, which have no dtype of their own
    carried: bool = False  # the value named its varying dimensions; they weren't guessed
    absent: bool = False  # only None, or the features of no edges: the key is optional
    branches: tuple[Branch, ...] = ()  # those above it, outermost first, if any has a batch

    @property
    def kind(self) -> str:
        """One of "dense", "ragged", "sparse" and "text"."""
        if isinstance(self.data, Tensor):
            return "dense"
        if isinstance(self.data, list):
            return "text"
        return "ragged" if self.data is None or self.data.indices is None else "sparse"

    @property
    def rows(self) -> Packed:
        """The data of a leaf that is known to be ragged or sparse."""
        assert isinstance(self.data, Packed)
        return self.data

    @property
    def cells(self) -> list[Cell]:
        """The data of a leaf that is known to be text."""
        assert isinstance(self.data, list)
        return self.data

    @property
    def tensor(self) -> Tensor | None:
        """The tensor that has its numbers, dense or packed. It is None if it has no numbers."""
        data = self.data
        return (
            data.values if isinstance(data, Packed) else data if isinstance(data, Tensor) else None
        )

    def numbers(self) -> Tensor:
        """`tensor`, which it must have."""
        if (tensor := self.tensor) is not None:
            return tensor
        if self.data is None:
            raise ShapeError(
                "is an empty sequence, which shows no dtype or shape.\n"
                "The first time, pass an empty array, such as np.zeros((0, 3), np.float32)."
            )
        raise DtypeError(f"is {self.what}, where numbers are expected.")

    @property
    def has_objects(self) -> bool:
        """Whether it is text with a value that isn't a string."""
        return isinstance(self.data, list) and bytes in map(type, self.data)

    @property
    def what(self) -> str:
        """Its kind, for an error."""
        if not self.has_objects:
            return self.kind
        return "None" if NONE in self.cells else "a list of Python values, or bytes"

    @property
    def is_empty_lists(self) -> bool:
        """Whether each element is an empty list, or the tensor that a TensorDict makes of one."""
        if isinstance(self.data, Tensor):
            return self.data.shape[len(self.batch) :] == (0,)
        return self.data is None

    def filled(self, cell: Cell) -> "Leaf":
        """Text with this batch, whose every element is `cell`."""
        return replace(self, data=[cell] * math.prod(self.batch))

    def dtype(self, key: Key) -> torch.dtype:
        """The dtype that a first write of this numeric leaf fixes."""
        dtype = self.numbers().dtype
        if self.python and dtype.is_complex:
            return torch.complex64
        if self.python and (dtype.is_floating_point or key[-1:] == ("reward",)):
            return torch.float32
        return dtype

    def shapes(self) -> set[tuple[int, ...]]:
        """The distinct shapes of the elements of a numeric leaf."""
        if isinstance(self.data, Packed):
            return set(map(tuple, row_shapes(self.data).tolist()))
        return {(0,) if self.data is None else tuple(self.numbers().shape[len(self.batch) :])}

    def dense(self) -> Tensor:
        """A strided leaf as `[*batch, *element]`, if its elements have one shape."""
        if isinstance(self.data, Tensor):
            return self.data
        if not isinstance(self.data, Packed) or self.kind != "ragged":
            raise DtypeError(f"is {self.kind}, where a dense value is expected.")
        shapes = self.shapes()
        if len(shapes) != 1:
            raise ShapeError(f"has elements of several shapes, such as {sorted(shapes)[:2]}.")
        return torch.stack(unpack_rows(self.data)).reshape(*self.batch, *shapes.pop())

    def packed(self, dims: tuple[int, ...]) -> Packed:
        """A strided leaf as rows that vary in `dims`."""
        if isinstance(self.data, Packed):
            return with_dims(self.data, dims)
        values = self.numbers()
        shape = values.shape[len(self.batch) :]
        if max(dims) >= len(shape):
            raise ShapeError(f"has shape {tuple(shape)}, so dimension {max(dims)} can't vary.")
        return packed.pack_dense(values.reshape(math.prod(self.batch), *shape), dims)


def text_entry(values: Sequence[object], batch: tuple[int, ...]) -> TextEntry:
    """Flat strings or other Python values, as a TensorDict entry of batch size `batch`."""
    if not batch or not values:
        return NonTensorData(values[0] if values else "", batch_size=batch)
    if len(batch) == 1:
        return NonTensorStack(*values)
    step = len(values) // batch[0]
    starts = range(0, len(values), step)
    return NonTensorStack(*[text_entry(values[at : at + step], batch[1:]) for at in starts])


def cast_leaf(leaf: Leaf, dtype: torch.dtype) -> Leaf:
    """A numeric leaf as `dtype`, if that keeps its values."""
    values = exact_cast(leaf.numbers(), dtype)
    data = replace(leaf.data, values=values) if isinstance(leaf.data, Packed) else values
    return replace(leaf, data=data)

"""What every kind of entry provides: checks on the way in, and a value on the way out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlstore.arguments import warn
from rlstore.errors import DtypeError, ShapeError
from rlstore.schema.arrays import Array, dtype_name, to_numpy, to_tensor
from rlstore.schema.cast import exact_cast, spoilt_by_float32
from rlstore.schema.keys import Key, declaration, show
from rlstore.schema.leaves import Branch, Leaf, TextEntry
from rlstore.schema.parts import Part, PartData, Payload, Rows

if TYPE_CHECKING:
    from rlstore.schema.blocks import Unpacked


class Spec(NamedTuple):
    """The description of one entry, the same in buffers, workspaces and collectors.

    `shape` is that of one element, without batch dimensions. Text is UTF-8, and has shape `()`.
    """

    key: Key
    kind: str  # "dense", "ragged", "sparse", "text", "object", or another name in `gate.KINDS`
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None where the size varies
    sparse_dim: int = 0
    branches: tuple[Branch, ...] = ()  # for `keep_batch_dims`: one for each TensorDict above it
    stack: tuple[int, int] = (1, 0)  # for a kind that keeps frames apart: how many, and along what

    @classmethod
    def text(cls, key: Key) -> "Spec":
        return cls(key, "text", torch.uint8, ())

    @property
    def is_numeric(self) -> bool:
        return self.kind not in ("text", "object")

    @property
    def is_one_number(self) -> bool:
        """Whether an element is a single number, as with the shapes `()` and `(1,)`."""
        return self.kind == "dense" and all(size == 1 for size in self.shape)

    @property
    def is_one_integer(self) -> bool:
        """Whether an element is a single integer or flag."""
        return self.is_one_number and not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def plain(self) -> "Spec":
        """The entry as its user sees it, whichever way its frames are stored."""
        if self.kind not in ("stacked", "lz4"):
            return self
        return self._replace(kind="ragged" if self.varying else "dense", stack=(1, 0))

    @property
    def varying(self) -> tuple[int, ...]:
        """The dimensions whose size varies."""
        return tuple(dim for dim, size in enumerate(self.shape) if size is None)

    @property
    def unit(self) -> tuple[int, ...]:
        """The sizes that don't vary."""
        return tuple(size for size in self.shape if size is not None)

    @property
    def dtype_text(self) -> str:
        return {"text": "str", "object": "object"}.get(self.kind) or dtype_name(self.dtype)

    @property
    def shape_text(self) -> str:
        return str(self.shape).replace("None", "*")


class Output:
    """Makes the tensors of one sample, on the storage's device. Subclasses move them to another."""

    __slots__ = ("device", "offsets", "unpacked")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Jagged entries with equal lengths must share one offsets object to be added.
        self.offsets: dict[bytes, tuple[Tensor, int, int]] = {}
        self.unpacked: dict[object, Unpacked] = {}  # what compressed entries leave for their twins

    tensor = staticmethod(to_tensor)

    numbers = staticmethod(torch.from_numpy)
    """Host bookkeeping, such as offsets, as a tensor beside the values."""

    later = numbers
    """Like `numbers`, but the tensor may have no values until `finish` is called."""

    def moved(self, values: Array, dim: int, dtype: torch.dtype) -> Tensor:
        """A copy of `values` with dimension 0 at `dim`. Its values may wait for `finish`."""
        order = (*range(1, dim + 1), 0, *range(dim + 1, values.ndim))
        if isinstance(values, Tensor):
            return self.tensor(values.permute(order).contiguous(), dtype)
        return self.tensor(values.transpose(order).copy(), dtype)  # several times torch's speed

    def finish(self) -> None:
        """Fill the tensors whose values were put off. Call this before the sample is read."""


class Field(ABC):
    """Converts one entry between users' values and stored parts, and holds it to its spec.

    A new kind of entry is a subclass, listed in `gate.KINDS`.
    `device` is where parts go: a torch device, or None for NumPy arrays.
    """

    parts: tuple[Part, ...]

    def __init__(self, spec: Spec, device: torch.device | None) -> None:
        self.spec = spec
        self.dtype = spec.dtype
        self.device = device
        self._warns = spec.dtype is torch.float32

    def allow_rounding(self) -> None:
        """Stop warning of Python floats that float32 spoils: the user knows."""
        self._warns = False

    def check_rounding(self, leaf: Leaf) -> None:
        """Warn, once, if storing the Python floats of `leaf` changes a whole number."""
        if not (self._warns and leaf.python) or (values := leaf.tensor) is None:
            return
        if (number := spoilt_by_float32(values)) is not None:
            name = show(self.spec.key) if self.spec.key else "()"
            warn(
                f"{show(self.spec.key)} has the Python float {number!r}, which is stored as "
                f"{float(np.float32(number))!r}, since its dtype is float32.\nTo keep such "
                f"numbers, make the storage with dtypes={{{name}: torch.float64}}."
            )
            self.allow_rounding()

    @classmethod
    def claims(cls, key: Key, leaf: Leaf) -> bool:
        """Whether a first write stores `leaf` as this kind, and not as the kind that it came as."""
        return False

    @classmethod
    @abstractmethod
    def infer(cls, key: Key, leaf: Leaf, dims: tuple[int, ...] | None) -> Spec:
        """The spec that a first write fixes. `dims` is the key's `ragged=` declaration."""

    @abstractmethod
    def encode(self, leaf: Leaf, payload: Payload) -> None:
        """Check `leaf` against the spec, and append its parts, with one flat batch dimension.

        Extents may still be a tensor: those of all fields are fetched together.
        """

    @abstractmethod
    def decode(
        self, parts: Iterator[PartData], batch: torch.Size, output: Output
    ) -> Tensor | TextEntry:
        """Consume this field's parts, which nothing else refers to, and build the entry."""

    def as_it_is(self, value: object, batch: tuple[int, ...]) -> Array | Rows | None:
        """The field's only part, if a user's `value` can be stored without conversion.

        This is the fast path, and optional: None leaves the value to `encode`. For one item,
        `batch` is empty, and a fixed part has no batch dimension.
        """
        return None

    def plain_part(self, parts: Iterator[PartData]) -> PartData:
        """The one part that a dense or ragged entry would have if it were stored as `spec.plain`.

        This field's parts are taken from `parts`, and aren't changed.
        """
        return next(parts)

    def frames(self, part: PartData) -> PartData:
        """The part of some stacks, with a row for each of their frames. It shares their memory."""
        assert not isinstance(part, Rows)
        return part.reshape(len(part) * part.shape[1], *part.shape[2:])

    def _array(self, values: Tensor, dtype: torch.dtype) -> Array:
        values = exact_cast(values.detach() if values.requires_grad else values, dtype)
        if self.device is None:
            return to_numpy(values)
        # Values on the host go to the device later, all in one copy.
        return (values if values.is_cpu else values.to(self.device)).resolve_conj().resolve_neg()

    def _expect(self, leaf: Leaf, *kinds: str) -> None:
        if leaf.kind not in kinds:
            raise DtypeError(
                f"is {leaf.what}, but this storage holds it as {self.spec.kind}.\n"
                "Convert it to the form that the first write had."
            )

    def _check_shapes(self, shapes: set[tuple[int, ...]]) -> None:
        """Refuse any of `shapes` that the spec doesn't allow."""
        spec = self.spec
        for shape in sorted(shapes):
            fault = f"has shape {shape}, but this storage holds {spec.shape_text}."
            if len(shape) != len(spec.shape):
                raise ShapeError(
                    f"{fault}\nThe first write fixed its rank, and nothing is broadcast: "
                    "reshape it. add() takes one item, and extend() a batch."
                )
            dims = {dim for dim, size in enumerate(shape) if size != spec.shape[dim]}
            if dims - set(spec.varying):
                fix = declaration(spec.key, dims | set(spec.varying))
                if spec.varying:  # which may have been a guess
                    only = dims - set(spec.varying)
                    fix += f", or {declaration(spec.key, only)} if nothing else varies"
                raise ShapeError(
                    f"{fault}\nIf its size varies, declare it when you make the storage: {fix}."
                )


def flat_batch(values: Tensor, batch: tuple[int, ...]) -> Tensor:
    """`[*batch, *rest]` as `[n, *rest]`."""
    if len(batch) == 1:
        return values
    return values.reshape(math.prod(batch), *values.shape[len(batch) :])

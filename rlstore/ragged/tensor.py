"""`Ragged`: a batch, of any shape, of tensors whose sizes differ."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from rlstore.arguments import whole
from rlstore.errors import ArgumentError, DtypeError, ShapeError, UnsupportedError
from rlstore.ragged import dispatch, operations, tensordicts
from rlstore.ragged.jagged import check_jagged, jagged_of, jagged_values
from rlstore.ragged.layout import (
    NEVER_UNPICKLED,
    Packed,
    concat,
    offsets_of,
    row_shapes,
    span_of,
    take_rows,
    units_of,
    unpack_rows,
)
from rlstore.ragged.packed import pack_nested, pack_rows
from rlstore.ragged.padding import pad, unmask, unpad
from rlstore.ragged.tracing import tracing


class Ragged(Tensor, operations.Ours):
    """A read-only batch of tensors, its *rows*, whose sizes differ.

    `shape` is the batch shape alone, so a Ragged sits in a TensorDict and follows its indexing,
    reshaping and joining. Those only rearrange a tensor of row numbers: the rows stay in one
    shared pool until they are read. Arithmetic and the usual layers act on each row.
    Build one with `from_list`, `from_nested` or `from_padded`.
    """

    _pool: Packed
    _starts: Tensor | None  # where each of the pool's rows begins; None if they lie end to end
    _picks: Tensor | None  # the pool's row for each batch element; None for all of them in order
    _batch: torch.Size

    def __new__(cls, *args: object, **kwargs: object) -> "Ragged":
        raise UnsupportedError("Use Ragged.from_list, Ragged.from_nested or Ragged.from_padded.")

    @staticmethod
    def from_list(
        rows: Sequence[Tensor],
        batch_size: Sequence[int] | None = None,
        *,
        dims: int | Sequence[int] | None = None,
    ) -> "Ragged":
        """Copy strided or sparse COO `rows`, listed in row-major order of `batch_size`.

        `dims` are the dimensions of a row that count as varying: by default those that differ,
        or else dimension 0.
        """
        if not isinstance(rows, (list, tuple)):
            raise ArgumentError(f"rows must be a list of tensors, but is a {type(rows).__name__}.")
        if batch_size is None:
            batch_size = (len(rows),)
        sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
        batch = [whole("Each size in batch_size", size, low=0) for size in sizes]
        varying = dims if dims is None or isinstance(dims, Sequence) else (dims,)
        return Ragged._from_packed(pack_rows(rows, varying), batch)

    @staticmethod
    def from_nested(nt: Tensor) -> "Ragged":
        """The rows of a jagged or strided NestedTensor. It may share their memory."""
        packed = pack_nested(nt)
        return Ragged._from_packed(packed, packed.extents.shape[:1])

    @staticmethod
    def from_padded(
        x: Tensor, lengths: Tensor | Sequence[int] | None = None, *, mask: Tensor | None = None
    ) -> "Ragged":
        """Copy `x[i][:lengths[i]]`, or `x[i][mask[i]]`, for each i.

        `lengths` has the batch's shape, and `mask` has the padded dimension too.
        """
        if not operations.is_dense(x):
            raise DtypeError(f"x must be a dense tensor, but is {operations.describe(x)}.")
        if (lengths is None) == (mask is None):
            raise ArgumentError("Give from_padded either lengths or mask=.")
        name, given = ("lengths", lengths) if mask is None else ("mask", mask)
        try:
            kept = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"{name} must be a tensor, but is {given!r}.") from error
        if mask is None:
            return Ragged._from_packed(unpad(x, kept), kept.shape)
        return Ragged._from_packed(unmask(x, kept), kept.shape[:-1])

    def rows(self) -> list[Tensor]:
        """Every row, in row-major order. They may be views of the pool: don't edit them."""
        return unpack_rows(self._packed())

    def sizes(self) -> Tensor:
        """The full shape of every row, as int64 `[*batch, rank]`."""
        pool = self._pool
        if self._picks is not None:
            rows = self._picks.reshape(-1)
            shapes = None if pool.shapes is None else pool.shapes[rows]
            pool = replace(pool, extents=pool.extents[rows], shapes=shapes)
        sizes = row_shapes(pool)
        return sizes.reshape(*self._batch, sizes.shape[1])

    def nested(self) -> Tensor:
        """A jagged NestedTensor of the rows, with the batch flattened."""
        return jagged_of(self._packed())

    def values(self) -> Tensor:
        """The rows joined along their varying dimension, as in `nested()`. Don't edit them."""
        return jagged_values(self._packed())

    def offsets(self) -> Tensor:
        """The boundaries of the rows in `values()`, as int64 `[rows + 1]`."""
        check_jagged(self._pool)
        lengths = self._pool.extents[:, 0]
        return offsets_of(lengths if self._picks is None else lengths[self._picks.reshape(-1)])

    def padded(self, fill: complex = 0, *, side: str = "right") -> tuple[Tensor, Tensor]:
        """`(tensor, mask)`: the rows padded with `fill` on that `side`, and where they are real.

        `tensor` is `[*batch, *largest row]`, and `mask` is `[*batch, *largest varying sizes]`.
        """
        tensor, mask = pad(self._packed(), fill, side)
        batch = self._batch
        return tensor.view(*batch, *tensor.shape[1:]), mask.view(*batch, *mask.shape[1:])

    # For the other layers.

    @staticmethod
    def _from_packed(packed: Packed, batch_size: Sequence[int]) -> "Ragged":
        """Wrap rows that lie end to end, with no copy."""
        return _wrap(packed, None, None, _filled_by(packed, batch_size))

    @staticmethod
    def _from_pool(pool: Packed, starts: Tensor, batch_size: Sequence[int]) -> "Ragged":
        """Wrap rows that begin at `starts` in a larger `pool.values`, in O(1).

        `starts` and `pool.extents` have an entry for each batch element, row-major. The caller
        must never change them, or the values that they point at.
        """
        starts = starts if starts.dim() == 1 else starts.reshape(-1)
        return _wrap(pool, starts, None, _filled_by(pool, batch_size))

    def _packed(self) -> Packed:
        """The rows end to end, row-major: the pool itself if that is how they lie."""
        pool, starts, picks = self._pool, self._starts, self._picks
        if starts is None:
            return pool
        rows = None if picks is None else picks.reshape(-1)
        return take_rows(pool, starts, rows, may_view=True)

    # What torch and TensorDict ask of a tensor. These skip the slower `__torch_function__`.

    shape = property(lambda self: self._batch)  # type: ignore[assignment]
    ndim = property(lambda self: len(self._batch))  # type: ignore[assignment]
    dtype = property(lambda self: self._pool.values.dtype)  # type: ignore[assignment]
    device = property(lambda self: self._pool.values.device)  # type: ignore[assignment]
    requires_grad = property(  # type: ignore[assignment]
        lambda self: self._pool.values.requires_grad,
        lambda self, value: operations.refuse("requires_grad = ..."),
    )

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        tensordicts.adapt()  # a TensorDict asks this of each new entry, which may be older than it
        return False

    def dim(self) -> int:
        return len(self._batch)

    ndimension = dim

    def numel(self) -> int:
        return math.prod(self._batch)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self._batch if dim is None else self._batch[dim]

    def __len__(self) -> int:
        if not self._batch:
            raise UnsupportedError("A Ragged of one row has no len(). Use .sizes() or .rows()[0].")
        return self._batch[0]

    def __getitem__(self, index: object) -> "Ragged":
        return self._rearranged(Tensor.__getitem__, index)

    def __iter__(self) -> Iterator["Ragged"]:
        return iter(self._rearranged(list))

    def _rearranged(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Apply a torch function that only moves elements about to the row numbers."""
        starts, numbers = self._located()
        picks = func(numbers, *args, **kwargs)
        if isinstance(picks, Tensor):
            return _wrap(self._pool, starts, picks, picks.shape)
        return tuple(_wrap(self._pool, starts, part, part.shape) for part in picks)

    def _located(self) -> tuple[Tensor, Tensor]:
        """The pool's starts and this batch's row numbers, worked out at the first need."""
        extents, starts, picks = self._pool.extents, self._starts, self._picks
        if starts is not None and picks is not None:
            return starts, picks
        if tracing():
            return _locate(extents, starts, self._batch)
        found = self.__dict__.get("_found")
        if found is None:
            with torch.inference_mode(False):  # they outlive the caller's mode
                found = self.__dict__["_found"] = _locate(extents, starts, self._batch)
        return found

    def _joined(
        self,
        func: Callable[..., Tensor],
        parts: Sequence["Ragged"],
        *args: object,
        **kwargs: object,
    ) -> "Ragged":
        """`torch.cat` or `torch.stack` of `parts`, of which this is one."""
        for i, part in enumerate(parts):
            if not isinstance(part, Ragged):
                raise UnsupportedError(
                    f"A Ragged joins only with others, but part {i} is "
                    f"{operations.describe(part)}. Convert it with Ragged.from_list or from_nested."
                )
        if all(part._pool is self._pool and part._starts is self._starts for part in parts):
            numbers = [part._located()[1] for part in parts]
            return self._rearranged(lambda _: func(numbers, *args, **kwargs))
        pool = concat([part._packed() for part in parts])
        counts = [math.prod(part._batch) for part in parts]
        flat = Ragged._from_packed(pool, (sum(counts),))
        runs = flat._located()[1].split_with_sizes(counts)
        numbers = [run.view(part._batch) for run, part in zip(runs, parts, strict=True)]
        return flat._rearranged(lambda _: func(numbers, *args, **kwargs))

    def _converted(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Apply `to`, `float`, `cuda` or the like to the values."""
        args = tuple(arg._pool.values if isinstance(arg, Ragged) else arg for arg in args)
        nothing = self._pool.values[:0]
        probe = func(nothing, *args, **kwargs)
        if not isinstance(probe, Tensor):  # `type()` with no argument
            return probe
        if not tracing() and probe is nothing:
            return self
        packed = self._packed()
        return self._with_values(packed, func(packed.values, *args, **kwargs), packed.dims)

    def _with_values(self, packed: Packed, values: Tensor, dims: tuple[int, ...]) -> "Ragged":
        """A Ragged of this shape with the sizes of `packed`, on the device of its new `values`."""
        packed = Packed(values, packed.extents, dims, packed.indices, packed.shapes)
        if values.device != packed.extents.device:
            return self._holding(packed, values, lambda part: part.to(values.device))
        return _wrap(packed, None, None, self._batch)

    def _holding(
        self, packed: Packed, values: Tensor, move: Callable[[Tensor], Tensor]
    ) -> "Ragged":
        """A Ragged of this shape with new `values`, and `move` applied to the rest of `packed`."""
        indices, shapes = (x if x is None else move(x) for x in (packed.indices, packed.shapes))
        moved = Packed(values, move(packed.extents), packed.dims, indices, shapes)
        return _wrap(moved, None, None, self._batch)

    def clone(self, *, memory_format: object = None) -> "Ragged":
        """A copy that holds these rows only, and not the rest of their pool."""
        if self._starts is None:
            return self._holding(self._pool, self._pool.values.clone(), Tensor.clone)
        rows = None if self._picks is None else self._picks.reshape(-1)
        packed = take_rows(self._pool, self._starts, rows)
        return self._holding(packed, packed.values, Tensor.clone)

    def detach(self) -> "Ragged":
        """The same rows, cut off from the autograd graph."""
        pool = replace(self._pool, values=self._pool.values.detach())
        return _wrap(pool, self._starts, self._picks, self._batch)

    def contiguous(self, memory_format: object = None) -> "Ragged":
        """This Ragged: it has no strides."""
        return self

    def pin_memory(self, device: object = None) -> "Ragged":
        """A copy in page-locked memory."""
        packed = self._packed()
        return self._holding(packed, packed.values.pin_memory(), Tensor.pin_memory)

    def share_memory_(self) -> "Ragged":
        """Move these rows to shared memory. Others that use the same pool are left alone."""
        if not self._pool.values.is_shared():
            copy = self.clone()._pool
            shared = self._holding(copy, copy.values.share_memory_(), Tensor.share_memory_)
            self.__dict__.update(shared.__dict__, _found=None)
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., "Ragged"], tuple[object, ...]]:
        # Always a copy: pickling a view writes its whole base, and sending one to another
        # process moves that base into shared memory under its owner.
        with torch.inference_mode(False):
            p = self.detach().clone()._pool
        values = p.values.requires_grad_(self.requires_grad)
        rest = p.extents, p.dims, p.indices, p.shapes, tuple(self._batch)
        if signed := NEVER_UNPICKLED.get(values.dtype):
            return _rebuild, (values.view(signed), *rest, values.dtype)
        return _rebuild, (values, *rest)

    def __deepcopy__(self, memo: dict[int, "Ragged"]) -> "Ragged":
        rebuild, parts = self.__reduce_ex__(None)
        return memo.setdefault(id(self), rebuild(*parts))

    def __tensor_flatten__(self) -> NoReturn:
        # `TensorDict.bytes` asks for this, and recurses without end on a subclass that lacks it.
        operations.refuse("bytes")

    def _spans(self) -> str:
        """The least and greatest size in each dimension of the rows: "[0..7, 8]"."""
        if not self.numel() or self.device.type == "meta":
            return ""
        spans = map(span_of, self.sizes().unbind(-1))
        sizes = (str(low) if low == high else f"{low}..{high}" for low, high in spans)
        return f"[{', '.join(sizes)}]"

    def __repr__(self) -> str:  # type: ignore[override]
        fields = [f"shape={tuple(self._batch)}"]
        if spans := self._spans():
            fields.append(f"rows={spans}")
        fields.append(f"dtype={self.dtype}")
        if self._pool.indices is not None:
            fields.append("sparse")
        if self.device.type != "cpu":
            fields.append(f"device='{self.device}'")
        if self.requires_grad:
            fields.append("requires_grad=True")
        return f"Ragged({', '.join(fields)})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return dispatch.call(operations.name_of(func), func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any, **more: Any) -> NoReturn:  # type: ignore[override]
        operations.refuse(func.overloadpacket.__name__)


dispatch.add_methods(Ragged)


class _Traced(Ragged):
    """A Ragged that is made while `torch.compile` traces.

    The compiler can only create a subclass without `__torch_dispatch__`. It keeps the attributes
    itself, and sets them on a real object only if that leaves the graph. The first such assignment
    turns the object into an ordinary Ragged.
    """

    __torch_dispatch__ = Tensor.__torch_dispatch__  # type: ignore[assignment]
    __getitem__ = Tensor.__getitem__  # type: ignore[assignment]

    def __setattr__(self, name: str, value: object) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            shell = Tensor.as_subclass(self, Tensor)
            real = Tensor._make_wrapper_subclass(
                Ragged, shell.shape, dtype=shell.dtype, device=shell.device
            )
        torch._C._swap_tensor_impl(self, real)
        object.__setattr__(self, "__class__", Ragged)
        setattr(self, name, value)


def _wrap(pool: Packed, starts: Tensor | None, picks: Tensor | None, batch: torch.Size) -> Ragged:
    values = pool.values
    tensordicts.adapt()
    if tracing():
        traced = values.new_empty(batch).as_subclass(_Traced)
        traced._pool, traced._starts, traced._picks, traced._batch = pool, starts, picks, batch
        return traced
    ragged = Tensor._make_wrapper_subclass(Ragged, batch, dtype=values.dtype, device=values.device)
    ragged.__dict__.update(_pool=pool, _starts=starts, _picks=picks, _batch=batch)
    return ragged


def _locate(extents: Tensor, starts: Tensor | None, batch: torch.Size) -> tuple[Tensor, Tensor]:
    if starts is None:
        starts = offsets_of(units_of(extents))[:-1]
    return starts, torch.arange(extents.shape[0], device=extents.device).view(batch)


def _filled_by(packed: Packed, batch_size: Sequence[int]) -> torch.Size:
    batch, n = torch.Size(batch_size), packed.extents.shape[0]
    if (count := math.prod(batch)) != n:
        raise ShapeError(f"The batch size {tuple(batch)} needs {count} rows, but {n} came.")
    return batch


def _rebuild(
    values: Tensor,
    extents: Tensor,
    dims: tuple[int, ...],
    indices: Tensor | None,
    shapes: Tensor | None,
    batch: tuple[int, ...],
    dtype: torch.dtype | None = None,  # of which `values` has the bits
) -> Ragged:
    """Saved files name this function, so it must keep its place and its arguments."""
    values = values if dtype is None else values.view(dtype)
    return Ragged._from_packed(Packed(values, extents, dims, indices, shapes), batch)

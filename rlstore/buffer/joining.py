"""Joins the samples of several buffers into one batch, with their rows in a given order."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlstore.errors import DtypeError, EntryError, ShapeError
from rlstore.kernels.rows import upload
from rlstore.ragged.jagged import jagged_of, shared_offsets
from rlstore.ragged.layout import Packed, concat, row_text, take_rows, take_units, units_of
from rlstore.ragged.segments import Segments
from rlstore.ragged.sparse import pack_sparse, to_sparse
from rlstore.ragged.tensor import Ragged
from rlstore.schema.arrays import dtype_name, to_numpy, to_tensor
from rlstore.schema.keys import Key, listed, show
from rlstore.schema.tensordicts import entries_of, new_tensordict

# What makes two buffers agree on a key that their samples add.
_ADVICE = {
    "steps_to_next_obs": "Give both buffers a gamma.",
    "step_mask": "Give both samplers strict_length=False.",
    "is_pad": "Give both buffers the same time_offsets.",
}


class Joiner:
    """Makes one batch out of the samples of several buffers, which are called its pieces.

    `names` has the buffer of each piece, and `lengths` its number of rows. If the pieces lay end to
    end, row j of the batch would be row `rows[j]` of them.
    """

    def __init__(self, names: Sequence[object], lengths: Sequence[int], rows: np.ndarray) -> None:
        self._names, self._lengths, self._rows = names, lengths, rows
        self._indices: dict[torch.device, Tensor] = {}

    def join(self, pieces: Sequence[Any], key: Key = ()) -> Any:
        """The entry `key` of the batch, from that of each piece."""
        first = pieces[0]
        forms = [_form(piece) for piece in pieces]
        for number, form in enumerate(forms):
            if form != forms[0]:
                raise self._unlike(key, forms, number)
        kind = forms[0][0]
        if kind == "dense":
            return self._dense(pieces)
        if kind == "a dict":
            return self._group(pieces, key)
        if kind == "a TensorDict":
            entries = self._group([entries_of(piece) for piece in pieces], key)
            size = torch.Size((len(self._rows), *first.batch_size[1:]))
            return new_tensordict(
                entries, size, first.device, first.names if any(first.names) else None
            )
        if kind == "a lazy stack":
            members = zip(*(piece.tensordicts for piece in pieces), strict=True)
            joined = [self.join(each, key) for each in members]
            return LazyStackedTensorDict(*joined, stack_dim=first.stack_dim)
        if kind == "jagged":
            rows = self._packed([Segments(piece).packed for piece in pieces])
            return jagged_of(rows, shared_offsets(rows.extents[:, 0]))
        if kind == "sparse":
            rows = self._packed([pack_sparse(piece, 1) for piece in pieces])
            return to_sparse(rows, [len(self._rows)], first.shape[1 : first.sparse_dim()])
        if kind == "Ragged":
            return torch.cat(list(pieces))[self._index(first.device)]
        each = [row for piece in pieces for row in piece.unbind(0)]
        return NonTensorStack(*[each[row] for row in self._rows])

    def _group(self, pieces: Sequence[Mapping[str, object]], key: Key) -> dict[str, object]:
        for number, piece in enumerate(pieces):
            if piece.keys() != pieces[0].keys():
                has, lacks = (0, number) if pieces[0].keys() - piece.keys() else (number, 0)
                odd = sorted(pieces[has].keys() - pieces[lacks].keys())
                advice = "Name the common keys in sample(keys=...), or give a buffer a transform."
                raise EntryError(
                    f"The samples of {self._names[has]!r} have {listed((*key, n) for n in odd)}, "
                    f"and those of {self._names[lacks]!r} don't.\n"
                    + _ADVICE.get((*key, *odd)[0], advice)
                )
        return {name: self.join([p[name] for p in pieces], (*key, name)) for name in pieces[0]}

    def _dense(self, pieces: Sequence[Tensor]) -> Tensor:
        first = pieces[0]
        if not first.is_cpu or any(piece.requires_grad for piece in pieces):
            return take_units(torch.cat(list(pieces)), self._index(first.device))
        arrays = list(map(to_numpy, pieces))
        out = np.empty((len(self._rows), *arrays[0].shape[1:]), arrays[0].dtype)
        for places, array in zip(self._places, arrays, strict=True):
            out[places] = array
        return to_tensor(out, first.dtype)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """For each piece, where in the batch its rows go."""
        places = np.empty_like(self._rows)
        places[self._rows] = np.arange(len(places))
        return [places[a:b] for a, b in pairwise(accumulate(self._lengths, initial=0))]

    def _packed(self, pieces: Sequence[Packed]) -> Packed:
        pool = concat(pieces)
        units, index = units_of(pool.extents), self._index(pool.values.device)
        return take_rows(pool, units.cumsum(0) - units, index, total=len(pool.values))

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = upload(self._rows, device)
        return self._indices[device]

    def _unlike(self, key: Key, forms: list["_Form"], number: int) -> Exception:
        ours, theirs = forms[0], forms[number]
        fault = (
            f"{show(key) if key else 'A sample'} is {_described(ours)} from {self._names[0]!r}, "
            f"but {_described(theirs)} from {self._names[number]!r}."
        )
        if ours[:2] != theirs[:2]:
            return ShapeError(
                f"{fault}\nGive the buffers the same kind of sampler, ragged= and time_offsets, or "
                "reshape one's samples in its transform."
            )
        if ours[2] != theirs[2]:
            return DtypeError(f"{fault}\nGive the storages the same dtypes=.")
        return DtypeError(f"{fault}\nGive the buffers the same device=.")


_Form = tuple[str, object, torch.dtype | None, torch.device | None]
"""What pieces must agree in: their kind, their shape without the first size, dtype and device."""


def _form(piece: Any) -> _Form:
    if isinstance(piece, Tensor):
        if type(piece) is Tensor and not piece.is_nested:
            return (
                "sparse" if piece.is_sparse else "dense",
                piece.shape[1:],
                piece.dtype,
                piece.device,
            )
        rows = row_text(Segments(piece, sparse=True).packed)
        if isinstance(piece, Ragged):
            return "Ragged", f"{tuple(piece.shape[1:])} of {rows}", piece.dtype, piece.device
        return "jagged", rows, piece.dtype, piece.device
    if type(piece) is dict:
        return "a dict", (), None, None
    if type(piece) is not TensorDict and is_non_tensor(piece):
        return "text", piece.batch_size[1:], None, None
    if isinstance(piece, LazyStackedTensorDict) and piece.stack_dim:
        return "a lazy stack", piece.batch_size[1:], None, None
    if isinstance(piece, TensorDictBase):
        return "a TensorDict", piece.batch_size[1:], None, None
    raise DtypeError(
        f"A Mixture joins TensorDicts and tensors, but a sample has a {type(piece).__name__}.\n"
        "Take the transform off the buffer, and call it on the mixed batch."
    )


def _described(form: _Form) -> str:
    kind, shape, dtype, device = form
    shape = tuple(shape) if isinstance(shape, torch.Size) else shape
    return f"{kind} {dtype_name(dtype)} {shape} on {device}" if dtype else f"{kind} {shape}"

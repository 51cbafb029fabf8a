"""Users' own samplers: what they subclass, what they see, and the wrapper that checks them."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pickle import PickleError
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlstore.atomic import always
from rlstore.devices import CPU
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError, DtypeError, EntryError, RangeError, ShapeError, StateError
from rlstore.samplers.base import BaseSampler, Binding, Draw, NoBatch
from rlstore.samplers.random import Random
from rlstore.schema.arrays import NATIVE, to_tensor
from rlstore.schema.field import Output
from rlstore.schema.keys import as_key, show
from rlstore.schema.parts import on_host
from rlstore.slots.base import Slots
from rlstore.storage.among import Among, require
from rlstore.storage.contents import Contents

_STATE = "sampler.state"


class Items:
    """The stored items, oldest first, as a `Sampler` sees them during one `draw`.

    Those that lack a late key which the sample reads are left out.
    """

    def __init__(self, contents: Contents, among: Among | None = None) -> None:
        self._contents: Contents | None = contents
        slots = among.oldest(len(contents.slots)) if among else None
        self._size = len(contents.slots if slots is None else slots)
        self._slots_at: Callable[[np.ndarray], np.ndarray] = (
            contents.slots.at if slots is None else slots.take
        )

    def _open(self) -> Contents:
        if self._contents is None:
            raise StateError("These items are those of an earlier draw. Use the ones passed now.")
        return self._contents

    def __len__(self) -> int:
        self._open()
        return self._size

    def get(self, key: str | tuple[str, ...], positions: ArrayLike | None = None) -> np.ndarray:
        """A copy of a dense or text entry, for the items at `positions` or else for all."""
        contents, name = self._open(), as_key(key)
        schema, parts = contents.schema.only((name,))
        wanted = np.arange(len(self)) if positions is None else _checked(positions, len(self))
        require(contents, chosen := self._slots_at(wanted.ravel()), [name])
        field = schema.fields.get(name)
        if field is None or field.spec.plain.kind not in ("dense", "text"):
            raise DtypeError(
                f"A sampler can read one entry with one shape, or text, but {show(name)} is "
                "neither.\nStore what it needs, such as a length, under a key of its own."
            )
        if field.spec.kind == "text":
            rows = iter(contents.read_parts(parts, chosen))
            entry = field.decode(rows, torch.Size([wanted.size]), Output(CPU))
            return np.array(entry.tolist(), object).reshape(wanted.shape)
        part = contents.read_dense(name, chosen)
        values = on_host(part if field.dtype in NATIVE else to_tensor(part, field.dtype).float())
        return values.reshape((*wanted.shape, *values.shape[1:]))


class Sampler(ABC):
    """The base of your own sampler. The buffer calls `draw` with its lock held.

    A subclass that has state also defines `state_dict()` and `load_state_dict(state)`. The state
    may hold numbers, strings, arrays and tensors, in lists and dicts.
    """

    @abstractmethod
    def draw(
        self, items: Items, n: int, rng: np.random.Generator
    ) -> ArrayLike | tuple[ArrayLike, Mapping[str, ArrayLike]] | None:
        """The positions of n of `items`, 0 being the oldest; or None if it is too early to draw.

        It may return `(positions, info)`: each array of that dict is then added to the sample.
        `len(items)` is at least 1, and `items.get(key, positions=None)` is a NumPy copy of a dense
        or text entry, oldest first. Take random numbers from `rng`, which a checkpoint keeps.
        """


class Custom(BaseSampler):
    """Runs a user's `Sampler`, and checks all that it returns."""

    name, takes_late = "Sampler", True

    def __init__(self, sampler: Sampler) -> None:
        self._sampler: Any = sampler
        self._has_state = hasattr(sampler, "state_dict")
        if self._has_state != hasattr(sampler, "load_state_dict"):
            raise ArgumentError(
                f"{self!r} has only one of state_dict and load_state_dict. Define both, or neither."
            )

    @property
    def given(self) -> object:
        return self._sampler

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        self._storage = binding.storage

    @property
    def position(self) -> object:
        return copy.deepcopy(self._sampler.state_dict()) if self._has_state else None

    @position.setter
    def position(self, state: object) -> None:
        if self._has_state:
            self._sampler.load_state_dict(state)

    def would_draw(self, count: int, random: Random) -> bool:
        undo = self._undoing(random)
        return type(always(partial(self.draw, count, random), undo)) is Draw

    def _undoing(self, random: Random) -> Callable[[], None]:
        numbers, state = random.position(), self.position

        def undo() -> None:
            random.rewind(numbers)
            self.position = state

        return undo

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        contents = self._storage.contents
        assert contents is not None
        items, undo = Items(contents, self.among), self._undoing(random)
        try:
            found = self._sampler.draw(items, count, random.host)
            return NoBatch.NOT_YET if found is None else self._as_draw(found, count, items)
        except BaseException as error:
            undo()
            error.add_note(f"This came from the draw of {self!r}. The buffer hasn't changed.")
            raise
        finally:
            items._contents = None

    def _as_draw(self, found: Any, count: int, items: Items) -> Draw:
        paired = type(found) is tuple and len(found) == 2 and isinstance(found[1], Mapping)
        positions = _checked(found[0] if paired else found, len(items))
        if positions.shape != (count,):
            raise ShapeError(
                f"A sampler that is asked for {count} items must return {count} positions, but "
                f"these have shape {positions.shape}.\nReturn None if it is too early to draw."
            )
        if self.distinct and len(np.unique(positions)) < count:
            raise ArgumentError(
                "With max_uses, no item may come twice in a batch, but the sampler returned a "
                "position twice.\nDraw without replacement, as rng.choice(..., replace=False) does."
            )
        schema, slots = items._open().schema, items._slots_at(positions)
        taken = {key[0] for key in (*schema.fields, *schema.late.keys) if key}
        info = {"index": slots}
        for name, values in (found[1] if paired else {}).items():
            if not isinstance(name, str) or name in (*taken, "index", "index_generation"):
                raise EntryError(
                    f"A sampler's info can't have the name {name!r}: it must be a string that the "
                    "items and the sample don't use."
                )
            info[name] = array = _array(values, f'"{name}" in its info')
            if array.dtype not in NATIVE.values() or array.shape[:1] != (count,):
                raise ShapeError(
                    f"A sampler's info must have numbers for each of its {count} items, but "
                    f'"{name}" is {array.dtype} {array.shape}.'
                )
        self.has_added(info)
        return Draw(slots, (count,), info)

    def arguments(self) -> Json:
        return {"class": type(self._sampler).__name__}

    def recipe(self) -> Callable[[], BaseSampler]:
        return partial(Custom, self._sampler)

    def export(self) -> dict[str, Chunked]:
        if not self._has_state:
            return {}
        try:
            torch.save(self._sampler.state_dict(), file := io.BytesIO())
            _unpacked(file.getvalue())
        except (PickleError, TypeError, AttributeError) as error:
            raise DtypeError(
                f"The state_dict() of {self!r} can't be saved.\nKeep to numbers, strings, arrays "
                "and tensors, in lists and dicts."
            ) from error
        return {_STATE: Chunked.of(np.frombuffer(file.getvalue(), np.uint8))}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        if not (self._has_state and _STATE in source.names()):
            return self.reset
        try:
            state = _unpacked(source.read(_STATE, (None,), np.uint8).tobytes())
        except (PickleError, RuntimeError) as error:
            raise ValueError("its sampler's state is malformed") from error
        own = self.position  # a state that the sampler refuses must change nothing
        always(
            partial(self._sampler.load_state_dict, copy.deepcopy(state)), partial(self._set, own)
        )
        return partial(self._set, state)

    def _set(self, state: object) -> None:
        self.position = state

    def __repr__(self) -> str:
        return type(self._sampler).__name__


def _array(values: Any, name: str) -> np.ndarray:
    """A copy of what a sampler gave. A float that NumPy lacks becomes a float32."""
    if isinstance(values, Tensor) and values.is_floating_point() and values.dtype not in NATIVE:
        values = values.float()
    try:
        return np.array(on_host(values), order="C")
    except (ValueError, TypeError, RuntimeError):
        raise ShapeError(
            f"A sampler gave {values!r:.80} for {name}, which isn't an array.\nIts draw returns "
            "positions, a tuple of those and a dict of arrays, or None."
        ) from None


def _checked(positions: object, size: int) -> np.ndarray:
    array = _array(positions, "positions")
    if array.size and array.dtype.kind not in "iu":
        raise DtypeError(f"Positions must be integers, but these are {array.dtype}.")
    if (outside := (array < 0) | (array >= size)).any():
        raise RangeError(
            f"Position {array[outside].flat[0]} holds no item: they run from 0, the oldest, to "
            f"{size - 1}."
        )
    return array.astype(np.int64)


def _unpacked(data: bytes) -> object:
    """Undo `torch.save`, for plain data and NumPy arrays alone: a checkpoint can't run code."""
    makers = [np.zeros(0).__reduce__()[0], np.int8().__reduce__()[0], np.ndarray, np.dtype]
    with torch.serialization.safe_globals([*makers, *map(type, NATIVE.values())]):  # type: ignore[list-item]
        return torch.load(io.BytesIO(data), weights_only=True)

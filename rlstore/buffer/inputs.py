"""Reads the arguments of a buffer's methods: batches of items, and slots."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, EntryError, RangeError, ShapeError
from rlstore.ragged.layout import holds_integers
from rlstore.schema.arrays import Array
from rlstore.schema.brought import evened
from rlstore.schema.foreign import Stacked
from rlstore.schema.gate import Leaves, read_leaves
from rlstore.schema.keys import Key, as_key
from rlstore.schema.late import Late
from rlstore.schema.parts import all_on_host
from rlstore.schema.tensordicts import time_dim_of
from rlstore.schema.tree import Known
from rlstore.slots.base import Slots


class Plain(NamedTuple):
    """A dict or TensorDict as the user gave it, which can often be stored without conversion.

    `batch` has the leading sizes that count its items.
    """

    data: dict[str, object] | TensorDict
    batch: tuple[int, ...]


class Incoming(NamedTuple):
    """The items of one write, before they are checked against a schema."""

    source: Leaves | Plain
    streams: np.ndarray  # of each item, in the order of writing, for items that name none
    order: np.ndarray | None = None  # the row-major position of each; None if that is the order
    rollout: tuple[tuple[int, ...], int] | None = None  # the batch size of steps, and time's place
    arrived: np.ndarray | None = None  # the bits of each item's late keys, if they differ

    def leaves(self, known: Callable[[], Known]) -> Leaves:
        if isinstance(self.source, Plain):
            return _leaves(self.source.data, len(self.source.batch), known())
        return self.source


def one_item(item: object, known: Known) -> Incoming:
    """The argument of `add`, as a batch of one item."""
    return Incoming(_leaves(_single(item), 0, known), np.zeros(1, np.int64))


def many_items(
    data: Any, known: Callable[[], Known] = lambda: None, late: Late | None = None
) -> Incoming:
    """The items of an `extend`. Steps are written in order of time, and a column is a stream.

    `known` gives the keys that the buffer holds. A list's items may differ in `late` keys.
    """
    if type(data) is TensorDict and len(size := data.batch_size) == 1:  # the usual write
        return Incoming(Plain(data, (size[0],)), np.zeros(size[0], np.int64))
    if type(data) is dict and (count := _first_length(data)):
        return Incoming(Plain(data, (count,)), np.zeros(count, np.int64))
    if is_workspace(data):
        data = steps_of(data, "extend")
    time = None
    if isinstance(data, TensorDictBase) or is_tensorclass(data):
        if not data.batch_size:
            raise ShapeError(
                "extend needs a leading batch dimension, but this TensorDict has batch size []. "
                "Nothing was written.\nSet its batch_size, or use add() for a single item."
            )
        if not data.batch_size[0]:
            return _no_items()
        time = None if -1 in data.batch_size else time_dim_of(data)
        if time and isinstance(data, LazyStackedTensorDict) and data.stack_dim == 0:
            time = None  # a list of episodes, even if their lengths happen to be equal
    elif isinstance(data, Sequence) and not isinstance(data, (str, bytes)) and not data:
        return _no_items()
    as_it_is = type(data) is TensorDict
    if time is None:
        if as_it_is:
            return Incoming(Plain(data, (len(data),)), np.zeros(len(data), np.int64))
        data, arrived = evened(late, data) if late and type(data) is list else (data, None)
        leaves = _leaves(_stacked(data), 1, known())
        streams = np.zeros(next(iter(leaves.values())).batch[0], np.int64)
        return Incoming(leaves, streams, arrived=arrived)
    shape = tuple(data.batch_size)
    count, steps = math.prod(shape), shape[time]
    if not count:
        return _no_items()
    time_first = time, *range(time), *range(time + 1, len(shape))
    order = np.arange(count).reshape(shape).transpose(time_first).ravel() if time else None
    source = Plain(data, shape) if as_it_is else _leaves(data, len(shape), known())
    streams = np.empty((steps, count // steps), np.int64)
    streams[:] = np.arange(count // steps)
    return Incoming(source, streams.ravel(), order, (shape, time))


def in_turns(items: Incoming, count: int) -> Incoming:
    """`items`, as the steps of `count` streams that take turns."""
    return items._replace(streams=np.arange(len(items.streams)) % max(count, 1))


def _first_length(data: dict[str, object]) -> int:
    """The number of items in a dict that begins with an array or a dense tensor, or else 0."""
    first = next(iter(data.values()), None)
    if type(first) is np.ndarray or (type(first) is Tensor and not first.is_nested):
        return len(first) if first.ndim else 0
    return 0


def replacements(
    data: object, shape: tuple[int, ...], ignored: Collection[str], known: Known
) -> Leaves:
    """The items of `rb[index] = data`, where the index has `shape`."""
    if type(data) is list and not data and shape == (0,):
        return {}
    data = _stacked(data) if shape else _single(data)
    leaves = _leaves(data, len(shape), known, ignored)
    batch = next(iter(leaves.values())).batch
    if batch != shape:
        raise ShapeError(
            f"The index names stored items in the shape {shape}, but the new ones have batch size "
            f"{batch}. Nothing was written.\nGive one for each. To fill new slots, use extend()."
        )
    return leaves


def nested(entries: object) -> object:
    """The argument of `update`, with each tuple that is a key of its dict turned into dicts."""
    if not isinstance(entries, dict) or not any(type(key) is tuple for key in entries):
        return entries
    groups: dict[str, list[tuple[Key, object]]] = {}
    for key, value in entries.items():
        name, *rest = as_key(key)
        beneath = value.items() if isinstance(value, (dict, TensorDictBase)) else ()
        found = [((*rest, *as_key(inner)), each) for inner, each in beneath]
        groups.setdefault(name, []).extend(found or [(tuple(rest), value)])
    tree = {}
    for name, pairs in groups.items():
        inner = dict(pairs)
        if len(inner) < len(pairs) or (() in inner and len(inner) > 1):
            raise EntryError(f'An entry under "{name}" is given twice. Nothing was changed.')
        tree[name] = inner[()] if () in inner else nested(inner)
    return tree


def _no_items() -> Incoming:
    return Incoming({}, np.zeros(0, np.int64))


def is_workspace(data: object) -> bool:
    return hasattr(type(data), "_require_complete")  # without importing it


def steps_of(workspace: Any, action: str) -> TensorDictBase:
    """The steps of a Workspace, which must all have been written. An error names `action`."""
    workspace._require_complete(action)
    return workspace.to_tensordict()


def _stacked(data: object) -> object:
    """A list of items, marked so that each entry is dense if its sizes agree."""
    _refuse_tuple(data)
    if isinstance(data, deque):
        data = list(data)
    return Stacked(map(_single, data)) if type(data) is list or type(data) is tuple else data


def _single(item: object) -> object:
    """One item, in a form that can be taken apart. A Workspace becomes the steps of an episode."""
    if type(item) is dict:
        return item
    _refuse_tuple(item)
    return steps_of(item, "add") if is_workspace(item) else item


def _refuse_tuple(data: object) -> None:
    if type(data) is tuple and any(isinstance(x, (Tensor, np.ndarray)) for x in data):
        raise DtypeError(
            "A tuple of tensors could be the fields of an item, or several items. Nothing was "
            "written.\nName the fields in a dict, or pass a list of items."
        )


def _leaves(data: object, ndim: int, known: Known, ignored: Collection[str] = ()) -> Leaves:
    if data is None:
        raise DtypeError(
            "The item is a NoneType. Nothing was written.\nPass a dict of its entries."
        )
    if not (leaves := read_leaves(data, ndim, ignored, known)):
        raise EntryError("The item has no entries. Nothing was written.")
    return leaves


def integers(name: str, value: object) -> Array:
    """`value` as an int64 array. A tensor stays a tensor, on its device."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            if value.dtype is torch.int64:
                return value
            if holds_integers(value):
                return value.long()
        found = f"a {value.dtype} {type(value).__name__}"
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if not array.size or (array.dtype.kind in "iu" and array.max() < 2**63):
            return array.astype(np.int64)
        found = repr(value)[:80]
    raise ArgumentError(f"{name} must be an integer or an array of integers, but is {found}.")


def addresses(index: object, generation: object) -> tuple[np.ndarray, np.ndarray | None]:
    """The arguments `index` and `generation` on the host, in one shape."""
    slots, generations = all_on_host(*paired(index, generation))
    return slots, generations


def paired(index: object, generation: object) -> tuple[Array, Array | None]:
    """The arguments `index` and `generation` as int64 arrays of one shape, each on its device."""
    slots = integers("index", index)
    if generation is None:
        return slots, None
    generation = integers("generation", generation)
    if generation.shape != slots.shape:
        raise ShapeError(
            f"index has shape {tuple(slots.shape)}, but generation has "
            f'{tuple(generation.shape)}.\nPass the "index_generation" of the same sample.'
        )
    return slots, generation


def as_keys(keys: object) -> tuple[Key, ...]:
    """The argument `keys`: one key, or several in anything but a tuple of strings."""
    if isinstance(keys, str) or (
        type(keys) is tuple and keys and all(type(k) is str for k in keys)
    ):
        return (as_key(keys),)
    if not isinstance(keys, Iterable):
        raise ArgumentError(f'keys must be a list of keys, such as ["reward"], but is {keys!r}.')
    return tuple(map(as_key, keys))


def slots_at(index: object, stored: Slots) -> np.ndarray:
    """The slots that `rb[index]` names, in its shape. Each holds an item."""
    if isinstance(index, slice):
        return _sliced(index, stored)
    if isinstance(index, (str, tuple)):
        raise ArgumentError(
            f"A buffer is indexed by slots, not by {index!r}. For an entry of every item, "
            "use rb.get([key]); for several slots, a list."
        )
    slots = integers("The index of a buffer", index)
    slots = slots.numpy(force=True) if isinstance(slots, Tensor) else slots
    absent = (slots < 0) | (slots >= stored.capacity)
    if absent.any() or (absent := ~stored.holds(slots)).any():
        raise _absent(int(slots[absent].flat[0]), stored)
    return slots


def _sliced(index: slice, stored: Slots) -> np.ndarray:
    try:
        slots = np.arange(*index.indices(stored.filled))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"A buffer can't be indexed by {index!r}: {error}.") from None
    for end in (index.start, index.stop):
        if end is not None and end < 0:
            raise _absent(int(end), stored)
    return slots[stored.holds(slots)]


def _absent(slot: int, stored: Slots) -> RangeError:
    if slot < 0:
        return RangeError(
            f"The index {slot} is negative, but an index is a slot, not an age.\n"
            "To reach the newest item, keep the slot that add() or extend() returned."
        )
    return RangeError(f"Slot {slot} holds no item: the buffer has {len(stored)}.")

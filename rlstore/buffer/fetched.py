"""Hands a batch that was read at once to a `DataLoader`, which expects a list of items.

Importing this registers that list with torch's `default_collate`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from tensordict import TensorDict
from torch import Tensor
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from rlstore.ragged.layout import Packed, first_rows, unpack_rows
from rlstore.ragged.segments import Segments
from rlstore.schema.reading import as_leaf
from rlstore.schema.tensordicts import entries_of, new_tensordict


class Indexable(Protocol):
    """A buffer, local or in Ray."""

    def __getitem__(self, index: object) -> object: ...


def fetch(buffer: Indexable, cls: type[Indexable], indices: Sequence[int]) -> list[object]:
    """`[buffer[i] for i in indices]`, in one read unless a subclass of `cls` makes the items."""
    if type(buffer).__getitem__ is not cls.__getitem__ or not len(indices):
        return [buffer[index] for index in indices]
    return Fetched(buffer[indices], len(indices))


class Fetched(list[object]):
    """The items of a batch, as a list that takes the batch apart only when it is used.

    `default_collate` returns the batch itself. Any other `collate_fn` finds an ordinary list.
    """

    def __init__(self, batch: Any, count: int) -> None:
        super().__init__([_Placeholder()] * count)
        self.batch = batch  # None once it has been taken apart
        self._first = _items(batch, 1)[0]

    def fill(self) -> None:
        if self.batch is not None:
            items, self.batch = _items(self.batch, len(self)), None
            self[:] = [self._first, *items[1:]]

    def __getitem__(self, index: Any) -> Any:
        if self.batch is not None and index == 0:  # by whose type torch chooses how to collate
            return self._first
        self.fill()
        return super().__getitem__(index)

    def __radd__(self, other: list[object]) -> list[object]:
        return [*other, *self]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return list, (list(self),)


def _after_filling(method: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        for arg in args:
            if type(arg) is Fetched:
                arg.fill()
        return method(*args, **kwargs)

    return call


for _name in """
    __add__ __contains__ __delitem__ __eq__ __iadd__ __imul__ __iter__ __mul__ __ne__ __repr__
    __reversed__ __rmul__ __setitem__ append clear copy count extend index insert pop remove reverse
    sort
""".split():  # noqa: SIM905
    setattr(Fetched, _name, _after_filling(getattr(list, _name)))


class _Placeholder:
    """What a `Fetched` holds at first. `torch.stack` reads a list without calling its methods."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for value in (kwargs or {}).values():
            if type(value) is Fetched:
                value.fill()
        return _after_filling(func)(*args, **kwargs or {})


def _items(batch: Any, count: int) -> list[object]:
    """The first `count` items of `batch`, each as `rb[slot]` gives it."""
    if type(batch) is TensorDict:
        columns = {name: _items(entry, count) for name, entry in entries_of(batch).items()}
        each = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [new_tensordict(entries, batch.batch_size[1:], batch.device) for entries in each]
    if not isinstance(batch, Tensor):  # a lazy stack, or text
        return [batch[position] for position in range(count)]
    jagged = getattr(batch, "is_nested", False)  # opened without a copy, unlike a leaf
    data: Any = Segments(batch).packed if jagged else as_leaf(batch, 1).data
    if isinstance(data, Packed):
        rows = unpack_rows(first_rows(data, count))
        return [row if row.is_sparse else row.contiguous() for row in rows]
    return list(data[:count])


def _collate(kind: type, otherwise: Any, items: Any, *, collate_fn_map: Any) -> Any:
    """The batch that `items` came from, or else what torch makes of a list of this `kind`."""
    if type(items) is Fetched and items.batch is not None:
        return items.batch
    if otherwise is not None:
        return otherwise(items, collate_fn_map=collate_fn_map)
    return collate(items, collate_fn_map={k: f for k, f in collate_fn_map.items() if k is not kind})


for _kind in (Tensor, TensorDict):
    default_collate_fn_map[_kind] = partial(_collate, _kind, default_collate_fn_map.get(_kind))

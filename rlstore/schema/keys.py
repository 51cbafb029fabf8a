"""Keys, and the arguments that name them (`ragged=`, `dtypes=` and their like)."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Generic, TypeVar

from rlstore.errors import ArgumentError, EntryError, Error

Key = tuple[str, ...]
"""The path to a leaf. An item that is a bare tensor has the empty path."""

NestedKey = str | tuple[str, ...]
"""A key as users and TensorDicts write it: a path, or a string for a path of one name."""

REWARD = ("next", "reward")
DONE, TERMINATED, TRUNCATED = ("next", "done"), ("next", "terminated"), ("next", "truncated")
END_FLAGS = DONE, TERMINATED, TRUNCATED

MAX_DEPTH = 16
MAX_KEYS = 1024

K = TypeVar("K")
T = TypeVar("T")


def as_key(key: object) -> Key:
    """Turn a string, or a tuple of strings, into a path."""
    path = (key,) if isinstance(key, str) else key
    if not (isinstance(path, tuple) and path and all(isinstance(name, str) for name in path)):
        raise EntryError(f"A key is a string or a tuple of strings, but got {key!r}.")
    if len(path) > MAX_DEPTH:
        raise EntryError(f"{show(path)} is nested deeper than the limit of {MAX_DEPTH} levels.")
    return path


def as_nested_key(key: Key) -> NestedKey:
    """Undo `as_key`: a path of one name becomes that string."""
    return key[0] if len(key) == 1 else key


def is_under(key: Key, group: Key) -> bool:
    """Whether `key` is `group`, or lies beneath it."""
    return key[: len(group)] == group


def show(key: Key) -> str:
    """The key as a user would type it."""
    if not key:
        return "The item"
    names = ", ".join(f'"{name}"' if name.isprintable() else repr(name) for name in key)
    return names if len(key) == 1 else f"({names})"


def with_subject(key: Key, error: Error) -> Error:
    """`error`, whose message has no subject, as one about `key`."""
    text = str(error)
    return type(error)(f"{show(key)}{' ' if text[:1].islower() else ': '}{text}")


def about(key: Key, error: Error) -> Error:
    """`with_subject`, for a write: "Nothing was written." follows the message's first line."""
    fault, _, fix = str(error).partition("\n")
    return with_subject(key, type(error)(f"{fault} Nothing was written.\n{fix}".rstrip()))


class Declared(Generic[T]):
    """An argument that gives keys a value.

    A key covers the leaves beneath it and its twin under "next". The most specific key wins.
    """

    def __init__(self, argument: str, values: Mapping[K, T]) -> None:
        self.argument = argument
        self.values = {key_or_root(key): value for key, value in values.items()}

    def cover(self, leaf: Key) -> Key | None:
        """The declared key that rules `leaf`, if any."""
        return max(self._covers(leaf), default=(0, None))[1] if self.values else None

    def get(self, leaf: Key) -> T | None:
        key = self.cover(leaf)
        return None if key is None else self.values[key]

    def check_used(self, leaves: Iterable[Key], awaited: Iterable[Key] = ()) -> None:
        """Refuse a declared key that covers none of `leaves` and isn't `awaited`, as a typo."""
        if not self.values:
            return
        leaves = list(leaves)
        used = {key for leaf in leaves for _, key in self._covers(leaf)}.union(awaited)
        for key in self.values:
            if key not in used:
                raise EntryError(
                    f"{self.argument}= names {show(key)}, but the first write has only "
                    f"{listed(leaves)}. Nothing was written.\nCorrect or remove that name."
                )

    def _covers(self, leaf: Key) -> Iterable[tuple[int, Key]]:
        for key in self.values:
            if is_under(leaf, key):
                yield 2 * len(key), key
            elif is_under(leaf, ("next", *key)):
                yield 2 * len(key) + 1, key


def listed(keys: Iterable[Key], most: int = 12) -> str:
    names = [show(key) if key else "a bare tensor" for key in keys]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def key_list(argument: str, keys: object) -> list[object]:
    """The keys of an argument such as `ragged=["nodes"]`."""
    if keys is None:
        return []
    if type(keys) is tuple and len(keys) > 1 and keys[0] == "next":
        raise ArgumentError(f"{argument} takes a list of keys. For one nested key: [{keys!r}].")
    if isinstance(keys, (list, tuple, set, frozenset)):
        return list(keys)
    raise ArgumentError(
        f'{argument} must be a list of keys, as in {argument}=["observation"], but is {keys!r}.'
    )


def declare_ragged(ragged: object) -> Declared[tuple[int, ...]]:
    """Parse `ragged=`. A key given without dimensions has the empty tuple."""
    if not isinstance(ragged, Mapping):
        return Declared("ragged", {key_or_root(key): () for key in key_list("ragged", ragged)})
    values = {}
    for key, given in ragged.items():
        dims = tuple(given) if isinstance(given, (tuple, list)) else (given,)
        whole = all(isinstance(dim, Integral) and not isinstance(dim, bool) for dim in dims)
        if not (dims and whole and min(dims) >= 0 and len(set(dims)) == len(dims)):
            raise ArgumentError(
                f"ragged[{key!r}] must be a dimension of an item, counted from 0, or a tuple of "
                f"distinct ones, but is {given!r}."
            )
        values[key] = tuple(sorted(int(dim) for dim in dims))
    return Declared("ragged", values)


def declaration(key: Key, dims: Iterable[int]) -> str:
    """The `ragged=` argument that lets `key` vary in `dims`."""
    name, dims = show(key) if key else "()", tuple(sorted(dims))
    if dims == (0,):
        return f"ragged=[{name}]"
    return f"ragged={{{name}: {dims[0] if len(dims) == 1 else dims}}}"


def as_objects(key: Key) -> str:
    """The `dtypes=` argument that lets `key` hold any plain Python value."""
    return f"dtypes={{{show(key) if key else '()'}: object}}"


def key_or_root(key: object) -> Key:
    """`as_key`, where `()` may stand for all entries, or for an item that is a bare tensor."""
    return () if key == () else as_key(key)


def twin_of(key: Key) -> Key:
    """The same entry one step later, or for one under "next", one step earlier."""
    return key[1:] if key[:1] == ("next",) else ("next", *key)

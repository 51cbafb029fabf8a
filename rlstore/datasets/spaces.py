"""Stored entries as values of Gymnasium spaces: those that were given, or the widest that fit."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from rlstore.datasets.common import library
from rlstore.errors import DtypeError, EntryError, Error, ShapeError, UnsupportedError
from rlstore.schema.arrays import NATIVE, to_numpy, torch_dtype
from rlstore.schema.cast import exact_cast
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, about, listed, show
from rlstore.schema.tree import Nested

if TYPE_CHECKING:
    from gymnasium import Space

Values = np.ndarray | list[str]
"""What one entry holds at the steps of an episode."""


def inferred(specs: Spec | Nested[Spec], texts: Callable[[Key], Iterator[str]]) -> "Space":
    """Boxes without bounds, in Dicts. `texts` yields the stored strings of a key."""
    spaces = library("gymnasium.spaces")
    if isinstance(specs, dict):
        return spaces.Dict({name: inferred(child, texts) for name, child in specs.items()})
    if specs.kind == "text":
        longest, characters = 1, set[str]()
        for text in texts(specs.key):
            longest = max(longest, len(text))
            characters.update(text)
        return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)) or " ")
    dtype = NATIVE[specs.dtype]
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, specs.shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, specs.shape, dtype)


def storable(
    space: "Space", specs: Spec | Nested[Spec], texts: Callable[[Key], Iterator[str]]
) -> "Space":
    """`space`, with an inferred one for each OneOf and custom space in it, which Minari lacks."""
    spaces, members = library("gymnasium.spaces"), _members(space)
    if members is None:
        known = (*_arrays(), spaces.Text, spaces.Sequence, spaces.Graph)
        return space if isinstance(space, known) else inferred(specs, texts)
    if not (isinstance(specs, dict) and members.keys() == specs.keys()):
        return space  # `leaf_spaces` refuses it
    parts = [(name, storable(member, specs[name], texts)) for name, member in members.items()]
    return (
        spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(dict(parts).values())
    )


def _arrays() -> "tuple[type[Space], ...]":
    spaces = library("gymnasium.spaces")
    return spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def leaf_spaces(space: "Space", specs: Spec | Nested[Spec], key: Key) -> dict[Key, "Space"]:
    """The space of each entry in `specs`, if `space` has their keys and shapes."""
    spaces = library("gymnasium.spaces")
    fix = "Nothing was written.\nPass the space that the steps were collected in, or none."
    members = _members(space)
    if members is not None and isinstance(specs, dict) and members.keys() == specs.keys():
        found = [leaf_spaces(members[name], specs[name], (*key, name)) for name in specs]
        return {key: space for leaves in found for key, space in leaves.items()}
    if members is not None or isinstance(specs, dict):
        stored = listed((name,) for name in specs) if isinstance(specs, dict) else "none"
        raise EntryError(f"{show(key)} has the keys {stored}, but its space is {space}. {fix}")
    held: tuple[type[Space], ...] = (*_arrays(), spaces.Text)
    if not isinstance(space, held):
        raise UnsupportedError(f"{show(key)} has the space {space}, which Minari can't hold. {fix}")
    if isinstance(space, spaces.Text) != (specs.kind == "text"):
        raise DtypeError(f"{show(key)} is {specs.kind}, but its space is {space}. {fix}")
    if specs.kind != "text" and tuple(space.shape) != specs.shape:
        raise ShapeError(f"{show(key)} has shape {specs.shape}, but its space is {space}. {fix}")
    return {key: space}


def _members(space: "Space") -> dict[str, "Space"] | None:
    spaces = library("gymnasium.spaces")
    if isinstance(space, spaces.Tuple):
        return {str(position): member for position, member in enumerate(space.spaces)}
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def is_cast(spec: Spec, space: "Space") -> bool:
    return spec.kind != "text" and NATIVE[spec.dtype] != space.dtype


def as_values(values: Values, space: "Space", key: Key) -> Values:
    """Strings as they are, and an array in the dtype of its space, if that keeps its values."""
    if isinstance(values, list) or values.dtype == space.dtype:
        return values
    try:
        return to_numpy(exact_cast(torch.from_numpy(values), torch_dtype(space.dtype)))
    except Error as error:
        fault = str(error).partition("\n")[0].replace("its dtype", "its space's dtype")
        raise about(key, DtypeError(f"{fault}\nPass a wider space, or none.")) from None


def arranged(space: "Space", key: Key, read: Callable[[Key], Values]) -> object:
    """What `read` gives for each leaf, in the dicts and tuples that Minari takes for `space`."""
    members = _members(space)
    if members is None:
        return as_values(read(key), space, key)
    values = {name: arranged(member, (*key, name), read) for name, member in members.items()}
    return values if isinstance(space.spaces, dict) else tuple(values.values())

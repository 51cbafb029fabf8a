"""Items go in as dicts, tuples, lists and tensorclasses, and come back as the same.

A storage knows only string keys, so a `Form` records the containers of the first write.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase, is_tensorclass
from torch import Tensor

STORED_INDEX = "stored index"  # the key of an item's own "index", a name that a buffer reserves


class Form(NamedTuple):
    """A container: its class, and the form of each member, which is None for a value."""

    kind: Any
    members: dict[Hashable, "Form | None"]


def _members(value: object) -> Mapping[Any, object] | None:
    if type(value) is dict:
        return value
    if isinstance(value, (list, tuple)) and value and all(map(_is_tree, value)):
        return dict(enumerate(value))
    return dict(enumerate(value)) if isinstance(value, tuple) and value else None


def _is_tree(value: object) -> bool:
    """Whether a list of such values is a container. One of numbers or strings is one value."""
    if isinstance(value, (Tensor, np.ndarray, TensorDictBase)):
        return True
    members = _members(value)
    return bool(members) and all(map(_is_tree, members.values()))  # type: ignore[union-attr]


def _name(key: Hashable) -> str:
    return STORED_INDEX if key == "index" else str(key)


def form_of(item: object) -> Form | None:
    if is_tensorclass(item):
        return Form(type(item), {})
    if (members := _members(item)) is None:
        return None
    return Form(type(item), {key: form_of(member) for key, member in members.items()})


def keyed(item: Any) -> Any:
    """`item` as a storage takes it, with dicts of string keys for its containers."""
    if is_tensorclass(item):
        item = item.to_tensordict(retain_none=False)
    if isinstance(item, TensorDictBase):
        return item.copy().rename_key_("index", STORED_INDEX) if "index" in item.keys() else item  # noqa: SIM118
    if (members := _members(item)) is None:
        return item
    return {_name(key): keyed(member) for key, member in members.items()}


def restored(form: Form | None, stored: Any) -> Any:
    """Undo `keyed`, for a fresh batch or item."""
    if not isinstance(stored, TensorDictBase):
        return stored
    if form is None or not form.members:
        if STORED_INDEX in stored.keys():  # noqa: SIM118
            stored.rename_key_(STORED_INDEX, "index")
        return stored if form is None or form.kind is dict else form.kind.from_tensordict(stored)
    names = {_name(key): key for key in form.members}
    members = dict.fromkeys(form.members)  # an entry that is always None isn't stored
    for name in stored.keys():  # noqa: SIM118
        key = names.get(name, name)
        members[key] = restored(form.members.get(key), stored[name])
    if form.kind is dict:
        return members
    return getattr(form.kind, "_make", form.kind)(members.values())

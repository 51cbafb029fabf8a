"""The values that `info=` asks for, out of the infos of a batch of environments.

A batch's info is a list of each environment's own, or one dict of batched values. There the mask
under "_name" says which environments gave "name".
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from rlstore.collect.bundles import Bundle, numbers
from rlstore.collect.masks import MASK
from rlstore.collect.spaces import layout_of, space_like
from rlstore.collect.spelling import Spelling
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, as_key, show


def declare_info(info: object, prefix: Key = ()) -> dict[Key, object]:
    """Parse `info=`, into the default of each key."""
    if info is None:
        return {}
    if not isinstance(info, Mapping):
        raise ArgumentError(
            'info must be a dict from keys to their defaults, as in info={"success": False}, but '
            f"is {info!r:.80}."
        )
    defaults: dict[Key, object] = {}
    for name, default in info.items():
        key = (*prefix, *as_key(name))
        if isinstance(default, Mapping):
            defaults |= declare_info(default, key)
        elif space_like(default) is None:
            raise ArgumentError(
                f"info= gives {show(key)} the default {default!r:.80}.\nGive a bool, a number, an "
                "array or a string like its values. It is stored where the value is absent or None."
            )
        else:
            defaults[key] = _copied(default)
    for key in defaults:
        if any(key[:end] in defaults for end in range(1, len(key))):
            raise ArgumentError(f"info= names both {show(key)} and a key above it.\nLeave one out.")
    return defaults


def _copied(default: object) -> object:
    array = None if isinstance(default, tuple) else numbers(default)
    return copy.deepcopy(default) if array is None else np.array(array)


def is_shown(spec: Spec) -> bool:
    """Whether the policy is given an entry. Of the info it gets only the mask of its actions."""
    return spec.key[0] != "info" or spec.key[1] == MASK


def misfit(error: Exception, key: Key) -> Exception:
    """An error about a value and its space, as one about a value and its default."""
    fault = str(error).partition("\n")[0].replace("its space", "its default")
    return type(error)(
        f"{fault}\nIn info=, give {show(key)} a default like its values: 0.0 for fractions, an "
        'array of their shape, an empty array where their length varies, "" for text, or [""] for '
        "lists of strings."
    )


class Kept:
    """Turns the values that `info=` asks for into bundles, with a default for each None."""

    def __init__(self, defaults: Mapping[Key, object]) -> None:
        self._parts = [
            (key, default, layout_of(space_like(default), ("info", *key)))
            for key, default in defaults.items()
        ]
        self.specs = [spec for *_, layout in self._parts for spec in layout.specs]

    def read(self, values_of: Callable[[Key], Sequence[object]]) -> list[Bundle]:
        """`values_of` gives each environment's value under a key."""
        bundles = []
        for key, default, layout in self._parts:
            try:
                bundles += layout.gather([default if x is None else x for x in values_of(key)])
            except (DtypeError, EntryError, ShapeError) as error:
                raise misfit(error, key) from None
        return bundles


class Infos:
    """The latest info of each of `count` environments. `info` is that of their first reset."""

    def __init__(self, defaults: Mapping[Key, object], info: object, count: int) -> None:
        self._kept, self._count = Kept(defaults), count
        self._spelling = Spelling(defaults)
        self.specs = self._kept.specs
        self.stepped(info)

    def stepped(self, info: object) -> None:
        self._info = info
        self._restarts: tuple[np.ndarray, object, bool] | None = None

    def restarted(self, rows: np.ndarray, info: object, alone: bool) -> None:
        """Note the reset of `rows`. If `alone`, `info` has no others."""
        self._restarts = rows, info, alone

    def may_have(self, name: str) -> bool:
        """Whether `current` may have a value under `name`. This is much cheaper than calling it."""
        return mentions(self._info, (name,)) or (
            self._restarts is not None and mentions(self._restarts[1], (name,))
        )

    def current(self, key: Key) -> list[object]:
        """Each environment's value in the state that it is in now, or None."""
        values = values_in(self._info, key, self._count)
        if self._restarts:
            rows, info, alone = self._restarts
            fresh = values_in(info, key, len(rows) if alone else self._count)
            for i, row in enumerate(rows):
                values[row] = fresh[i if alone else row]
        return values

    def before_step(self) -> list[Bundle]:
        """The kept values, of which only those that a policy is shown are read."""
        absent = [None] * self._count
        return self._kept.read(lambda key: self.current(key) if key[0] == MASK else absent)

    def after_step(self, done: np.ndarray) -> list[Bundle]:
        """The kept values of the last step. Same-step autoreset moves those into "final_info"."""
        count = self._count
        self._spelling.check(self._info)
        finals = values_in(self._info, ("final_info",), count) if np.count_nonzero(done) else []

        def values_of(key: Key) -> list[object]:
            values = values_in(self._info, key, count)
            for row, final in enumerate(finals):
                if final is not None and done[row]:
                    inner = _found(final, ("final_info",))  # if it had restarted by itself too
                    values[row] = _found(final if inner is None else inner, key)
            return values

        return self._kept.read(values_of)


def mentions(info: object, names: tuple[str, ...]) -> bool:
    """Whether the info of a batch has any of `names`, for any environment."""
    for single in info if type(info) is list else (info,):
        if isinstance(single, (dict, Mapping)) and not single.keys().isdisjoint(names):
            return True
    return False


def values_in(info: Any, key: Key, count: int) -> list[object]:
    """Each environment's value under `key` in the info of a batch, or None where it gave none."""
    if isinstance(info, (list, np.ndarray)):
        return [_found(single, key) for single in info]
    name, rest = key[0], key[1:]
    if not isinstance(info, Mapping) or (value := info.get(name)) is None:
        return [None] * count
    values = values_in(value, rest, count) if rest else _rows(value, count)
    if (mask := numbers(info.get(f"_{name}"))) is None or mask.shape != (count,):
        return values
    return [x if given else None for x, given in zip(values, mask.tolist(), strict=True)]


def _found(single: object, key: Key) -> object:
    for name in key:
        single = single.get(name) if isinstance(single, Mapping) else None
    return single


def _rows(value: Any, count: int) -> list[object]:
    """A batched value, taken apart. One without a row for each environment is shared by all."""
    if isinstance(value, Mapping):
        columns = {name: values_in(value, (name,), count) for name in value if str(name)[:1] != "_"}
        return [{name: column[i] for name, column in columns.items()} for i in range(count)]
    if isinstance(value, tuple) and all(np.shape(x)[:1] == (count,) for x in value):
        return list(zip(*value, strict=True)) or [None] * count
    if isinstance(value, Tensor):
        value = numbers(value)
    batched = isinstance(value, (list, tuple)) or np.ndim(value)
    return list(value) if batched and len(value) == count else [value] * count


def merge_any_infos(env: object, exact: bool, cleanup: ExitStack) -> None:
    """Until `cleanup`, have Gymnasium's two vector environments batch infos that are unlike.

    They give each key the dtype and shape of the first environment's value, and then cast the
    others' or fail. With this, a key that would fail becomes an array of objects. If `exact`, so
    does one that would be cast, which takes a little longer to find out.
    """
    if isinstance(env, (SyncVectorEnv, AsyncVectorEnv)):
        env._add_info = partial(_add_info, env, exact)
        cleanup.callback(vars(env).pop, "_add_info", None)


def _add_info(
    env: VectorEnv, exact: bool, infos: dict[str, Any], single: Any, row: int
) -> dict[str, Any]:
    if not exact:
        try:
            return type(env)._add_info(env, infos, single, row)
        except (AttributeError, OverflowError, TypeError, ValueError):
            pass
    if odd := [name for name, x in single.items() if name in infos and not _fits(infos[name], x)]:
        for name in odd:
            values = values_in(infos, (name,), env.num_envs)
            values[row] = single[name]
            infos[name] = np.fromiter(values, object)
            infos.setdefault(f"_{name}", np.zeros(len(values), np.bool_))[row] = True
        single = {name: value for name, value in single.items() if name not in odd}
    return type(env)._add_info(env, infos, single, row)


def _fits(batched: Any, value: object) -> bool:
    if type(batched) is dict or isinstance(value, dict):
        return type(batched) is dict and isinstance(value, dict)
    if isinstance(value, np.ndarray) and batched.dtype != object:
        return (value.shape, value.dtype) == (batched.shape[1:], batched.dtype)
    return batched.ndim == 1 and (batched.dtype == type(value) or batched.dtype.hasobject)

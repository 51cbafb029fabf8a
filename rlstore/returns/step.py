"""`step_mdp`: from one step of an environment to the start of the next."""

from typing import Any

from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
)
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError, StateError
from rlstore.schema.keys import as_key, listed, show
from rlstore.schema.tensordicts import entries_of, tensordict_like

Keys = str | tuple[str, ...] | list[str | tuple[str, ...]]
KeySet = dict[str, "KeySet | None"]
"""A set of nested keys. A name leads to the set beneath it, or to None for all that is there."""

_FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
_NO_KEYS: KeySet = {}
_MAX_PLANS = 1024
_plans: dict[tuple[object, ...], tuple[KeySet | None, KeySet]] = {}


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Keys = "reward",
    done_keys: Keys = "done",
    action_keys: Keys = "action",
) -> TensorDictBase:
    """The start of the following step: a new TensorDict with the entries under `"next"`.

    It shares their memory.

    Args:
        tensordict: the step.
        next_tensordict: write the result into this one, and return it.
        keep_other: also carry over the root entries that `"next"` doesn't replace.
        exclude_reward, exclude_done, exclude_action: drop those entries.
        reward_keys, done_keys, action_keys: which entries those are: a key, or a list of keys.
    """
    settings = (
        keep_other,
        exclude_reward,
        exclude_done,
        exclude_action,
        tuple(reward_keys) if type(reward_keys) is list else (reward_keys,),
        tuple(done_keys) if type(done_keys) is list else (done_keys,),
        tuple(action_keys) if type(action_keys) is list else (action_keys,),
    )
    try:
        kept, dropped = _plans[settings]
    except (KeyError, TypeError):
        kept, dropped = _plan(settings)
    following = entries_of(tensordict).get("next") if type(tensordict) is TensorDict else None
    if type(following) is not TensorDict:
        following = _next_of(tensordict)
    result = _join(tensordict, following, kept, dropped, "next")
    if next_tensordict is None:
        return result
    if not _is_branch(next_tensordict):
        kind = type(next_tensordict).__name__
        raise DtypeError(f"next_tensordict must be a TensorDict or None, but is a {kind}.")
    if next_tensordict.is_locked:
        raise StateError("next_tensordict is locked. Pass next_tensordict.copy(), or None.")
    size = next_tensordict.batch_size
    if size != result.batch_size[: len(size)]:
        raise ShapeError(
            f"next_tensordict has batch size {tuple(size)}, but the step has "
            f"{tuple(result.batch_size)}."
        )
    return next_tensordict.update(result)


def _plan(settings: tuple[Any, ...]) -> tuple[KeySet | None, KeySet]:
    """The root keys to carry over (None for all), and the keys to drop."""
    for name, value in zip(_FLAGS, settings, strict=False):
        if isinstance(value, Tensor) or value not in (True, False):
            raise ArgumentError(f"{name} must be True or False, but is {value!r}.")
    keep_other, *excludes = settings[:4]
    groups = [[as_key(key) for key in keys] for keys in settings[4:]]
    dropped = [
        key for keys, exclude in zip(groups, excludes, strict=True) if exclude for key in keys
    ]
    plan = None if keep_other else _key_set([] if excludes[2] else groups[2]), _key_set(dropped)
    if len(_plans) < _MAX_PLANS:
        _plans[settings] = plan
    return plan


def _key_set(keys: list[tuple[str, ...]]) -> KeySet:
    tree: KeySet = {}
    for key in keys:
        if key[0] not in tree:
            tails = [other[1:] for other in keys if other[0] == key[0]]
            tree[key[0]] = _key_set(tails) if all(tails) else None
    return tree


def _is_branch(value: object) -> bool:
    if type(value) is TensorDict:
        return True
    return is_tensor_collection(value) and not (is_non_tensor(value) or isinstance(value, type))


def _next_of(step: TensorDictBase) -> TensorDictBase:
    if not _is_branch(step):
        raise DtypeError(
            f"step_mdp takes a TensorDict, but got a {type(step).__name__}. For a dict, pass "
            "TensorDict(step, batch_size); for a Workspace, pass one step, ws[t]."
        )
    following = step.get("next", None)
    if not _is_branch(following):
        found = "isn't a TensorDict" if following is not None else "is missing"
        names = listed((name,) for name in step.keys())  # noqa: SIM118
        raise EntryError(
            f'step_mdp needs the results of the step under "next", but that {found}. '
            f"The keys are: {names}."
        )
    return following


def _join(
    old: TensorDictBase | None,
    new: TensorDictBase | None,
    kept: KeySet | None,
    dropped: KeySet,
    skip: Any = None,
) -> TensorDictBase:
    """Fresh containers holding `new` over the `kept` part of `old`, less the `dropped` keys.

    One of `old` and `new` may be None. The name `skip` of `old` is never kept.
    """
    model = old if new is None else new
    if type(model) is not TensorDict or not (old is None or type(old) is TensorDict):
        for part in (new, old):
            if isinstance(part, LazyStackedTensorDict):
                return _join_members(part, old, new, kept, dropped, skip)

    earlier = _NO_KEYS if old is None else entries_of(old)
    later = _NO_KEYS if new is None else entries_of(new)
    if kept is None:
        carried = {**earlier}
        carried.pop(skip, None)
    else:
        carried = {}
        for name, below in kept.items():
            if name in earlier and name != skip and (below is None or _is_branch(earlier[name])):
                carried[name] = earlier[name]
    entries = {**carried, **later}
    for name, below in dropped.items():
        if below is None and name in entries:
            del entries[name]

    emptied = []
    for name, value in entries.items():
        if type(value) is Tensor or not _is_branch(value):
            continue
        before = carried.get(name)
        if not (before is None or _is_branch(before)):
            before = None
        below = kept and kept.get(name)
        branch = _join(before, later.get(name), below, dropped.get(name) or _NO_KEYS)
        entries[name] = branch
        if not entries_of(branch) if type(branch) is TensorDict else branch.is_empty():
            emptied.append(name)
    for name in emptied:
        del entries[name]

    result = tensordict_like(model, entries, old if carried else None)
    return _checked(entries, old, new) if result is None else result


def _join_members(
    stack: LazyStackedTensorDict,
    old: TensorDictBase | None,
    new: TensorDictBase | None,
    *plan: Any,
) -> LazyStackedTensorDict:
    """A lazy stack's members may differ in keys and shapes, so each is joined alone."""
    dim, count = stack.stack_dim, len(stack.tensordicts)
    members = [[None] * count if part is None else part.unbind(dim) for part in (old, new)]
    joined = [_join(*pair, *plan) for pair in zip(*members, strict=True)]
    return LazyStackedTensorDict(*joined, stack_dim=dim, stack_dim_name=stack.names[dim])


def _checked(
    entries: dict[str, Tensor | TensorDictBase],
    old: TensorDictBase | None,
    new: TensorDictBase | None,
) -> TensorDictBase:
    """Build the result through `set`, for a tensorclass or parts that differ in shape or device."""
    parts = [part for part in (new, old) if part is not None]
    result = min(parts, key=lambda part: len(part.batch_size)).empty()
    for name, value in entries.items():
        if value.shape[: len(result.batch_size)] != result.batch_size:
            raise ShapeError(
                f"{show((name,))} has shape {tuple(value.shape)}, so it can't be carried into the "
                f"next step, whose batch size there is {tuple(result.batch_size)}. "
                "Remove it, or pass keep_other=False."
            )
        result.set(name, value)
    return result

"""Calls the policy: builds its input, checks what it wrote, and carries its state."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from rlstore.collect.bundles import Bundle, packed
from rlstore.collect.dtypes import Dtypes, dtype_of
from rlstore.collect.settings import Policy, State
from rlstore.collect.shortcut import shortcut_of
from rlstore.devices import CPU
from rlstore.errors import ArgumentError, EntryError, Error, ShapeError
from rlstore.ragged.jagged import jagged_of
from rlstore.ragged.layout import offsets_of
from rlstore.ragged.operations import is_dense
from rlstore.ragged.tensor import Ragged
from rlstore.schema.arrays import Array, dtype_name, from_user_array
from rlstore.schema.cells import value_of
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, as_key, listed, show
from rlstore.schema.leaves import TextEntry, text_entry
from rlstore.schema.reading import as_leaf
from rlstore.schema.tensordicts import entries_of, nested_tensordict, new_tensordict
from rlstore.schema.tree import flatten, nest


def declare_state(initial_state: object) -> State:
    """Parse `initial_state=`."""
    if initial_state is None:
        return {}
    if not isinstance(initial_state, (Mapping, TensorDictBase)):
        raise ArgumentError(
            f"initial_state must be a dict from keys to tensors, but is {initial_state!r:.80}."
        )
    state = {}
    for name, branch in initial_state.items():
        for key, value in flatten(branch, 0, as_key(name)).items():
            value = from_user_array(value) if isinstance(value, np.ndarray) else value
            if not is_dense(value):
                raise ArgumentError(
                    f"initial_state[{show(key)}] must be a dense tensor, the state of one "
                    f"environment, but is a {type(value).__name__}."
                )
            state[key] = value.detach().clone()
    return state


def _as_tensor(value: object) -> object:
    """`value` as a tensor if it is a NumPy array or a list of numbers, and otherwise as it is."""
    if not isinstance(value, Tensor):
        with suppress(Error):  # it is refused by name when it is kept
            leaf = as_leaf(value, 1)
            if isinstance(leaf.data, Tensor):
                return leaf.data.to(leaf.dtype(()))
    return value


def _copy(bundle: Array) -> Tensor:
    return torch.from_numpy(bundle.copy()) if isinstance(bundle, np.ndarray) else bundle.clone()


class Action(Protocol):
    """One leaf of an action space."""

    @property
    def key(self) -> Key: ...

    def action(self, value: object, count: int) -> Bundle | Tensor:
        """What a policy wrote, checked, as a bundle in memory of its own."""


class Actor:
    """The policy of a collector, with the state that it carries from step to step.

    `reserved` are the keys that the collector fills in after the policy has run. `streams` is an
    array, or a tensor on a simulator's device, and so is each dense bundle that the actor is given.
    """

    def __init__(
        self,
        inputs: Sequence[Spec],
        actions: Sequence[Action],
        reserved: Sequence[Key],
        streams: Array,
        initial: State,
        dtypes: Dtypes,
    ) -> None:
        self._inputs = [(x, None if x.kind == "text" else dtype_of(x, dtypes)) for x in inputs]
        self._actions, self._reserved, self._streams = actions, reserved, streams
        self._source = streams.device if isinstance(streams, Tensor) else CPU
        self._batch = torch.Size([len(streams)])
        self._given = {("is_init",), ("stream",), *(spec.key for spec in inputs)}
        self._tensors = self._given - {spec.key for spec in inputs if spec.kind == "text"}
        self._nested = any(len(key) > 1 for key in chain(self._given, initial))
        self._initial = dict(initial)
        self._state = {key: x.expand(*self._batch, *x.shape) for key, x in initial.items()}
        self._keys: set[Key] | None = None  # what the policy left at its first step
        self._kept: list[Key] = []
        self._check_free(initial, [*self._given, *(e.key for e in actions)], "initial_state has")

    def use(self, policy: Policy | None, device: torch.device) -> None:
        """Act with `policy`, on the device of its parameters if it has any."""
        if isinstance(policy, torch.nn.Module):
            tensors = chain(policy.parameters(), policy.buffers())
            device = next((tensor.device for tensor in tensors), device)
        self._policy, self._device, self._moves = policy, device, device != self._source
        for held in (self._initial, self._state):
            held.update({key: value.to(device) for key, value in held.items()})
        self._shortcut = shortcut_of(policy, self._tensors | self._state.keys())
        wanted = self._shortcut.in_keys if self._shortcut else self._tensors
        self._wants_init, self._wants_stream = ("is_init",) in wanted, ("stream",) in wanted

    def act(
        self, observation: Sequence[Bundle | Tensor], is_init: Array, replaced: bool
    ) -> tuple[list[Any], dict[Key, object]]:
        """Call the policy, and return its action and all else that it wrote.

        `replaced` says that a random action will be taken instead, so log-probabilities are NaN.
        """
        given = self._read(observation)
        if self._wants_init:
            given["is_init",] = _copy(is_init[:, None])
        if self._wants_stream:
            given["stream",] = _copy(self._streams)
        for key, value in self._state.items():
            given[key] = value.clone(memory_format=torch.contiguous_format)
        if self._moves:
            given = {key: value.to(self._device) for key, value in given.items()}
        written = self._shortcut(given) if self._shortcut else self._policy
        if type(written) is not dict:
            written = self._call(written, given)
        for key in self._given:
            written.pop(key, None)
        for key, value in self._state.items():
            if written.get(key, given[key]) is given[key]:
                written[key] = value  # as it was before any edit in place
        if self._keys is None:
            self._begin(written)
        elif written.keys() != self._keys:
            changed = listed(sorted(self._keys.symmetric_difference(written)))
            raise EntryError(
                f"The policy wrote {changed} at some steps and not at others.\n"
                "Write the same keys at every step."
            )

        count = len(is_init)
        action = [entry.action(written[entry.key], count) for entry in self._actions]
        for key in self._state:
            self._state[key] = self._carried(key, written["next", *key])
        if not self._kept:
            return action, {}
        kept = {key: written[key] for key in self._kept}
        if replaced:
            kept.update({k: _unknown(v) for k, v in kept.items() if _is_log_prob(k)})
        return action, kept

    def _call(self, policy: Any, given: Mapping[Key, object]) -> dict[Key, object]:
        """The leaves of the policy's input, once it has run, and of what it returned."""
        if self._nested:
            data = nested_tensordict(nest(given), self._batch)
        else:
            data = new_tensordict({key[0]: value for key, value in given.items()}, self._batch)
        try:
            result = policy(data)
        except TypeError as error:
            if not (isinstance(policy, torch.nn.Module) and "TensorDict" in str(error)):
                raise
            raise ArgumentError(
                f"The policy is called on a TensorDict, which this {type(policy).__name__} can't "
                f"take: {error}\n"
                'Wrap it: TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
            ) from error
        leaves: dict[Key, object] = {}
        _take_apart(data, (), self._batch[0], leaves)
        if result is not data and result is not None:
            _take_apart(_checked(result), (), self._batch[0], leaves)
        return leaves

    def restart(self, starts: Array) -> None:
        """Give the initial state to the environments that begin an episode."""
        if self._state:
            rows = torch.as_tensor(starts, device=self._device)
            for key, value in self._state.items():
                initial = self._initial[key]
                torch.where(rows.view(-1, *[1] * initial.ndim), initial, value, out=value)

    def _read(self, observation: Sequence[Bundle | Tensor]) -> dict[Key, Tensor | TextEntry]:
        """The observation as the policy takes it, in a copy that the policy may edit."""
        given: dict[Key, Tensor | TextEntry] = {}
        offsets: dict[tuple[int, ...], Tensor] = {}  # shared, so that the policy can add entries
        for (spec, dtype), bundle in zip(self._inputs, observation, strict=True):
            if type(bundle) is np.ndarray:
                value = torch.from_numpy(bundle.copy())
                given[spec.key] = value if value.dtype is dtype else value.to(dtype)
            elif isinstance(bundle, Tensor):
                given[spec.key] = bundle.to(dtype, copy=True)
            elif dtype is None:
                given[spec.key] = text_entry(list(map(value_of, bundle)), tuple(self._batch))
            else:
                rows, lengths = packed(spec, bundle), tuple(map(len, bundle))
                if lengths not in offsets:
                    offsets[lengths] = offsets_of(rows.extents[:, 0]).to(self._device)
                rows = replace(rows, values=rows.values.to(self._device, dtype))
                given[spec.key] = jagged_of(rows, offsets[lengths])
        return given

    def _begin(self, written: dict[Key, object]) -> None:
        """Learn from the policy's first step what it writes and what it carries."""
        actions = [entry.key for entry in self._actions]
        if missing := [key for key in actions if key not in written]:
            others = [key for key in written if key not in self._state]
            raise EntryError(
                f"The policy wrote no {listed(missing)}: it wrote {listed(others) or 'nothing'}.\n"
                "Set that key in the TensorDict, or name it in the module's out_keys."
            )
        self._check_free(written, [], "The policy wrote")
        check_continued(self._state, written)
        for (first, *rest), value in list(written.items()):
            key = tuple(rest)
            if first != "next" or key in self._state or key in actions:
                continue
            if not is_dense(value := _as_tensor(value)):
                continue
            self._check_free([key], list(self._given), "The policy's carried state would be")
            self._initial[key] = value.new_zeros(value.shape[1:], device=self._device)
            self._state[key] = torch.zeros_like(value)
            self._nested |= len(key) > 1
            written.setdefault(key, self._state[key])
        self._keys = set(written)
        self._kept = [key for key in written if key not in actions]

    def _check_free(self, keys: Iterable[Key], taken: list[Key], subject: str) -> None:
        for key in keys:
            for other in (*self._reserved, *taken):
                if key[: len(other)] == other[: len(key)]:
                    raise EntryError(
                        f"{subject} {show(key)}, but the collector fills in {show(other)}.\n"
                        "Use another key."
                    )

    def _carried(self, key: Key, value: object) -> Tensor:
        initial, value = self._initial[key], _as_tensor(value)
        shape = (*self._batch, *initial.shape)
        if not (is_dense(value) and value.shape == shape and value.dtype is initial.dtype):
            got = "not dense"
            if is_dense(value):
                got = f"{dtype_name(value.dtype)} {tuple(value.shape)}"
            raise ShapeError(
                f"The policy's {show(('next', *key))} is {got}, but the state that it continues "
                f"is {dtype_name(initial.dtype)} {shape}.\nKeep its shape and dtype. "
                "initial_state gives the state of one environment, with no batch dimension."
            )
        return value.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)


def check_continued(state: Iterable[Key], written: Mapping[Key, object]) -> None:
    """Refuse a policy that wrote no next value for one of the keys of its `state`."""
    for key in state:
        if ("next", *key) not in written:
            raise EntryError(
                f"initial_state has {show(key)}, but the policy wrote no "
                f"{show(('next', *key))} to carry on from it.\nWrite that, or correct the name."
            )


def _checked(result: object) -> object:
    if isinstance(result, (dict, TensorDictBase, Mapping)) or is_tensorclass(result):
        return result
    raise EntryError(
        f'The {type(result).__name__} that the policy returned has no "action".\nReturn a '
        'TensorDict or a dict, or wrap a network: TensorDictModule(net, ["observation"], '
        '["action"]).'
    )


def _take_apart(data: object, prefix: Key, count: int, leaves: dict[Key, object]) -> None:
    """`flatten`, with a short cut for plain entries, and for dicts with nested keys."""
    if type(data) is not TensorDict and type(data) is not dict:
        leaves.update(flatten(data, 1, prefix, size=count))
        return
    for name, value in (data if type(data) is dict else entries_of(data)).items():
        key = (*prefix, name) if type(name) is str else (*prefix, *as_key(name))
        if isinstance(value, Tensor):
            leaves[key] = value
        else:
            _take_apart(value, key, count, leaves)


def _is_log_prob(key: Key) -> bool:
    return key[0] != "next" and any(name.endswith("log_prob") for name in key)


def _unknown(log_prob: object) -> object:
    """A value like `log_prob`, with NaN for each of its floats."""
    leaf = as_leaf(log_prob, 1)
    if (values := leaf.tensor) is None or not values.is_floating_point():
        return log_prob
    nan = torch.full_like(values, torch.nan, dtype=torch.float32 if leaf.python else None)
    return (
        nan
        if values is leaf.data
        else Ragged._from_packed(replace(leaf.rows, values=nan), leaf.batch)
    )

"""`Workspace`: named variables, indexed by time and batch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.arguments import flag, whole
from rlstore.atomic import publish
from rlstore.devices import as_device
from rlstore.errors import ArgumentError, EmptyError, EntryError, ShapeError, StateError
from rlstore.schema.arrays import from_user_array, to_numpy, to_tensor
from rlstore.schema.keys import (
    Key,
    NestedKey,
    as_key,
    as_nested_key,
    declare_ragged,
    key_list,
    show,
)
from rlstore.schema.table import Line, as_html, as_text
from rlstore.schema.tree import Nested
from rlstore.workspace import selections, state
from rlstore.workspace.dense import Dense
from rlstore.workspace.entries import time_first, whole_leaves
from rlstore.workspace.indices import (
    as_positions,
    axes_of,
    is_selection,
    time_range,
    time_to_read,
    time_to_write,
)
from rlstore.workspace.snapshot import SKIPPED
from rlstore.workspace.variable import Variable
from rlstore.workspace.variables import Variables, as_tensordict
from rlstore.workspace.views import VariablesView, VariableView

_Pickled = tuple[dict[str, object], dict[str, tuple[np.ndarray, torch.dtype, torch.device]]]


class Workspace:
    """The variables of a rollout, each with a value for every time step and batch element.

    A variable is dense until its sizes differ, and ragged from then on. `ragged=` pins the keys
    that vary instead: a list of keys, or a dict from keys to dimensions of an element. `ragged=()`
    forbids any.

    Values are copied in, and keep their graph if they require grad. A later write never changes
    what a read returned. A refused write changes nothing.

    `Workspace(workspace)` is a copy of another, which may be one of SaLinA's or BBRL's.
    """

    def __init__(self, workspace: Any = None, *, ragged: object = None) -> None:
        self._variables = Variables(None if ragged is None else declare_ragged(ragged))
        if isinstance(workspace, Workspace):
            if ragged is None:
                self._variables = workspace.clone()._variables
            else:
                self.update(workspace)
        elif hasattr(workspace, "get_full"):
            self.update({key: workspace.get_full(key) for key in workspace.keys()})  # noqa: SIM118
        elif workspace is not None:
            raise ArgumentError(
                f"Workspace() copies another workspace, but got a {type(workspace).__name__}.\n"
                "For a TensorDict or a dict of whole variables, use Workspace().update(data)."
            )

    # Writing and reading.

    def set(self, var_name: NestedKey, t: int, value: object) -> None:
        """Write step t of a variable, or of those beneath `var_name` if `value` has keys."""
        if type(t) is not int or t < 0:
            t = time_to_write(t)
        variable = self._variables.by_key.get(
            (var_name,) if type(var_name) is str else as_key(var_name)
        )
        if type(variable) is Dense and variable.ready(t, value):
            try:  # `publish`, without the cost of its call
                variable.copy_in(t, value)
            except BaseException:
                publish(variable.copy_in, t, value)
                raise
        else:
            self._variables.write_step(as_key(var_name), t, value)

    def get(self, var_name: NestedKey, t: int) -> Any:
        """Step t of a variable, as it was set. A key with others beneath it gives a TensorDict."""
        node = self._find(var_name)
        if isinstance(node, dict):
            return self._step(node, t, self._variables.beneath(var_name), show(as_key(var_name)))
        if type(t) is not int or not 0 <= t < len(node.marks):
            t = time_to_read(t, len(node.marks), show(as_key(var_name)))
        return node.get(t)

    def set_full(self, var_name: NestedKey, value: object) -> None:
        """Replace all the steps of a variable with a copy of `value`, whose batch is `[T, B]`."""
        self._variables.write_whole(as_key(var_name), value, copy=True)

    def get_full(self, var_name: NestedKey) -> Any:
        """All the steps of a variable: `[T, B, ...]`, or a `Ragged` of shape `(T, B)`."""
        node = self._find(var_name)
        if isinstance(node, dict):
            return self._whole(node, self._variables.beneath(var_name))
        return node.read(0, len(node.marks))

    def get_time_truncated(self, var_name: NestedKey, from_time: int, to_time: int) -> Any:
        """The steps of a variable from `from_time` up to, but not including, `to_time`."""
        node, owner = self._find(var_name), show(as_key(var_name))
        if isinstance(node, dict):
            branch = self.get_full(var_name)
            return branch[slice(*time_range(from_time, to_time, len(branch), owner))]
        return node.read(*time_range(from_time, to_time, len(node.marks), owner))

    def __getitem__(self, index: object) -> Any:
        """`ws[key]` is a whole variable, `ws[[keys]]` a tuple of them, and `ws[t]` one step.

        `ws["a", "b"]` is two variables too if "a" is one, and otherwise a nested key.
        `ws[1:]` and `ws[:, :2]` are workspaces. A selection that leaves no `[T, B]`, such as
        `ws[:, 0]`, is a TensorDict.
        """
        if type(index) is not str and type(index) is not int and is_selection(index):
            return self._selection(index)
        if isinstance(index, str) or (isinstance(index, tuple) and not self._are_several(index)):
            return self.get_full(index)
        if isinstance(index, (list, tuple)):
            return tuple(self.get_full(key) for key in index)
        return self._step(self._variables.nested, index, self._variables.by_key, "The workspace")

    def __setitem__(self, index: object, value: object) -> None:
        """`ws[t] = td` writes a whole step, and `ws[key] = value` a whole variable."""
        if type(index) is int and index >= 0:
            self._variables.write_step((), index, value)
        elif is_selection(index):
            raise ArgumentError(
                "A slice of a workspace can't be assigned to. Write each step with ws[t] = step, "
                "or whole variables with ws[key] = value or ws.update(entries)."
            )
        elif isinstance(index, (str, tuple)):
            self.set_full(index, value)
        else:
            self._variables.write_step((), time_to_write(index), value)

    def _are_several(self, index: tuple[object, ...]) -> bool:
        """Whether a tuple can't be a nested key, since nothing lies beneath a variable."""
        return len(index) > 1 and type(index[0]) is str and index[:1] in self._variables.by_key

    def _selection(self, index: object) -> Self | TensorDict:
        axes = axes_of(index)
        if axes is None:
            return self.to_tensordict()[index]
        time, batch = (None if isinstance(x, slice) and x == slice(None) else x for x in axes)
        part = self._variables
        if time is not None:
            part = selections.sliced(part, as_positions("times", time, self.time_size(), "time"))
        if batch is not None:
            return self._over(part).select_batch(batch)
        return self._over(selections.derive(part) if time is None else part)

    def _find(self, key: NestedKey) -> Variable | Nested[Variable]:
        node = self._variables.nested.get(key) if type(key) is str else None
        return node or self._variables.find(key)

    def _step(
        self, nested: Nested[Variable], t: object, keys: Iterable[Key], owner: str
    ) -> TensorDict:
        """Step t of those variables that reach it."""
        by_key = self._variables.by_key
        t = time_to_read(t, max((len(by_key[key].marks) for key in keys), default=0), owner)

        def entry(variable: Variable) -> object:
            return variable.step_entry(t) if t < len(variable.marks) else None

        return as_tensordict(nested, entry, torch.Size([self.batch_size()]), timed=False)

    def _whole(self, nested: Nested[Variable], keys: Iterable[Key]) -> TensorDict:
        batch = torch.Size([self._length(keys), self.batch_size()])
        return as_tensordict(nested, lambda variable: variable.entry(), batch, timed=True)

    # TensorDicts.

    def to_tensordict(self) -> TensorDict:
        """Every variable, with batch size `[T, B]` and names `["time", None]`, and no copy."""
        return self._whole(self._variables.nested, self._variables.by_key)

    @classmethod
    def from_tensordict(cls, data: TensorDictBase, *, ragged: object = None) -> Self:
        """A workspace over the entries of `data`, which are neither copied nor ever written.

        Time is the dimension named "time", else the first. The next one is the batch.
        """
        workspace = cls(ragged=ragged)
        workspace._variables.write_whole((), time_first(data), copy=False)
        return workspace

    def update(self, data: "TensorDictBase | Mapping[Any, Any] | Workspace") -> Self:
        """Add or replace whole variables with the entries of `data`, and return this workspace."""
        source = data._variables if isinstance(data, Workspace) else None
        entries = data if source is None else dict(data.items())
        self._variables.merge(whole_leaves(entries, self._variables), source)
        return self

    # What it holds.

    @property
    def variables(self) -> Mapping[NestedKey, VariableView]:
        """A mapping, for reading only, from each key to its variable, as SaLinA has it."""
        return VariablesView(self._variables)

    def keys(self) -> list[NestedKey]:
        """The key of each variable: a string, or a tuple if it is nested."""
        return list(map(as_nested_key, self._variables.by_key))

    def values(self) -> list[Any]:
        """`ws[key]` for each of `keys()`."""
        return [self.get_full(key) for key in self._variables.by_key]

    def items(self) -> list[tuple[NestedKey, Any]]:
        """`(key, ws[key])` for each of `keys()`."""
        return list(zip(self.keys(), self.values(), strict=True))

    def __contains__(self, key: object) -> bool:
        try:
            self._variables.find(key)
        except EntryError:
            return False
        return True

    def time_size(self) -> int:
        """The number of steps, which must be the same for all variables. It is 0 without any."""
        return self._length(self._variables.by_key)

    def batch_size(self) -> int:
        """The number of batch elements. It is 0 without any variable."""
        return self._variables.batch() or 0

    def _length(self, keys: Iterable[Key]) -> int:
        lengths = {len(self._variables.by_key[key].marks): key for key in keys}
        if len(lengths) > 1:
            short, long = min(lengths), max(lengths)
            raise ShapeError(
                f"{show(lengths[short])} has {short} steps, but {show(lengths[long])} has {long}, "
                f"and one length is needed.\nSet it from t={short} on, or remove one of them."
            )
        return next(iter(lengths), 0)

    def _require_complete(self, action: str) -> None:
        """Refuse `action`, such as "extend", unless every step of every variable was written."""
        length = self._variables.length()
        for key, variable in self._variables.by_key.items():
            skipped = np.flatnonzero(np.frombuffer(bytes(variable.marks), np.uint8) & SKIPPED)
            t = skipped[0] if len(skipped) else len(variable.marks)
            if t < length:
                raise StateError(
                    f"{action} needs all {length} steps of every variable, but {show(key)} was "
                    f"not set at t={t}.\nSet it, remove the variable, or take a subtime."
                )

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())

    def _table(self) -> tuple[str, list[Line]]:
        variables = self._variables.by_key
        lengths = sorted({len(variable.marks) for variable in variables.values()} or {0})
        steps = f"{lengths[0]}..{lengths[-1]}" if len(lengths) > 1 else lengths[0]
        title = f"{type(self).__name__}(time_size={steps}, batch_size={self.batch_size()})"
        return title, [Line(key, *variable.describe()) for key, variable in variables.items()]

    # Changes in place.

    def copy_time(
        self, from_time: int, to_time: int, n_steps: int, var_names: list[NestedKey] | None = None
    ) -> None:
        """Copy `n_steps` steps from `from_time` to `to_time`, in all or the named variables."""
        start, to = time_to_write(from_time, "from_time"), time_to_write(to_time, "to_time")
        count = whole("n_steps", n_steps, low=0)
        selections.copy_steps(self._variables, self._named(var_names), start, to, count)

    def copy_n_last_steps(self, n: int, var_names: list[NestedKey] | None = None) -> None:
        """Copy the last n steps over the first n, so that a rollout can go on from them."""
        length = self._length(self._named(var_names))
        n = whole("n", n, low=0, high=length)
        self.copy_time(length - n, 0, n, var_names)

    def _named(self, names: list[NestedKey] | None) -> list[Key]:
        if names is None:
            return list(self._variables.by_key)
        given = key_list("var_names", names)
        return list(dict.fromkeys(key for name in given for key in self._variables.beneath(name)))

    def zero_grad(self) -> None:
        """Detach every variable from its graph."""
        self._variables.drop_graphs()

    def remove_variable(self, var_name: NestedKey) -> None:
        """Remove a variable, or all those beneath a key."""
        gone = self._variables.beneath(var_name)
        self._variables.hold({k: v for k, v in self._variables.by_key.items() if k not in gone})

    def clear(self, name: NestedKey | None = None) -> None:
        """Remove every variable, or those at or beneath `name`. `ragged=` still applies."""
        if name is None:
            self._variables.hold({})
        else:
            self.remove_variable(name)

    # New workspaces.

    def subtime(self, from_t: int, to_t: int) -> Self:
        """The steps from `from_t` up to, but not including, `to_t`. It shares their memory."""
        steps = time_range(from_t, to_t, self.time_size(), "The workspace")
        return self._over(selections.derive(self._variables, lambda each: each.snapshot(*steps)))

    def select_batch(self, batch_indexes: object) -> Self:
        """These batch elements, given as indices, a mask or a slice."""
        positions = as_positions("batch_indexes", batch_indexes, self.batch_size(), "batch")
        return self._over(selections.batch_elements(self._variables, positions))

    def select_batch_n(self, n: int) -> Self:
        """n batch elements, drawn with replacement."""
        n = whole("n", n, high=selections.MAX_DRAWS)
        return self.select_batch(torch.randint(self._batch_to_draw(), (n,), device="cpu"))

    def select_subtime(self, t: object, window_size: int) -> Self:
        """For each batch element b, the `window_size` steps that begin at `t[b]`."""
        elements = selections.windows(t, window_size, self.time_size(), self.batch_size())
        return self._over(selections.gather(self._variables, elements))

    def sample_subworkspace(self, n_times: int, n_batch_elements: int, n_timesteps: int) -> Self:
        """`n_times` random windows side by side, each in `n_batch_elements` distinct elements."""
        sizes = self.time_size(), self._batch_to_draw()
        elements = selections.random_windows(n_times, n_batch_elements, n_timesteps, *sizes)
        return self._over(selections.gather(self._variables, elements))

    def _batch_to_draw(self) -> int:
        if not self.batch_size():
            raise EmptyError("The workspace has no batch elements to draw from.")
        return self.batch_size()

    def get_transitions(
        self, no_final_state: bool = False, filter_key: NestedKey = "env/done"
    ) -> Self:
        """A workspace of two steps, with a batch element for each pair of consecutive steps.

        Pairs whose first step has `filter_key` set span two episodes, and are left out unless
        `no_final_state` is true.
        """
        done = np.zeros((self.time_size(), self.batch_size()), bool)
        if not flag("no_final_state", no_final_state):
            done = selections.done_flags(self._variables, filter_key)
        return self._over(selections.gather(self._variables, selections.transitions(done)))

    @classmethod
    def cat_batch(cls, workspaces: Iterable["Workspace"]) -> Self:
        """Workspaces with the same keys and length, joined along the batch."""
        parts = list(workspaces) if isinstance(workspaces, Iterable) else []
        if not parts or not all(isinstance(part, Workspace) for part in parts):
            raise ArgumentError("cat_batch takes a list of one or more workspaces.")
        lengths = [part.time_size() for part in parts]
        if len(set(lengths)) > 1:
            raise ShapeError(f"cat_batch needs workspaces of one length, but they have {lengths}.")
        return cls._over(selections.concatenate([part._variables for part in parts]))

    def to(self, device: torch.device | str | int) -> Self:
        """This workspace on `device`. Variables that are already there share their memory."""
        target = torch.device("meta") if str(device) == "meta" else as_device(device)
        return self._over(selections.converted(self._variables, lambda x: x.to(target)))

    def clone(self) -> Self:
        """A copy in its own memory, through which gradients flow."""
        return self._over(selections.converted(self._variables, Tensor.clone))

    def detach(self) -> Self:
        """The same values, cut off from the autograd graph. It shares their memory."""
        return self._over(selections.converted(self._variables, Tensor.detach))

    def select(self, *keys: NestedKey, strict: bool = True) -> Self:
        """The variables at or beneath `keys`, which must exist if `strict`. It shares memory."""
        keys = keys if flag("strict", strict) else tuple(k for k in keys if as_key(k) in self)
        return self._over(selections.derive(self._variables, keys=self._named(list(keys))))

    def exclude(self, *keys: NestedKey) -> Self:
        """All but the variables at or beneath `keys`, which needn't exist. It shares memory."""
        gone = self._named([key for key in keys if as_key(key) in self])
        return self.select(*(key for key in self._variables.by_key if key not in gone))

    def apply(self, fn: Callable[..., object], *others: "Workspace") -> Self:
        """`fn(ws[key], other[key], ...)` for each numeric variable. None leaves a variable out."""
        every: Sequence[Workspace] = (self, *others)
        return self._over(
            selections.applied(self._variables, lambda key: fn(*(x[key] for x in every)))
        )

    @classmethod
    def _over(cls, variables: Variables) -> Self:
        workspace = cls.__new__(cls)
        workspace._variables = variables
        return workspace

    # Saving and sending.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to the folder `path`, atomically. `rlstore.load` opens it."""
        from rlstore.workspace.saving import write

        write(self._variables, path)

    def _state(self) -> tuple[dict[str, object], dict[str, Tensor]]:
        """The contents without autograd graphs: a JSON-able dict, and strided tensors by name."""
        return state.dump(self._variables)

    @classmethod
    def _from_state(cls, meta: dict[str, object], tensors: dict[str, Tensor]) -> Self:
        """Check and undo `_state`. The tensors are neither copied nor ever written."""
        return cls._over(state.restore(meta, tensors))

    def __getstate__(self) -> _Pickled:
        # As arrays: a tensor would pickle its spare capacity too, and torch.multiprocessing
        # would move it to shared memory while this workspace goes on writing to it.
        meta, tensors = self._state()
        return meta, {name: (to_numpy(x), x.dtype, x.device) for name, x in tensors.items()}

    def __setstate__(self, saved: _Pickled) -> None:
        meta, arrays = saved
        tensors = {
            name: to_tensor(from_user_array(array), dtype).to(device)
            for name, (array, dtype, device) in arrays.items()
        }
        self._variables = state.restore(meta, tensors)

"""The variables of one workspace by key, and the writes to them, which are all or nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlstore.atomic import publish
from rlstore.errors import DtypeError, EntryError, Error, RangeError, ShapeError
from rlstore.ragged.agents import is_agents_outcome
from rlstore.schema.keys import MAX_KEYS, Key, about, as_key, is_under, listed, show
from rlstore.schema.leaves import Leaf
from rlstore.schema.reading import as_leaf
from rlstore.schema.tensordicts import entries_of, new_tensordict
from rlstore.schema.tree import Known, Nested, flatten, is_absent, nest
from rlstore.workspace.dense import Dense
from rlstore.workspace.layouts import Pins, fit, settle, variable_of
from rlstore.workspace.packed import PackedVariable
from rlstore.workspace.snapshot import (
    SKIPPED,
    UNWRITTEN,
    Snapshot,
    map_tensors,
    mark_of,
    same_elements,
    same_memory,
)
from rlstore.workspace.specs import conform, device_of, empty_rows, first_cast, spec_of
from rlstore.workspace.variable import Numeric, Variable

MAX_JUMP = 100_000
"""How many steps a write may skip, counted from the end of the longest variable."""

Put = tuple[Variable, int, object, int]
"""A variable, and the arguments of its `put`."""


class Variables:
    """The variables of one workspace: flat in `by_key`, and the same ones in `nested`."""

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self.by_key: dict[Key, Variable] = {}
        self.nested: Nested[Variable] = {}

    def hold(self, variables: dict[Key, Variable]) -> None:
        for key, variable in variables.items():
            if type(variable) is PackedVariable:
                variable.of_agents = is_agents_outcome(key, variable.spec.unit)
        self.by_key, self.nested = variables, nest(variables)

    def length(self) -> int:
        """The number of steps of the longest variable."""
        return max((len(variable.marks) for variable in self.by_key.values()), default=0)

    def find(self, key: object) -> Variable | Nested[Variable]:
        """The variable at `key`, or the variables beneath it."""
        path = as_key(key)
        node: Variable | Nested[Variable] | None = self.nested
        for name in path:
            node = node.get(name) if type(node) is dict else None
        if node is not None:
            return node
        held = f"has only {listed(self.by_key)}" if self.by_key else "is empty"
        hint = ""
        if all(name in self.nested for name in path):
            hint = f"\nThis tuple is a nested key. To read several variables, use ws[{list(path)}]."
        raise EntryError(f"{show(path)} isn't in this workspace, which {held}.{hint}")

    def beneath(self, key: object) -> list[Key]:
        """The keys of the variables at or beneath `key`, which must exist."""
        self.find(key)
        path = as_key(key)
        return [held for held in self.by_key if is_under(held, path)]

    def write_step(self, prefix: Key, t: int, value: object) -> None:
        """Write the leaves of `value` to step t."""
        copies: list[tuple[Dense, object]] = []
        if prefix or not _all_ready(self.nested, t, value, copies):
            return self._write_checked(prefix, t, value)
        try:  # `publish`, without the cost of its call
            for variable, tensor in copies:
                variable.copy_in(t, tensor)
        except BaseException:
            publish(self.store, None, (), t, copies)
            raise

    def store(
        self,
        variables: dict[Key, Variable] | None,
        puts: Sequence[Put],
        t: int = 0,
        copies: Sequence[tuple[Dense, object]] = (),
    ) -> None:
        """Make a prepared write visible. It can't fail, and an interrupt may repeat it."""
        if variables is not None:
            self.hold(variables)
        for variable, step, data, mark in puts:
            variable.put(step, data, mark)
        for dense, tensor in copies:
            dense.copy_in(t, tensor)

    def flatten(self, value: object, ndim: int, prefix: Key) -> dict[Key, object]:
        """The raw leaves of a value for the key `prefix`, read by what is held there."""
        known: Known = self.nested
        for name in prefix:
            known = known.get(name) if type(known) is dict else None
        return flatten(value, ndim, prefix, known, self.batch())

    def _leaves(self, value: object, ndim: int, prefix: Key) -> dict[Key, object]:
        leaves = self.flatten(value, ndim, prefix)
        if () in leaves:
            raise EntryError(
                f"A step is a TensorDict or a dict, but a {type(value).__name__} has no keys. "
                "Nothing was written.\nName it: ws.set(key, t, value)."
            )
        if value is None:
            raise DtypeError(f"{show(prefix)} is None. Nothing was written.\nPass its values.")
        return leaves

    def _write_checked(self, prefix: Key, t: int, value: object) -> None:
        """Check every leaf and make room for it, then write them all."""
        copies: list[tuple[Dense, object]] = []
        puts: list[Put] = []
        changed = {}
        batch = self.batch()
        for key, raw in self._leaves(value, 1, prefix).items():
            variable = held = self.by_key.get(key)
            if type(variable) is Dense and variable.ready(t, raw):
                copies.append((variable, raw))
                continue
            if variable is None and is_absent(raw):
                continue
            try:
                self.check_jump(variable, t)
                leaf = as_leaf(raw, 1)
                batch = _check_batch(leaf, batch)
                if variable is None:
                    leaf = first_cast(leaf, key)
                    variable = self._begin(key, leaf)
                leaf = conform(leaf, variable.spec, variable.device)
                variable = fit(key, variable, leaf, self.pins)
                puts.append((variable, t, variable.reserve(t, leaf), mark_of(leaf)))
            except Error as error:
                raise about(key, error) from None
            if variable is not held:
                changed[key] = variable
        publish(self.store, self._with(changed) if changed else None, puts, t, copies)

    def drop_graphs(self) -> None:
        """Detach every variable from autograd."""
        numeric = [each for each in self.by_key.values() if isinstance(each, Numeric)]
        for variable in numeric:
            variable.reserve_live()

        def drop() -> None:
            for variable in numeric:
                variable.drop_graphs()

        publish(drop)

    def write_whole(self, prefix: Key, value: object, copy: bool) -> None:
        """Replace variables with the leaves of `value`, whose batch is `[T, B]`."""

        def contents(key: Key, leaf: Leaf) -> Snapshot:
            return Snapshot.of(_copied(leaf) if copy else leaf)

        self._replace(self._leaves(value, 2, prefix), contents)

    def merge(self, leaves: dict[Key, object], source: "Variables | None") -> None:
        """`write_whole` for entries that belong to the steps held, and may have been read here.

        An entry that comes back unchanged isn't copied, and its skipped steps stay skipped. So do
        those of `source`, if the leaves were read from there.
        """
        lengths = {len(variable.marks) for variable in self.by_key.values()}

        def contents(key: Key, leaf: Leaf) -> Snapshot:
            held = self.by_key.get(key)
            _check_length(leaf.batch[0], lengths if held is None else {len(held.marks)})
            if source is not None:
                return _laid_like(_copied(leaf), source.by_key[key].snapshot())
            if held is not None:
                old = held.snapshot()
                if same_memory(leaf, old.leaf):
                    return _laid_like(leaf, old)
                if (old.marks != mark_of(leaf)).any() and same_elements(leaf, old.leaf):
                    return _laid_like(_copied(leaf), old)
            return Snapshot.of(_copied(leaf))

        self._replace(leaves, contents)

    def _replace(
        self, leaves: dict[Key, object], contents: Callable[[Key, Leaf], Snapshot]
    ) -> None:
        """Check every leaf and build its variable aside, then hold them all in one step."""
        changed = {}
        batch = self.batch()
        for key, raw in leaves.items():
            held = self.by_key.get(key)
            if held is None and is_absent(raw):
                continue
            try:
                leaf = as_leaf(raw, 2)
                batch = _check_batch(leaf, batch)
                leaf = (
                    first_cast(leaf, key) if held is None else conform(leaf, held.spec, held.device)
                )
                changed[key] = variable_of(settle(key, contents(key, leaf), self.pins))
            except Error as error:
                raise about(key, error) from None
        self.update(changed)

    def update(self, changed: Mapping[Key, Variable]) -> None:
        """Add or replace variables, if their keys fit in."""
        if changed:
            self.hold(self._with(changed))

    def _with(self, changed: Mapping[Key, Variable]) -> dict[Key, Variable]:
        variables = {**self.by_key, **changed}
        if len(variables) > MAX_KEYS:
            raise EntryError(
                f"{show(next(reversed(variables)))} is beyond the limit of {MAX_KEYS:,} keys in a "
                "workspace. Nothing was written.\nStack related values under one key."
            )
        for key in variables:
            for depth in range(1, len(key)):
                if key[:depth] in variables:
                    raise EntryError(
                        f"{show(key[:depth])} can't be a variable and also hold {show(key)}. "
                        "Nothing was written.\nUse another key, or call remove_variable first."
                    )
        return variables

    def check_jump(self, variable: Variable | None, t: int) -> None:
        if t - MAX_JUMP > (len(variable.marks) if variable else 0) and t - MAX_JUMP > self.length():
            raise RangeError(
                f"can't be set at t={t:,}: the workspace has {self.length():,} steps, and a write "
                f"may skip at most {MAX_JUMP:,}.\nCount t from the start of this workspace."
            )

    def edgeless(self, key: Key, like: Leaf) -> Snapshot | None:
        """The earlier steps of a graph's edge features, as empty rows with the spec of `like`.

        Graphs without edges show no dtype for their features, so that variable doesn't exist until
        one has edges. Its earlier steps don't count as skipped. For any other key, this is None.
        """
        links = self.by_key.get((*key[:-1], "edge_index"))
        if key[-1] != "edges" or like.kind != "ragged" or not isinstance(links, PackedVariable):
            return None
        steps = zip(links.spans, links.marks, strict=True)
        marks = bytes(UNWRITTEN if a < b or mark & SKIPPED else 0 for (a, b), mark in steps)
        marks = marks.rstrip(bytes([UNWRITTEN]))
        leaf = empty_rows(spec_of(like), device_of(like), (len(marks), links.batch))
        return Snapshot(leaf, np.frombuffer(marks, np.uint8)) if marks else None

    def _begin(self, key: Key, leaf: Leaf) -> Variable:
        """A new variable for values like `leaf`. The caller then writes `leaf` to it."""
        data = leaf.data[None] if isinstance(leaf.data, Tensor) else leaf.data
        step = Leaf(data, (1, *leaf.batch), carried=leaf.carried)
        if self.pins is not None:
            step = settle(key, Snapshot.of(step), self.pins).leaf
        none = map_tensors(step, lambda x: x.new_empty((0, *x.shape[1:]))).data
        nothing = Leaf([] if leaf.kind == "text" else none, (0, *leaf.batch), carried=step.carried)
        return variable_of(self.edgeless(key, step) or Snapshot.of(nothing))

    def batch(self) -> int | None:
        return next((variable.batch for variable in self.by_key.values()), None)


def as_tensordict(
    nested: Nested[Variable], entry: Callable[[Variable], object], batch: torch.Size, timed: bool
) -> TensorDict:
    """The entries of the variables in `nested`, less those that are None and any empty branch."""
    entries: dict[str, object] = {}
    for name, node in nested.items():
        if isinstance(node, dict):
            branch = as_tensordict(node, entry, batch, timed)
            if entries_of(branch):
                entries[name] = branch
        elif (value := entry(node)) is not None:
            entries[name] = value
    return new_tensordict(entries, batch, names=["time", None] if timed else None)


def _all_ready(
    nested: Nested[Variable], t: int, value: Any, copies: list[tuple[Dense, object]]
) -> bool:
    """Whether every leaf is a plain tensor for a dense variable. They are put in `copies`."""
    if type(value) is TensorDict and len(value.batch_size) < 2:
        value = entries_of(value)
    elif type(value) is not dict:
        return False
    for name, entry in value.items():
        node = nested.get(name)
        if type(node) is Dense and node.ready(t, entry):
            copies.append((node, entry))
        elif not (type(node) is dict and _all_ready(node, t, entry, copies)):
            return False
    return True


def _copied(leaf: Leaf) -> Leaf:
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        return map_tensors(leaf, lambda x: x.clone(memory_format=torch.contiguous_format))


def _laid_like(leaf: Leaf, model: Snapshot) -> Snapshot:
    """`leaf`, with what `model` remembers of how the same steps were written."""
    return Snapshot(replace(leaf, carried=model.leaf.carried), model.marks)


def _check_length(length: int, allowed: set[int]) -> None:
    if allowed and length not in allowed:
        raise ShapeError(
            f"has {length} steps, but the workspace has {max(allowed)}.\n"
            "Give update all the steps, as [T, B, ...]. To write one step, use ws[t] = step; to "
            "change a variable's length, ws[key] = value."
        )


def _check_batch(leaf: Leaf, batch: int | None) -> int:
    if batch is not None and leaf.batch[-1] != batch:
        raise ShapeError(
            f"has batch size {leaf.batch[-1]}, but the workspace's is {batch}.\n"
            "Give one value for each element of the batch. To vary a count, make it a ragged "
            "dimension of an element."
        )
    return leaf.batch[-1]

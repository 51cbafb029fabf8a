"""Chooses the kind of variable for a value, and changes it when sizes begin to vary."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rlstore.errors import ShapeError
from rlstore.schema.keys import Declared, Key, declaration
from rlstore.schema.leaves import Leaf
from rlstore.schema.table import shape_text
from rlstore.workspace.dense import Dense
from rlstore.workspace.packed import PackedVariable
from rlstore.workspace.snapshot import Snapshot, side_by_side
from rlstore.workspace.specs import (
    allows,
    common_dims,
    conform,
    device_of,
    layout_of,
    shown_sizes,
    spec_of,
    spread,
)
from rlstore.workspace.text import Text
from rlstore.workspace.variable import Numeric, Variable

Pins = Declared[tuple[int, ...]] | None
"""The parsed `ragged=` argument. Without one, any key may vary in any dimension."""

_KINDS: dict[str, type[Variable]] = {
    "dense": Dense,
    "ragged": PackedVariable,
    "sparse": PackedVariable,
    "text": Text,
}


def variable_of(snapshot: Snapshot) -> Variable:
    return _KINDS[snapshot.leaf.kind](snapshot)


def settle(key: Key, snapshot: Snapshot, pins: Pins) -> Snapshot:
    """The first contents of a variable, laid out as `pins` demand."""
    leaf = snapshot.leaf
    if pins is None or leaf.kind == "text":
        return snapshot
    declared = pins.get(key)
    if leaf.kind == "sparse":
        _check_pinned(key, [leaf], _sparse_dims(leaf, declared))
        return snapshot
    shown = spec_of(leaf).varying
    if declared is None:
        if shown:
            raise ShapeError(
                "is ragged, but this workspace was made with a ragged= that doesn't name it.\n"
                f"Stack it into one tensor, or declare it: Workspace({declaration(key, shown)})."
            )
        return snapshot
    dims = declared or shown or (0,)
    _check_pinned(key, [snapshot.written()], dims)
    return snapshot.ragged_in(dims, carried=True)


def fit(key: Key, variable: Variable, leaf: Leaf, pins: Pins) -> Variable:
    """`variable` if it can take a conformed leaf, else a copy that varies in more dimensions."""
    spec = variable.spec
    if spec.kind == "sparse" and pins is not None and variable.marks:
        _check_pinned(key, [variable.step(0), leaf], _sparse_dims(leaf, pins.get(key)))
    if layout_of(spec) != "strided":
        return variable
    if allows(spec, spec_of(leaf).shape) or (spec.varying and allows(spec, shown_sizes([leaf]))):
        return variable
    assert isinstance(variable, Numeric)
    variable.split_graph()
    with torch.no_grad():
        snapshot = variable.snapshot()
    written = snapshot.written()
    dims, carried = common_dims([written, leaf])
    if pins is not None:
        _check_pinned(key, [written, leaf], spec.varying)
        settle(key, Snapshot.of(leaf), pins)  # equal sizes, but written as ragged: this refuses
    with torch.no_grad():
        wider = PackedVariable(snapshot.ragged_in(dims, carried))
    with torch.inference_mode(False), torch.enable_grad():
        wider.live = {t: variable.step(t).packed(dims).values for t in variable.live}
    return wider


def join(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Snapshots of one length, side by side: ragged if any is, or if their shapes differ."""
    spec, device = spec_of(snapshots[0].leaf), device_of(snapshots[0].leaf)
    snapshots = [replace(each, leaf=conform(each.leaf, spec, device)) for each in snapshots]
    if layout_of(spec) == "strided":
        dims, carried = common_dims([each.written() for each in snapshots])
        if dims:
            snapshots = [each.ragged_in(dims, carried) for each in snapshots]
    return side_by_side(snapshots)


def _sparse_dims(leaf: Leaf, declared: tuple[int, ...] | None) -> tuple[int, ...]:
    """A sparse key that is declared without dimensions may vary in all its sparse ones."""
    return () if declared is None else declared or spec_of(leaf).varying


def _check_pinned(key: Key, leaves: Sequence[Leaf], dims: tuple[int, ...]) -> None:
    varying = {dim for dim, size in enumerate(shown_sizes(leaves)) if size is None}
    if varying <= set(dims):
        return
    *held, new = (shape_text(*spread([leaf])) for leaf in leaves)
    against = f", but the variable's are {held[0]}, and" if held else ", but"
    raise ShapeError(
        f"has elements of shape {new}{against} ragged= doesn't let dimension "
        f"{min(varying - set(dims))} vary.\n"
        f"If its size varies, declare it: Workspace({declaration(key, varying.union(dims))})."
    )

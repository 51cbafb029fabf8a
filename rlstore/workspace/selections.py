"""The operations that make a workspace's variables out of others'."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlstore.arguments import whole
from rlstore.atomic import publish
from rlstore.errors import DtypeError, EntryError, Error, RangeError, ShapeError
from rlstore.schema import life_totals
from rlstore.schema.keys import Key, about, as_key, show
from rlstore.schema.reading import as_leaf
from rlstore.workspace.dense import Dense
from rlstore.workspace.indices import as_vector
from rlstore.workspace.layouts import join, settle, variable_of
from rlstore.workspace.snapshot import SKIPPED, Snapshot, map_tensors, mark_of
from rlstore.workspace.specs import first_cast
from rlstore.workspace.variable import Variable
from rlstore.workspace.variables import Variables

MAX_DRAWS = 100_000_000
"""How many batch elements one random selection may have."""

Elements = tuple[np.ndarray, np.ndarray]
"""The time and batch position that each element of a new `[T, B]` comes from. They broadcast."""


def derive(
    source: Variables,
    change: Callable[[Variable], Snapshot] = Variable.snapshot,
    keys: Iterable[Key] | None = None,
) -> Variables:
    """New variables from what `change` makes of each, or of those at `keys`."""
    derived = Variables(source.pins)
    keys = source.by_key if keys is None else keys
    derived.hold({key: variable_of(change(source.by_key[key])) for key in keys})
    return derived


def converted(source: Variables, function: Callable[[Tensor], Tensor]) -> Variables:
    """The same variables, with `function` applied to each tensor that they consist of."""

    def convert(variable: Variable) -> Snapshot:
        snapshot = variable.snapshot()
        return Snapshot(map_tensors(snapshot.leaf, function), snapshot.marks)

    return derive(source, convert)


def applied(source: Variables, function: Callable[[Key], object]) -> Variables:
    """Each numeric variable replaced by `function` of its key, or left out if that is None."""
    variables = {}
    for key, variable in source.by_key.items():
        if variable.spec.kind == "text":
            variables[key] = variable_of(variable.snapshot())
            continue
        try:
            result = function(key)
        except Exception as error:
            error.add_note(f"This was raised by apply, for the variable {show(key)}.")
            raise
        if result is not None:
            try:
                variables[key] = variable_of(
                    settle(key, _in_place_of(variable, result), source.pins)
                )
            except Error as error:
                raise about(key, error) from None
    derived = Variables(source.pins)
    derived.hold(variables)
    return derived


def _in_place_of(variable: Variable, result: object) -> Snapshot:
    """`result` as the steps of `variable`. Those that were skipped still count as skipped."""
    leaf, batch = as_leaf(result, 2), (len(variable.marks), variable.batch)
    if leaf.batch != batch:
        raise ShapeError(
            f"has batch size {batch}, which apply must keep, but the function returned "
            f"{leaf.batch}.\nTo select steps or elements, index the workspace: ws[1:], ws[:, :2]."
        )
    marks = np.frombuffer(bytes(variable.marks), np.uint8)
    marks = np.where(marks & SKIPPED, np.uint8(SKIPPED), marks | mark_of(leaf))
    return Snapshot(first_cast(leaf, ()), marks)


def sliced(source: Variables, times: np.ndarray) -> Variables:
    """These steps. They share the source's memory if they follow one another."""
    if len(times) and (np.diff(times) == 1).all():
        return derive(source, lambda each: each.snapshot(int(times[0]), int(times[-1]) + 1))
    return gather(source, (times[:, None], np.arange(source.batch() or 0)))


def gather(source: Variables, elements: Elements) -> Variables:
    return derive(source, lambda variable: variable.snapshot().take(*elements))


def batch_elements(source: Variables, positions: np.ndarray) -> Variables:
    """These batch elements, of variables that may differ in length."""

    def select(variable: Variable) -> Snapshot:
        return variable.snapshot().take(np.arange(len(variable.marks))[:, None], positions)

    return derive(source, select)


def windows(t: object, window_size: object, length: int, batch: int) -> Elements:
    """For each batch element, `window_size` steps from its own start."""
    starts, size = as_vector("t", t), whole("window_size", window_size)
    if len(starts) != batch:
        raise ShapeError(f"t has {len(starts)} time steps, but the batch size is {batch}.")
    outside = (starts < 0) | (starts > length - size)
    if outside.any() or size > length:
        where = f" at t={starts[outside][0]}" if batch else ""
        raise RangeError(f"A window of {size} steps{where} isn't inside the {length} steps.")
    return starts.astype(np.int64) + np.arange(size)[:, None], np.arange(batch)


def random_windows(
    draws: object, elements: object, steps: object, length: int, batch: int
) -> Elements:
    """`draws` random windows of `steps` steps, each in `elements` distinct batch elements."""
    elements = whole("n_batch_elements", elements, high=batch)
    draws = whole("n_times", draws, high=MAX_DRAWS // elements)
    steps = whole("n_timesteps", steps, high=length)
    starts = torch.randint(length - steps + 1, (draws,), device="cpu").numpy().repeat(elements)
    positions = np.tile(np.arange(batch), draws)
    if elements < batch:
        positions = torch.rand(draws, batch, device="cpu").argsort(1)[:, :elements].numpy().ravel()
    return starts + np.arange(steps)[:, None], positions


def transitions(done: np.ndarray) -> Elements:
    """The pairs of steps t and t + 1 of one batch element, in time order, less those done at t."""
    times, positions = np.nonzero(~done[:-1])
    return np.stack([times, times + 1]), positions


def done_flags(source: Variables, key: object) -> np.ndarray:
    variable = source.find(key)
    if not (isinstance(variable, Dense) and variable.dtype is torch.bool):
        raise DtypeError(f"filter_key {show(as_key(key))} must be a dense variable of dtype bool.")
    if variable.spec.shape not in ((), (1,)):
        raise ShapeError(
            f"filter_key {show(as_key(key))} must have one flag for each element, but its "
            f"elements have shape {variable.spec.shape}."
        )
    return variable.entry().numpy(force=True).reshape(len(variable.marks), variable.batch)


def concatenate(sources: Sequence[Variables]) -> Variables:
    """Workspaces of one length, side by side, with the pins of the first."""
    joined = Variables(sources[0].pins)
    variables = {}
    dropped = {key for source in sources for key in life_totals.lacking(source.by_key)}
    for key in dict.fromkeys(k for source in sources for k in source.by_key if k not in dropped):
        try:
            snapshot = join(_parts(key, sources))
            variables[key] = variable_of(settle(key, snapshot, joined.pins))
        except Error as error:
            raise about(key, error) from None
    joined.update(variables)
    return joined


def _parts(key: Key, sources: Sequence[Variables]) -> list[Snapshot]:
    parts = [source.by_key[key].snapshot() if key in source.by_key else None for source in sources]
    like = next(filter(None, parts))
    found = []
    for i, (part, source) in enumerate(zip(parts, sources, strict=True)):
        if part is None:
            part = source.edgeless(key, like.leaf)
            if part is None or len(part.marks) < len(like.marks) or (part.marks & SKIPPED).any():
                raise EntryError(f"is missing from workspace {i}.\nGive them all the same keys.")
        found.append(part)
    return found


def copy_steps(source: Variables, keys: Sequence[Key], start: int, to: int, count: int) -> None:
    """Copy `count` steps within each of these variables. The two ranges may overlap."""
    variables = {key: source.by_key[key] for key in keys}
    for key, variable in variables.items():
        try:
            source.check_jump(variable, to)
            if start + count > len(variable.marks):
                raise RangeError(
                    f"has {len(variable.marks)} steps, so {count} can't be copied from t={start}."
                )
        except Error as error:
            raise about(key, error) from None
    puts = []
    for variable in variables.values():
        steps = [(variable.step(t), variable.marks[t]) for t in range(start, start + count)]
        data = None
        for t, (leaf, mark) in enumerate(steps, to):
            puts.append((variable, t, data := variable.reserve(t, leaf, data), mark))
    publish(source.store, None, puts)

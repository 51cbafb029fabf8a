"""The batch dimensions that the TensorDicts within an item have beyond those of the write."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from rlstore.schema.field import Spec
from rlstore.schema.keys import Key
from rlstore.schema.leaves import Branch, text_entry
from rlstore.schema.tensordicts import entries_of, new_tensordict


def trimmed(specs: Sequence[Spec]) -> list[Spec]:
    """The specs, each with only what can be kept of the branches above it.

    A dimension is kept only if it has one size in every entry beneath. Python objects have no
    sizes, so they follow the numbers beside them.
    """
    if not any(spec.branches for spec in specs):
        return list(specs)
    sized = {key for spec in specs if spec.kind != "object" for key in _above(spec.key)}
    kept = {key: branch for key, branch in branches_of(specs).items() if key in sized}
    for spec in specs:
        for key in _above(spec.key):
            if key in kept and spec.kind != "object":
                fixed = not spec.varying and spec.kind != "sparse"
                pairs = zip(kept[key].shape, spec.shape if fixed else (), strict=False)
                shape = tuple(size for size, _ in takewhile(lambda p: p[0] == p[1], pairs))
                if shape != kept[key].shape:
                    kept[key] = Branch(shape)
    paths = [tuple(kept.get(key, Branch()) for key in _above(spec.key)) for spec in specs]
    return [
        spec._replace(branches=path if any(map(any, path)) else ())
        for spec, path in zip(specs, paths, strict=True)
    ]


def branches_of(specs: Sequence[Spec]) -> dict[Key, Branch]:
    """The TensorDicts that have a batch within one item, by key."""
    pairs = [zip(_above(s.key), s.branches, strict=False) for s in specs if s.branches]
    return {key: branch for path in pairs for key, branch in path if any(branch)}


def _above(key: Key) -> list[Key]:
    return [key[:depth] for depth in range(len(key))]


def with_batch_dims(
    data: TensorDict, branches: Mapping[Key, Branch], key: Key = (), outer: tuple[int, ...] = ()
) -> TensorDictBase:
    """A batch whose TensorDicts have their `branches`. Its parent has kept the sizes `outer`."""
    branch, batch = branches.get(key, Branch()), data.batch_size
    shape = max(branch.shape, outer, key=len)
    entries = {
        name: with_batch_dims(entry, branches, (*key, name), shape)
        if type(entry) is TensorDict
        else _fitted(entry, batch, shape)
        for name, entry in entries_of(data).items()
    }
    members = [entry for entry in entries.values() if isinstance(entry, TensorDictBase)]
    if key and len(members) == branch.members and len({each.ndim for each in members}) == 1:
        return LazyStackedTensorDict(*members, stack_dim=len(batch) + len(branch.shape))
    names = [*data.names, *[None] * len(shape)] if any(data.names) else None
    return new_tensordict(entries, batch + shape, data.device, names)


def _fitted(entry: object, batch: torch.Size, shape: tuple[int, ...]) -> object:
    """An entry of a branch. One that the buffer has added to the batch is repeated over `shape`."""
    if not shape:
        return entry
    if not isinstance(entry, Tensor):
        values = [entry.tolist()]  # type: ignore[attr-defined]
        for size in batch + shape:
            rows = (r if isinstance(r, list) and len(r) == size else [r] * size for r in values)
            values = [value for row in rows for value in row]
        return text_entry(values, tuple(batch + shape))
    rest = entry.shape[len(batch) :]
    if rest[: len(shape)] == shape:
        return entry
    return entry.view(*batch, *[1] * len(shape), *rest).expand(*batch, *shape, *rest).contiguous()

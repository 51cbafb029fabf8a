"""Puts the pieces that shards sent into one batch, in memory of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlstore import kernels
from rlstore.buffer.core import Drawn
from rlstore.buffer.stages import Extras
from rlstore.distributed.front import Front
from rlstore.distributed.messages import Piece
from rlstore.kernels.rows import as_bytes
from rlstore.samplers.base import Draw
from rlstore.schema.keys import Key
from rlstore.schema.parts import Rows, sizes_of, starts_of, unit_index


def merged(
    front: Front,
    owners: np.ndarray,
    pieces: dict[int, Piece],
    keys: tuple[Key, ...] | None,
    least: float = 0.0,
) -> Drawn:
    """Join the shards' `pieces` into one batch.

    Draw j of the batch is the next unused one of shard `owners[j]`, and a piece may have spare
    ones. Keeping to that order makes any part of a batch as good a sample as the whole. `least` is
    the least positive mass in the whole buffer.
    """
    schema = front.schema_of(keys)
    groups = front.grouped(owners)
    used = [pieces[shard] for shard in groups]
    places, lengths = list(groups.values()), np.ones(len(owners), np.int64)
    if used[0].lengths is not None:
        for piece, draws in zip(used, places, strict=True):
            lengths[draws] = piece.lengths[: len(draws)]  # type: ignore[index]
        places = [unit_index(starts_of(lengths)[draws], lengths[draws]) for draws in places]
    total = sum(map(len, places))
    steps = len(used[0].info["index"])

    def join(parts: Any) -> Any:
        pooled = isinstance(parts[0], Rows)
        each = len(parts[0].extents if pooled else parts[0]) // steps  # an extra may have several
        spread = places
        if each > 1:
            spread = [(rows[:, None] * each + np.arange(each)).ravel() for rows in places]
        return (_join_rows if pooled else _join)(parts, spread, total * each)

    def join_each(named: list[Any]) -> dict[str, Any]:
        return {name: join([each[name] for each in named]) for name in named[0]}

    payload = [join(parts) for parts in zip(*(piece.payload for piece in used), strict=True)]
    info = join_each([piece.info for piece in used])
    slots = info["index"]
    if used[0].lengths is None:
        slots += front.offsets.take(owners)
    else:
        slots += front.offsets.take(owners).repeat(lengths) * (slots >= 0)  # padding stays -1
    if (sampler := front.prioritized) and (masses := info.get("priority_weight")) is not None:
        ratios = min(least, masses.min()) / masses
        info["priority_weight"] = (ratios**sampler.beta).astype(np.float32)
    shape: tuple[int, ...] = (total,)
    names: list[str | None] | None = None
    if used[0].lengths is not None and (size := front.sampler.group_size):
        shape = (len(owners), size)
    elif used[0].lengths is not None and not front.sampler.window:
        info["episode"], names = np.arange(len(owners)).repeat(lengths), ["time"]
    elif used[0].lengths is not None:
        shape, names = (len(owners), int(lengths[0])), [None, "time"]
    if len(shape) > 1:
        info = {name: array.reshape(*shape, *array.shape[1:]) for name, array in info.items()}
    extras: Extras | None = None
    generations = None
    if used[0].extras is not None:
        extras = join_each([piece.extras for piece in used])
    if used[0].generations is not None:
        found = [np.asarray(piece.generations) for piece in used]
        generations = _join(found, places, total).reshape(shape)
    draw = Draw(slots, shape, info, None, names)
    return Drawn(schema, payload, draw, extras, generations, None, front.schema())


def _own(array: np.ndarray) -> np.ndarray:
    """`array`, or a copy if it is a read-only view of Ray's memory."""
    return array if array.flags.writeable else array.copy()


def _join(parts: Sequence[np.ndarray], places: list[np.ndarray], total: int) -> np.ndarray:
    if len(parts) == 1:
        return _own(parts[0][:total])
    out = np.empty((total, *parts[0].shape[1:]), parts[0].dtype)
    for part, rows in zip(parts, places, strict=True):
        out[rows] = part[: len(rows)]
    return out


def _join_rows(
    parts: Sequence[Rows[np.ndarray]], places: list[np.ndarray], total: int
) -> Rows[np.ndarray]:
    extents = _join([part.extents for part in parts], places, total)
    sizes = sizes_of(extents)
    if len(parts) == 1:
        return Rows(_own(parts[0].values[: sizes.sum()]), extents)
    starts, like = starts_of(sizes), parts[0].values
    out = np.empty((sizes.sum(), *like.shape[1:]), like.dtype)
    for part, rows in zip(parts, places, strict=True) if out.size else ():
        given = as_bytes(np.ascontiguousarray(part.values))
        given.flags.writeable = False  # as in Ray's memory, so that Numba compiles only one loop
        kernels.gather.place_spans(given, starts[rows], sizes[rows], out[:1].nbytes, as_bytes(out))
    return Rows(out, extents)

"""Jagged batches of episodes, laid end to end for one scan and cut apart again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlstore.arguments import warn
from rlstore.errors import ArgumentError, DtypeError, ShapeError
from rlstore.ragged.agents import are_agents
from rlstore.ragged.jagged import all_values, is_jagged, jagged_of, open_jagged
from rlstore.ragged.layout import Packed, rank_of
from rlstore.ragged.tensor import Ragged
from rlstore.returns.checks import as_dim, listing


def is_ragged(value: object) -> bool:
    return isinstance(value, Ragged) or (isinstance(value, Tensor) and value.is_nested)


class Episodes:
    """The rows of a jagged or `Ragged` reward, each of which is one stretch of time."""

    def __init__(self, reward: Tensor) -> None:
        self._is_nested = not isinstance(reward, Ragged)
        self._rows, self._batch, self._offsets = _open("reward", reward)

    def flatten(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Replace each ragged input by its steps, `[total steps, *features]`."""
        flat = dict(inputs)
        for name, value in inputs.items():
            if is_ragged(value):
                rows, batch, offsets = _open(name, value)
                if not self._matches(rows, batch, offsets):
                    raise mismatch(inputs)
                flat[name] = rows.values
        return flat

    def last_steps(self, like: Tensor) -> Tensor:
        """True at the last step of each row; it broadcasts against the flattened `like`."""
        marks = like.new_zeros(like.shape[0] + 1, dtype=torch.bool)
        marks[self._rows.extents[:, 0].cumsum(0).to(like.device)] = True
        return marks[1:].reshape(like.shape[0], *[1] * (like.ndim - 1))

    def check_time(self, time_dim: object) -> None:
        """Refuse to scan anything but the varying dimension, or to guess that it is time."""
        varying = len(self._batch) + self._rows.dims[0]
        if time_dim is None and len(self._batch) <= 1:
            return
        rank = len(self._batch) + rank_of(self._rows)
        if time_dim is None or as_dim(time_dim, rank, "the ragged inputs") != varying:
            raise ArgumentError(
                f"Ragged inputs are scanned along their varying dimension, {varying}, but time_dim "
                f"is {time_dim}. If each row is an episode, pass time_dim={varying}. If time is a "
                "batch dimension and the rows are agents, take the inputs from "
                "rlstore.per_agent(steps), with done | cut as done."
            )

    def restore(self, steps: Tensor) -> Tensor:
        """Cut `steps` into the reward's rows, as the reward's type and on its offsets."""
        rows = replace(self._rows, values=steps)
        if self._is_nested:
            return jagged_of(rows, self._offsets)
        return Ragged._from_packed(rows, self._batch)

    def _matches(self, rows: Packed, batch: tuple[int, ...], offsets: Tensor | None) -> bool:
        own = self._rows
        if (batch, rows.dims) != (self._batch, own.dims):
            return False
        if offsets is not None and offsets is self._offsets:
            return True
        return torch.equal(rows.extents.to(own.extents.device), own.extents)


def warn_of_agents(inputs: Mapping[str, Any]) -> None:
    """Warn of a scan along ragged rows that are likely to be the agents of a step.

    It is no refusal: whole episodes may be stored under such a key, or be cut from its memory.
    """
    for name, value in inputs.items():
        pool = value._pool.values if isinstance(value, Ragged) else value
        if isinstance(pool, Tensor) and are_agents(all_values(pool) if is_jagged(pool) else pool):
            warn(
                f'{name} is from ("next", "agents"), and each of its rows is taken for an episode. '
                "If a row holds the agents of one step, the result is wrong: take the inputs from "
                "rlstore.per_agent(steps), with done | cut as done. If the rows are episodes, "
                "time_dim=1 says so."
            )
            return


def mismatch(inputs: Mapping[str, object]) -> ShapeError:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return ShapeError(
        "If one input is ragged, all must be, with rows of the same shapes. They are: "
        f"{listing(tensors, _describe)}. A rate may also be one number. If the rows are agents "
        "and not episodes, take the inputs from rlstore.per_agent(steps)."
    )


def _open(name: str, value: Tensor) -> tuple[Packed, tuple[int, ...], Tensor | None]:
    """The rows, the batch shape, and the offsets object if there is one to share."""
    if isinstance(value, Ragged):
        rows = value._packed()
        if len(rows.dims) != 1:
            raise ShapeError(
                f"The rows of {name} must be dense and vary in one dimension, time, but they "
                f"{f'vary in dimensions {rows.dims}' if rows.dims else 'are sparse'}."
            )
        return rows, tuple(value.shape), None
    if value.layout is not torch.jagged:
        raise DtypeError(f"{name} is a strided NestedTensor. Build it with layout=torch.jagged.")
    values, lengths, dim, offsets = open_jagged(value)
    return Packed(values, lengths.unsqueeze(1), (dim,)), tuple(lengths.shape), offsets


def _describe(value: Tensor) -> str:
    if not is_ragged(value):
        return f"dense {tuple(value.shape)}"
    rows, batch, _ = _open("each input", value)
    lengths = rows.extents[:, 0].tolist()
    shown = f"{lengths[:8]}{'...' if len(lengths) > 8 else ''}"
    shape: list[object] = list(rows.values.shape[1:])
    shape.insert(rows.dims[0], "j")
    return f"({', '.join(map(str, [*batch, *shape]))}) with j = {shown}, {sum(lengths)} in all"

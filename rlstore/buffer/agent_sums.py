"""n-step returns of the agents in a team's steps, whose rows change as agents come and go."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from rlstore.buffer.stages import Extras, Found
from rlstore.errors import ShapeError
from rlstore.schema.arrays import Array
from rlstore.schema.field import Spec
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, is_under, show
from rlstore.schema.parts import Rows, on_host, select, starts_of
from rlstore.schema.ragged import RaggedField
from rlstore.schema.tensordicts import put_at
from rlstore.storage.contents import Contents

STEPS = "steps_to_next_obs"
_OUTCOMES = ("next", "agents")

Summer = Callable[[Array, torch.dtype, np.ndarray], Array]
"""Gives the discounted sums of `[n * rows, ...]` rewards, over so many steps for each row."""


class AgentSums(NamedTuple):
    """Works out the n-step returns of one group of agents.

    `keys` are the group's entries under `prefix`, each of which has a row for each agent. An agent
    of the drawn step is followed by its id until it leaves, or for n steps. It gets the sum of its
    rewards, its other outcomes from the last of those steps, and their number.
    """

    prefix: Key
    keys: tuple[Key, ...]

    def read(
        self, contents: Contents, chain: np.ndarray, steps: np.ndarray, summed: Summer
    ) -> Extras:
        """Read the group's outcomes, and sum its rewards.

        `chain` has the `[n, batch]` slots from each drawn step on, and `steps` says how many of
        them count for each.
        """
        slots, unused = chain.ravel(), (np.arange(len(chain))[:, None] >= steps).ravel()
        ids = self._rows(contents, (*self.prefix[2:], "agent_id"), slots, unused)
        counts, extents = ids.extents[:, 0], ids.extents[: len(steps)]
        owners = np.arange(len(slots)).repeat(counts)
        ends = np.zeros(len(owners), np.bool_)
        for name in ("done", "terminated", "truncated"):
            if (key := (*self.prefix, name)) in contents.schema.fields:
                flags = self._rows(contents, key, slots, unused, counts).values
                ends |= on_host(flags).reshape(-1) != 0
        rows, lengths = _follow(on_host(ids.values).reshape(-1), owners, ends, *chain.shape)

        # Observations are large, so only the steps that are some agent's last are read.
        lasts, whose = np.unique(owners[rows[-1]], return_inverse=True)
        places = rows[-1] + (starts_of(counts[lasts]) - starts_of(counts)[lasts])[whose]
        extras: Extras = {show((*self.prefix, STEPS)): Rows(lengths[:, None], extents)}
        for key in self.keys:
            if key == (*self.prefix, "reward"):
                rewards = self._rows(contents, key, slots, unused, counts).values
                dtype = contents.schema.fields[key].dtype
                values = summed(select(rewards, rows.ravel()), dtype, lengths)
            else:
                entry = self._rows(contents, key, slots[lasts], None, counts[lasts])
                values = select(entry.values, places)
            extras[show(key)] = Rows(values, extents)
        return extras

    def finish(self, batch: TensorDict, found: Found, sum_dtype: torch.dtype) -> None:
        specs = [found.schema.fields[key].spec.plain for key in self.keys]
        for spec in (*specs, Spec((*self.prefix, STEPS), "ragged", torch.int64, (None, 1))):
            if spec.key == (*self.prefix, "reward"):
                spec = spec._replace(dtype=sum_dtype)
            parts, shape = iter([found.extras[show(spec.key)]]), torch.Size(found.draw.shape)
            put_at(batch, spec.key, RaggedField(spec, None).decode(parts, shape, found.output))

    def _rows(
        self,
        contents: Contents,
        key: Key,
        slots: np.ndarray,
        unused: np.ndarray | None,
        counts: np.ndarray | None = None,
    ) -> Rows[Array]:
        """An entry at `slots`, which must have one row for each of `counts` agents."""
        field = contents.schema.fields.get(key)
        sizes = (*self.prefix, "agent_sizes", *key[len(self.prefix) :])
        end_to_end = sizes in contents.schema.fields
        spec = field and field.spec.plain
        if spec and spec.kind == "ragged" and spec.varying == (0,) and not end_to_end:
            rows = contents.read_plain(key, slots, unused)
            assert isinstance(rows, Rows)
            if counts is None or np.array_equal(rows.extents[:, 0], counts):
                return rows
        raise ShapeError(
            f"n_step can't follow the agents of {show(self.prefix)} from step to step, since "
            f"{show(key)} isn't stored as ragged rows, one for each agent.\nFor each agent's "
            "returns, write rlstore.per_agent(steps) to the buffer. For the team's alone, write "
            f"steps.exclude({show(_OUTCOMES)}), or sample with keys= that leave it out."
        )


@lru_cache(maxsize=256)
def agent_sums(stored: Schema, wanted: Schema) -> tuple[AgentSums, ...]:
    """An `AgentSums` for each group of agents with ragged rewards whose outcomes are `wanted`."""
    groups = []
    for key, field in stored.fields.items():
        if key[:2] == _OUTCOMES and key[-1] == "reward" and len(key) < 5 and field.spec.varying:
            prefix = key[:-1]
            if prefix == _OUTCOMES or (*_OUTCOMES, "reward") not in stored.fields:
                keys = [x.key for x in wanted.specs if is_under(x.key, prefix) and x.varying]
                groups += [AgentSums(prefix, tuple(keys))] if keys else []
    return tuple(groups)


def _follow(
    ids: np.ndarray, owners: np.ndarray, ends: np.ndarray, n: int, batch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Follow each agent of the drawn steps through the steps after them, by its id.

    Return its row at each of the n steps, as `[n, agents]`, and the number of steps that it lived
    through. An agent that has left stays at its last row. `owners` has the place of each row's step
    among the `[n, batch]` that were read.
    """
    names, numbers = np.unique(ids, return_inverse=True)
    codes = owners * len(names) + numbers
    order, wanted = codes.argsort(), codes + batch * len(names)
    matches = order[np.searchsorted(codes, wanted, sorter=order).clip(max=len(codes) - 1)]
    successors = np.where((codes[matches] == wanted) & ~ends, matches, np.arange(len(codes)))
    rows = [np.flatnonzero(owners < batch)]
    for _ in range(n - 1):
        rows.append(successors[rows[-1]])
    return np.stack(rows), owners[rows[-1]] // batch + 1

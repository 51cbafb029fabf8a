"""n-step returns of the agents in a team's steps, whether their rows are ragged or dense."""

import math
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
_FLAGS = "done", "terminated", "truncated"

Summer = Callable[[Array, torch.dtype, np.ndarray], Array]
"""Gives the discounted sums of `[n * rows, ...]` rewards, over so many steps for each row."""


class AgentSums(NamedTuple):
    """Works out the n-step returns of one group of agents whose rewards are ragged.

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
        for name in _FLAGS:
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


class DenseSums(NamedTuple):
    """`AgentSums`, for a group whose reward is dense. Its first dimension counts the `agents`.

    An agent keeps its place from step to step, unless "agent_id" says otherwise.
    """

    prefix: Key
    keys: tuple[Key, ...]
    agents: int

    def read(
        self, contents: Contents, chain: np.ndarray, steps: np.ndarray, summed: Summer
    ) -> Extras:
        slots, agents, reward = chain.ravel(), self.agents, (*self.prefix, "reward")
        owners = np.arange(len(slots)).repeat(agents)
        ids = self._numbers(contents, (*self.prefix[2:], "agent_id"), slots)
        ids = np.tile(np.arange(agents), len(slots)) if ids is None else ids
        ends = (np.arange(1, len(chain) + 1)[:, None] >= steps).repeat(agents)
        for name in _FLAGS:
            if (flags := self._numbers(contents, (*self.prefix, name), slots)) is not None:
                ends |= flags != 0
        rows, lengths = _follow(ids, owners, ends, *chain.shape)
        real = (steps > 0).repeat(agents)
        lengths *= real

        lasts, whose = np.unique(owners[rows[-1]] * real - ~real, return_inverse=True)  # -1 pads
        padding = lasts < 0
        extras: Extras = {show((*self.prefix, STEPS)): lengths.reshape(len(steps), agents)}
        for key in self.keys:
            spec = contents.schema.fields[key].spec
            if key == reward:
                rewards = contents.read_dense(key, slots).reshape(len(owners), -1)
                values = summed(select(rewards, rows.ravel()), spec.dtype, lengths)
            else:
                entry = contents.read_plain(key, slots[lasts], padding if padding.any() else None)
                assert not isinstance(entry, Rows)
                each = entry.reshape(len(lasts) * agents, math.prod(spec.unit[1:]))
                values = select(each, whose * agents + rows[-1] % agents)
            extras[show(key)] = values.reshape(len(steps), *spec.unit)  # type: ignore[union-attr]
        return extras

    def finish(self, batch: TensorDict, found: Found, sum_dtype: torch.dtype) -> None:
        shape, reward = found.draw.shape, found.stored.fields[*self.prefix, "reward"].spec
        for spec in (found.schema.fields[key].spec for key in self.keys):
            values = found.array(show(spec.key)).reshape(*shape, *spec.unit)
            dtype = sum_dtype if spec.key == reward.key else spec.dtype
            put_at(batch, spec.key, found.output.tensor(values, dtype))
        counts = on_host(found.array(show(key := (*self.prefix, STEPS))))
        counts = counts.repeat(math.prod(reward.unit[1:])).reshape(*shape, *reward.unit)
        put_at(batch, key, found.output.later(counts))

    def _numbers(self, contents: Contents, key: Key, slots: np.ndarray) -> np.ndarray | None:
        """An entry at `slots`, flat, if it is stored and has one number for each agent."""
        field = contents.schema.fields.get(key)
        if field and _is_dense(field.spec) and math.prod(field.spec.unit) == self.agents:
            return on_host(contents.read_dense(key, slots)).reshape(-1)
        return None


@lru_cache(maxsize=256)
def agent_sums(stored: Schema, wanted: Schema) -> tuple[AgentSums | DenseSums, ...]:
    """One for each group of agents with rewards of its own, if any of its outcomes is `wanted`."""
    groups: list[AgentSums | DenseSums] = []
    for key, field in stored.fields.items():
        if not _is_groups_reward(stored, key):
            continue
        prefix, size = key[:-1], field.spec.unit[:1]
        beneath = [spec for spec in wanted.specs if is_under(spec.key, prefix)]
        if field.spec.varying and key[:2] == _OUTCOMES:
            groups.append(AgentSums(prefix, tuple(x.key for x in beneath if x.varying)))
        elif _is_dense(field.spec) and 0 not in field.spec.unit:
            own = (x.key for x in beneath if _is_dense(x) and x.unit[:1] == size)
            groups.append(DenseSums(prefix, tuple(own), math.prod(size)))
    return tuple(group for group in groups if group.keys)


def _is_groups_reward(stored: Schema, key: Key) -> bool:
    """A group is "agents", one beneath that, or as in TorchRL any name that has an "action"."""
    if key[:1] != ("next",) or key[-1] != "reward":
        return False
    if len(key) == 3:
        return key[:2] == _OUTCOMES or any(is_under(x, (key[1], "action")) for x in stored.fields)
    return len(key) == 4 and key[:2] == _OUTCOMES and (*_OUTCOMES, "reward") not in stored.fields


def _is_dense(spec: Spec) -> bool:
    return spec.plain.kind == "dense"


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

"""`per_agent`: the steps of several agents as ordinary steps, one life after another."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlstore.errors import ArgumentError, DtypeError, EntryError, Error, ShapeError
from rlstore.ragged.layout import Packed
from rlstore.returns.agent_layout import (
    ID_BITS,
    RESERVED,
    rows_by_step,
    set_aside_sized,
    sizes_key,
    streams_of,
)
from rlstore.returns.episodes import is_ragged
from rlstore.schema.gate import Leaves, read_leaves
from rlstore.schema.keys import (
    DONE,
    END_FLAGS,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
    as_key,
    listed,
    show,
)
from rlstore.schema.leaves import Leaf
from rlstore.schema.tensordicts import nested_tensordict, time_dim_of
from rlstore.schema.tree import nest
from rlstore.workspace.core import Workspace
from rlstore.workspace.lines import entry_of, join, line_of, take
from rlstore.workspace.specs import device_of, layout_of, spec_of

_ID, _STREAM, _IS_INIT, _MASK = ("agent_id",), ("stream",), ("is_init",), ("step_mask",)
_COUNT, _RETURN = ("next", "step_count"), ("next", "episode_reward")
_SIGNALS = (REWARD, _COUNT, _RETURN, *END_FLAGS)
_NEXT_ID, _CUT = ("next", "agent_id"), ("next", "cut")


def per_agent(steps: Workspace | TensorDictBase, group: str | None = None) -> TensorDict:
    """The steps of several agents as ordinary ones: a flat TensorDict, life after life.

    A life runs from an agent's birth, where `"is_init"` is set, to `("next", "done")`. Its
    `"stream"` depends only on the environment and the agent, so a buffer links it from batch to
    batch. Where a life goes on, `("next", "cut")` marks its last step here, and `GAE` bootstraps.

    An entry with a row for each agent gives each its own row, and any other is repeated for all
    the agents of its step. The environment's own reward and flags are under `("next", "team")`.

    Args:
        steps: a `Collector`'s batch, or a TensorDict with its keys and with steps in time order.
        group: take only this group of agents. By default all are taken, and an entry whose size
            differs between groups is ragged.
    """
    source = _Steps(steps)
    if group is not None and group not in source.groups:
        known = ", ".join(map(repr, source.groups))
        fix = f"Pass one of {known}." if known else 'Leave it out, and select by "agent_id".'
        raise ArgumentError(f"These steps have no group {group!r}.\n{fix}")
    names = [group] if group else source.groups or [""]
    lines = _merged({name: _lives(source, name) for name in names})
    entries = nest({key: entry_of(line) for key, line in lines.items()})
    return nested_tensordict(entries, torch.Size(lines[_ID].batch))


def advise_per_agent(error: Exception, steps: object) -> None:
    """Make an error about `steps` name `per_agent`, if their entries have a row for each agent."""
    if not isinstance(steps, TensorDictBase):
        return
    if "per_agent(" in "".join([str(error), *getattr(error, "__notes__", ())]):
        return
    ids = [x for key, x in steps.items(True, True) if as_key(key)[-1:] == _ID]
    if any(is_ragged(x) for x in ids):
        advice = (
            "These steps have a row for each agent. For its own, pass rlstore.per_agent(steps)."
        )
        if isinstance(error, Error):
            error.args = (f"{error}\n{advice}",)
        else:
            error.add_note(advice)


class _Steps:
    """The steps of all the environments along one batch dimension, and which of them follow which.

    `lines` has each entry as a leaf with that one dimension.
    """

    def __init__(self, steps: Workspace | TensorDictBase) -> None:
        data = _as_tensordict(steps)
        shape, time_dim = tuple(data.batch_size), _time_of(data)
        self.lines = {key: line_of(leaf) for key, leaf in read_leaves(data, len(shape)).items()}
        # A column is one position in all the dimensions other than time.
        others = [1 if dim == time_dim else size for dim, size in enumerate(shape)]
        self.columns = np.broadcast_to(np.arange(math.prod(others)).reshape(others), shape).ravel()
        if (mask := _numbers(self.lines, _MASK)) is not None:
            real = np.flatnonzero(mask)
            self.lines = {key: take(x, real) for key, x in self.lines.items() if key != _MASK}
            self.columns = self.columns[real]
        self.groups = [key[0] for key in self.lines if key[1:] == _ID and key[0] not in RESERVED]
        if _ID in self.lines and self.lines[_ID].kind == "ragged":
            self.groups = []
        if not self.groups and _ID not in self.lines:
            raise EntryError(
                f'per_agent needs "agent_id", but the keys are: {listed(self.lines) or "none"}.\n'
                "Give each step the numbers of the agents that act in it, in the order of its rows."
            )
        # In a turn-based game a step is one agent's, and so are its reward and its flags.
        self.take_turns = _ID in self.lines and spec_of(self.lines[_ID]).shape == ()

        streams = _numbers(self.lines, _STREAM)
        self.streams = self.columns if streams is None else streams.astype(np.int64)
        self.done, starts = (
            _any(self.lines, END_FLAGS, len(self)),
            _any(self.lines, [_IS_INIT], len(self)),
        )
        order = np.lexsort((self.streams, self.columns))
        before, after = order[:-1], order[1:]
        joined = self.columns[before] == self.columns[after]
        joined &= self.streams[before] == self.streams[after]
        counts = _numbers(self.lines, _COUNT)
        if _IS_INIT not in self.lines:  # as in a buffer, a stream's first step begins an episode
            starts[:] = True
            starts[after[joined]] = False
            starts = starts if counts is None else counts == 1
        starts[after] |= joined & self.done[before]
        joined &= ~starts[after]
        if counts is not None:
            joined &= counts[before] + 1 == counts[after]
        self.starts = starts
        self.successors = np.full(len(self), -1)  # the next step of its episode, if that is here
        self.successors[before[joined]] = after[joined]
        self.continues = np.zeros(len(self), np.bool_)
        self.continues[after[joined]] = True

    def __len__(self) -> int:
        return len(self.columns)


def _as_tensordict(steps: object) -> TensorDictBase:
    if isinstance(steps, Workspace):
        steps._require_complete("per_agent")
        return steps.to_tensordict()
    if not isinstance(steps, TensorDictBase):
        raise DtypeError(
            f"per_agent takes a Workspace or a TensorDict, but got a {type(steps).__name__}."
        )
    if steps.get("steps_to_next_obs", None) is not None:
        raise ArgumentError(
            'per_agent needs single steps, but "steps_to_next_obs" shows that these are n-step '
            "samples.\nCall it before the buffer: rb.extend(per_agent(steps))."
        )
    return steps


def _time_of(data: TensorDictBase) -> int:
    time_dim = time_dim_of(data)
    if time_dim is None and data.batch_dims != 1:
        raise ShapeError(
            f"The batch size is {tuple(data.batch_size)}, so per_agent can't tell which dimension "
            'is time.\nName it, as with steps.names = ["time", None].'
        )
    return time_dim or 0


def _numbers(lines: Leaves, key: Key) -> np.ndarray | None:
    """An entry as a vector, if it is there and has one number for each element."""
    data = lines[key].data if key in lines else None
    if not isinstance(data, Tensor) or data.shape[1:] not in ((), (1,)):
        return None
    return data.numpy(force=True).reshape(-1)


def _any(lines: Leaves, keys: Sequence[Key], size: int) -> np.ndarray:
    """Where any of those flags that are there is set."""
    result = np.zeros(size, np.bool_)
    for key in keys:
        if (flags := _numbers(lines, key)) is not None:
            result |= flags != 0
    return result


class _Agents(NamedTuple):
    """The agents that act in some steps, in the order of those steps and of their rows."""

    ids: np.ndarray
    counts: np.ndarray  # of the agents in each step
    owners: np.ndarray  # the step of each agent
    dense: bool  # whether the agents are a dimension of a dense tensor

    @classmethod
    def of(cls, key: Key, line: Leaf) -> "_Agents":
        data, values, size = line.data, line.tensor, line.batch[0]
        if values is None or values.is_floating_point():
            raise DtypeError(f"{show(key)} must hold integers.\nNumber the agents from 0.")
        if isinstance(data, Packed):
            counts = data.extents[:, 0].numpy(force=True)
        else:
            counts = np.full(size, math.prod(values.shape[1:2]))
        ids = values.numpy(force=True).reshape(-1).astype(np.int64)
        if len(ids) != counts.sum():
            raise ShapeError(
                f"{show(key)} has the shape {spec_of(line).shape_text} in a step.\n"
                "Give it one number for each agent."
            )
        return cls(ids, counts, np.arange(size).repeat(counts), values is data and values.ndim > 1)

    def split(self, line: Leaf) -> Leaf | None:
        """The line of each agent's own row, or None unless `line` has a row for each agent."""
        data, batch = line.data, self.ids.shape
        if isinstance(data, Tensor):
            fits = self.dense and data.ndim > 1 and (self.counts == data.shape[1]).all()
            return Leaf(data.flatten(0, 1), batch) if fits else None
        if not isinstance(data, Packed) or data.dims[:1] != (0,):
            return None
        if not np.array_equal(data.extents[:, 0].numpy(force=True), self.counts):
            return None
        if len(data.dims) == 1:
            return Leaf(data.values, batch)
        extents = data.extents[:, 1:].repeat_interleave(data.extents[:, 0], 0)
        return Leaf(Packed(data.values, extents, tuple(dim - 1 for dim in data.dims[1:])), batch)

    def codes(self) -> np.ndarray:
        """One number for each pair of a step and an agent."""
        return self.owners << ID_BITS | self.ids


def _entries_of(source: _Steps, group: str) -> tuple[Leaves, Leaves]:
    """The lines that concern a group, under the keys that they get: the outcomes, and the rest."""
    outcomes: Leaves = {}
    common: Leaves = {}
    own: Leaves = {}
    for key, line in source.lines.items():
        head = key[:1] if key[0] == "next" and len(key) > 1 else ()
        rest, into = key[len(head) :], common
        if head and rest[0] == "agents" and len(rest) > 1 and not source.take_turns:
            rest, into = rest[1:], outcomes
        if rest[0] in source.groups and len(rest) > 1:
            if rest[0] != group:
                continue
            rest, into = rest[1:], own if into is common else into
        into[*head, *rest] = line
    return outcomes, common | own


def _sorted_out(source: _Steps, group: str) -> tuple[_Agents, _Agents | None, Leaves, Leaves]:
    """Sort a group's entries into those with a row for each agent, and those that all share.

    Return the agents that act, those that act next if that is known, and the two sets of lines.
    """
    outcomes, others = _entries_of(source, group)
    if (counts := outcomes.get(_COUNT)) and isinstance(counts.data, Packed):
        known = bool(counts.data.values.all())  # a buffer has 0 for the steps of version 0.1
        outcomes = {k: x for k, x in outcomes.items() if known or k not in (_COUNT, _RETURN)}
    sized = set_aside_sized(others) | set_aside_sized(outcomes)
    rows = _Agents.of(_ID, others[_ID])
    following = None
    if _NEXT_ID in others and not source.take_turns:
        following = _Agents.of(_NEXT_ID, others[_NEXT_ID])
    others.pop(_NEXT_ID, None)
    own: Leaves = {}
    shared: Leaves = {}
    for key, line in others.items():
        is_state = "state" in key[: 1 + (key[0] == "next")] and not source.take_turns
        is_signal = key in (_IS_INIT, *_SIGNALS) and _numbers(others, key) is not None
        if is_signal or is_state or (source.take_turns and not group):
            shared[key] = line
        elif key in outcomes:
            continue
        elif following and key[:2] == ("next", "observation"):
            own[key] = _matched(key, line, rows, following)
        elif (split := rows.split(line)) is not None:
            own[key] = split
        elif key[0] == "next" and following and following.split(line) is not None:
            own[key] = _matched(key, line, rows, following)
        else:
            shared[key] = line
    for key, line in outcomes.items():
        if (split := rows.split(line)) is None:
            raise _unmatched(("next", "agents", *key[1:]))
        own[key] = split
    if REWARD in shared and shared[REWARD].kind == "ragged" and REWARD not in own:
        raise _unmatched(REWARD)
    for key, line in sized.items():
        if key not in own:
            raise _unmatched(sizes_key(key))
        own[key] = take(line, own[key].dense().numpy(force=True))
    return rows, following, own, shared


def _unmatched(key: Key) -> ShapeError:
    return ShapeError(
        f'{show(key)} doesn\'t have the rows of "agent_id".\n'
        "Give it one for each agent that acted in the step."
    )


def _matched(key: Key, line: Leaf, rows: _Agents, following: _Agents) -> Leaf:
    """The rows of a line about the agents that act next, as those of the agents that acted."""
    split = following.split(line)
    if split is None or not np.isin(rows.codes(), following.codes()).all():
        raise ShapeError(
            f"{show(key)} has no row for some of the agents that acted, such as those that died.\n"
            f"Give each of them one, under {show(('next', 'agents', *key[1:]))}, or compute it "
            "after per_agent."
        )
    order = following.codes().argsort()
    return take(split, order[np.searchsorted(following.codes(), rows.codes(), sorter=order)])


def _lives(source: _Steps, group: str) -> Leaves:
    """The steps of one group's agents, life after life."""
    rows, following, own, shared = _sorted_out(source, group)
    streams = streams_of(source.streams[rows.owners], rows.ids)
    order = np.lexsort((streams, source.columns[rows.owners]))
    streams, owners, size = streams[order], rows.owners[order], len(order)
    if (twice := (streams[1:] == streams[:-1]) & (owners[1:] == owners[:-1])).any():
        raise EntryError(
            f'"agent_id" has {rows.ids[order][1:][twice][0]} twice in one step.\n'
            "Give each agent a number of its own."
        )
    lines = {key: take(line, order) for key, line in own.items()}
    unshared = (_COUNT, _RETURN, *(END_FLAGS if own.keys() & END_FLAGS else ()))
    for key, line in shared.items():
        of_team = key in _SIGNALS and not source.take_turns
        if of_team:
            lines["next", "team", key[1]] = take(line, owners)
        if key not in own and not (of_team and key in unshared):
            lines[key] = take(line, owners)

    acts_next = np.zeros(size, np.bool_)  # whether the next row is this agent's next step
    acts_next[:-1] = (streams[1:] == streams[:-1]) & (source.successors[owners[:-1]] == owners[1:])
    if following is None:
        leaves = ~acts_next & (source.successors[owners] >= 0)
    else:
        leaves = ~np.isin(rows.codes(), following.codes())[order]
    flagged, truncated = _any(lines, END_FLAGS, size), _any(lines, [TRUNCATED], size)
    terminated = _any(lines, [TERMINATED], size) if TERMINATED in lines else flagged & ~truncated
    done = flagged | leaves | source.done[owners]
    goes_on = acts_next & ~done
    if (counts := _numbers(lines, _COUNT)) is not None and _COUNT in own:
        is_init = counts == 1
    elif _IS_INIT in own:
        is_init = _any(lines, [_IS_INIT], size)
    else:
        is_init = source.starts[owners] | (source.continues[owners] & ~np.roll(goes_on, 1))

    flags = {
        _IS_INIT: is_init,
        TERMINATED: terminated,
        TRUNCATED: truncated | (done & ~terminated),
        DONE: done,
        _CUT: ~done & ~goes_on,
    }
    device = device_of(lines[_ID])
    made = {_STREAM: streams} | {key: x[:, None] for key, x in flags.items()}
    lines |= {key: Leaf(torch.as_tensor(x, device=device), (size,)) for key, x in made.items()}
    lines[_NEXT_ID] = take(lines[_ID], np.arange(size))
    return lines


def _merged(groups: Mapping[str, Leaves]) -> Leaves:
    """The groups' lines end to end.

    An entry that some groups lack, or have with another dtype or rank, stays under the name of its
    group, with one row in that group's steps and none in the others.
    """
    sizes = [lines[_ID].batch[0] for lines in groups.values()]
    members = np.arange(len(sizes)).repeat(sizes)
    merged: Leaves = {}
    for key in dict.fromkeys(key for lines in groups.values() for key in lines):
        parts = [lines[key] for lines in groups.values() if key in lines]
        kinds = {(layout_of(spec), spec.dtype, len(spec.shape)) for spec in map(spec_of, parts)}
        if len(parts) == len(groups) and len(kinds) == 1:
            merged[key] = join(parts)
            continue
        for number, (name, lines) in enumerate(groups.items()):
            if key in lines:
                counts = (members == number).astype(np.int64)
                merged |= rows_by_step(name, key, lines[key], counts)
    return merged

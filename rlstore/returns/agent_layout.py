"""How a batch lays out the steps of several agents: the keys of groups, rows and streams.

A collector writes this layout, and `per_agent` reads it.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import RangeError, ShapeError
from rlstore.ragged.layout import Packed
from rlstore.schema.gate import Leaves
from rlstore.schema.keys import Key, show
from rlstore.schema.leaves import Leaf
from rlstore.workspace.lines import in_rows

RESERVED = frozenset(
    ("observation", "action", "action_mask", "agent_id", "state", "stream", "is_init", "next")
)
"""The names at the top of a step that are never those of a group of agents."""

ID_BITS = 32  # an agent's id and an environment's stream each fit in so many bits


def under_group(group: str, key: Key) -> Key:
    """The key that an entry has as one of a group's. With no name for the group, it is `key`."""
    head = 2 if key[:2] == ("next", "agents") else 1 if key[0] == "next" else 0
    return (*key[:head], group, *key[head:]) if group else key


def sizes_key(key: Key) -> Key:
    """The key of each agent's size, for an entry whose agents lie end to end in a step."""
    return under_group("agent_sizes", key)


def streams_of(environments: np.ndarray, agents: np.ndarray) -> np.ndarray:
    """The stream of each agent's own steps, from its id and its environment's stream.

    A stream that is that agent's already is returned as it is.
    """
    if (outside := (agents < 0) | (agents >= 2**31 - 1)).any():
        raise RangeError(
            f'"agent_id" must be from 0 to {2**31 - 2}, but holds {agents[outside][0]}.\n'
            "Number the agents from 0."
        )
    high = environments >> ID_BITS
    if (outside := (high != 0) & (high != agents + 1)).any():
        raise RangeError(
            f'The "stream" of an environment with several agents must be from 0 to '
            f"{2**ID_BITS - 1}, but is {environments[outside][0]}.\nUse a smaller first_stream."
        )
    return (agents + 1) << ID_BITS | environments


def rows_by_step(group: str, key: Key, line: Leaf, counts: np.ndarray) -> Leaves:
    """A group's line with an element for each agent, as the rows of `counts` agents in each step.

    Elements that vary in size lie end to end in their step, and "agent_sizes" has their sizes.
    """
    data = line.data
    if isinstance(data, Tensor):
        return {under_group(group, key): in_rows(line, counts)}
    if not isinstance(data, Packed) or len(data.dims) != 1:
        raise ShapeError(
            f"{show(key)} is {line.kind}, and the number of its agents in a step varies too.\n"
            "Make it a tensor that varies in one dimension at most, or leave it out."
        )
    sizes = in_rows(Leaf(data.extents[:, 0], line.batch), counts)
    extents = torch.as_tensor(_totals(sizes.rows)[:, None], device=data.extents.device)
    rows = Leaf(replace(data, extents=extents), counts.shape, carried=True)
    return {under_group(group, key): rows, under_group(group, sizes_key(key)): sizes}


def set_aside_sized(lines: Leaves) -> Leaves:
    """Undo `rows_by_step` for the entries whose size varies from agent to agent.

    Return each as a line of agents. In `lines`, it becomes each agent's position in that line.
    """
    aside = {}
    for key in [key for key in lines if sizes_key(key) in lines]:
        rows, sizes = lines[key].data, lines.pop(sizes_key(key)).data
        if not (
            isinstance(rows, Packed)
            and isinstance(sizes, Packed)
            and np.array_equal(_totals(sizes), rows.extents.numpy(force=True).ravel())
        ):
            raise ShapeError(
                f"{show(sizes_key(key))} doesn't add up to the size of {show(key)} in each step.\n"
                "Change both, or change the entry after per_agent."
            )
        count = len(sizes.values)
        aside[key] = Leaf(replace(rows, extents=sizes.values.long().view(count, 1)), (count,))
        lines[key] = Leaf(replace(sizes, values=torch.arange(count)), lines[key].batch)
    return aside


def _totals(rows: Packed) -> np.ndarray:
    """The sum of each row of integers."""
    sums = np.append(0, rows.values.numpy(force=True).cumsum())
    return np.diff(sums[rows.extents.numpy(force=True).cumsum()], prepend=0)

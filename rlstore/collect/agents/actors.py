"""The two ways to call a policy for several agents, with state that follows each of them.

A `GroupActor` calls an ordinary policy on a dense batch of like agents. A `TeamActor` calls one on
a batch of environments, whose agents are the rows of jagged entries.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from rlstore.collect.actor import Actor, check_continued
from rlstore.collect.agents.groups import AGENT_ID, OUTCOMES, Agent, Group, own_streams
from rlstore.collect.bundles import Bundle, SpaceLeaf
from rlstore.collect.dtypes import Dtypes, dtype_of
from rlstore.collect.masks import MASK
from rlstore.collect.settings import Policy, State
from rlstore.collect.tracks import reserved_keys
from rlstore.errors import Error, ShapeError
from rlstore.ragged.jagged import is_jagged, make_jagged, values_on
from rlstore.ragged.layout import Packed
from rlstore.returns.agent_layout import under_group
from rlstore.schema.field import Spec
from rlstore.schema.gate import Leaves
from rlstore.schema.keys import Key, show, with_subject
from rlstore.schema.leaves import Leaf, TextEntry
from rlstore.schema.reading import as_leaf
from rlstore.workspace.snapshot import map_tensors
from rlstore.workspace.specs import first_cast


def _stacked(agents: Sequence[Agent], key: Key, initial: Tensor) -> Tensor:
    """The state that these agents carry under `key`. A newcomer has the initial one."""
    if not agents:
        return initial.new_empty(0, *initial.shape)
    return torch.stack([agent.state.get(key, initial).to(initial.device) for agent in agents])


def _hand_out(agents: Sequence[Agent], key: Key, state: Tensor) -> None:
    for agent, row in zip(agents, state.unbind(), strict=True):
        agent.state[key] = row


class GroupActor(Actor):
    """The policy of one group. It is called like that of one agent, with a row for each agent.

    `shared` describes what it is given of the environment, after the agents' views.
    """

    def __init__(self, group: Group, shared: list[Spec], initial: State, dtypes: Dtypes) -> None:
        specs = [*group.shown_specs, *shared, AGENT_ID]
        self._all_specs = [*group.specs, *shared, AGENT_ID]
        leaves = [SpaceLeaf(spec) for spec in group.actions.specs]  # the group checks the limits
        reserved = reserved_keys(self._all_specs)
        super().__init__(specs, leaves, reserved, np.zeros(0, np.int64), initial, dtypes)
        self._offered = [
            (spec, dtype and dtype_of(spec._replace(key=under_group(group.name, spec.key)), dtypes))
            for spec, dtype in self._inputs
        ]

    def use(self, policy: Policy | None, device: torch.device) -> None:
        super().use(policy, device)
        read = self._shortcut.in_keys if self._shortcut else self._given
        self._inputs = [(spec, dtype) for spec, dtype in self._offered if spec.key in read]
        self._read_at = [self._all_specs.index(spec) for spec, _ in self._inputs]
        self._wants_ids = AGENT_ID.key in read
        self._direct: tuple[Callable[..., object], list[int]] | None = None
        self._is_new = True  # until the policy's next call

    def _direct_call(self) -> tuple[Callable[..., object], list[int]] | None:
        """The policy's network and its arguments' places in the inputs, if no more is needed.

        That is so if a call has shown that it maps dense inputs, as they are, to the action alone.
        """
        shortcut = self._shortcut
        if not (shortcut and shortcut.gave_one_tensor) or self._moves or self._kept:
            return None
        places = {
            spec.key: place
            for (spec, dtype), place in zip(self._inputs, self._read_at, strict=True)
            if spec.kind == "dense" and spec.dtype is dtype and spec is not AGENT_ID
        }
        if not places.keys() >= {*shortcut.in_keys}:
            return None
        return shortcut.network, [places[key] for key in shortcut.in_keys]

    @property
    def has_acted(self) -> bool:
        return self._keys is not None

    def act_for(
        self, agents: Sequence[Agent], inputs: Sequence[Bundle], replaced: bool
    ) -> tuple[list[Bundle], Leaves]:
        """The agents' actions, and a copy of all else that the policy wrote."""
        count = len(agents)
        if self._direct:
            network, places = self._direct
            action = network(*[torch.from_numpy(inputs[i].copy()) for i in places])
            return [cast(Bundle, self._actions[0].action(action, count))], {}
        if count != self._batch[0]:
            self._batch, self._is_init = torch.Size([count]), np.zeros(count, np.bool_)
        if self._wants_stream:
            self._streams = own_streams(agents)
        if self._wants_init:
            self._is_init[:] = [not agent.steps for agent in agents]
        if self._wants_ids:
            inputs = [*inputs, np.array([agent.id for agent in agents], np.int64)]
        for key, initial in self._initial.items():
            self._state[key] = _stacked(agents, key, initial)
        actions, written = self.act([inputs[i] for i in self._read_at], self._is_init, replaced)
        for key, state in self._state.items():
            _hand_out(agents, key, state)
        if self._is_new:
            self._direct, self._is_new = self._direct_call(), False
        return actions, {key: _copied(key, value, count) for key, value in written.items()}

    def rehearse(self, stream: int) -> Leaves:
        """What the policy writes for a stand-in, to learn its keys before any agent has come."""
        inputs = [SpaceLeaf(spec).blank(1) for spec in self._all_specs]
        for spec, bundle in zip(self._all_specs, inputs, strict=True):
            if MASK in spec.key:
                bundle[:] = np.ones_like(bundle)
        return self.act_for([Agent(None, 0, 0, stream, None, 0)], inputs, False)[1]


def _copied(key: Key, value: object, count: int) -> Leaf:
    if type(value) is Tensor and value.layout is torch.strided and value.shape[:1] == (count,):
        return Leaf(value.detach().clone(), (count,))
    try:
        line = first_cast(as_leaf(value, 1), key)
    except Error as error:
        raise with_subject(key, error) from None
    if line.batch != (count,):
        raise ShapeError(
            f"The policy's {show(key)} has batch size {line.batch[0]}, but it was called for "
            f"{count} agent(s).\nWrite one value for each."
        )
    return map_tensors(line, lambda tensor: tensor.detach().clone())


class Lineup(NamedTuple):
    """The agents of one group that are about to act, one environment after another."""

    agents: list[Agent]
    counts: list[int]  # in each environment
    ids: np.ndarray


class _JaggedLineup:
    """A group's lineup as the rows of jagged tensors."""

    def __init__(self, lineup: Lineup, device: torch.device) -> None:
        self.lineup, self.device = lineup, device
        self._offsets = torch.as_tensor(np.cumsum([0, *lineup.counts]), device=device)
        self._span = min(lineup.counts), max(lineup.counts)
        self._ids: tuple[Tensor, Tensor] | None = None

    def ids(self, dtype: torch.dtype) -> Tensor:
        """The agents' ids. A jagged tensor is slow to make, so one is filled again at each step."""
        if self._ids is None:
            values = torch.empty(len(self.lineup.ids), dtype=dtype, device=self.device)
            self._ids = values, self.jagged(values)
        self._ids[0].copy_(torch.from_numpy(self.lineup.ids))
        return self._ids[1]

    def jagged(self, values: Tensor) -> Tensor:
        return make_jagged(values, self._offsets, 0, *self._span)

    def values_of(self, value: object) -> Tensor | None:
        """The rows of a ragged value end to end, or None unless it has one for each agent."""
        if isinstance(value, Tensor) and (values := values_on(value, self._offsets)) is not None:
            return values
        try:
            rows = as_leaf(value, 1).data
        except Error:  # it is refused by name when it is kept
            return None
        if not isinstance(rows, Packed) or rows.dims != (0,):
            return None
        return rows.values if rows.extents[:, 0].tolist() == self.lineup.counts else None


class _TeamAction:
    """One leaf of a group's actions, which a policy writes with a row for each agent."""

    rows: _JaggedLineup

    def __init__(self, group: Group, spec: Spec) -> None:
        self.key = under_group(group.name, spec.key)
        self._ids = under_group(group.name, AGENT_ID.key)
        self._flat = SpaceLeaf(spec._replace(key=self.key))
        self._ragged = SpaceLeaf(_as_rows(group, spec))

    def action(self, value: object, count: int) -> Bundle:
        counts = self.rows.lineup.counts
        if is_jagged(value):
            values = self.rows.values_of(value)
            if values is not None and values.shape[1:] == self._flat.spec.unit:
                return self._flat.action(values, sum(counts))
        rows = self._ragged.action(value, count)
        for row, living in zip(rows, counts, strict=True):
            if len(row) != living:
                raise ShapeError(
                    f"The policy wrote {len(row)} rows of {show(self.key)} for an environment with "
                    f"{living} living agents.\nWrite one for each row of {show(self._ids)}."
                )
        return np.concatenate(rows)


def _as_rows(group: Group, spec: Spec) -> Spec:
    return Spec(under_group(group.name, spec.key), "ragged", spec.dtype, (None, *spec.shape))


class TeamActor(Actor):
    """A policy that acts for all the agents of each environment at once.

    It carries a dense `("next", key)` for the environment, and one with a row for each agent for
    that agent. `initial` may be either kind's, which the policy's first call shows.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        shared: list[Spec],
        streams: np.ndarray,
        initial: State,
        dtypes: Dtypes,
    ) -> None:
        self._groups = groups
        self._leaves = [[_TeamAction(g, spec) for spec in g.actions.specs] for g in groups]
        own = [[_as_rows(g, spec) for spec in (*g.shown_specs, AGENT_ID)] for g in groups]
        self._own = [[(x.key, dtype_of(x, dtypes)) for x in specs] for specs in own]
        reserved = reserved_keys([*(spec for specs in own for spec in specs), *shared])
        for group in groups:
            keys = [*(spec.key for spec in group.specs), *((name,) for name in OUTCOMES)]
            reserved += [under_group(group.name, ("next", "agents", *key)) for key in keys]
        actions = [leaf for leaves in self._leaves for leaf in leaves]
        super().__init__(shared, actions, reserved, streams, initial, dtypes)
        self._given |= {spec.key for specs in own for spec in specs}
        self._nested |= any(len(key) > 1 for key in self._given)
        self._check_free(initial, list(self._given), "initial_state has")
        self._tensors |= self._given
        self._rows: list[_JaggedLineup] = []
        self._views: Sequence[Sequence[Bundle]] = ()
        # For each key that follows the agents: their group, and a newcomer's value.
        self._followed: dict[Key, tuple[int, Tensor]] = {}
        self._in_doubt = list(initial)  # the keys that may turn out to be the agents'

    def act_for(
        self,
        lineups: Sequence[Lineup],
        views: Sequence[Sequence[Bundle]],
        shared: Sequence[Bundle],
        is_init: np.ndarray,
        replaced: bool,
    ) -> tuple[list[list[Bundle]], dict[Key, object]]:
        """The actions of each group, and all else that the policy wrote."""
        self._line_up(lineups)
        self._views = views
        try:
            actions, written = self.act(shared, is_init, replaced)
        except Exception:
            if not self._follow_instead():
                raise
            actions, written = self.act(shared, is_init, replaced)
        self._in_doubt = []
        for key, (number, initial) in self._followed.items():
            rows, following = self._rows[number], ("next", *key)
            agents = rows.lineup.agents
            state = rows.values_of(written[following])
            if state is None or (state.shape[1:], state.dtype) != (initial.shape, initial.dtype):
                raise ShapeError(
                    f"The policy's {show(following)} must have a row for each agent, of shape "
                    f"{tuple(initial.shape)} and {initial.dtype}, like the state that it continues."
                    "\nKeep its shape and dtype. initial_state gives the state of one agent."
                )
            written[key] = rows.jagged(_stacked(agents, key, initial.to(self._device)))
            _hand_out(agents, key, state.detach().clone())
        taken = iter(actions)
        return [[next(taken) for _ in leaves] for leaves in self._leaves], written

    def _line_up(self, lineups: Sequence[Lineup]) -> None:
        old = self._rows[0] if self._rows else None
        if old is None or old.lineup is not lineups[0] or old.device != self._device:
            self._rows = [_JaggedLineup(lineup, self._device) for lineup in lineups]
            for rows, leaves in zip(self._rows, self._leaves, strict=True):
                for leaf in leaves:
                    leaf.rows = rows

    def _read(self, observation: Sequence[Bundle | Tensor]) -> dict[Key, Tensor | TextEntry]:
        given = {}
        for rows, views, own in zip(self._rows, self._views, self._own, strict=True):
            for (key, dtype), bundle in zip(own[:-1], views, strict=True):
                values = torch.from_numpy(np.array(bundle))
                given[key] = rows.jagged(values.to(self._device, dtype))
            given[own[-1][0]] = rows.ids(own[-1][1])
        for key, (number, initial) in self._followed.items():
            rows = self._rows[number]
            given[key] = rows.jagged(_stacked(rows.lineup.agents, key, initial.to(self._device)))
        return given | super()._read(observation)

    def _begin(self, written: dict[Key, object]) -> None:
        found = self._agents_state(written)
        self._in_doubt = [key for key in self._in_doubt if key in found]
        for key, (number, state) in found.items():
            if key not in self._state and key not in self._followed:
                self._check_free([key], list(self._given), "The policy's carried state would be")
                self._follow(key, number, state.new_zeros(state.shape[1:]))
                written.pop(key, None)
        check_continued(self._followed, written)
        self._check_free(written, [], "The policy wrote")
        # The base would take one that is written densely for a state of the environment.
        held = {("next", *key): written.pop(("next", *key)) for key in self._followed}
        super()._begin(written)
        written |= held
        self._keys = set(written)
        self._kept += held

    def _agents_state(self, written: Mapping[Key, object]) -> dict[Key, tuple[int, Tensor]]:
        """The entries under "next" that have a row for each agent, with the group of each."""
        found, actions = {}, [leaf.key for leaf in self._actions]
        for (first, *rest), value in written.items():
            key = tuple(rest)
            number = self._group_of(key) if first == "next" and key not in actions else None
            if number is not None and (state := self._rows[number].values_of(value)) is not None:
                found[key] = number, state
        return found

    def _group_of(self, key: Key) -> int | None:
        names = [group.name for group in self._groups]
        return next((i for i, name in enumerate(names) if key and name in ("", key[0])), None)

    def _follow(self, key: Key, number: int, initial: Tensor) -> None:
        self._followed[key] = number, initial
        self._given.add(key)
        self._nested |= len(key) > 1

    def _follow_instead(self) -> bool:
        """After a first call that failed, take `initial_state` for the agents' if it may be."""
        numbers = {key: self._group_of(key) for key in self._in_doubt}
        self._in_doubt = []
        moved = {key: number for key, number in numbers.items() if number is not None}
        for key, number in moved.items():
            self._follow(key, number, self._initial.pop(key))
        if moved:
            self._keys = None
            self._state = {k: x.expand(*self._batch, *x.shape) for k, x in self._initial.items()}
        return bool(moved)

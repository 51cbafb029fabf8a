"""Agents, and the groups of like agents whose rows lie in one tensor."""

import copy
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlstore.collect.bundles import Bundle, SpaceLeaf, numbers
from rlstore.collect.infos import Kept, is_shown, values_in
from rlstore.collect.masks import Masks, mask_in
from rlstore.collect.spaces import Layout, layout_of
from rlstore.collect.spelling import Spelling
from rlstore.errors import ArgumentError, DtypeError, UnsupportedError
from rlstore.returns.agent_layout import RESERVED, streams_of
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, show

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

ZooEnv: TypeAlias = "AECEnv | ParallelEnv"

AGENT_ID = Spec(("agent_id",), "dense", torch.int64, ())

OUTCOMES = ("reward", "terminated", "truncated", "done", "episode_reward", "step_count")
_TAKEN = {*RESERVED, *OUTCOMES, "agents", "index"}  # a group of such a name gets an "s" after it

Outcome = tuple[float, bool, bool, float, int]
"""A step's reward, whether it terminated and was truncated, and the return and length so far."""


def role_of(name: Hashable) -> str:
    """An agent's name without its number: "archer" for "archer_0"."""
    return re.sub(r"[_\- ]?\d+$", "", str(name)) or str(name)


def _specs_of(env: ZooEnv, name: Hashable) -> list[Spec]:
    seen = layout_of(env.observation_space(name), ("observation",))
    return [*seen.specs, *layout_of(env.action_space(name), ("action",)).specs]


class Group:
    """Agents whose observations have one shape and dtype, as have their actions.

    `name` is what their entries lie under, and is empty for the only group of an environment.
    `specs` describes an agent's view: its observation, and then what is kept of its info.
    """

    def __init__(self, name: str, env: ZooEnv, first: Hashable) -> None:
        self.name, self.first, self.form = name, first, _specs_of(env, first)
        self._seen = layout_of(env.observation_space(first), ("observation",))
        self.actions = layout_of(env.action_space(first), ("action",))
        # Each distinct action space, since agents may differ in how many actions they have.
        self._ranges: list[tuple[spaces.Space, Layout, set[Hashable]]] = []
        self._discrete = True  # whether every agent has a Discrete space
        self.keep_info({})

    def keep_info(self, defaults: Mapping[Key, object]) -> None:
        self._kept, self._spelling = Kept(defaults), Spelling(defaults)
        self.specs = [*self._seen.specs, *self._kept.specs]
        self.shown_specs = [spec for spec in self.specs if is_shown(spec)]

    def admit(self, name: Hashable, space: spaces.Space) -> None:
        self._discrete &= isinstance(space, spaces.Discrete)
        if not any(space == other for other, _, _ in self._ranges):
            self._ranges.append((space, layout_of(space, ("action",)), set()))
        next(names for other, _, names in self._ranges if space == other).add(name)

    def refuse(self, kind: str, fix: str) -> None:
        """Refuse values of this kind, where the number of agents in a step varies."""
        for spec in (*self.specs, *self.actions.specs):
            if spec.kind == kind:
                raise UnsupportedError(
                    f"{show(spec.key)} of the agent {self.first!r} is {kind}, and the number of "
                    f"such agents in a step varies too.\n{fix}"
                )

    def views(self, agents: "Sequence[Agent]") -> list[Bundle]:
        """A copy of what these agents last saw: a bundle for each of `specs`."""
        if not agents:
            return [SpaceLeaf(spec).blank(0) for spec in self.specs]
        bundles = self._seen.gather([agent.seen for agent in agents])
        if self._kept.specs:
            infos = [agent.info for agent in agents]
            self._spelling.check(infos)
            bundles += self._kept.read(lambda key: values_in(infos, key, len(infos)))
        return bundles

    def shown(self, views: list[Bundle]) -> list[Bundle]:
        """The part of `views` that a policy is given: a bundle for each of `shown_specs`."""
        if len(self.shown_specs) == len(self.specs):
            return views
        return [bundle for bundle, spec in zip(views, self.specs, strict=True) if is_shown(spec)]

    def draw(self, agents: "Sequence[Agent]") -> list[Bundle]:
        """Give each agent a random action, and return the bundles of those."""
        return self.actions.gather([agent.draw() for agent in agents])

    def assign(self, actions: list[Bundle], agents: "Sequence[Agent]") -> None:
        """Give each agent its row of a policy's actions."""
        if self._discrete:  # the usual case, in a third of the time
            chosen = actions[0]
            for row, agent in enumerate(agents):  # an array is slow to iterate over
                agent.action = action = chosen[row]
                if not agent.low <= int(action) < agent.high:
                    self._check_limits(actions, agents)
            return
        self._check_limits(actions, agents)
        for agent, action in zip(agents, self.actions.scatter(iter(actions)), strict=True):
            agent.action = action

    def _check_limits(self, actions: Sequence[Bundle], agents: "Sequence[Agent]") -> None:
        """Hold each agent's action to the range of its own space."""
        for _, layout, names in self._ranges:
            whose = f" for the agent {next(iter(names))!r}" if len(names) == 1 else ""
            for leaf, bundle in zip(layout.leaves, actions, strict=True):
                if leaf.limits is None:
                    continue
                if len(self._ranges) > 1:
                    rows = [row for row, x in zip(bundle, agents, strict=True) if x.name in names]
                    bundle = rows if isinstance(bundle, list) else np.array(rows)
                if isinstance(bundle, np.ndarray):
                    leaf.check_limits(bundle, whose)
                elif bundle:
                    leaf.check_limits(np.concatenate(bundle), whose)


class Groups:
    """The groups of an environment, and which of them an agent belongs to.

    A dict of policies makes a group for each of its keys. Otherwise like agents are one group, and
    unlike ones have a group for each role or, where a role's agents differ, for each agent.
    """

    def __init__(self, env: ZooEnv, names: Sequence[Hashable], keys: Sequence[Hashable]) -> None:
        self.keys = list(keys) or self._default_keys(env, names)
        self._numbers = {str(key): number for number, key in enumerate(self.keys)}
        firsts: dict[int, Hashable] = {}
        for name in names:
            firsts.setdefault(self._number_of(name), name)
        if unused := [key for number, key in enumerate(self.keys) if number not in firsts]:
            raise ArgumentError(
                f"policy has the key {unused[0]!r}, but the agents are {list(names)!r:.300}.\n"
                "Use an agent's name, or the names of several without their numbers."
            )
        labels = [f"{key}s" if key in _TAKEN else str(key) for key in self.keys]
        labels = labels if len(labels) > 1 else [""]
        self.all = [Group(label, env, firsts[i]) for i, label in enumerate(labels)]
        for name in names:
            self.place(env, name)

    @staticmethod
    def _default_keys(env: ZooEnv, names: Sequence[Hashable]) -> list[Hashable]:
        forms = {name: tuple(_specs_of(env, name)) for name in names}
        if len(set(forms.values())) == 1:
            return []
        roles: dict[str, set[tuple[Spec, ...]]] = {}
        for name in names:
            roles.setdefault(role_of(name), set()).add(forms[name])
        keys = (role_of(name) if len(roles[role_of(name)]) == 1 else str(name) for name in names)
        return list(dict.fromkeys(keys))

    def _number_of(self, name: Hashable) -> int:
        number = self._numbers.get(str(name), self._numbers.get(role_of(name)))
        if number is None and self.keys:
            raise ArgumentError(
                f"The agent {name!r} is in none of the groups {self.keys}.\nList it in "
                f"possible_agents and, if policy is a dict, give that the key {role_of(name)!r}."
            )
        return number or 0

    def place(self, env: ZooEnv, name: Hashable) -> int:
        """Admit an agent to its group, and return the number of that."""
        group = self.all[number := self._number_of(name)]
        if _specs_of(env, name) != group.form:
            raise UnsupportedError(
                f"The agent {name!r} has the spaces {env.observation_space(name)} and "
                f"{env.action_space(name)}, unlike the first agent of its group.\nKeep each "
                "agent's spaces the same from reset to reset, list it in possible_agents and, if "
                "policy is a dict, give it a key of its own there."
            )
        group.admit(name, env.action_space(name))
        return number


class Agent:
    """One agent of one environment, and how far its present life has come.

    `seen` and `info` are the latest that the environment gave it, and may change with the next call
    to the environment. `action` is what it is about to do.
    """

    seen: object = None
    info: object = None
    action: object = None

    def __init__(
        self, name: Hashable, number: int, group: int, stream: int, space: spaces.Space, seed: int
    ) -> None:
        self.name, self.id, self.group, self.stream = name, number, group, stream
        self._space, self._seed = space, seed
        self._sampler: spaces.Space | None = None
        if isinstance(space, spaces.Discrete):
            self.low, self.high = int(space.start), int(space.start + space.n)
        self.forget()

    def forget(self) -> None:
        """End its life. If its name comes back, it starts afresh."""
        self.steps, self.total = 0, 0.0
        self.state: dict[Key, Tensor] = {}  # what the policy carries for it

    def draw(self) -> object:
        """Choose a random action: a legal one, if its observation or info has an "action_mask"."""
        if self._sampler is None:
            self._sampler = copy.deepcopy(self._space)
            self._sampler.seed(self._seed)
            self._masks = Masks(layout_of(self._space, ("action",)), self._seed)
        mask = mask_in(self.seen, self.info)
        if mask is None or not self._masks:
            self.action = self._sampler.sample()
        elif len(legal := self._legal_choices(mask)):
            self.action = legal[int(self._sampler.np_random.random() * len(legal))]
        else:
            partly_free = isinstance(self._space, (spaces.Dict, spaces.Tuple))
            self.action = self._masks.sample(mask, self._sampler.sample() if partly_free else None)
        return self.action

    def _legal_choices(self, mask: object) -> np.ndarray | tuple[()]:
        """The legal actions of a Discrete space with a plain mask, and otherwise none."""
        space = self._space
        if (
            isinstance(space, spaces.Discrete)
            and type(mask) is np.ndarray
            and mask.shape == (space.n,)
        ):
            return (mask > 0).nonzero()[0] + space.start
        return ()

    def earn(self, reward: object, terminated: object, truncated: object) -> "Outcome":
        """Complete a step of its life."""
        earned = as_reward(reward, self.name, self.steps)
        self.steps += 1
        self.total += earned
        return earned, bool(terminated), bool(truncated), self.total, self.steps


def as_reward(value: object, name: Hashable, step: int) -> float:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    array = numbers(value)
    if array is None or array.size != 1:
        raise DtypeError(
            f'The environment gave {value!r:.80} as the "reward" of the agent {name!r} in its step '
            f"{step}, counted from 0.\nReturn one number for each agent in every step, such as 0.0 "
            "where nothing is earned."
        )
    return float(array.item())


class Agents(dict[Hashable, Agent]):
    """The agents of one environment by name. They are numbered as in `names`, then as they come."""

    def __init__(
        self, env: ZooEnv, names: Iterable[Hashable], groups: Groups, stream: int, seed: int
    ) -> None:
        self._env, self._groups, self._stream = env, groups, stream
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self._random = np.random.default_rng(seed)
        self._seeds = [int(self._random.integers(2**31)) for _ in self._numbers]

    def __missing__(self, name: Hashable) -> Agent:
        number = self._numbers.setdefault(name, len(self._numbers))
        if number == len(self._seeds):
            self._seeds.append(int(self._random.integers(2**31)))
        group, space = self._groups.place(self._env, name), self._env.action_space(name)
        self[name] = Agent(name, number, group, self._stream, space, self._seeds[number])
        return self[name]


def names_of(env: ZooEnv) -> list[Hashable]:
    """The agents that are known beforehand. An environment that lists none is reset to see some."""
    if not (names := list(getattr(env, "possible_agents", ()))):
        env.reset()
        names = list(env.agents)
    return names


def own_streams(agents: Sequence[Agent]) -> np.ndarray:
    """The stream of each agent's own steps."""
    pairs = np.array([(agent.stream, agent.id) for agent in agents], np.int64).reshape(-1, 2)
    return streams_of(pairs[:, 0], pairs[:, 1])

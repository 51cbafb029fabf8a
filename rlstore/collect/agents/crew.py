"""What the two loops share: the environments of one process, their groups and their policies."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from rlstore.collect.agents.actors import GroupActor
from rlstore.collect.agents.groups import Agent, Agents, Groups, ZooEnv, names_of
from rlstore.collect.agents.records import Log, Written
from rlstore.collect.bundles import Bundle
from rlstore.collect.settings import Policies, Settings, State, by_agent, sole
from rlstore.collect.spaces import Layout, layout_of, space_like
from rlstore.devices import CPU
from rlstore.errors import ArgumentError, UnsupportedError
from rlstore.workspace.core import Workspace


class AgentLoop(ABC):
    """Steps PettingZoo environments, one after another, and calls the policy for all at once.

    Each group has a log of its actions, and one of all else that its own policy writes.
    """

    device = CPU

    def __init__(
        self,
        envs: Sequence[ZooEnv],
        streams: np.ndarray,
        policy: Policies | None,
        action_seed: int | None,
        settings: Settings,
    ) -> None:
        self._envs, self._streams, self._settings = envs, streams, settings
        self._keys = list(by_agent(policy) or ())
        self._parts = _parts_of(policy)
        names = [names_of(env) for env in envs]
        groups = Groups(envs[0], names[0], self._keys)
        self._groups = groups.all
        seeds = np.random.default_rng(action_seed).integers(2**31, size=1 + len(envs)).tolist()
        self._agents = [
            Agents(env, known, groups, stream, seed)
            for env, known, stream, seed in zip(envs, names, streams.tolist(), seeds, strict=False)
        ]
        for group in self._groups:
            group.keep_info(settings.info)
        self._actions = [Log(group.actions.specs) for group in self._groups]
        self._written = [Written() for _ in self._groups]
        self._actors: dict[int, GroupActor] = {}
        self._state: Layout | None = None

    @abstractmethod
    def run(self, steps: int, random_steps: int, acts: bool) -> Workspace:
        """`steps` steps from each environment. If `acts`, there is a policy to call."""

    def _find_state(self) -> None:
        """Learn the form of the global state, if it is asked for, from a reset environment."""
        self._state_specs = []
        if not self._settings.state:
            return
        try:
            space = space_like(self._envs[0].state())
        except NotImplementedError:
            raise UnsupportedError(
                f"state=True keeps what state() returns, and {self._envs[0]} has none.\n"
                "Give it that method, or leave state= out."
            ) from None
        space = getattr(self._envs[0], "state_space", space)
        self._state = layout_of(space, ("state",))
        self._state_specs = self._state.specs

    def _states(self, envs: Sequence[ZooEnv]) -> list[Bundle]:
        """A copy of the global state of each, or nothing if that isn't asked for."""
        return self._state.gather([env.state() for env in envs]) if self._state else []

    def use(self, policy: Policies | None, device: torch.device) -> None:
        """Act with `policy`: one for every group, or a dict with one or None for each."""
        policies = by_agent(policy) or {}
        if _parts_of(policy) != self._parts:
            raise ArgumentError(
                "The keys of policy have changed, or which of them are None.\n"
                "Keep them as they were, or make a new collector."
            )
        for number, each in enumerate(policies.values() or [sole(policy)] * len(self._groups)):
            if each is None:
                continue
            if number not in self._actors:
                group, initial = self._groups[number], self._initial_state(number)
                dtypes = self._settings.dtypes
                self._actors[number] = GroupActor(group, self._state_specs, initial, dtypes)
            self._actors[number].use(each, device)

    def _initial_state(self, number: int) -> State:
        """What `initial_state` has under a group's name, and what it has under no group's."""
        names = [group.name for group in self._groups] if len(self._groups) > 1 else self._keys
        state = self._settings.initial_state
        common = {key: value for key, value in state.items() if key[0] not in names}
        own = {key[1:]: x for key, x in state.items() if names and key[0] == names[number]}
        return common | own

    def _act(
        self, number: int, agents: Sequence[Agent], inputs: Sequence[Bundle], random: bool
    ) -> int:
        """Have a group's agents choose their actions, and return the first one's row in its logs.

        `inputs` is their views, and then the global state of each.
        """
        group, actor = self._groups[number], self._actors.get(number)
        if actor is not None:
            actions, written = actor.act_for(agents, inputs, random)
            if written:
                self._written[number].note(written, len(agents))
        if actor is None or random:
            actions = group.draw(agents)
        else:
            group.assign(actions, agents)
        return self._actions[number].add(actions, len(agents))

    def _rehearse(self) -> None:
        """Give the batch the keys of each policy, also of one whose agents haven't come yet."""
        for number, actor in self._actors.items():
            if not actor.has_acted:
                self._written[number].note(actor.rehearse(int(self._streams[0])), 1)
                self._written[number].keep([])


def _parts_of(policy: Policies | None) -> list[tuple[Hashable, bool]]:
    """The keys of a dict of policies, each with whether its agents act at random."""
    return [(key, each is None) for key, each in (by_agent(policy) or {}).items()]

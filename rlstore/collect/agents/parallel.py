"""Parallel environments, whose living agents all act in each step."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from rlstore.collect.agents.actors import Lineup, TeamActor
from rlstore.collect.agents.crew import AgentLoop
from rlstore.collect.agents.groups import (
    AGENT_ID,
    Agent,
    Agents,
    Group,
    Outcome,
    as_reward,
    role_of,
)
from rlstore.collect.agents.records import Log, dense_line, finished, outcome_lines, prefixed
from rlstore.collect.bundles import Bundle, rows_of
from rlstore.collect.settings import Policies, Settings, sole
from rlstore.collect.tracks import check_width
from rlstore.errors import EntryError
from rlstore.returns.agent_layout import rows_by_step
from rlstore.schema.gate import Leaves
from rlstore.schema.tree import nest
from rlstore.workspace.core import Workspace
from rlstore.workspace.lines import reshaped

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv


class Team:
    """One parallel environment, and its living agents.

    After a step that ends an episode, `living` is those that acted last, until `reset`.
    """

    def __init__(
        self, env: "ParallelEnv", agents: Agents, max_steps: int | None, seed: int | None
    ) -> None:
        self.env, self._agents, self._max_steps = env, agents, max_steps
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        seen, infos = self.env.reset(seed=seed)
        self.steps, self._total, self.done = 0, 0.0, False
        self._take_in(list(self.env.agents), seen, infos)

    def step(self, outcomes: Sequence[list[Outcome]]) -> Outcome:
        """Take the agents' actions. Add the outcome of each to its group's, and give the team's."""
        acting = self.living
        seen, rewards, ended, cut, infos = self.env.step({x.name: x.action for x in acting})
        infos = infos if isinstance(infos, Mapping) else {}
        limited = self.steps + 1 == self._max_steps
        reward, all_ended, any_cut = 0.0, True, False
        for agent in acting:
            name = agent.name
            try:
                agent.seen, agent.info = seen[name], infos.get(name)
                outcome = agent.earn(rewards[name], ended[name], cut[name] or limited)
            except KeyError:
                reports = {"termination": ended, "truncation": cut, "observation": seen}
                what = next((what for what, x in reports.items() if name not in x), "reward")
                raise _unreported(what, name) from None
            outcomes[agent.group].append(outcome)
            reward += outcome[0]
            all_ended, any_cut = all_ended and outcome[1], any_cut or outcome[2]
        if len(rewards) > len(acting):
            others = rewards.keys() - self._names
            reward += sum(as_reward(x, name, 0) for name, x in rewards.items() if name in others)

        names = [name for name in self.env.agents if not (ended.get(name) or cut.get(name))]
        self.done = limited or not names
        if self.done or names != self._names:
            staying = () if self.done else set(names)
            for agent in acting:
                if agent.name not in staying:
                    agent.forget()
            if not self.done:
                self._take_in(names, seen, infos)
        self.steps += 1
        self._total += reward
        over = not names and (all_ended or not any_cut)
        return reward, over, limited or (self.done and not over), self._total, self.steps

    def _take_in(self, names: list[Hashable], seen: Mapping, infos: object) -> None:
        self._names, self.living = names, [self._agents[name] for name in names]
        for agent in self.living:
            if agent.name not in seen:
                raise _unreported("observation", agent.name)
            agent.seen = seen[agent.name]
            agent.info = infos.get(agent.name) if isinstance(infos, Mapping) else None


def _unreported(what: str, name: Hashable) -> EntryError:
    return EntryError(
        f"The environment gave no {what} for the agent {name!r}.\nA parallel environment "
        "reports on every agent that acted, also in the step in which it dies."
    )


_Shown = tuple[Lineup, list[Bundle]]
"""Some agents of one group, and what a policy is shown of them."""


class _Record(NamedTuple):
    """A group's part of one batch."""

    arrived: Log  # the views that the agents' actions led to
    outcomes: list[Outcome]
    seen: list[_Shown]  # for each step, those who acted
    following: list[_Shown]  # and those who act next


def _lines_of(group: Group, steps: Sequence[_Shown]) -> tuple[Leaves, np.ndarray]:
    """The views and ids of the agents of some steps, and their number in each environment."""
    log = Log([*group.shown_specs, AGENT_ID])
    for lineup, bundles in steps:
        log.add([*bundles, lineup.ids], len(lineup.ids))
    return log.lines(), np.array([lineup.counts for lineup, _ in steps])


class ParallelLoop(AgentLoop):
    """Fills a workspace with a column for each parallel environment, and a row for each agent."""

    def __init__(
        self,
        envs: Sequence["ParallelEnv"],
        streams: np.ndarray,
        policy: Policies | None,
        seeds: Sequence[int | None],
        action_seed: int | None,
        settings: Settings,
    ) -> None:
        super().__init__(envs, streams, policy, action_seed, settings)
        for group in self._groups:
            group.refuse(
                "text",
                "Have its agents take turns: pass env() in place of parallel_env(), or "
                "pettingzoo.utils.parallel_to_aec(env).",
            )
        self._teams = [
            Team(env, agents, settings.max_steps, seed)
            for env, agents, seed in zip(envs, self._agents, seeds, strict=True)
        ]
        self._find_state()
        self._joint: TeamActor | None = None
        self._lineups = self._line_up()
        self._views, self._global = self._look(self._lineups), self._states(envs)

    def use(self, policy: Policies | None, device: torch.device) -> None:
        if self._keys:
            return super().use(policy, device)
        if self._joint is None:
            for group in self._groups:
                fix = f"Give each role a policy, as in policy={{{role_of(group.first)!r}: actor}}."
                group.refuse("ragged", f"{fix} It gets a jagged batch with a row for each agent.")
            initial, dtypes = self._settings.initial_state, self._settings.dtypes
            self._joint = TeamActor(self._groups, self._state_specs, self._streams, initial, dtypes)
        return self._joint.use(sole(policy), device)

    def _line_up(self) -> list[Lineup]:
        self._living = [team.living for team in self._teams]
        lineups = []
        for number in range(len(self._groups)):
            rows = [[x for x in living if x.group == number] for living in self._living]
            agents: list[Agent] = [agent for row in rows for agent in row]
            ids = np.array([agent.id for agent in agents], np.int64)
            lineups.append(Lineup(agents, [len(row) for row in rows], ids))
        return lineups

    def _look(self, lineups: Sequence[Lineup]) -> list[list[Bundle]]:
        return [g.views(x.agents) for g, x in zip(self._groups, lineups, strict=True)]

    def _show(self) -> list[_Shown]:
        each = zip(self._groups, self._lineups, self._views, strict=True)
        return [(lineup, group.shown(views)) for group, lineup, views in each]

    def run(self, steps: int, random_steps: int, acts: bool) -> Workspace:
        groups, teams = self._groups, self._teams
        records = [_Record(Log(group.specs), [], [], []) for group in groups]
        outcomes = [record.outcomes for record in records]
        states, next_states = Log(self._state_specs), Log(self._state_specs)
        of_teams: list[Outcome] = []
        outputs, shown = Workspace(), self._show()
        for t in range(steps):
            lineups = self._lineups
            for record, view in zip(records, shown, strict=True):
                record.seen.append(view)
            states.add(self._global, len(teams))
            if self._joint is None:
                self._act_by_group(t < random_steps)
            elif written := self._act_jointly(self._joint, shown, t < random_steps):
                outputs[t] = nest(written)
                if not t:  # later steps are held to this one
                    check_width(outputs, len(teams))

            of_teams += [team.step(outcomes) for team in teams]
            self._views = self._look(lineups)
            for record, lineup, bundles in zip(records, lineups, self._views, strict=True):
                record.arrived.add(bundles, len(lineup.ids))
            if [team.living for team in teams] != self._living:
                self._lineups = self._line_up()
                self._views = self._look(self._lineups)
            shown = self._show()
            for record, view in zip(records, shown, strict=True):
                record.following.append(view)
            self._global = self._states(self._envs)
            next_states.add(self._global, len(teams))
            if True in [team.done for team in teams]:
                self._restart()
                shown = self._show()

        self._rehearse()
        batch = (steps, len(teams))
        ours, written_by_groups = self._rows_of(records)
        ours["stream",] = reshaped(dense_line(np.tile(self._streams, steps)), batch)
        # What is known before a step comes first.
        ours = dict(sorted(ours.items(), key=lambda item: item[0][0] == "next"))
        dense, signals = states.lines(), outcome_lines(of_teams)
        dense["is_init",] = dense_line(signals["step_count",].dense().numpy() == 1)
        dense |= prefixed(("next",), next_states.lines() | signals)
        ours |= {key: reshaped(line, batch) for key, line in dense.items()}
        leaves = {key: x.snapshot().leaf for key, x in outputs._variables.by_key.items()}
        return finished(ours, written_by_groups | leaves, self._settings.dtypes)

    def _act_by_group(self, random: bool) -> None:
        for number, (lineup, inputs) in enumerate(zip(self._lineups, self._views, strict=True)):
            if lineup.agents:
                if self._global and number in self._actors:
                    owners = np.arange(len(self._teams)).repeat(lineup.counts)
                    inputs = inputs + rows_of(self._global, owners)
                self._act(number, lineup.agents, inputs, random)

    def _act_jointly(self, actor: TeamActor, shown: Sequence[_Shown], random: bool) -> dict:
        is_init = np.array([not team.steps for team in self._teams])
        views = [bundles for _, bundles in shown]
        chosen, written = actor.act_for(self._lineups, views, self._global, is_init, random)
        for group, log, lineup, actions in zip(
            self._groups, self._actions, self._lineups, chosen, strict=True
        ):
            if random:
                actions = group.draw(lineup.agents)
            else:
                group.assign(actions, lineup.agents)
            log.add(actions, len(lineup.ids))
        return written

    def _restart(self) -> None:
        if self._joint is not None:
            self._joint.restart(np.array([team.done for team in self._teams]))
        # An environment may reuse its arrays, so each is reset only once they have been copied.
        for team in self._teams:
            if team.done:
                team.reset()
        self._lineups = self._line_up()
        self._views, self._global = self._look(self._lineups), self._states(self._envs)

    def _rows_of(self, records: Sequence[_Record]) -> tuple[Leaves, Leaves]:
        """The entries with a row for each agent: the environments', and the groups' policies'."""
        ours: Leaves = {}
        written: Leaves = {}
        for number, (group, record) in enumerate(zip(self._groups, records, strict=True)):
            seen, counts = _lines_of(group, record.seen)
            following, next_counts = _lines_of(group, record.following)
            outcome = record.arrived.lines() | outcome_lines(record.outcomes)
            for into, lines, sizes in (
                (ours, seen | self._actions[number].drain(), counts),
                (ours, prefixed(("next",), following), next_counts),
                (ours, prefixed(("next", "agents"), outcome), counts),
                (written, self._written[number].drain(), counts),
            ):
                for key, line in lines.items():
                    into |= rows_by_step(group.name, key, line, sizes)
        return ours, written

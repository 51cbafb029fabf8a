"""Turn-based games, through PettingZoo's AEC interface.

A step runs from an agent's move to its next turn, or to its end. So a move is held back until then,
also past the end of a batch.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from rlstore.collect.agents.crew import AgentLoop
from rlstore.collect.agents.groups import AGENT_ID, Agent, Agents, Outcome, own_streams
from rlstore.collect.agents.records import Log, dense_line, finished, outcome_lines, prefixed
from rlstore.collect.masks import MASK, mask_in
from rlstore.collect.settings import Policies, Settings
from rlstore.errors import EntryError
from rlstore.returns.agent_layout import rows_by_step
from rlstore.schema.gate import Leaves
from rlstore.workspace.core import Workspace
from rlstore.workspace.lines import reshaped, take

if TYPE_CHECKING:
    from pettingzoo import AECEnv

_MOST_EMPTY_GAMES = 1000


@dataclass(slots=True)
class Move:
    """One step of one agent. `view`, `next_view` and `action` are rows of its group's logs."""

    agent: Agent
    time: int  # how many moves its environment had made before it
    view: int
    action: int
    next_view: int = -1
    outcome: Outcome = (0.0, False, False, 0.0, 0)


class Game:
    """One turn-based environment, with the moves of it that no batch has had yet."""

    mover: Agent

    def __init__(self, env: "AECEnv", agents: Agents, seed: int | None) -> None:
        self.env, self.agents = env, agents
        self.open: dict[Hashable, Move] = {}  # each agent's last move, until its outcome is known
        self.complete: list[Move] = []
        self.answered: Move | None = None  # the move whose next view is the mover's present one
        self.time = self.started = 0
        env.reset(seed=seed)

    def close_move(self, agent: Agent, *signals: object) -> Move | None:
        """Complete the agent's last move, if it has made one, with a reward and two flags."""
        move = self.open.pop(agent.name, None)
        if move is not None:
            move.outcome = agent.earn(*signals)
            self.complete.append(move)
        return move


class TurnLoop(AgentLoop):
    """Fills a workspace with a column for each turn-based environment, and a step for each move."""

    def __init__(
        self,
        envs: Sequence["AECEnv"],
        streams: np.ndarray,
        policy: Policies | None,
        seeds: Sequence[int | None],
        action_seed: int | None,
        settings: Settings,
    ) -> None:
        super().__init__(envs, streams, policy, action_seed, settings)
        self._games = [Game(*each) for each in zip(envs, self._agents, seeds, strict=True)]
        self._keep_masks(envs[0])
        self._find_state()
        for group in self._groups if len(self._groups) > 1 else ():
            group.refuse("text", "Give all agents one space, and one policy.")
        self._views = [Log([*group.specs, *self._state_specs]) for group in self._groups]
        for game in self._games:
            self._advance(game)
        self._look()

    def _keep_masks(self, env: "AECEnv") -> None:
        """Keep the "action_mask" of the infos unasked, if the observations have none."""
        if (MASK,) in self._settings.info or not env.agents:
            return
        seen, *_, info = env.last()
        if mask_in(seen) is None and isinstance(mask := mask_in(info), (np.ndarray, list)):
            for group in self._groups:
                space = env.action_space(group.first)
                discrete = isinstance(space, spaces.Discrete)
                default = np.ones(space.n if discrete else np.shape(mask), np.asarray(mask).dtype)
                group.keep_info({**self._settings.info, (MASK,): default})

    def run(self, steps: int, random_steps: int, acts: bool) -> Workspace:
        complete, rounds = [game.complete for game in self._games], 0
        # Each round completes one move of each game, on average, so few are left over.
        while min(map(len, complete)) < steps:
            for number, playing, movers, bundles, view in self._turns:
                action = self._act(number, movers, bundles, rounds < random_steps)
                for i, game in enumerate(playing):
                    agent = game.mover
                    game.open[agent.name] = Move(agent, game.time, view + i, action + i)
                    game.time += 1
                    game.env.step(agent.action)
                    self._advance(game)
            self._look()
            rounds += 1
        self._rehearse()
        return self._batch(steps)

    def _advance(self, game: Game) -> None:
        """Go on to the next turn of a living agent, in a new game if this one is over."""
        env = game.env
        if game.time - game.started == self._settings.max_steps:
            self._restart(game, truncated=True)
        empty_games = 0
        while empty_games < _MOST_EMPTY_GAMES:
            if not env.agents:
                self._restart(game, truncated=False)
                empty_games += 1
                continue
            agent = game.agents[env.agent_selection]
            agent.seen, reward, terminated, truncated, agent.info = env.last()
            move = game.close_move(agent, reward, terminated, truncated)
            if not (terminated or truncated):
                game.mover, game.answered = agent, move
                return
            self._bury(game, agent, move)
            env.step(None)
        raise EntryError(
            f"{_MOST_EMPTY_GAMES} games in a row were over before anyone had moved.\n"
            "Have reset() fill env.agents, and clear their terminations and truncations."
        )

    def _bury(self, game: Game, agent: Agent, move: Move | None) -> None:
        """End a life. Its last view is copied at once, since the game goes on before `_look`."""
        if move is not None:
            bundles = self._groups[agent.group].views([agent]) + self._states([game.env])
            move.next_view = self._views[agent.group].add(bundles, 1)
        agent.forget()

    def _restart(self, game: Game, truncated: bool) -> None:
        """Start a new game, and end the lives that the last one gave no last turn."""
        env = game.env
        for name, move in list(game.open.items()):
            agent = move.agent
            try:
                # What `last` reads for the agent whose turn it is.
                reward, terminated = env._cumulative_rewards[name], env.terminations[name]
                agent.seen, agent.info = env.observe(name), env.infos.get(name)
            except KeyError:
                raise EntryError(
                    f"The agent {name!r} left the game without the outcome of its last move.\nSet "
                    "its termination or truncation, and keep it in env.agents until its step(None)."
                ) from None
            game.close_move(agent, reward, terminated, truncated or not terminated)
            self._bury(game, agent, move)
        env.reset()
        game.started = game.time

    def _look(self) -> None:
        """Copy the view of each game's mover, which is also where its last move has led."""
        self._turns = []
        for number, (group, log) in enumerate(zip(self._groups, self._views, strict=True)):
            if playing := [game for game in self._games if game.mover.group == number]:
                movers = [game.mover for game in playing]
                bundles = group.views(movers)
                if self._state:
                    bundles += self._states([game.env for game in playing])
                first = log.add(bundles, len(movers))
                for view, game in enumerate(playing, first):
                    if game.answered is not None:
                        game.answered.next_view = view
                self._turns.append((number, playing, movers, bundles, first))

    def _batch(self, steps: int) -> Workspace:
        """The first `steps` complete moves of each game, in the order in which they were made."""
        columns = []
        for game in self._games:
            game.complete.sort(key=lambda move: move.time)
            columns.append(game.complete[:steps])
            del game.complete[:steps]
        moves = [move for row in zip(*columns, strict=True) for move in row]
        batch, agents = (steps, len(columns)), [move.agent for move in moves]
        ids = dense_line(np.array([agent.id for agent in agents], np.int64))
        signals = outcome_lines([move.outcome for move in moves])
        dense = {
            AGENT_ID.key: ids,
            ("stream",): dense_line(own_streams(agents)),
            ("is_init",): dense_line(signals["step_count",].dense().numpy() == 1),
            **prefixed(("next",), signals),
        }
        ours: Leaves = {}
        written: Leaves = {}
        for number, group in enumerate(self._groups):
            if not group.name:
                for into, lines in zip((ours, written), self._lines_of(0, moves), strict=True):
                    into |= {key: reshaped(line, batch) for key, line in lines.items()}
                continue
            counts = np.array([agent.group == number for agent in agents], np.int64)
            own, theirs = self._lines_of(number, [x for x in moves if x.agent.group == number])
            own[AGENT_ID.key] = take(ids, np.flatnonzero(counts))
            for into, lines in ((ours, own), (written, theirs)):
                for key, line in lines.items():
                    into |= rows_by_step(group.name, key, line, counts.reshape(batch))
        ours |= {key: reshaped(line, batch) for key, line in dense.items()}
        self._forget_batch()
        return finished(ours, written, self._settings.dtypes)

    def _lines_of(self, number: int, moves: Sequence[Move]) -> tuple[Leaves, Leaves]:
        """What a group's logs have of these moves: the environment's part, and the policy's."""
        rows = np.array([(x.view, x.next_view, x.action) for x in moves], np.int64)
        view, next_view, action = rows.reshape(-1, 3).T.copy()
        views, group = self._views[number].lines(), self._groups[number]
        shown = [spec.key for spec in (*group.shown_specs, *self._state_specs)]
        ours = {key: take(views[key], view) for key in shown}
        ours |= {key: take(line, action) for key, line in self._actions[number].lines().items()}
        ours |= {("next", *key): take(line, next_view) for key, line in views.items()}
        return ours, {key: take(x, action) for key, x in self._written[number].lines().items()}

    def _forget_batch(self) -> None:
        """Keep in the logs only the rows of the moves held back, and the movers' views."""
        held = [move for game in self._games for move in (*game.complete, *game.open.values())]
        for number, log in enumerate(self._views):
            moves = [move for move in held if move.agent.group == number]
            self._actions[number].keep([move.action for move in moves])
            self._written[number].keep([move.action for move in moves])
            views: list[int] = []
            for row, move in enumerate(moves):
                views += (move.view, max(move.next_view, 0))
                move.action, move.view, move.next_view = row, 2 * row, 2 * row + 1
            log.keep(views)
        self._turns = [
            (number, playing, movers, bundles, self._views[number].add(bundles, len(movers)))
            for number, playing, movers, bundles, _ in self._turns
        ]

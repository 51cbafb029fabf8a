"""Scripted environments that keep their own account of each life, and ways to compare with it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest
from gymnasium import spaces

pettingzoo = pytest.importorskip("pettingzoo")

NAMES = ("red_0", "red_1", "blue_0")


@dataclass
class Life:
    """One agent's steps from its birth, each as (seen, action, reward, seen next)."""

    steps: list = field(default_factory=list)
    end: str | None = None  # "terminated" or "truncated"


class World:
    """Agents are born and leave as `random` has it. Each sees its number, the time and `tag`.

    If `unlike`, blue agents see one number more. The arrays that it gives are reused.
    """

    possible_agents = NAMES
    metadata = {"name": "world"}  # noqa: RUF012

    def __init__(self, tag=0, churn=0.3, unlike=False):
        self.random, self.tag, self.churn, self.unlike = (
            np.random.default_rng(tag),
            tag,
            churn,
            unlike,
        )
        self.lives, self.clock = defaultdict(list), 0
        self.arrays = {name: np.zeros(self.width(name), np.float32) for name in NAMES}

    def width(self, name):
        return 3 + (self.unlike and name.startswith("blue"))

    def observation_space(self, name):
        return spaces.Box(0, np.inf, (self.width(name),))

    def action_space(self, name):
        return spaces.Discrete(4)

    def observe(self, name):
        self.arrays[name][:3] = NAMES.index(name), self.clock, self.tag
        return self.arrays[name]

    def state(self):
        return np.array([self.clock, self.tag], np.float32)

    def begin(self):
        self.clock += 1
        self.agents = [str(x) for x in self.random.permutation(NAMES)[: self.random.integers(1, 4)]]

    def fate(self):
        leaves = self.random.random() < self.churn
        return ("terminated", "truncated")[self.random.integers(2)] if leaves else None

    def births(self, absent):
        return [name for name in absent if self.random.random() < self.churn]

    def record(self, name, seen, action, reward, end):
        if not self.lives[name] or self.lives[name][-1].end:
            self.lives[name].append(Life())
        life = self.lives[name][-1]
        life.steps.append((seen, int(action), reward, self.observe(name).tolist()))
        life.end = end

    def close(self):
        pass


class Crowd(World, pettingzoo.ParallelEnv):
    """All act at once. An agent may leave `agents` without a flag, which counts as a truncation."""

    def reset(self, seed=None, options=None):
        self.truncate_all()
        self.begin()
        return {name: self.observe(name) for name in self.agents}, {}

    def truncate_all(self):
        for lives in self.lives.values():
            lives[-1].end = lives[-1].end or "truncated"

    def step(self, actions):
        assert list(actions) == self.agents
        before = {name: self.observe(name).tolist() for name in actions}
        self.clock += 1
        fates = {name: self.fate() for name in actions}
        born = self.births(name for name in NAMES if name not in actions)
        self.agents = born + [name for name in actions if not fates[name]]
        names = [*born, *actions]
        rewards = {name: float(self.random.integers(9) + actions.get(name, 0)) for name in names}
        for name, action in actions.items():
            self.record(name, before[name], action, rewards[name], fates[name])
        ended = {name: fates.get(name) == "terminated" for name in names}
        cut = {name: fates.get(name) == "truncated" and self.clock % 3 > 0 for name in names}
        infos = {name: {"clock": self.clock} for name in names}
        return {name: self.observe(name) for name in names}, rewards, ended, cut, infos


class Table(World, pettingzoo.AECEnv):
    """Any living agent may move next, and each move pays every one of them."""

    def reset(self, seed=None, options=None):
        for name in list(getattr(self, "moves", ())):  # a limit on steps has ended the game
            self.settle(name, "terminated" if self.terminations[name] else "truncated")
        self.begin()
        self.moves, self.rewards, self._cumulative_rewards = {}, {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        for name in self.agents:
            self.seat(name)
        self.select()

    def seat(self, name):
        self.rewards[name] = self._cumulative_rewards[name] = 0.0
        self.terminations[name] = self.truncations[name] = False
        self.infos[name] = {}

    def settle(self, name, end):
        if name in self.moves:
            self.record(name, *self.moves.pop(name), end)

    def select(self):
        if self.agents:
            self.agent_selection = self.agents[self.random.integers(len(self.agents))]

    def last(self, observe=True):
        name = self.agent_selection
        ended, cut = self.terminations[name], self.truncations[name]
        self.settle(name, "terminated" if ended else "truncated" if cut else None)
        return super().last(observe)

    def step(self, action):
        name = self.agent_selection
        if self.terminations[name] or self.truncations[name]:
            self._was_dead_step(action)
        else:
            self.moves[name] = [self.observe(name).tolist(), action, 0.0]
            self._cumulative_rewards[name] = 0.0
            self.clock += 1
            for other in self.agents:
                self.rewards[other] = float(self.random.integers(9) + action)
                if other in self.moves:
                    self.moves[other][2] += self.rewards[other]
                if not (self.terminations[other] or self.truncations[other]):
                    fate = self.fate()
                    self.terminations[other] = fate == "terminated"
                    self.truncations[other] = fate == "truncated"
            self._accumulate_rewards()
            for born in self.births([other for other in NAMES if other not in self.agents]):
                self.agents.append(born)
                self.seat(born)
        self.select()


def factory(kind, **options):
    """A function that makes environments tagged 0, 1, ..., and the list that it adds them to."""
    made = []

    def make():
        made.append(kind(len(made), **options))
        return made[-1]

    return make, made


def elements(entry):
    """The value of each step of a flat batch, as lists."""
    return [row.tolist() for row in entry.unbind()]


def lives_in(batches):
    """For each stream of some results of `per_agent`, the lives in it."""
    found = defaultdict(list)
    for flat in batches:
        keys = ("observation", "action", ("next", "reward"), ("next", "observation"))
        marks = ("stream", "is_init", ("next", "terminated"), ("next", "done"))
        columns = zip(*(elements(flat[key]) for key in (*keys, *marks)), strict=True)
        for seen, action, (reward,), after, stream, (born,), (ended,), (done,) in columns:
            assert born == (not found[stream] or found[stream][-1].end is not None)
            if born:
                found[stream].append(Life())
            found[stream][-1].steps.append((seen, action, reward, after))
            found[stream][-1].end = "terminated" if ended else "truncated" if done else None
    return found

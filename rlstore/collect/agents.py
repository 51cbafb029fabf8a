"""A PettingZoo parallel environment as a Gymnasium one, with a Sequence of living agents."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

from rlstore.collect.spaces import Layout, layout_of
from rlstore.errors import EntryError, ShapeError, UnsupportedError

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

T = TypeVar("T")


class Team(gymnasium.Env):
    """A PettingZoo parallel environment as a single Gymnasium one.

    Its observation has "observation" and "agent_id" for the agents that act next.
    Under "agents" is the outcome of the step for each agent that acted in it, in their order.
    """

    def __init__(self, env: "ParallelEnv", max_steps: int | None) -> None:
        self.env, self._max_steps, self._steps = env, max_steps, 0
        names = list(getattr(env, "possible_agents", ()))
        if not names:
            env.reset()
            names = list(env.agents)
        self._ids: dict[Hashable, int] = {}
        self._samplers: list[spaces.Space] = []
        # Each distinct action space, and the agents that have it.
        self._kinds: list[tuple[spaces.Space, Layout, set[Hashable]]] = []
        self._living: list[Hashable] = []
        self._random = np.random.default_rng()
        self._first = names[0]
        for name in names:
            self._id(name)

        rows = spaces.Sequence
        seen, flag = env.observation_space(self._first), spaces.Box(0, 1, (1,), np.bool_)
        outcome = {
            "observation": seen,
            "reward": spaces.Box(-np.inf, np.inf, (1,), np.float64),
            **dict.fromkeys(("terminated", "truncated", "done"), flag),
        }
        self.observation_space = spaces.Dict(
            observation=rows(seen),
            agent_id=rows(spaces.Discrete(2**31)),
            agents=spaces.Dict(**{name: rows(space) for name, space in outcome.items()}),
        )
        self.action_space = rows(self._samplers[0])

    def _id(self, name: Hashable) -> int:
        if name not in self._ids:
            for kind in ("observation", "action"):
                space_of = getattr(self.env, f"{kind}_space")
                ours, theirs = (
                    layout_of(space_of(agent), (kind,)).specs for agent in (name, self._first)
                )
                if ours != theirs:
                    raise UnsupportedError(
                        f"The agent {name!r} has the {kind} space {space_of(name)}, but "
                        f"{self._first!r} has {space_of(self._first)}, and their rows must have "
                        f"one shape and dtype.\nPad them, as SuperSuit's wrappers do."
                    )
            self._ids[name] = len(self._ids)
            self._samplers.append(copy.deepcopy(self.env.action_space(name)))
            self._samplers[-1].seed(int(self._random.integers(2**31)))
            space = self._samplers[-1]
            if not any(space == other for other, _, _ in self._kinds):
                self._kinds.append((space, layout_of(space, ("action",)), set()))
            next(names for other, _, names in self._kinds if space == other).add(name)
        return self._ids[name]

    def _check_limits(self, actions: dict[Hashable, object]) -> None:
        """Agents may differ in how many actions they have."""
        for _, layout, names in self._kinds:
            if any(leaf.limits for leaf in layout.leaves):
                bundles = layout.gather([x for name, x in actions.items() if name in names])
                whose = f" for the agent {next(iter(names))!r}" if len(names) == 1 else ""
                for leaf, bundle in zip(layout.leaves, bundles, strict=True):
                    leaf.check_limits(np.asarray(bundle), whose)

    def seed_actions(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)
        for sampler in self._samplers:
            sampler.seed(int(self._random.integers(2**31)))

    def random_action(self) -> tuple[object, ...]:
        return tuple(self._samplers[self._ids[name]].sample() for name in self._living)

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[object, dict[str, object]]:
        seen, _ = self.env.reset(seed=seed)
        self._living, self._steps = list(self.env.agents), 0
        return self._observation(seen, dict.fromkeys(self.observation_space["agents"], ())), {}

    def step(self, action: Sequence[object]) -> tuple[object, float, bool, bool, dict[str, object]]:
        acting = self._living
        if len(action) != len(acting):
            raise ShapeError(
                f'The policy wrote {len(action)} rows of "action" for an environment with '
                f'{len(acting)} living agents.\nWrite one for each row of "agent_id".'
            )
        actions = dict(zip(acting, action, strict=True))
        self._check_limits(actions)
        seen, rewards, ended, cut, _ = self.env.step(actions)
        self._steps += 1
        terminated = np.array(_each(ended, acting, "termination"), np.bool_)
        truncated = np.array(_each(cut, acting, "truncation"), np.bool_)
        self._living = [a for a in self.env.agents if not (ended.get(a) or cut.get(a))]
        limited = self._steps == self._max_steps
        truncated |= limited
        outcome = {
            "observation": _each(seen, acting, "observation"),
            "reward": np.array(_each(rewards, acting, "reward"), np.float64).reshape(-1, 1),
            "terminated": terminated[:, None],
            "truncated": truncated[:, None],
            "done": (terminated | truncated)[:, None],
        }
        over = not self._living and bool(terminated.all() or not truncated.any())
        done = limited or not self._living
        if done:
            self._living = acting
        reward = float(np.sum(list(rewards.values()), dtype=np.float64))
        return self._observation(seen, outcome), reward, over, done and not over, {}

    def _observation(
        self, seen: Mapping[Hashable, object], outcome: Mapping[str, object]
    ) -> dict[str, object]:
        return {
            "observation": _each(seen, self._living, "observation"),
            "agent_id": [self._id(name) for name in self._living],
            "agents": outcome,
        }

    def close(self) -> None:
        self.env.close()


def core_of(env: gymnasium.Env) -> object:
    """What is beneath all the wrappers of a Gymnasium or PettingZoo environment."""
    return getattr(env.env, "unwrapped", env.env) if isinstance(env, Team) else env.unwrapped


def _each(values: Mapping[Hashable, T], names: list[Hashable], what: str) -> list[T]:
    try:
        return [values[name] for name in names]
    except KeyError as error:
        raise EntryError(
            f"The environment gave no {what} for the agent {error}.\nA parallel environment "
            "reports on every agent that acted, also in the step in which it dies."
        ) from None

"""Steps a vector environment, and hides which autoreset mode it has."""

import copy
import weakref
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rlstore.collect.agents import Team, core_of
from rlstore.collect.entries import Column
from rlstore.collect.finals import CopyFinal, Witness
from rlstore.collect.spaces import layout_of
from rlstore.errors import ArgumentError, ShapeError, StateError, UnsupportedError

# Wrappers that a reset of some environments doesn't disturb. Any other may keep state for all.
_MASKABLE = (
    wrappers.TransformObservation,
    wrappers.TransformAction,
    wrappers.TransformReward,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformReward,
    wrappers.RecordEpisodeStatistics,
    wrappers.DictInfoToList,
)

# For the id of an unwrapped environment, the driver that reset it last, which keeps it alive.
_DRIVERS: "weakref.WeakValueDictionary[int, Driver]" = weakref.WeakValueDictionary()

Outcome = tuple[list[Column], np.ndarray, np.ndarray, np.ndarray]
"""The true next observation, the reward, `terminated` and `truncated`."""


class Driver:
    """After each `step`, call `restart` with the environments whose episodes ended.

    If `idles`, they restart by themselves in their next step instead, which isn't a transition.
    """

    def __init__(self, env: Any, max_steps: int | None, cleanup: ExitStack) -> None:
        self._env, self.count = env, env.num_envs
        base = env.unwrapped
        serial = isinstance(base, SyncVectorEnv)
        singles = [single.unwrapped for single in base.envs] if serial else []
        self._cores = [core_of(single) for single in singles] or [base]
        self._displaced = False
        self._teams = [single for single in singles if isinstance(single, Team)]
        root = () if self._teams else ("observation",)
        self.observations = layout_of(env.single_observation_space, root)
        self.actions = layout_of(env.single_action_space, ("action",))
        if self._teams:  # they hold each agent to its own limits
            self.actions.entries = [replace(entry, limits=None) for entry in self.actions.entries]
        self._sampler: Any = None

        # The attribute comes first: environments of one class may share one metadata dict.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._same_step = mode is AutoresetMode.SAME_STEP
        obstacle = None if mode is AutoresetMode.DISABLED else _obstacle(env, mode)
        self.idles = mode is AutoresetMode.NEXT_STEP and obstacle is not None
        if max_steps is not None and obstacle is not None:
            raise ArgumentError(
                f"max_steps needs environments that can be reset singly, and {obstacle} prevents "
                "that.\nGive the limit to the environments themselves, as max_episode_steps."
            )
        self._restarted: Any = None  # under same-step autoreset: who did, and their observations
        if self._same_step and serial:
            cleanup.callback(setattr, base, "envs", base.envs)
            base.envs = [CopyFinal(single) for single in base.envs]
        self._witness = Witness(env, cleanup) if self._same_step and env is not base else None

    def reset(self, seed: int | None, action_seed: int | None) -> list[Column]:
        for core in self._cores:
            if (other := _DRIVERS.get(id(core))) is not None:
                other._displaced = True
            _DRIVERS[id(core)] = self
        self._sampler = copy.deepcopy(self._env.action_space)
        seeds = np.random.default_rng(action_seed).integers(2**31, size=1 + self.count).tolist()
        self._sampler.seed(seeds.pop())
        for team, team_seed in zip(self._teams, seeds, strict=False):
            team.seed_actions(team_seed)
        return own(self.observations.read(self._env.reset(seed=seed)[0], self.count))

    def check_undisturbed(self) -> None:
        if self._displaced:
            raise StateError(
                "A rollout or another collector has reset this collector's environment, so its "
                "episodes can't go on.\nGive each an environment of its own: pass an id, or a "
                "function that makes a new one."
            )

    def random_action(self) -> list[Column]:
        if self._teams:
            return self.actions.gather([team.random_action() for team in self._teams])
        return self.actions.read(self._sampler.sample(), self.count)

    def step(self, action: list[Column]) -> Outcome:
        """What it returns may change at the next call to the environment."""
        seen, reward, terminated, truncated, info = self._env.step(self.actions.build(iter(action)))
        try:
            plain = reward.shape == terminated.shape == truncated.shape == (self.count,)
        except AttributeError:
            plain = False
        if not (
            plain and type(reward) is np.ndarray and terminated.dtype == truncated.dtype == bool
        ):
            reward, terminated, truncated = self._signals(reward, terminated, truncated)
        arrived = self.observations.read(seen, self.count)
        if self._same_step:
            done = terminated | truncated
            self._restarted = done, arrived
            if np.count_nonzero(done):
                arrived = _patched(arrived, done, self._finals(info, done, arrived))
        elif self.idles and "final_obs" in info:
            raise _undeclared('gives info["final_obs"]')
        return arrived, reward, terminated, truncated

    def restart(self, arrived: list[Column], done: np.ndarray) -> list[Column]:
        """`arrived`, with the first observation of a new episode where `done`."""
        following, waiting = own(arrived), done
        if self._same_step:
            restarted, fresh = self._restarted
            following, waiting = own(fresh), done & ~restarted
            if not waiting.any():
                return following
        seen, _ = self._env.reset(options=_Mask(waiting.copy()))
        rows = np.flatnonzero(waiting)
        for column, fresh in zip(following, self.observations.read(seen, self.count), strict=True):
            for row in rows:
                column[row] = fresh[row]
        return following

    def check_idle(self, idle: np.ndarray, done: np.ndarray) -> None:
        if (idle & done).any():
            raise _undeclared("ended an episode in the step that should have reset it")

    def _signals(self, *signals: Any) -> list[np.ndarray]:
        arrays: list[np.ndarray] = list(map(np.asarray, signals, (np.float64, np.bool_, np.bool_)))
        for name, array in zip(("reward", "terminated", "truncated"), arrays, strict=True):
            if array.shape != (self.count,):
                raise ShapeError(
                    f'The vector environment gave "{name}" with shape {array.shape}, but '
                    f"{(self.count,)} is expected.\nGive one number for each environment."
                )
        return arrays

    def _finals(self, info: Any, done: np.ndarray, arrived: list[Column]) -> list[Column]:
        rows = np.flatnonzero(done)
        try:
            if isinstance(info, list):
                finals = [info[row]["final_obs"] for row in rows]
            else:
                finals = [info["final_obs"][row] for row in rows]
        except KeyError:
            raise UnsupportedError(
                'The vector environment has same-step autoreset, but gave no info["final_obs"], '
                "so the last observation of an episode is lost.\nUse another autoreset mode."
            ) from None
        if self._witness:
            self._witness.check(arrived, int(rows[0]), finals[0])
        return self.observations.gather(finals)


def own(columns: list[Column]) -> list[Column]:
    return [column.copy() for column in columns]


def _patched(columns: list[Column], mask: np.ndarray, values: list[Column]) -> list[Column]:
    columns = own(columns)
    for column, patch in zip(columns, values, strict=True):
        for row, value in zip(np.flatnonzero(mask), patch, strict=True):
            column[row] = value
    return columns


def _undeclared(symptom: str) -> UnsupportedError:
    return UnsupportedError(
        f"The vector environment is taken to have next-step autoreset, but it {symptom}.\n"
        'Set its metadata["autoreset_mode"] to the mode that it has.'
    )


def _obstacle(env: Any, mode: Any) -> str | None:
    """What keeps an environment with autoreset from being reset singly, if anything."""
    while isinstance(env, VectorWrapper):
        if not isinstance(env, _MASKABLE):
            return type(env).__name__
        env = env.env
    if not isinstance(env, (SyncVectorEnv, AsyncVectorEnv)):
        return type(env).__name__
    # Without shared memory its workers would reset a second time, in the step after.
    unshared = isinstance(env, AsyncVectorEnv) and not env.shared_memory
    return "shared_memory=False" if unshared and mode is AutoresetMode.NEXT_STEP else None


class _Mask(dict[str, Any]):
    """The options of a partial reset, whose mask every layer can pop.

    From a plain dict the vector environment would take the mask away, and then a wrapper such as
    RecordEpisodeStatistics would restart its counts for all environments. Once popped, it
    is no longer listed, so that the single environments are given no options.
    """

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        if key != "reset_mask":
            raise KeyError(key)
        return self._mask

    def get(self, key: str, default: Any = None) -> Any:
        return self._mask if key == "reset_mask" else super().get(key, default)

    def pop(self, key: str, default: Any = None) -> Any:
        return super().pop(key, self.get(key, default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

"""Steps a vector environment, and hides which autoreset mode it has."""

import copy
from collections.abc import Container
from contextlib import ExitStack

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rlstore.collect.agents import Team
from rlstore.collect.bundles import Bundle, SpaceLeaf, rows_of
from rlstore.collect.finals import (
    CopyFinal,
    Witness,
    final_bundles,
    finals_in,
    same,
    warn_of_stand_in,
)
from rlstore.collect.interfaces import (
    BatchedEnv,
    attribute,
    autoreset_of,
    is_envpool,
    obstacle_of,
    single_action_space,
)
from rlstore.collect.spaces import layout_of
from rlstore.collect.tensors.leftovers import Leftovers
from rlstore.collect.tensors.observations import device_of
from rlstore.errors import ShapeError, UnsupportedError
from rlstore.schema.arrays import to_numpy

Outcome = tuple[list[Bundle], np.ndarray, np.ndarray, np.ndarray]
"""The true next observation, the reward, `terminated` and `truncated`."""


class Driver:
    """A batched environment that takes and gives bundles.

    After each `step`, call `restart` with the environments whose episodes ended. If `idles`, they
    restart by themselves in their next step instead, which isn't a transition. An environment that
    declares no mode idles, unless its first finished episode comes with a final observation.
    `first` is the observation of its first reset.
    """

    def __init__(
        self, env: BatchedEnv, first: object, action_seed: int | None, cleanup: ExitStack
    ) -> None:
        self._env, self.count = env, int(attribute(env, "num_envs"))
        base = env.unwrapped
        serial = isinstance(base, SyncVectorEnv)
        singles = [single.unwrapped for single in base.envs] if serial else []
        self._teams = [single for single in singles if isinstance(single, Team)]
        root = () if self._teams else ("observation",)
        action_space = single_action_space(env)
        if (observation_space := attribute(env, "single_observation_space")) is None:
            raise UnsupportedError(
                f"{env} has no single_observation_space, and its first observation is a "
                f"{type(first).__name__}.\nGive it that space, or return a tensor, or dicts and "
                "tuples of tensors."
            )
        self.observations = layout_of(observation_space, root)
        self.actions = layout_of(action_space, ("action",))
        if self._teams:  # they hold each agent to its own limits
            self.actions.leaves = [SpaceLeaf(spec) for spec in self.actions.specs]

        self._sampler = copy.deepcopy(getattr(env, "action_space", action_space))
        if self._sampler == action_space:  # as in envpool
            self._sampler = batch_space(self._sampler, self.count)
        seeds = np.random.default_rng(action_seed).integers(2**31, size=1 + self.count).tolist()
        self._sampler.seed(seeds.pop())
        for team, team_seed in zip(self._teams, seeds, strict=False):
            team.seed_actions(team_seed)

        mode, self._envpool = autoreset_of(env), is_envpool(env)
        self._undeclared, self._same_step = mode is None, mode is AutoresetMode.SAME_STEP
        self.idles = mode in (None, AutoresetMode.NEXT_STEP) and obstacle_of(env) is not None
        # Every batch of a collector has the same keys, also if it turns out that none is cut.
        self.marks_cuts = self.idles or self._envpool
        # Under same-step autoreset: who restarted in the last step, and what that step returned.
        self._restarted: tuple[np.ndarray, list[Bundle]] = np.zeros(self.count, np.bool_), []
        if self._same_step and serial:
            cleanup.callback(setattr, base, "envs", base.envs)
            base.envs = [CopyFinal(single) for single in base.envs]
        watched = (self._same_step or self._undeclared) and env is not base
        self._witness = Witness(env, cleanup) if watched else None
        # Unlike a VectorEnv, a batched Env may keep one info from step to step.
        self._leftovers = None if isinstance(env, VectorEnv) else Leftovers()
        # An environment of tensors is treated as a simulator where it gives no final observation:
        # the observation before the step stands in.
        self._before: list[Bundle] | None = None
        self._warned = False
        if self._same_step and device_of(first) is not None:
            self._before = own(self.observations.read(first, self.count))

    def random_action(self) -> list[Bundle]:
        if self._teams:
            return self.actions.gather([team.random_action() for team in self._teams])
        return self.actions.read(self._sampler.sample(), self.count)

    def step(self, action: list[Bundle]) -> Outcome:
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
        if self.idles and np.count_nonzero(done := terminated | truncated):
            self._check_next_step(info, done, arrived)
        if self._same_step:
            done = terminated | truncated
            self._restarted = done, arrived
            if self._leftovers and not self._leftovers.renewed(finals_in(info)[0]):
                info = {}
            if (before := self._before) is not None:
                self._before = own(arrived)
            if np.count_nonzero(done):
                ends, known = own(arrived), done
                if before is not None:
                    known = done & _has_final(info, seen)
                    self._stand_in(ends, before, done & ~known, terminated)
                if len(rows := np.flatnonzero(known)):
                    _patched(ends, rows, self._finals(info, rows, arrived))
                arrived = ends
        return arrived, reward, terminated, truncated

    def restart(self, arrived: list[Bundle], done: np.ndarray) -> list[Bundle]:
        """`arrived`, with the first observation of a new episode where `done`."""
        waiting = done
        if self._same_step:
            restarted, arrived = self._restarted
            waiting = done & ~restarted
        following, rows = own(arrived), np.flatnonzero(waiting)
        if not len(rows):
            return following
        seen, _ = self._env.reset(options=_Mask(waiting.copy()))
        if self._envpool:  # it returns only the rows that it reset
            return _patched(following, rows, self.observations.read(seen, len(rows)))
        return _patched(following, rows, rows_of(self.observations.read(seen, self.count), rows))

    def _check_next_step(
        self, info: Container[str], done: np.ndarray, arrived: list[Bundle]
    ) -> None:
        """A final observation in `info` is the sign of same-step autoreset."""
        rows = np.flatnonzero(done)
        finals = final_bundles(info, rows, self.observations, self.count)
        # Under next-step autoreset, "final_observation" may repeat the returned observation.
        other = finals is not None and not same(finals, rows_of(arrived, rows))
        if self._undeclared and (other or (finals is not None and "final_obs" in info)):
            self.idles, self._same_step = False, True
        elif other:
            raise _undeclared("gives another final observation in its info")
        self._undeclared = False

    def check_idle(self, idle: np.ndarray, done: np.ndarray) -> None:
        if (idle & done).any():
            raise _undeclared("ended an episode in the step that should have reset it")

    def _signals(self, *signals: object) -> list[np.ndarray]:
        signals = tuple(to_numpy(x) if isinstance(x, Tensor) else x for x in signals)
        arrays: list[np.ndarray] = list(map(np.asarray, signals, (np.float64, np.bool_, np.bool_)))
        for name, array in zip(("reward", "terminated", "truncated"), arrays, strict=True):
            if array.shape != (self.count,):
                raise ShapeError(
                    f'The vector environment gave "{name}" with shape {array.shape}, but '
                    f"{(self.count,)} is expected.\nGive one number for each environment."
                )
        return arrays

    def _stand_in(
        self, ends: list[Bundle], before: list[Bundle], lost: np.ndarray, terminated: np.ndarray
    ) -> None:
        rows = np.flatnonzero(lost)
        _patched(ends, rows, rows_of(before, rows))
        if not self._warned and (lost > terminated).any():
            self._warned = True
            warn_of_stand_in(self._env)

    def _finals(self, info: object, rows: np.ndarray, arrived: list[Bundle]) -> list[Bundle]:
        finals = final_bundles(info, rows, self.observations, self.count)
        if finals is None:
            raise UnsupportedError(
                'The vector environment has same-step autoreset, but gave no info["final_obs"] '
                "in a step, so the last observation of an episode is lost.\nGive it in each step "
                "that ends an episode, or use another autoreset mode."
            )
        if self._witness:
            self._witness.check(arrived, rows, info)
        return finals


def own(bundles: list[Bundle]) -> list[Bundle]:
    return [bundle.copy() for bundle in bundles]


def _has_final(info: object, seen: object) -> np.ndarray | bool:
    """Which environments have a final observation in `info` that the reset didn't overwrite."""
    finals, mask = finals_in(info)
    if finals is None or finals is seen:
        return False
    return True if mask is None else np.asarray(mask, np.bool_)


def _patched(bundles: list[Bundle], rows: np.ndarray, patches: list[Bundle]) -> list[Bundle]:
    """`bundles`, whose `rows` are overwritten in place."""
    for bundle, patch in zip(bundles, patches, strict=True):
        if type(bundle) is np.ndarray:
            bundle[rows] = patch
        else:
            for row, value in zip(rows, patch, strict=True):
                bundle[row] = value
    return bundles


def _undeclared(symptom: str) -> UnsupportedError:
    return UnsupportedError(
        f"The vector environment is taken to have next-step autoreset, but it {symptom}.\n"
        'Set its metadata["autoreset_mode"] to the mode that it has.'
    )


class _Mask(dict[str, object]):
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

    def get(self, key: str, default: object = None) -> object:
        return self._mask if key == "reset_mask" else super().get(key, default)

    def pop(self, key: str, default: object = None) -> object:
        return super().pop(key, self.get(key, default))

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

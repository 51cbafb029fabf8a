"""Steps a vector environment, and hides which autoreset mode it has."""

import copy
from collections.abc import Container, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from rlstore.collect.bundles import Bundle, patched, rows_of
from rlstore.collect.finals import (
    FINAL_NAMES,
    CopyFinal,
    Witness,
    changes_observations,
    final_bundles,
    finals_in,
    outer_wrappers,
    overlooked_within,
    rows_with_finals,
    same,
    warn_of_stand_in,
)
from rlstore.collect.infos import Infos, mentions, values_in
from rlstore.collect.interfaces import (
    BatchedEnv,
    attribute,
    autoreset_of,
    is_envpool,
    is_native,
    obstacle_of,
    single_action_space,
    singles_of,
)
from rlstore.collect.masks import MASK, Masks, masks_among
from rlstore.collect.resets import reset_some
from rlstore.collect.serial import Serial
from rlstore.collect.signals import Signals
from rlstore.collect.spaces import layout_of
from rlstore.collect.tensors.leftovers import Leftovers
from rlstore.collect.tensors.observations import device_of
from rlstore.errors import UnsupportedError
from rlstore.schema.keys import Key

Outcome = tuple[list[Bundle], np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The true next observation followed by the kept info, the reward, and the three flags."""


class Driver:
    """A batched environment that takes and gives bundles.

    After each `step`, call `restart` with the environments whose episodes ended. If `idles`, they
    restart by themselves in their next step instead, which isn't a transition. An environment that
    declares no mode idles, unless its first finished episode comes with a final observation.

    `reset` is what its first reset returned, and `kept` has the defaults of the values to keep from
    its infos. `specs` describes the leaves of its observations and then those values, and `first`
    has their bundles after that reset.
    """

    def __init__(
        self,
        env: BatchedEnv,
        reset: tuple[object, object],
        action_seed: int | None,
        kept: Mapping[Key, object],
        cleanup: ExitStack,
    ) -> None:
        self._env, self.count = env, int(attribute(env, "num_envs"))
        base, first = env.unwrapped, reset[0]
        action_space = single_action_space(env)
        if (observation_space := attribute(env, "single_observation_space")) is None:
            raise UnsupportedError(
                f"{env} has no single_observation_space, and its first observation is a "
                f"{type(first).__name__}.\nGive it that space, or return a tensor, or dicts and "
                "tuples of tensors."
            )
        self.observations = layout_of(observation_space, ("observation",))
        self.actions = layout_of(action_space, ("action",))
        self._infos = Infos(kept, reset[1], self.count)
        self.specs = self.observations.specs + self._infos.specs
        self.first = own(self.observations.read(first, self.count)) + self._infos.before_step()
        self._is_gymnasiums = not (is_native(env) or isinstance(env, Serial))  # its Sync or Async
        self._signals = Signals(self.count, self._is_gymnasiums)

        self._sampler: Any = copy.deepcopy(getattr(env, "action_space", action_space))
        if self._sampler == action_space:  # as in envpool
            self._sampler = batch_space(self._sampler, self.count)
        seeds = np.random.default_rng(action_seed).integers(2**31, size=1 + self.count).tolist()
        self._sampler.seed(seeds.pop())
        self._masks = Masks(self.actions, seeds[0])
        self._observed = masks_among(self.observations.specs)

        mode, self._envpool = autoreset_of(env), is_envpool(env)
        self._undeclared, self._same_step = mode is None, mode is AutoresetMode.SAME_STEP
        self.idles = mode in (None, AutoresetMode.NEXT_STEP) and obstacle_of(env) is not None
        # Every batch of a collector has the same keys, also if it turns out that none is cut.
        self.marks_cuts = self.idles or self._envpool
        # Who restarted within the last step, if any could, and what that step returned.
        self._restarted: tuple[np.ndarray, list[Bundle]] | None = None
        if self._same_step and isinstance(base, SyncVectorEnv):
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

    def random_action(self, observation: list[Bundle]) -> list[Bundle]:
        """A sample of the action space, among what a mask in `observation` or the info allows."""
        action = self.actions.read(self._sampler.sample(), self.count)
        if self._observed and self._masks:
            self._masks.obey(action, {key: observation[i] for key, i in self._observed.items()})
        elif self._infos.may_have(MASK) and self._masks:
            self._masks.obey_singles(action, self._infos.current((MASK,)))
        return action

    def step(self, action: list[Bundle]) -> Outcome:
        """Step every environment. Their next call may overwrite the arrays that this returns."""
        seen, reward, terminated, truncated, info = self._env.step(self.actions.build(iter(action)))
        reward, terminated, truncated = self._signals.read(reward, terminated, truncated)
        arrived = self.observations.read(seen, self.count)
        done = terminated | truncated
        self._infos.stepped(info)
        self._restarted = None
        if self.idles and np.count_nonzero(done):
            self._check_next_step(info, done, arrived)
        if self._same_step:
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
                    patched(ends, rows, self._finals(info, rows, arrived))
                arrived = ends
                if self._is_gymnasiums and _has_inner_finals(info):
                    singles = values_in(info, ("final_info",), self.count)
                    arrived = self._own_finals(singles, done, arrived)
        elif not self.idles and mentions(info, FINAL_NAMES):
            arrived = self._own_finals(info, done, arrived)
        if self._infos.specs:
            arrived = arrived + self._infos.after_step(done)
        return arrived, reward, terminated, truncated, done

    def restart(self, arrived: list[Bundle], done: np.ndarray) -> list[Bundle]:
        """`arrived`, with the first observation of a new episode where `done`."""
        waiting = done
        if self._restarted:
            restarted, arrived = self._restarted
            waiting = done & ~restarted
        following = own(arrived[: len(self.observations.leaves)])
        if len(rows := np.flatnonzero(waiting)):
            seen, info = reset_some(self._env, waiting)
            alone = self._envpool  # it returns only the rows that it reset
            fresh = self.observations.read(seen, len(rows) if alone else self.count)
            patched(following, rows, fresh if alone else rows_of(fresh, rows))
            self._infos.restarted(rows, info, alone)
        return following + self._infos.before_step() if self._infos.specs else following

    def _check_next_step(
        self, info: Container[str], done: np.ndarray, arrived: list[Bundle]
    ) -> None:
        """Refuse a step that shows same-step autoreset, or switch to that if no mode was declared.

        The sign of it is a final observation in `info`.
        """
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

    def _own_finals(self, info: object, done: np.ndarray, arrived: list[Bundle]) -> list[Bundle]:
        """`arrived`, with the final observation of each environment that restarted by itself.

        A single environment may do that, whichever autoreset mode its batch has.
        """
        rows = np.flatnonzero(done & rows_with_finals(info, self.count))
        if not len(rows):
            return arrived
        singles = singles_of(self._env)
        outer = [w for env in (self._env, *singles[:1]) for w in outer_wrappers(env)]
        if wrapper := next(filter(changes_observations, outer), None):
            raise overlooked_within(wrapper)
        ends = patched(own(arrived), rows, self._finals(info, rows, arrived))
        # A wrapper such as TimeLimit, or Gymnasium's batch, has yet to hear of the new episode.
        if isinstance(self._env, Serial) and not outer:
            restarted = np.zeros(self.count, np.bool_)
            for row in rows[:, None]:
                restarted[row] = not same(rows_of(ends, row), rows_of(arrived, row))
            self._restarted = restarted, arrived
        return ends

    def _stand_in(
        self, ends: list[Bundle], before: list[Bundle], lost: np.ndarray, terminated: np.ndarray
    ) -> None:
        rows = np.flatnonzero(lost)
        patched(ends, rows, rows_of(before, rows))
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
    """A copy of `bundles`, which the environment's next step can't change."""
    return [bundle.copy() for bundle in bundles]


def _has_final(info: object, seen: object) -> np.ndarray | bool:
    """Which environments have a final observation in `info` that the reset didn't overwrite."""
    finals, mask = finals_in(info)
    if finals is None or finals is seen:
        return False
    return True if mask is None else np.asarray(mask, np.bool_)


def _has_inner_finals(info: object) -> bool:
    """Whether an environment had restarted by itself before same-step autoreset reset it again."""
    return isinstance(info, Mapping) and mentions(info.get("final_info"), FINAL_NAMES)


def _undeclared(symptom: str) -> UnsupportedError:
    return UnsupportedError(
        f"The vector environment is taken to have next-step autoreset, but it {symptom}.\n"
        'Set its metadata["autoreset_mode"] to the mode that it has.'
    )

"""Finds and guards the final observations of an environment that has same-step autoreset."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, TypeGuard

import gymnasium
import numpy as np

from rlstore.collect.bundles import Bundle, rows_of
from rlstore.collect.interfaces import BatchedEnv, attribute, layers
from rlstore.collect.spaces import Layout, layout_of
from rlstore.errors import ArgumentError, UnsupportedError

# Since Gymnasium 1.0, before it, and in Stable-Baselines3.
FINAL_NAMES = ("final_obs", "final_observation", "terminal_observation")
# Gymnasium's wrappers that only pass on what they are given.
_TRANSPARENT = (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)
_OBSERVING = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)


def finals_in(info: object) -> tuple[Any, Any]:
    """The final observations in a step's info, and the mask of their rows. Either may be None."""
    if isinstance(info, list):
        return [finals_in(single)[0] for single in info], None
    for name in FINAL_NAMES:
        if isinstance(info, Mapping) and info.get(name) is not None:
            return info[name], info.get(f"_{name}")
    return None, None


def are_singles(finals: object) -> TypeGuard[Sequence[object]]:
    """Whether `finals` lists each environment's own, or None, rather than being a batched value."""
    if isinstance(finals, tuple):
        return any(single is None for single in finals)
    return isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object)


def final_bundles(
    info: object, rows: np.ndarray, layout: Layout, count: int
) -> list[Bundle] | None:
    """The final observations of `rows`, or None unless `info` has them all."""
    finals, mask = finals_in(info)
    if finals is None or (mask is not None and not np.asarray(mask, np.bool_)[rows].all()):
        return None
    if not are_singles(finals):
        return rows_of(layout.read(finals, count), rows)
    singles = [finals[row] for row in rows]
    return None if any(single is None for single in singles) else layout.gather(singles)


def rows_with_finals(info: object, count: int) -> np.ndarray:
    """A mask of the environments that have a final observation in `info`."""
    finals, mask = finals_in(info)
    if are_singles(finals):
        return np.array([single is not None for single in finals], np.bool_)
    return np.full(count, finals is not None) if mask is None else np.asarray(mask, np.bool_)


def outer_wrappers(env: BatchedEnv) -> list[BatchedEnv]:
    """The wrappers that are surely outside the layer which gave a final observation.

    None of Gymnasium's own wrappers gives one, and neither does an ObservationWrapper.
    """

    def gives_none(layer: BatchedEnv) -> bool:
        return isinstance(layer, _OBSERVING) or type(layer).__module__.startswith("gymnasium.")

    *wrappers, _ = layers(env)
    return [x for x in takewhile(gives_none, wrappers) if not isinstance(x, _TRANSPARENT)]


def changes_observations(wrapper: BatchedEnv) -> bool:
    return isinstance(wrapper, _OBSERVING) or (
        wrapper.observation_space is not wrapper.env.observation_space
    )


def watch_steps(
    env: BatchedEnv, note: Callable[[object, object], None], cleanup: ExitStack
) -> None:
    """Until `cleanup`, give `note` each step's observation and info, from beneath the wrappers."""
    *_, base = layers(env)
    step = base.step

    def noted(actions: object) -> object:
        outcome = step(actions)
        note(outcome[0], outcome[-1])
        return outcome

    if "step" in vars(base):
        cleanup.callback(setattr, base, "step", step)
    else:
        cleanup.callback(vars(base).pop, "step", None)
    base.step = noted


def overlooked(env: object) -> UnsupportedError:
    return UnsupportedError(
        f'A wrapper in {env} changes the observations but not info["final_obs"], where same-step '
        "autoreset puts the last one of an episode.\nChange that too, make the change in the "
        "environments themselves, or use another autoreset mode."
    )


def warn_of_stand_in(env: object) -> None:
    warnings.warn(
        f"{env} gave no final observation for an episode that timed out. At such a step, "
        '("next", "observation") repeats "observation", so the value is bootstrapped from one step '
        "earlier, and never from the reset observation.\nFor the true one, have the simulator put "
        'a copy in info["final_obs"]: in Isaac Lab, set cfg.compute_final_obs = True.',
        stacklevel=2,
    )


def overlooked_within(wrapper: BatchedEnv) -> UnsupportedError:
    return UnsupportedError(
        f"{type(wrapper).__name__} changes the observations, but not the final one in the info of "
        f"{wrapper.env}, which restarts its episodes by itself.\nLeave the restarting to the "
        "collector, or put the layer that does it outside this wrapper."
    )


class CopyFinal(gymnasium.Wrapper):
    """Copies an episode's final observation, which the reset in the same step might overwrite."""

    def step(self, action: object) -> tuple[object, ...]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        seen = copy.deepcopy(seen) if terminated or truncated else seen
        return seen, reward, terminated, truncated, info


class Witness:
    """Sees the steps beneath the vector wrappers, which may overlook info["final_obs"]."""

    def __init__(self, env: BatchedEnv, cleanup: ExitStack) -> None:
        *_, base = layers(env)
        self._name, self._count = str(env), attribute(env, "num_envs")
        self._info: dict[str, object] = {}
        try:
            self._layout = layout_of(base.single_observation_space, ("observation",))
        except (ArgumentError, UnsupportedError):  # so a wrapper has changed the observations
            return
        watch_steps(env, self._note, cleanup)

    def _note(self, seen: object, info: object) -> None:
        finals, self._info = finals_in(info)[0], {}
        if finals is not None:
            self._seen, self._info = copy.deepcopy(seen), {"final_obs": copy.deepcopy(finals)}
            self._finals = list(finals) if are_singles(finals) else finals

    def check(self, arrived: list[Bundle], rows: np.ndarray, info: object) -> None:
        """Refuse final observations that the wrappers left alone, if they changed the others."""
        if not self._info:
            return
        ours, theirs, layout = finals_in(info)[0], self._finals, self._layout
        if are_singles(ours) and are_singles(theirs):
            ours, theirs = ours[rows[0]], theirs[rows[0]]
        if ours is not theirs:
            return
        now, then = (final_bundles(x, rows[:1], layout, self._count) for x in (info, self._info))
        if same(now, then) and not same(arrived, layout.read(self._seen, self._count)):
            raise overlooked(self._name)


def same(ours: object, theirs: object) -> bool:
    """Whether two bundles, or lists of them, are equal once floats are rounded to float32."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return type(ours) is type(theirs) and ours == theirs
    ours, theirs = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in (ours, theirs))
    return np.array_equal(ours, theirs, equal_nan=True)

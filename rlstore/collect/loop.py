"""The loop that fills a workspace in host memory, from environments that give arrays."""

from contextlib import ExitStack

import numpy as np
import torch

from rlstore.collect.actor import Actor
from rlstore.collect.driver import Driver, own
from rlstore.collect.infos import is_shown
from rlstore.collect.interfaces import BatchedEnv
from rlstore.collect.settings import Policies, Settings, sole
from rlstore.collect.tracks import (
    CUT,
    REWARD,
    SIGNALS,
    STREAM,
    TOTAL,
    Tracks,
    check_width,
    reserved_keys,
    under_next,
)
from rlstore.devices import CPU
from rlstore.schema.recycling import Recycler
from rlstore.schema.tree import nest
from rlstore.workspace import selections
from rlstore.workspace.core import Workspace


class HostLoop:
    """Steps a batched environment with NumPy arrays. `first` is what its reset returned."""

    device = CPU
    balked = False  # whether the environment failed in the first step of a batch

    def __init__(
        self,
        env: BatchedEnv,
        first: tuple[object, object],
        streams: np.ndarray,
        action_seed: int | None,
        settings: Settings,
        cleanup: ExitStack,
    ) -> None:
        self._settings, self._streams, self._memory = settings, streams, Recycler()
        cleanup.callback(self._memory.close)
        self._driver = driver = Driver(env, first, action_seed, settings.info, cleanup)
        specs, count = driver.specs, driver.count
        self._shown = [i for i, spec in enumerate(specs) if is_shown(spec)]
        self._inputs = [specs[i] for i in self._shown]
        self._actor = Actor(
            self._inputs,
            driver.actions.leaves,
            reserved_keys(specs),
            streams,
            settings.initial_state,
            settings.dtypes,
        )
        self._observation = driver.first
        self._starts = np.ones(count, np.bool_)
        self._idle = np.zeros(count, np.bool_)  # their next step only resets them
        self._returns: np.ndarray = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)

    def use(self, policy: Policies | None, device: torch.device) -> None:
        self._actor.use(sole(policy), device)

    def run(self, steps: int, random_steps: int, acts: bool) -> Workspace:
        """`steps` transitions from each environment. If `acts`, there is a policy to call."""
        driver, actor, count = self._driver, self._actor, self._driver.count
        idles, limit = driver.idles, self._settings.max_steps
        room = 2 * steps if idles else steps  # at worst, every other step is a reset
        tracks = Tracks(room, count, self._memory)
        before = [tracks.add(spec) for spec in self._inputs]
        actions = [tracks.add(spec) for spec in driver.actions.specs]
        tracks.array(STREAM)[:] = self._streams
        after = [tracks.add(spec) for spec in under_next(driver.specs)]
        signals = [tracks.array(spec)[..., 0] for spec in SIGNALS]
        is_init, rewards, terminations, truncations, dones, totals, counts = signals
        if driver.marks_cuts:
            cuts = tracks.array(CUT)
            cuts[:] = False
        real = np.ones((room, count), np.bool_)
        outputs = Workspace()

        observation, starts, idle = self._observation, self._starts, self._idle
        returns, lengths, nobody = self._returns, self._lengths, np.zeros(count, np.bool_)
        shown = self._shown if len(self._shown) < len(observation) else None
        taken, ones = np.zeros(count, np.int64), np.ones(count, np.int64)
        for t in range(room):
            if shown:
                observation = [observation[i] for i in shown]
            for track, bundle in zip(before, observation):  # noqa: B905
                track[t] = bundle
            is_init[t] = starts
            # An environment that has idled is behind the others.
            random = (taken.min() if idles else t) < random_steps
            if acts:
                action, written = actor.act(observation, starts, random)
                if written:
                    outputs[t] = nest(written)
                    if not t:  # later steps are held to this one
                        check_width(outputs, count)
            if random:
                action = driver.random_action(observation)
            for track, bundle in zip(actions, action):  # noqa: B905
                track[t] = bundle

            try:
                observation, reward, terminated, truncated, starts = driver.step(action)
            except Exception:
                self.balked = not t
                raise
            for track, bundle in zip(after, observation):  # noqa: B905
                track[t] = bundle
            if not t and reward.ndim > 1:  # only a step shows that the reward is a vector
                unit = reward.shape[1:]
                rewards, totals = (tracks.array(x._replace(shape=unit)) for x in (REWARD, TOTAL))
                returns = returns if returns.ndim > 1 else np.zeros(reward.shape)
            totals[t] = returns = returns + reward
            counts[t] = lengths = lengths + ones
            if limit is not None:
                truncated = truncated | (lengths >= limit)
                starts = terminated | truncated
            rewards[t], terminations[t], truncations[t] = reward, terminated, truncated

            if idles and (idles := driver.idles):  # the step may have shown that they don't
                driver.check_idle(idle, starts)
                real[t] = ~idle
                taken += real[t]
                starts, idle = idle, starts
            if np.count_nonzero(starts):
                returns[starts] = lengths[starts] = 0
                actor.restart(starts)
                if not idles:
                    observation = driver.restart(observation, starts)
            else:
                starts = nobody
            if (taken.min() if idles else t + 1) >= steps:
                break

        np.logical_or(terminations[: t + 1], truncations[: t + 1], out=dones[: t + 1])
        self._observation, self._starts, self._idle = own(observation), starts, idle
        self._returns, self._lengths = returns, lengths
        if not idles:
            return tracks.workspace(outputs, steps, self._settings.dtypes)

        # Keep each environment's first real steps. Where more are dropped, end its episode there.
        times = np.argsort(~real[: t + 1], axis=0, kind="stable")[:steps]
        last = times[-1], np.arange(count)
        cuts[*last, 0] = (taken > steps) & ~dones[last]
        for flags in (truncations, dones):
            flags[last] |= cuts[*last, 0]
        everything = tracks.workspace(outputs, t + 1, self._settings.dtypes)
        return Workspace._over(selections.gather(everything._variables, (times, last[1])))

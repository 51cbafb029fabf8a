"""The loop that fills a workspace on a simulator's device."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlstore.collect.actor import Actor
from rlstore.collect.bundles import numbers
from rlstore.collect.dtypes import Dtypes, dtype_of
from rlstore.collect.interfaces import (
    BatchedEnv,
    autoreset_of,
    follows_gymnasium,
    is_native,
    single_action_space,
)
from rlstore.collect.settings import Policies, Settings, sole
from rlstore.collect.tensors.actions import Actions
from rlstore.collect.tensors.alarms import Alarms
from rlstore.collect.tensors.finals import Finals, by_row
from rlstore.collect.tensors.infos import DeviceInfos
from rlstore.collect.tensors.observations import Observations, device_of, leaves_of
from rlstore.collect.tensors.outputs import Outputs
from rlstore.collect.tracks import SIGNALS, STREAM, Tracks, reserved_keys, under_next
from rlstore.devices import CPU
from rlstore.errors import ShapeError, UnsupportedError
from rlstore.schema.field import Spec
from rlstore.schema.recycling import Recycler
from rlstore.workspace.core import Workspace


def may_simulate(env: BatchedEnv, first: object) -> bool:
    """Whether a batched environment gives tensors, as in `first`, and may reset inside `step`."""
    modes = None, AutoresetMode.SAME_STEP
    return is_native(env) and autoreset_of(env) in modes and device_of(first) is not None


def must_simulate(env: BatchedEnv, first: object) -> bool:
    """Whether an environment that `may_simulate` is known to, even before its first step."""
    resident = device_of(first) != CPU and getattr(env.unwrapped, "device", None) is not None
    return resident or not (follows_gymnasium(env) and hasattr(env, "action_space"))


def _signals_on(device: torch.device, dtypes: Dtypes) -> list[Spec]:
    """`SIGNALS` with float32 wherever that will do: some devices have no float64."""
    is_init, reward, *flags, total, length = SIGNALS
    if dtype_of(reward, dtypes) is not torch.float64:
        reward = reward._replace(dtype=torch.float32)
        if device != CPU and dtype_of(total, dtypes) is not torch.float64:
            total = total._replace(dtype=torch.float32)
    return [is_init, reward, *flags, total, length]


class TensorLoop:
    """Steps a simulator with tensors. `first` is what its reset returned.

    No step reads a value on the host, so the host doesn't know which episodes end. Every step does
    the work of an episode's end, under a mask.
    """

    def __init__(
        self,
        env: BatchedEnv,
        first: tuple[object, object],
        streams: np.ndarray,
        action_seed: int | None,
        settings: Settings,
        cleanup: ExitStack,
    ) -> None:
        self._env, self._dtypes, self._memory = env, settings.dtypes, Recycler()
        self._count = count = len(streams)
        self.device = device = device_of(first[0]) or CPU
        self._alarms = alarms = Alarms(device)
        cleanup.callback(self._memory.close)
        cleanup.callback(alarms.settle)
        self._observations = Observations(first[0], count, device, alarms)
        space = single_action_space(env)
        self._actions = Actions(space, self._observations.specs, count, device, action_seed, alarms)
        self._finals = Finals(env, first[1], self._observations, alarms, cleanup)
        self._infos = DeviceInfos(settings.info, count, device, settings.dtypes, alarms)
        self._info, self._steps = first[1], 0
        self._streams = torch.as_tensor(streams, device=device)
        self._actor = Actor(
            self._observations.specs + self._infos.shown,
            self._actions.leaves,
            reserved_keys(self._observations.specs + self._infos.specs),
            self._streams,
            settings.initial_state,
            settings.dtypes,
        )
        self._observation = [
            x.detach().clone() for x in self._observations.read(leaves_of(first[0]))
        ]
        self._starts = torch.ones(count, dtype=torch.bool, device=device)
        self._signals = _signals_on(device, settings.dtypes)
        self._returns = torch.zeros(count, dtype=self._signals[5].dtype, device=device)
        self._lengths = torch.zeros(count, dtype=torch.int64, device=device)

    def use(self, policy: Policies | None, device: torch.device) -> None:
        self._actor.use(sole(policy), device)

    def run(self, steps: int, random_steps: int, acts: bool) -> Workspace:
        """`steps` transitions from each environment. If `acts`, there is a policy to call."""
        actor, count, device = self._actor, self._count, self.device
        tracks = Tracks(steps, count, self._memory)
        before = [tracks.tensor(spec, device) for spec in self._observations.specs]
        shown = [tracks.tensor(spec, device) for spec in self._infos.shown]
        actions = [tracks.tensor(spec, device) for spec in self._actions.specs]
        tracks.tensor(STREAM, device).copy_(self._streams)
        after = [tracks.tensor(spec, device) for spec in under_next(self._observations.specs)]
        kept = [tracks.tensor(spec, device) for spec in under_next(self._infos.specs)]
        is_init, *signals = self._signal_tracks(tracks, steps)
        outputs = Outputs(steps, count)

        seen, starts, info = self._observation, self._starts, self._info
        returns, lengths = self._returns, self._lengths
        for t in range(steps):
            # `seen` is the simulator's memory, which its next step may overwrite.
            observation = [track[t].copy_(x) for track, x in zip(before, seen, strict=True)]
            inputs = observation
            if shown:
                masks = zip(shown, self._infos.before_step(info), strict=True)
                inputs = observation + [track[t].copy_(x) for track, x in masks]
            if acts:
                action, written = actor.act(inputs, starts, t < random_steps)
                outputs.write(t, written)
            if t < random_steps:
                action = self._actions.random(observation, info)
            for track, bundle in zip(actions, action, strict=True):
                track[t] = bundle

            given, *values, info = self._step(action)
            if self._steps == 1 and self._fit_rewards(values[0]):
                returns, (is_init, *signals) = self._returns, self._signal_tracks(tracks, steps)
            reward, terminated, truncated, done, total, length = [track[t] for track in signals]
            self._record(values, reward, terminated, truncated)
            seen = self._observations.read(leaves_of(given))
            starts = torch.logical_or(terminated, truncated, out=done)
            finals = self._finals.read(info, observation, seen, done, terminated)
            for track, final, bundle in zip(after, finals, seen, strict=True):
                torch.where(by_row(done, bundle), final, bundle, out=track[t])
            if kept:
                for track, bundle in zip(kept, self._infos.after_step(info, done), strict=True):
                    track[t] = bundle
            ended = done if reward.ndim == 1 else by_row(done, reward)
            returns = torch.add(returns, reward, out=total).masked_fill(ended, 0)
            lengths = torch.add(lengths, 1, out=length).masked_fill(done, 0)
            actor.restart(done)

        is_init[0] = self._starts
        if steps > 1:
            is_init[1:] = signals[3][:-1]
        self._observation, self._starts = [bundle.clone() for bundle in seen], starts.clone()
        self._returns, self._lengths, self._info = returns, lengths, info
        return tracks.workspace(outputs.workspace(), steps, self._dtypes, self._alarms.cast)

    def _step(self, action: list[Tensor]) -> Sequence[Any]:
        outcome = self._env.step(self._actions.build(action))
        if len(outcome) != 5:
            raise UnsupportedError(
                "The simulator's step() must return (observation, reward, terminated, truncated, "
                f"info), but returned {len(outcome)} values.\nPass the environment itself, without "
                "another library's wrapper."
            )
        self._steps += 1
        return outcome

    def _fit_rewards(self, reward: object) -> bool:
        """Whether the first reward is a vector. If so, the rewards and returns take its shape."""
        shape = getattr(reward, "shape", ())
        if unit := tuple(size for size in shape[1:] if size > 1):
            for i in (1, 5):
                self._signals[i] = self._signals[i]._replace(shape=unit)
            self._returns = self._returns.new_zeros(self._count, *unit)
        return bool(unit)

    def _signal_tracks(self, tracks: Tracks, steps: int) -> list[Tensor]:
        """A new track for each signal, in which a single number has no dimension."""
        made = [tracks.tensor(spec, self.device) for spec in self._signals]
        return [x.view(steps, self._count) if x.shape[2:] == (1,) else x for x in made]

    def _record(self, values: Sequence[Any], *signals: Tensor) -> None:
        """Copy the reward and the two flags into `signals`."""
        names = "reward", "terminated", "truncated"
        for name, signal, value in zip(names, signals, values, strict=True):
            if not (type(value) is Tensor and value.shape == signal.shape):
                value = self._signal(name, value, tuple(signal.shape))
            if name == "reward":
                value = self._alarms.cast(("next", name), value, signal.dtype)
            signal.copy_(value)

    def _signal(self, name: str, value: Tensor | np.ndarray, expected: tuple[int, ...]) -> Tensor:
        if value is False:  # True is refused: it comes from a TimeLimit, which resets nothing
            return torch.zeros(expected, dtype=torch.bool, device=self.device)
        numeric = isinstance(value, Tensor) or numbers(value) is not None
        shape = tuple(np.shape(value)) if numeric else ()
        if (*shape[:1], *(size for size in shape[1:] if size != 1)) != expected:
            got = f"with shape {shape}" if numeric else f"as {value!r:.80}"
            raise ShapeError(
                f'The simulator gave "{name}" {got} in step {self._steps - 1}, counted from 0, but '
                f"{expected} is expected.\nGive one value for each environment."
            )
        return torch.as_tensor(value).reshape(expected)

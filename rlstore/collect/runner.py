"""The loop that fills a workspace from the environments of one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlstore.collect.actor import Actor, State
from rlstore.collect.driver import Driver, own
from rlstore.collect.dtypes import Dtypes
from rlstore.collect.entries import Entry
from rlstore.collect.environments import open_vector
from rlstore.collect.recycling import Recycler
from rlstore.collect.tapes import Tape, assemble, new_tape
from rlstore.errors import ShapeError
from rlstore.schema.keys import Key, listed
from rlstore.workspace import selections
from rlstore.workspace.core import Workspace

_FLAG, _FLOAT, _INT = np.dtype(np.bool_), np.dtype(np.float64), np.dtype(np.int64)
_SIGNALS = [
    Entry(("is_init",), (1,), _FLAG),
    Entry(("next", "reward"), (1,), _FLOAT),
    Entry(("next", "terminated"), (1,), _FLAG),
    Entry(("next", "truncated"), (1,), _FLAG),
    Entry(("next", "done"), (1,), _FLAG),
    Entry(("next", "episode_reward"), (1,), _FLOAT),
    Entry(("next", "step_count"), (1,), _INT),
]
_STREAM = Entry(("stream",), (), _INT)
_CUT = Entry(("next", "cut"), (1,), _FLAG)


@dataclass(frozen=True)
class Settings:
    """What is the same in every process."""

    max_steps: int | None
    initial_state: State
    dtypes: Dtypes
    seed: int | None
    device: torch.device  # of the input of a policy without parameters


class Runner:
    """Opens `count` environments, or as many as `env` has. Call `start`, then `collect`."""

    def __init__(self, env: Any, count: int | None, settings: Settings, cleanup: ExitStack) -> None:
        self._settings, self._memory = settings, Recycler()
        cleanup.callback(self._memory.close)
        vector, self.vectorised = open_vector(env, count, settings.max_steps, cleanup)
        self._driver = Driver(vector, settings.max_steps, cleanup)
        self.count: int = self._driver.count
        entries = self._driver.observations.entries
        # What happened to each agent in a step is known only after it.
        self._shown = [i for i, entry in enumerate(entries) if entry.key[0] != "agents"]
        self._inputs = [entries[i] for i in self._shown]

    def start(self, first_stream: int, policy: Any) -> None:
        settings, driver = self._settings, self._driver
        self.policy = policy
        self._streams = np.arange(first_stream, first_stream + self.count)
        following = [("next", *entry.key) for entry in driver.observations.entries]
        reserved = [*following, *(entry.key for entry in (*_SIGNALS, _STREAM, _CUT))]
        self._actor = Actor(
            self._inputs,
            driver.actions.entries,
            reserved,
            self._streams,
            settings.initial_state,
            settings.dtypes,
        )
        seed = action_seed = self._torch_seed = None
        if settings.seed is not None:
            seed = settings.seed + first_stream
            mixed = np.random.SeedSequence([settings.seed, first_stream])
            action_seed, self._torch_seed = mixed.generate_state(2).tolist()
        self._random_states: dict[torch.Generator, torch.Tensor] = {}
        self._observation = driver.reset(seed, action_seed)
        self._starts = np.ones(self.count, np.bool_)
        self._idle = np.zeros(self.count, np.bool_)  # their next step only resets them
        self._returns, self._lengths = np.zeros(self.count), np.zeros(self.count, np.int64)

    def collect(self, steps: int, random_steps: int, interaction: Any) -> Workspace:
        """`steps` transitions from each environment, of which the first take random actions."""
        self._driver.check_undisturbed()
        if self.policy is None:
            return self._run(steps, steps)
        self._actor.use(self.policy, self._settings.device)
        mode = set_interaction_type(interaction or InteractionType.RANDOM)
        with torch.no_grad(), mode, self._own_random_numbers():
            return self._run(steps, random_steps)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """With a seed, the policy's draws neither depend on the caller's nor disturb them."""
        if self._torch_seed is None:
            yield
            return
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        outside = {each: each.get_state() for each in (torch.default_generator, *cards)}
        for generator in outside:
            if generator in self._random_states:
                generator.set_state(self._random_states[generator])
            else:
                generator.manual_seed(self._torch_seed)
        try:
            yield
        finally:
            for generator, state in outside.items():
                self._random_states[generator] = generator.get_state()
                generator.set_state(state)

    def _run(self, steps: int, random_steps: int) -> Workspace:
        driver, actor, count = self._driver, self._actor, self.count
        acts, idles, limit = self.policy is not None, driver.idles, self._settings.max_steps
        room = 2 * steps if idles else steps  # at worst, every other step is a reset
        tapes: dict[Key, tuple[Entry, Tape]] = {}

        def open_tapes(entries: list[Entry], prefix: Key = ()) -> list[Tape]:
            keyed = {(*prefix, *entry.key): entry for entry in entries}
            opened = {k: (e, new_tape(k, e, room, count, self._memory)) for k, e in keyed.items()}
            tapes.update(opened)
            return [tape for _, tape in opened.values()]

        before, actions = open_tapes(self._inputs), open_tapes(driver.actions.entries)
        open_tapes([_STREAM])[0][:] = self._streams
        after = open_tapes(driver.observations.entries, ("next",))
        signals = [tape[..., 0] for tape in open_tapes(_SIGNALS)]
        is_init, rewards, terminations, truncations, dones, totals, counts = signals
        real = np.ones((room, count), np.bool_)
        outputs = Workspace()

        observation, starts, idle = self._observation, self._starts, self._idle
        returns, lengths, nobody = self._returns, self._lengths, np.zeros(count, np.bool_)
        shown = self._shown if len(self._shown) < len(observation) else None
        taken = np.zeros(count, np.int64)
        for t in range(room):
            if shown:
                observation = [observation[i] for i in shown]
            for tape, column in zip(before, observation, strict=True):
                tape[t] = column
            is_init[t] = starts
            # An environment that has idled is behind the others.
            random = (taken.min() if idles else t) < random_steps
            if acts:
                action, written = actor.act(observation, starts, random)
                if written:
                    outputs[t] = written
                    if not t:  # later steps are held to this one
                        _check_width(outputs, count)
            if random:
                action = driver.random_action()
            for tape, column in zip(actions, action, strict=True):
                tape[t] = column

            observation, reward, terminated, truncated = driver.step(action)
            for tape, column in zip(after, observation, strict=True):
                tape[t] = column
            totals[t] = returns = returns + reward
            counts[t] = lengths = lengths + 1
            if limit is not None:
                truncated = truncated | (lengths >= limit)
            rewards[t], terminations[t], truncations[t] = reward, terminated, truncated
            dones[t] = starts = terminated | truncated

            if idles:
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
            if idles and taken.min() >= steps:
                break

        driver.check_undisturbed()
        self._observation, self._starts, self._idle = own(observation), starts, idle
        self._returns, self._lengths = returns, lengths
        if not idles:
            return assemble(tapes, outputs, steps, self._settings.dtypes)

        # Keep each column's first real steps. Where more are dropped, end its episode there.
        times = np.argsort(~real[: t + 1], axis=0, kind="stable")[:steps]
        last = times[-1], np.arange(count)
        (cuts,) = open_tapes([_CUT])
        cuts[: t + 1] = False
        cuts[*last, 0] = (taken > steps) & ~dones[last]
        for flags in (truncations, dones):
            flags[last] |= cuts[*last, 0]
        everything = assemble(tapes, outputs, t + 1, self._settings.dtypes)
        return Workspace._over(selections.gather(everything._variables, (times, last[1])))


def _check_width(outputs: Workspace, count: int) -> None:
    if outputs.keys() and outputs.batch_size() != count:
        raise ShapeError(
            f"The policy's {listed(outputs._variables.by_key)} has batch size "
            f"{outputs.batch_size()}, but there are {count} environment(s).\n"
            "Write one value for each environment."
        )

"""The batch that a collector makes of single environments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlstore.collect.signals import Signals
from rlstore.collect.spaces import layout_of
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError, UnsupportedError

_RESET = ("observation", "info")
_STEP = ("observation", "reward", "terminated", "truncated", "info")


class Serial(VectorEnv):
    """Steps `envs` in turn. It neither resets them by itself nor closes them.

    Unlike a SyncVectorEnv it batches only the observations, so nothing else is cast or has to
    stack: rewards, flags and infos come as a sequence with each environment's own. The first reset
    and step are held to the spaces, where Gymnasium's errors would name nothing. `advice` is
    added to those errors.
    """

    def __init__(self, envs: Sequence[gymnasium.Env], advice: str) -> None:
        self.envs, self.num_envs = list(envs), len(envs)
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = seen = envs[0].observation_space
        self.single_action_space = envs[0].action_space
        self._layout = layout_of(seen, ("observation",))
        for env in envs[1:]:
            self._check_like_first(env)
        self.action_space = batch_space(self.single_action_space, len(envs))
        self._seen: list[object] = [None] * len(envs)
        self._batched = create_empty_array(seen, len(envs))
        self._unchecked = {"reset", "step"}
        self._advice = advice and f" {advice}"

    def _check_like_first(self, env: gymnasium.Env) -> None:
        """Observations need only have one form. Random actions need the same limits too."""
        theirs, ours = env.action_space, self.single_action_space
        if type(ours).__eq__ is object.__eq__:  # a custom space that can't be compared
            theirs, ours = type(theirs), type(ours)
        if layout_of(env.observation_space, ("observation",)).specs != self._layout.specs:
            name, theirs, ours = "observation", env.observation_space, self.single_observation_space
        elif theirs != ours:
            name = "action"
        else:
            return
        raise ArgumentError(
            f"One environment has the {name} space {theirs}, but the first has {ours}.\n"
            "Give them all one space, or give each kind a collector of its own."
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[object, list[object]]:
        """Reset all, or those in `options["reset_mask"]`. The others' infos are None."""
        infos: list[object] = [None] * self.num_envs
        for i in np.flatnonzero(options["reset_mask"]).tolist() if options else range(len(infos)):
            outcome = self.envs[i].reset(seed=None if seed is None else seed + i, options=None)
            if "reset" in self._unchecked:
                self._check(outcome, "reset", _RESET)
            self._seen[i], infos[i] = outcome
        self._unchecked.discard("reset")
        return self._stacked(), infos

    def step(self, actions: object) -> tuple[object, object, object, object, list[object]]:
        singles = actions if type(actions) is np.ndarray else iterate(self.action_space, actions)
        # The actions have been counted, and finding the end of an array takes an exception.
        pairs = zip(self.envs, singles)  # noqa: B905
        outcomes = [env.step(action) for env, action in pairs]
        if self._unchecked:
            self._unchecked.clear()
            for outcome in outcomes:
                self._check(outcome, "step", _STEP)
            with self._advised():
                Signals(self.num_envs).read(*list(zip(*outcomes, strict=True))[1:4])
        seen, rewards, terminated, truncated, infos = zip(*outcomes, strict=True)
        self._seen[:] = seen
        return self._stacked(), rewards, terminated, truncated, list(infos)

    def _stacked(self) -> object:
        """The latest observations as a batch. Arrays that need no cast are copied directly."""
        batched = self._batched
        if type(batched) is np.ndarray:
            form = batched.shape[1:], batched.dtype
            for i, seen in enumerate(self._seen):
                if type(seen) is not np.ndarray or (seen.shape, seen.dtype) != form:
                    break
                batched[i] = seen
            else:
                return batched
        try:
            return concatenate(self.single_observation_space, self._seen, batched)
        except TypeError:  # Gymnasium takes no record for a dict
            return self._layout.build(iter(self._layout.gather(self._seen)))

    def _check(self, outcome: object, method: str, names: tuple[str, ...]) -> None:
        if not (isinstance(outcome, (tuple, list)) and len(outcome) == len(names)):
            raise UnsupportedError(
                f"The environment's {method}() must return ({', '.join(names)}), but returned "
                f"{outcome!r:.80}.\nMove it to Gymnasium's interface."
            )
        with self._advised():
            self._layout.gather([outcome[0]])

    @contextmanager
    def _advised(self) -> Iterator[None]:
        try:
            yield
        except (DtypeError, EntryError, ShapeError) as error:
            raise type(error)(f"{error}{self._advice}") from None

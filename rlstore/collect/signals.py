"""Checks the rewards and the two flags that a batch of environments gives in a step."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlstore.collect.bundles import numbers
from rlstore.errors import DtypeError, ShapeError

_GIVE_A_NUMBER = "Return a number in every step, such as 0.0 where nothing is earned."


class Signals:
    """Turns the signals of `count` environments into arrays with a row for each.

    Dimensions of size 1 are dropped. A reward may be a vector, whose shape the first step fixes.
    `hides_none` says that the batch has turned any reward of None into NaN.
    """

    def __init__(self, count: int, hides_none: bool = False) -> None:
        self._count, self._hides_none, self._step = count, hides_none, -1
        self._shapes: dict[str, tuple[int, ...]] = {"terminated": (count,), "truncated": (count,)}
        self._usual: tuple[object, ...] = ()  # the shapes and dtypes that need no second look

    def read(
        self, reward: ArrayLike, terminated: ArrayLike, truncated: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._step += 1
        try:
            rewards, ended, cut = np.asarray(reward), np.asarray(terminated), np.asarray(truncated)
            form = rewards.shape, rewards.dtype, ended.shape, ended.dtype, cut.shape, cut.dtype
        except (TypeError, ValueError, RuntimeError):
            form = None
        if form != self._usual:
            rewards = self._array("reward", reward)
            ended = self._array("terminated", terminated).astype(np.bool_, copy=False)
            cut = self._array("truncated", truncated).astype(np.bool_, copy=False)
            self._usual = tuple(
                x for each in (rewards, ended, cut) for x in (each.shape, each.dtype)
            )
        if self._hides_none and any(map(math.isnan, rewards.ravel().tolist())):
            raise DtypeError(
                f'Environment {np.isnan(rewards).nonzero()[0][0]} gave None or NaN as "reward" '
                f"{self._when}.\n{_GIVE_A_NUMBER}"
            )
        return rewards, ended, cut

    @property
    def _when(self) -> str:
        return f"in step {self._step}, counted from 0"

    def _array(self, name: str, given: Any) -> np.ndarray:
        array, count = numbers(given), self._count
        if array is not None and array.shape == self._shapes.get(name):
            return array
        if array is not None and array.shape[:1] == (count,):
            self._check(name, 0, given[0], array[0])
            return array.reshape(self._shapes[name])
        if array is not None or not (hasattr(given, "__len__") and len(given) == count):
            got = f"as {given!r:.80}" if array is None else f"with shape {array.shape}"
            raise ShapeError(
                f'The vector environment gave "{name}" {got} {self._when}, but {(count,)} is '
                "expected.\nGive one number for each environment."
            )
        rows = [numbers(False if x is None and name != "reward" else x) for x in given]
        return np.array([self._check(name, i, given[i], row) for i, row in enumerate(rows)])

    def _check(self, name: str, env: int, given: object, array: np.ndarray | None) -> np.ndarray:
        """One environment's signal, without its dimensions of size 1."""
        if array is None or not array.size:
            raise DtypeError(
                f'Environment {env} gave {given!r:.80} as "{name}" {self._when}.\n{_GIVE_A_NUMBER}'
            )
        array = array.squeeze()
        unit = self._shapes.setdefault(name, (self._count, *array.shape))[1:]
        if array.shape != unit:
            expected = f"the shape {unit}" if unit else "one number"
            reason = ", as in the first reward" if name == "reward" else ""
            raise ShapeError(
                f'Environment {env} gave {given!r:.80} as "{name}" {self._when}, where {expected} '
                f"is expected{reason}.\nCorrect its step(), or wrap it."
            )
        return array

"""Says which rows have the same bytes. On a device, a whole write's questions take one wait."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rlstore.schema.arrays import Array
from rlstore.schema.parts import all_on_host, compared, runs_of, same_rows

Pair = Callable[[slice], tuple[Any, Any]]
"""Gives the two parts to compare, for a run of the steps in question."""


class Judge:
    """Compares rows when it is asked."""

    def same(
        self, name: Hashable, steps: np.ndarray, pair: Pair, hope: bool, like: Any
    ) -> np.ndarray:
        """Whether the two parts that `pair` gives agree, for each of the rising `steps`.

        `name` tells this question from the others of a write. `hope` is the answer after which the
        caller would ask the most. `like` is a part with rows of about the size of those compared.
        """
        answers = [same_rows(*pair(run)) for run in runs_of(len(steps), like)]
        return answers[0] if len(answers) == 1 else np.concatenate(answers)


class Rehearsal(Judge):
    """Queues each comparison on the device, and answers with the hope until `hear` is called.

    After that it gives the true answers, for the same questions about the same steps or fewer.
    """

    def __init__(self) -> None:
        self._asked: dict[Hashable, tuple[np.ndarray, Array, Callable[..., np.ndarray]]] = {}
        self._answers: dict[Hashable, np.ndarray] | None = None

    def same(
        self, name: Hashable, steps: np.ndarray, pair: Pair, hope: bool, like: Any
    ) -> np.ndarray:
        if self._answers is not None:
            return self._answers[name][self._asked[name][0].searchsorted(steps)]
        self._asked[name] = (steps, *compared(*pair(slice(None))))
        return np.full(len(steps), hope)

    def hear(self, *more: Array) -> list[np.ndarray]:
        """Wait for the answers, and return `more` on the host, which come in the same copy."""
        asked = self._asked
        found = all_on_host(*[flags for _, flags, _ in asked.values()], *more)
        self._answers = {name: asked[name][2](found[i]) for i, name in enumerate(asked)}
        return found[len(asked) :]


AT_ONCE = Judge()

"""Compares rows by their bytes, to find the observations that a write repeats."""

from collections.abc import Callable, Hashable

import numpy as np

from rlstore.schema.arrays import Array
from rlstore.schema.parts import PartData, all_on_host, compared, runs_of, same_rows

Pair = Callable[[slice], tuple[PartData, PartData]]
"""Gives the two parts to compare, for a run of the steps in question."""


class Judge:
    """Compares rows, and answers at once. On a device, each comparison makes the host wait."""

    def same(
        self, name: Hashable, steps: np.ndarray, pair: Pair, hope: bool, like: PartData
    ) -> np.ndarray:
        """Whether the two parts that `pair` gives agree, for each of the rising `steps`.

        `name` identifies the comparison among those of one write. `hope` is the answer that leads
        the caller to the most further comparisons. `like` is a part whose rows are about as large
        as those compared.
        """
        if len(runs := runs_of(len(steps), like)) == 1:
            return same_rows(*pair(runs[0]))
        return np.concatenate([same_rows(*pair(run)) for run in runs])


class Rehearsal(Judge):
    """A judge that makes all the comparisons of a write on a device with one wait.

    The caller runs twice. The first time, each comparison is queued and answered with `hope`. After
    `hear`, the same comparisons, of the same steps or fewer, get their true answers.
    """

    def __init__(self) -> None:
        self._asked: dict[Hashable, tuple[np.ndarray, Array, Callable[..., np.ndarray]]] = {}
        self._answers: dict[Hashable, np.ndarray] | None = None

    def same(
        self, name: Hashable, steps: np.ndarray, pair: Pair, hope: bool, like: PartData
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

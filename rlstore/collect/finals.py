"""Guards the final observations of a vector environment that has same-step autoreset."""

import copy
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from rlstore.collect.entries import Column
from rlstore.collect.spaces import layout_of
from rlstore.errors import UnsupportedError


class CopyFinal(gymnasium.Wrapper):
    """Same-step autoreset keeps the final observation by reference while `reset` may edit it."""

    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, info = self.env.step(action)
        seen = copy.deepcopy(seen) if terminated or truncated else seen
        return seen, reward, terminated, truncated, info


class Witness:
    """Sees the steps beneath the vector wrappers, which may overlook info["final_obs"]."""

    def __init__(self, env: Any, cleanup: ExitStack) -> None:
        base, self._name = env.unwrapped, str(env)
        self._step, self._count = base.step, base.num_envs
        self._finals: dict[int, Any] = {}  # by row: the object, and a copy
        try:
            self._layout = layout_of(base.single_observation_space, ("observation",))
        except UnsupportedError:  # it can't be collected as it is, so it won't pass unchanged
            return
        if "step" in vars(base):
            cleanup.callback(setattr, base, "step", base.step)
        else:
            cleanup.callback(vars(base).pop, "step", None)
        base.step = self._record

    def _record(self, actions: Any) -> Any:
        outcome = seen, _, _, _, info = self._step(actions)
        self._finals = {}
        finals = info.get("final_obs") if isinstance(info, dict) else None
        if isinstance(finals, np.ndarray) and finals.dtype == object:
            self._seen = copy.deepcopy(seen)
            self._finals = {i: (x, copy.deepcopy(x)) for i, x in enumerate(finals) if x is not None}
        return outcome

    def check(self, arrived: list[Column], row: int, final: Any) -> None:
        """Refuse a `final` that the wrappers left alone, if they changed the other observations."""
        original, kept = self._finals.get(row, (None, None))
        if final is None or final is not original:
            return
        layout = self._layout
        if _same(layout.gather([final]), layout.gather([kept])) and not _same(
            arrived, layout.read(self._seen, self._count)
        ):
            raise UnsupportedError(
                f'A wrapper in {self._name} changes the observations but not info["final_obs"], '
                "where same-step autoreset puts the last one of an episode.\nChange that too, wrap "
                "the single environments instead, or use another autoreset mode."
            )


def _same(ours: Any, theirs: Any) -> bool:
    """Whether two columns, or lists of them, are equal once floats are rounded to float32."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return type(ours) is type(theirs) and ours == theirs
    ours, theirs = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in (ours, theirs))
    return np.array_equal(ours, theirs, equal_nan=True)

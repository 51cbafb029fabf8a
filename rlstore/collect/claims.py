"""Notices when two collectors take turns at one environment."""

import weakref
from collections.abc import Iterable

from rlstore.errors import StateError

# For the id of an unwrapped environment, the latest claim on it, which keeps it alive.
_CLAIMS: "weakref.WeakValueDictionary[int, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """A collector's hold on its environments. It ends any earlier one on the same."""

    def __init__(self, envs: Iterable[object]) -> None:
        self._cores = [getattr(env, "unwrapped", env) for env in envs]
        self._displaced = False
        for core in self._cores:
            if (other := _CLAIMS.get(id(core))) is not None:
                other._displaced = True
            _CLAIMS[id(core)] = self

    def check(self) -> None:
        if self._displaced:
            raise StateError(
                "A rollout or another collector has reset this collector's environment, so its "
                "episodes can't go on.\nGive each an environment of its own: pass an id, or a "
                "function that makes a new one."
            )

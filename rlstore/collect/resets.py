"""Resets some of the environments in a batch."""

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from rlstore.collect.interfaces import BatchedEnv


def reset_some(env: BatchedEnv, mask: np.ndarray) -> tuple[object, object]:
    """The observations and the info of a reset of the environments in `mask`.

    Gymnasium hands its single environments what is left of the options, which is an empty dict.
    Here they get None, as in any other reset.
    """
    base, options = env.unwrapped, _ResetOptions(mask.copy())
    if not isinstance(base, SyncVectorEnv):
        return env.reset(options=options)
    singles = base.envs
    try:
        pairs = zip(singles, mask.tolist(), strict=True)
        base.envs = [_NoOptions(single) if reset else single for single, reset in pairs]
        return env.reset(options=options)
    finally:
        base.envs = singles


class _NoOptions:
    """Stands in for an environment during a reset. A Wrapper would take longer to make."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[object, object]:
        return self._env.reset(seed=seed, options=options or None)


class _ResetOptions(dict[str, object]):
    """The options of a partial reset, whose mask every layer can pop.

    From a plain dict the vector environment would take the mask away, and then a wrapper such as
    RecordEpisodeStatistics would restart its counts for all environments. Once popped, it
    is no longer listed, so that the single environments are given no options.
    """

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        if key != "reset_mask":
            raise KeyError(key)
        return self._mask

    def get(self, key: str, default: object = None) -> object:
        return self._mask if key == "reset_mask" else super().get(key, default)

    def pop(self, key: str, default: object = None) -> object:
        return super().pop(key, self.get(key, default))

    def __reduce__(self) -> tuple[object, ...]:
        """A process of an AsyncVectorEnv is sent None, rather than options that are empty."""
        return (dict, (dict(self),)) if self else (type(None), ())

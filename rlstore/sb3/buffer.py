"""`ReplayBuffer`, with the arguments, attributes and samples of Stable-Baselines3's."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from rlstore.arguments import flag, real, whole
from rlstore.atomic import publish
from rlstore.errors import ArgumentError, DtypeError, EmptyError, EntryError, ShapeError
from rlstore.sb3.planes import Planes, Side, channel_axis
from rlstore.system.limits import machine_bytes, memory_limit

Column = np.ndarray | Side
"""The values of one entry, `[rows, envs, ...]`."""
Observations = np.ndarray | dict[str, np.ndarray]
Prepared = tuple[Column, Column, np.ndarray, np.ndarray]
"""The columns of an observation and of the next one, and what a step writes to them."""
Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples

_ARGUMENTS = "obs", "next_obs", "action", "reward", "done"


class ReplayBuffer(buffers.ReplayBuffer):
    """A replay buffer for Stable-Baselines3, in place of its plain, Dict and n-step ones.

    It gives the same samples for the same NumPy seed. Each frame of an image is stored once,
    however the frames are stacked. A step that doesn't fit the spaces is refused whole.

    Args:
        buffer_size: the number of steps, of all environments together.
        observation_space, action_space: those of one environment.
        device: where samples go.
        n_envs: the number of environments. Each `add` brings one step of each.
        optimize_memory_usage: store a next observation only once also if it is no image. Final
            observations are kept, so it can be combined with every other argument.
        handle_timeout_termination: a step whose info has `"TimeLimit.truncated"` isn't sampled as
            done.
        n_steps, gamma: sum the rewards of up to `n_steps` steps, discounted by `gamma`.
        dedupe: if False, all observations are kept whole, in arrays that can be assigned.
    """

    pos: int
    full: bool
    _usual: tuple[object, ...] | None = None  # a `_layout` that needs no checks

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        dedupe: bool = True,
    ) -> None:
        n_envs = whole("n_envs", n_envs)
        rows = max(whole("buffer_size", buffer_size) // n_envs, 1)
        # The parent's own constructor would allocate every observation twice.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = bool(handle_timeout_termination)
        self.n_steps, self.gamma = whole("n_steps", n_steps), real("gamma", gamma, 0, 1)
        if not flag("dedupe", dedupe) and optimize_memory_usage:
            raise ArgumentError("dedupe=False would undo optimize_memory_usage. Leave one out.")

        self.observations: Any
        self.next_observations: Any
        if isinstance(observation_space, spaces.Dict):
            self.observations, self.next_observations = {}, {}
            for key, space in observation_space.items():
                pair = self._columns(space, self.obs_shape[key], dedupe)
                self.observations[key], self.next_observations[key] = pair
        else:
            pair = self._columns(observation_space, self.obs_shape, dedupe)
            self.observations, self.next_observations = pair
        action_dtype = self._maybe_cast_dtype(action_space.dtype)
        self.actions = np.zeros((rows, n_envs, self.action_dim), action_dtype)
        self.rewards, self.dones, self.timeouts = (
            np.zeros((rows, n_envs), np.float32) for _ in range(3)
        )
        pools = {column.planes for column in self._all_columns() if isinstance(column, Side)}
        needed = self.nbytes + sum(planes.least_bytes for planes in pools)
        if needed > (room := min(machine_bytes(), memory_limit())):
            warnings.warn(
                f"This buffer will need at least {needed / 1e9:.1f} GB when it is full, and the "
                f"process can have {room / 1e9:.1f} GB. Lower buffer_size.",
                stacklevel=2,
            )

    def _columns(
        self, space: spaces.Space, shape: tuple[int, ...], dedupe: bool
    ) -> tuple[Column, Column]:
        """The columns for the observations of `space`, and for the next ones."""
        if isinstance(space, spaces.Dict):
            raise ArgumentError(
                "Stable-Baselines3 takes no Dict space inside another. Flatten the inner one."
            )
        dtype, full = np.dtype(space.dtype), (self.buffer_size, self.n_envs, *shape)
        is_image = channel_axis(shape, dtype.itemsize) is not None
        # Naming a plane takes 16 bytes, so a smaller observation is best stored twice.
        pays = self.optimize_memory_usage and np.prod(shape) * dtype.itemsize > 16
        if dedupe and (is_image or pays):
            planes = Planes(full, dtype)
            return Side(planes, 0), Side(planes, 1)
        return np.zeros(full, dtype), np.zeros(full, dtype)

    def _all_columns(self) -> list[Column]:
        columns: list[Column] = [self.actions, self.rewards, self.dones, self.timeouts]
        for held in self.observations, self.next_observations:
            columns += held.values() if isinstance(held, dict) else [held]
        return columns

    @property
    def nbytes(self) -> int:
        """The bytes held. Frames count once they have been written."""
        return sum(column.nbytes for column in self._all_columns())

    # Writing.

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[Mapping[str, object]],
    ) -> None:
        """Write one step of every environment."""
        try:
            usual = self._usual == _layout(obs, next_obs, action, reward, done)
        except AttributeError:
            usual = False
        if not usual:
            obs, next_obs, action, reward, done = self._checked(obs, next_obs, action, reward, done)
        timeouts = self._timeouts(infos) if self.handle_timeout_termination else None
        now, later, row = self.observations, self.next_observations, self.pos
        if type(now) is np.ndarray and obs.ndim == next_obs.ndim > 1:  # type: ignore[union-attr]
            seen: Sequence[Any] = ((now, later, obs, next_obs),)
        elif type(now) is dict:
            seen = [self._prepared(now[k], later[k], obs[k], next_obs[k]) for k in now]
        else:
            seen = (self._prepared(now, later, obs, next_obs),)
        try:  # `publish`, without the cost of its call
            self._store(row, seen, action, reward, done, timeouts)
        except BaseException:
            publish(self._store, row, seen, action, reward, done, timeouts)
            raise

    def _checked(self, *given: Any) -> list[Any]:
        """The first five arguments of `add`, as arrays that can be assigned to their columns.

        If they could be as they came, later ones of the same shapes and dtypes aren't checked.
        """
        held = self.observations, self.next_observations, self.actions, self.rewards, self.dones
        checked, usual = [], True
        for name, value, columns in zip(_ARGUMENTS, given, held, strict=True):
            if type(columns) is dict:
                entries = {key: _entry(name, value, key) for key in columns}
                usual &= all(_is_usual(name, entries[key], columns[key]) for key in columns)
                value = {k: _fitted(f'{name}["{k}"]', entries[k], columns[k]) for k in columns}
            else:
                usual &= _is_usual(name, value, columns)
                value = _fitted(name, value, columns)
            checked.append(value)
        if usual:
            with suppress(AttributeError):  # a dict may have further entries of any kind
                self._usual = _layout(*given)
        return checked

    def _prepared(self, now: Column, later: Column, first: Any, second: Any) -> Prepared:
        if now.ndim == 3 and 1 in (first.ndim, second.ndim):  # of a Discrete space
            first, second = first.reshape(-1, 1), second.reshape(-1, 1)
        if type(now) is Side:
            return now, later, *now.planes.prepare(first, second, self.size())
        return now, later, first, second

    def _store(
        self,
        row: int,
        seen: Sequence[Prepared],
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        timeouts: list[bool] | None,
    ) -> None:
        for now, later, first, second in seen:
            if type(now) is Side:
                now.planes.store(row, (first, second))
            else:
                now[row], later[row] = first, second
        self.actions[row] = action if action.ndim == 2 else action.reshape(self.n_envs, -1)
        self.rewards[row], self.dones[row] = reward, done
        if timeouts:
            self.timeouts[row] = timeouts if True in timeouts else 0
        if row + 1 == self.buffer_size:
            self.full, self.pos = True, 0
        else:
            self.pos = row + 1

    def _timeouts(self, infos: Sequence[Mapping[str, object]]) -> list[bool]:
        flags = []
        try:
            for info in infos:  # faster than a comprehension
                flags.append(bool(info.get("TimeLimit.truncated")))
        except (AttributeError, TypeError):
            flags = []
        if len(flags) != self.n_envs:
            raise ArgumentError(
                f"infos must be a list with a dict for each of {self.n_envs} environments, but is "
                f"{infos!r:.80}. Nothing was written.\nWith Gymnasium's vector environments, pass "
                "handle_timeout_termination=False, and give their terminations as done."
            )
        return flags

    # Reading.

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Draw a batch uniformly. With `env`, observations and rewards are normalised by it."""
        if not (rows := self.size()):
            raise EmptyError("The buffer is empty. Add a step first.")
        return self._get_samples(np.random.randint(0, rows, size=batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """The steps in the rows `batch_inds`, each of an environment that is drawn at random."""
        steps = np.asarray(batch_inds)
        if self.n_envs > 1:
            steps = steps * self.n_envs + np.random.randint(0, self.n_envs, size=len(steps))
        if self.n_steps == 1:
            last, discounts = steps, None
            rewards = self._normalize_reward(self.rewards.take(steps)[:, None], env)
        else:
            last, rewards, counts = self._look_ahead(steps, env)
            discounts = self._tensor(self.gamma ** counts.astype(np.float32))
        dones = self.dones.take(last) * (1 - self.timeouts.take(last))
        kind = DictReplayBufferSamples if type(self.observations) is dict else ReplayBufferSamples
        batch = kind(
            self._observed(self.observations, steps, env),
            self._tensor(_take(self.actions, steps)),
            self._observed(self.next_observations, last, env),
            self._tensor(dones[:, None]),
            self._tensor(rewards),
        )
        return batch if discounts is None else batch._replace(discounts=discounts)

    def _look_ahead(
        self, steps: np.ndarray, env: VecNormalize | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each of `steps`: the last step summed, the sum of rewards, and how many it has."""
        ahead = (steps[:, None] + self.n_envs * np.arange(self.n_steps)) % self.rewards.size
        stops = (self.dones.take(ahead) != 0) | (self.timeouts.take(ahead) != 0)
        stops |= ahead // self.n_envs == (self.pos - 1) % self.buffer_size
        stops[:, -1] = True
        final = stops.argmax(1)[:, None]
        offsets = np.arange(self.n_steps, dtype=np.float32)
        terms = self._normalize_reward(self.rewards.take(ahead), env) * self.gamma**offsets
        sums = np.where(offsets <= final, terms, 0).sum(1, keepdims=True)
        return np.take_along_axis(ahead, final, 1)[:, 0], sums, final + 1

    def _observed(
        self, held: Column | dict[str, Column], steps: np.ndarray, env: VecNormalize | None
    ) -> Tensor | dict[str, Tensor]:
        if not isinstance(held, dict):
            return self._tensor(self._normalize_obs(_take(held, steps), env))
        found = self._normalize_obs({key: _take(each, steps) for key, each in held.items()}, env)
        return {key: self._tensor(values) for key, values in found.items()}

    def _tensor(self, fresh: np.ndarray) -> Tensor:
        """`to_torch`, without its copy, unless that method has been overridden."""
        if getattr(self.to_torch, "__func__", None) is not buffers.BaseBuffer.to_torch:
            return self.to_torch(fresh)
        tensor = torch.from_numpy(fresh)
        return tensor if self.device == tensor.device else tensor.to(self.device)


def _take(column: Column, steps: np.ndarray) -> np.ndarray:
    """A copy of the values of flat `steps`, each `row * envs + env`."""
    if isinstance(column, Side):
        return column.planes.take(column.side, steps)
    rows, envs, *shape = column.shape
    return column.reshape(rows * envs, *shape).take(steps, 0)


def _layout(obs: Any, next_obs: Any, action: Any, reward: Any, done: Any) -> tuple[object, ...]:
    """The shapes and dtypes of a step's arrays."""
    if isinstance(obs, dict):
        seen: object = (
            [(k, v.shape, v.dtype) for k, v in (*obs.items(), *next_obs.items())],
            len(obs),
        )
    else:
        seen = obs.shape, obs.dtype, next_obs.shape, next_obs.dtype
    return seen, action.shape, action.dtype, reward.shape, reward.dtype, done.shape, done.dtype


def _is_usual(name: str, value: object, column: Column) -> bool:
    """For a `value` that fits `column`: whether any of its shape and dtype does, as it is."""
    if type(value) is not np.ndarray:
        return False
    shape, dtype = column.shape[1:], column.dtype
    is_discrete = value.ndim == 1 and shape == (len(value), 1)
    shaped = value.shape == shape or is_discrete or (name == "action" and value.ndim != 2)
    return shaped and (dtype.kind == "f" or np.can_cast(value.dtype, dtype))


def _entry(name: str, observation: Any, key: str) -> object:
    try:
        return observation[key]
    except (KeyError, IndexError, TypeError):
        raise EntryError(
            f'The observation space has "{key}", but {name} lacks it. Nothing was written.\n'
            "Pass a dict of arrays, with the environments along their first dimension."
        ) from None


def _fitted(name: str, value: object, column: Column) -> np.ndarray:
    """`value` in the shape of one row of `column`, in a dtype that the column takes exactly."""
    array = value if type(value) is np.ndarray else _as_array(name, value)
    shape, dtype = column.shape[1:], column.dtype
    if array.shape != shape:
        array = _reshaped(name, array, shape)
    if array.dtype == dtype:
        return array
    kind = array.dtype.kind
    if kind in "biuf" and dtype.kind == "f":  # NumPy warns of a value that becomes infinite
        return array.astype(dtype)
    if kind in "biuf":
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype)
        if (kept := cast == array).all():
            return cast
        found = f"has the {array.dtype} value {array[~kept].flat[0]}"
    else:
        found = f"is {value!r:.80}"
    raise DtypeError(
        f"{name} {found}, which its dtype, {dtype}, can't hold. Nothing was written.\n"
        "Convert the value yourself, or give its space the right dtype."
    )


def _as_array(name: str, value: object) -> np.ndarray:
    try:
        return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise DtypeError(f"{name} isn't an array: {error} Nothing was written.") from None


def _reshaped(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` in `shape`, if that only adds or drops dimensions of 1, or flattens an action."""
    given = array.shape
    if name == "action":
        fits = array.size == shape[0] * shape[1] and (shape[0] == 1 or given[0] == shape[0])
    elif not given and len(shape) == 1:  # one reward or flag for all environments
        return np.full(shape, array)
    else:
        fits = [size for size in given if size != 1] == [size for size in shape if size != 1]
    if fits:
        return array.reshape(shape)
    raise ShapeError(
        f"{name} has shape {given}, but with n_envs={shape[0]} this buffer holds {shape}. Nothing "
        "was written.\nGive one for each environment, in the shape of its space."
    )

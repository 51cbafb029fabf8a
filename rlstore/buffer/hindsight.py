"""Hindsight experience replay: samples get goals that their episodes went on to reach."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlstore.arguments import real
from rlstore.buffer.options import Offsets, Options
from rlstore.buffer.stages import Extras, Found, Info, Request, Stage, read_entries
from rlstore.disk.streams import Json
from rlstore.errors import ArgumentError, DtypeError, EntryError, Error, ShapeError
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.chains import Chains
from rlstore.schema.arrays import dtype_name, from_user_array
from rlstore.schema.cast import exact_cast
from rlstore.schema.gate import Schema
from rlstore.schema.keys import (
    DONE,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
    as_key,
    is_under,
    listed,
    show,
)
from rlstore.schema.parts import on_host
from rlstore.schema.tensordicts import entry_at
from rlstore.storage.contents import Contents

GoalFunction = Callable[[Tensor, Tensor], Tensor | np.ndarray]

STRATEGIES = ("future", "final", "episode")
_FLAGS = TERMINATED, DONE, TRUNCATED
_WRAPPER = (
    "For a Gymnasium-Robotics environment, pass lambda achieved, goal: "
    "env.unwrapped.compute_reward(achieved.cpu().numpy(), goal.cpu().numpy(), None)."
)
_CHOSEN, _GOALS = "relabelled", "goals"


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al., 2017), for `ReplayBuffer(hindsight=...)`.

    Sampled steps get goals that were reached in their episodes. What is stored doesn't change.

    Args:
        reward_fn: `reward_fn(achieved, goal)` gets two tensors with a row for each step: the next
            achieved goal and the goal. It returns a tensor or an array of their rewards.
        strategy: the new goal is the next achieved goal of a step that is drawn from this one on
            (`"future"`), of the newest stored step (`"final"`), or of any step (`"episode"`).
        share: the part of each batch that gets new goals.
        achieved_key, desired_key: the entries of a step that hold its goals.
        terminated_fn: is called like `reward_fn`, and returns whether each step ends its episode.
    """

    reward_fn: GoalFunction
    strategy: str = "future"
    share: float = 0.8
    _: KW_ONLY
    achieved_key: str | Key = ("observation", "achieved_goal")
    desired_key: str | Key = ("observation", "desired_goal")
    terminated_fn: GoalFunction | None = None

    def __post_init__(self) -> None:
        _check_function("reward_fn", self.reward_fn, _WRAPPER)
        if self.terminated_fn is not None:
            _check_function("terminated_fn", self.terminated_fn, "It returns a flag for each row.")
        if not (isinstance(self.strategy, str) and self.strategy in STRATEGIES):
            raise ArgumentError(
                f'strategy must be "future", "final" or "episode", but is {self.strategy!r}.'
            )
        real("share", self.share, 0, 1)
        achieved, desired = as_key(self.achieved_key), as_key(self.desired_key)
        if achieved == desired or "next" in (achieved[0], desired[0]):
            raise ArgumentError(
                "achieved_key and desired_key must be two entries of the step itself, without "
                f'"next", but are {show(achieved)} and {show(desired)}.'
            )

    def _describe(self) -> Json:
        """What a checkpoint records of this: all but the functions."""
        keys = {name: list(as_key(getattr(self, name))) for name in ("achieved_key", "desired_key")}
        return {"strategy": self.strategy, "share": float(self.share), **keys}


def _check_function(name: str, function: object, advice: str) -> None:
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function).bind(None, None)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentError(
            f"{name} must be a function of two arguments, the achieved and the desired goals, but "
            f"is {function!r}.\n{advice}"
        ) from None


def check_hindsight(given: object, n_step: int) -> None:
    """Refuse the argument `hindsight` of a buffer, unless it can be used."""
    if not isinstance(given, Hindsight):
        raise ArgumentError(f"hindsight must be a Hindsight(reward_fn), but is {given!r}.")
    if n_step > 1:
        raise ArgumentError(
            "hindsight gives each step a reward for its new goal, and n_step sums the stored "
            f'rewards. Leave n_step out. time_offsets={{("next", "reward"): range({n_step})}} '
            "gives the following rewards for the new goal."
        )


class Relabelling(Stage):
    """The read stage of a `Hindsight`.

    It picks and reads the new goals under the lock, and calls the user's functions outside it.
    """

    name, linked = "hindsight", True

    def __init__(self, options: Options) -> None:
        assert options.hindsight is not None
        self._given = given = options.hindsight
        self._achieved: Key = ("next", *as_key(given.achieved_key))
        self._desired = as_key(given.desired_key)
        self._goals = self._desired, ("next", *self._desired)
        self._flags = _FLAGS if given.terminated_fn else ()
        self._outcomes = REWARD, *self._flags[:2]  # the entries that follow from the goal
        self._by_offsets: dict[Offsets, list[Key]] = {}  # those without time offsets are under ()
        for key in self._outcomes:
            covers = (options.time_offsets or {}).items()
            offsets = next((own for named, own in covers if is_under(key, named)), ())
            self._by_offsets.setdefault(offsets, []).append(key)

    def check_sampler(self, sampler: BaseSampler) -> None:
        if self._flags and sampler.arguments().get("cross_episodes"):
            raise ArgumentError(
                "With cross_episodes the done flags mark where episodes join, and terminated_fn "
                "would change them. Leave one of the two out."
            )

    def check(self, schema: Schema) -> None:
        fields = schema.fields
        for key in (self._achieved, self._desired, REWARD, *self._flags[:1]):
            if key not in fields:
                goals = "Name the goals: Hindsight(..., achieved_key=..., desired_key=...)."
                raise EntryError(
                    f"hindsight needs {show(key)}, but the items have only {listed(fields)}. "
                    f"Nothing was written.\n{'Add it.' if key in self._outcomes else goals}"
                )
        for key in fields.keys() & {self._achieved, *self._goals, REWARD}:
            if (spec := fields[key].spec.plain).kind != "dense":
                raise DtypeError(
                    f"hindsight needs {show(key)} to be dense, but it is {spec.kind} "
                    f"{spec.shape_text}. Nothing was written.\nGive it one shape in every step."
                )
        source = fields[self._achieved].spec
        for spec in (fields[key].spec for key in self._goals if key in fields):
            floats = source.dtype.is_floating_point and spec.dtype.is_floating_point
            if source.shape != spec.shape or not (floats or source.dtype is spec.dtype):
                raise ShapeError(
                    f"hindsight puts {show(source.key)}, which is {dtype_name(source.dtype)} "
                    f"{source.shape_text}, in place of {show(spec.key)}, which is "
                    f"{dtype_name(spec.dtype)} {spec.shape_text}. Nothing was written.\n"
                    "Give both one shape, and one dtype with dtypes=."
                )

    def check_update(self, given: object, schema: Schema) -> None:
        sampled = isinstance(given, Mapping) and "index" in given.keys()  # noqa: SIM118
        changed = [key for key in (*self._goals, *self._outcomes) if key in schema.fields]
        if sampled and changed:
            raise ArgumentError(
                f"In a sample with hindsight, {listed(changed)} may be for another goal, and must "
                "not be stored. Nothing was written.\nPass only the keys that you changed, without "
                '"index".'
            )

    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        assert chains is not None
        request.slots = slots = on_host(request.slots)  # type: ignore[arg-type]
        chosen, sources = self._pick(chains, request, slots)
        extras: Extras = {_CHOSEN: chosen}
        extras |= read_entries(contents, _GOALS, (self._achieved,), sources)
        for name, offsets, _ in self._outcomes_in(request.schema):
            steps = chains.around(slots, offsets)[0].ravel() if offsets else slots
            extras |= read_entries(contents, name, self._inputs(contents.schema), steps)
        return extras

    def _outcomes_in(self, schema: Schema) -> Iterator[tuple[str, Offsets, list[Key]]]:
        """The rewards and flags that `schema` has, in sets that have the same time offsets.

        Each set comes with its name among the extras, and with those offsets.
        """
        for number, (offsets, keys) in enumerate(self._by_offsets.items()):
            if read := [key for key in keys if key in schema.fields]:
                yield f"outcomes {number}", offsets, read

    def _inputs(self, stored: Schema) -> tuple[Key, ...]:
        """The entries from which a step's reward and flags are worked out."""
        return self._achieved, self._desired, *(key for key in self._flags if key in stored.fields)

    def _pick(
        self, chains: Chains, request: Request, slots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which steps get a new goal, and for each the slot of the step that achieved it.

        The steps of a slice that are in one episode make a run, and share their goal.
        """
        if "time" not in (request.draw.names or ()):
            return self._pick_for(chains, slots, request.random.host)
        real = np.ones(len(slots), bool) if (padding := request.draw.padding) is None else ~padding
        successors, stuck = (each.ravel() for each in chains.around(slots, (1,)))
        ends = stuck | (successors != np.roll(slots, -1)) | ~np.roll(real, -1)
        ends.reshape(request.draw.shape)[..., -1] = True
        ends &= real
        chosen, sources = self._pick_for(chains, slots[ends], request.random.host)
        runs = np.minimum(ends.cumsum() - ends, len(chosen) - 1)
        return chosen[runs] & real, sources[runs]

    def _pick_for(
        self, chains: Chains, slots: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """`_pick`, for runs of steps that end at `slots`.

        The chosen runs are evenly spaced, so that any first part of a batch has `share` of them
        too.
        """
        share, strategy = self._given.share, self._given.strategy
        uniforms = rng.random(len(slots) + 1)
        totals = (np.arange(len(uniforms)) * float(share) + uniforms[-1]).astype(np.int64)
        chosen = totals[1:] > totals[:-1]
        if strategy == "final":
            uniforms[:] = 1
        return chosen, chains.pick(slots, chosen, uniforms, strategy == "episode")

    def finish(self, batch: TensorDict, found: Found) -> Info:
        stored, given, shape = found.stored, self._given, found.draw.shape
        chosen = found.output.numbers(on_host(found.array(_CHOSEN)).reshape(shape))
        goal = found.entry(_GOALS, self._achieved)
        for key in self._goals:
            if key in found.schema.fields:
                _replace(entry_at(batch, key), goal, chosen)
        for name, offsets, keys in self._outcomes_in(found.schema):
            more = (len(offsets),) if offsets else ()
            steps = {key: found.entry(name, key, more) for key in self._inputs(stored)}
            _replace(steps[self._desired], goal, chosen)
            pair = [steps[self._achieved], steps[self._desired]]
            if len(shape + more) > 1:
                pair = [each.flatten(0, len(shape + more) - 1) for each in pair]
            new: dict[Key, Tensor] = {}
            if REWARD in keys:
                new[REWARD] = _called("reward_fn", given.reward_fn, pair, stored, REWARD)
            if given.terminated_fn and keys != [REWARD]:
                ends = _called("terminated_fn", given.terminated_fn, pair, stored, TERMINATED)
                new |= {TERMINATED: ends, DONE: ends.flatten().bool() | _cut_short(steps)}
            for key in keys:
                old = entry_at(batch, key)
                _replace(old, new[key].reshape(old.shape), chosen)
        return {}


def _replace(old: Tensor, new: Tensor, chosen: Tensor) -> None:
    """Put `new` in the `chosen` steps of `old`, which may have a dimension of time offsets more."""
    new = new if new.dtype is old.dtype else new.to(old.dtype)
    new = new if new.ndim == old.ndim else new.unsqueeze(chosen.ndim)
    torch.where(chosen.view(*chosen.shape, *[1] * (old.ndim - chosen.ndim)), new, old, out=old)


def _cut_short(steps: dict[Key, Tensor]) -> Tensor:
    """Whether each step's episode ended there for another reason than its termination."""
    terminated = steps[TERMINATED].flatten().bool()
    done, truncated = (steps[key].flatten().bool() if key in steps else False for key in _FLAGS[1:])
    return done & ~terminated | truncated


def _called(
    name: str, function: GoalFunction, pair: list[Tensor], stored: Schema, key: Key
) -> Tensor:
    """The result of a user's function, checked, as the new values of `key`."""
    result, spec, count = function(*pair), stored.fields[key].spec, len(pair[0])
    try:
        values = (
            result.detach() if isinstance(result, Tensor) else from_user_array(np.asarray(result))
        )
        if values.shape[:1] != (count,) or values.numel() != count * math.prod(spec.unit):
            raise ShapeError(
                f"has shape {tuple(values.shape)}, but {count} steps need {(count, *spec.unit)}.\n"
                "It gets all the steps at once: reduce only over a goal's own dimensions, as with "
                "axis=-1."
            )
        return exact_cast(values, spec.dtype).to(pair[0].device)
    except Error as error:
        raise type(error)(f"What {name} returned for {show(key)} {error}") from None

"""`GAE`: advantages and value targets, written into a Workspace or a TensorDict."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.arguments import flag
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError, StateError
from rlstore.kernels.scan_card import is_on_card
from rlstore.kernels.scan_torch import merge_flags
from rlstore.returns import calling, checks
from rlstore.returns.episodes import Episodes, is_ragged, mismatch
from rlstore.returns.estimators import GAE_METHOD, generalized_advantage_estimate
from rlstore.returns.evaluate import in_one_launch
from rlstore.returns.history import OF_THE_STEP, History, needs_history
from rlstore.returns.lives import advise_per_agent
from rlstore.schema.keys import (
    DONE,
    END_FLAGS,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
    as_key,
    listed,
    show,
)
from rlstore.workspace.core import Workspace
from rlstore.workspace.selections import derive

Data = TypeVar("Data")
Rates = dict[str, Tensor | float]

_RESULTS = ("advantage", "value_target")
_VALUES = (("state_value",), ("next", "state_value"))
_MASK, _STREAM = ("step_mask",), ("stream",)
_CUT, _COUNT = ("next", "cut"), ("next", "step_count")
_FLAGS = (*END_FLAGS, _MASK)


class GAE(torch.nn.Module):
    """Generalized advantage estimation (Schulman et al., 2016), as a module over steps.

    Args:
        gamma, lmbda: the discount and λ, in [0, 1].
        value_network: is called on the steps and on their `"next"`. With None, both must
            already have a `"state_value"`.
        time_dim: the batch dimension of time. It is needed only if there are several, and none
            is named `"time"`.
        average_gae: scale the advantages to mean 0 and variance 1.
        differentiable: keep the graph.
    """

    gamma: Tensor | float
    lmbda: Tensor | float

    def __init__(
        self,
        *,
        gamma: Tensor | float,
        lmbda: Tensor | float,
        value_network: Callable[[TensorDictBase], TensorDictBase | Tensor] | None,
        time_dim: int | None = None,
        average_gae: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__()
        for name, rate in (("gamma", gamma), ("lmbda", lmbda)):
            if isinstance(rate, Tensor) and not is_ragged(rate):
                checks.check_range(name, rate)
            setattr(self, name, rate if isinstance(rate, Tensor) else checks.as_number(name, rate))
        if value_network is not None and not callable(value_network):
            raise ArgumentError(
                f"value_network must be callable or None, but is {value_network!r:.80}."
            )
        if time_dim is not None:
            checks.as_dim(time_dim, 64, "the batch")
        self.value_network, self.time_dim = value_network, time_dim
        self.average_gae = flag("average_gae", average_gae)
        self.differentiable = flag("differentiable", differentiable)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, lmbda={self.lmbda}"

    def forward(self, data: Data) -> Data:
        """Write `"advantage"` and `"value_target"`, shaped like the reward, and return `data`.

        `data` is a Workspace or a TensorDict of steps.
        """
        steps, write = _open(data)
        try:
            with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
                results = self._estimate(steps)
        except Exception as error:
            advise_per_agent(error, steps)
            raise
        write(dict(zip(_RESULTS, results, strict=True)))
        return data

    def _estimate(self, steps: TensorDictBase) -> tuple[Tensor, Tensor]:
        entries = _read(steps)
        is_jagged = is_ragged(entries[REWARD])
        dim = 0 if is_jagged else _time_of(steps, self.time_dim)
        episodes = _episodes_of(steps, entries, self.time_dim) if is_jagged else None
        if not is_jagged and steps.batch_dims == 1:
            entries |= _ended_at_cuts(steps, entries)
        entries |= self._values(steps, dim)
        rates = {"gamma": self.gamma, "lmbda": self.lmbda}
        named = {show(key): value for key, value in entries.items()}
        if any(is_ragged(value) != is_jagged for value in named.values()):
            raise mismatch(named)
        if episodes is not None:
            flat = episodes.flatten(named | rates)
            entries = {key: flat[show(key)] for key in entries}
            rates = {name: flat[name] for name in rates}

        entries = _aligned(entries, 1 if is_jagged else steps.batch_dims)
        results = None if is_jagged else _on_card(rates, entries, dim)
        advantage, target = results or _advantages(rates, entries, dim, episodes)
        if self.average_gae:
            mask = entries.get(_MASK)
            advantage = _standardised(advantage, None if mask is None else mask.bool())
        if episodes is not None:
            return episodes.restore(advantage), episodes.restore(target)
        return advantage, target

    def _values(self, steps: TensorDictBase, dim: int) -> dict[Key, Tensor]:
        if self.value_network is None:
            return {
                key: _entry(steps, key, "Store it, or give a value_network.") for key in _VALUES
            }
        following = steps.get("next")
        inputs = getattr(self.value_network, "in_keys", ())
        value = self._value(steps, steps)
        if not needs_history(steps, inputs):
            try:
                return {_VALUES[0]: value, _VALUES[1]: self._value(steps, following, "next")}
            except KeyError as error:  # only so can a function show that it reads "is_init"
                if inputs or "is_init" not in str(error) or not needs_history(steps, ["is_init"]):
                    raise
            inputs = ["is_init", *(key for key in following.keys(True, True) if key in steps)]
        for key in inputs:
            if key not in OF_THE_STEP and following.get(key, None) is None:
                raise _missing(steps, ("next", *as_key(key)), "value_network reads it.")
        history = History(steps, inputs, dim)
        next_value = history.pick(self._value(steps, history.states, "next"))
        return {_VALUES[0]: value, _VALUES[1]: next_value}

    def _value(self, steps: TensorDictBase, states: TensorDictBase, *prefix: str) -> Tensor:
        """What the network gives for `states`, which stand for the part of `steps` at `prefix`."""
        network = self.value_network
        assert network is not None
        outputs = list(getattr(network, "out_keys", ()))
        written = outputs[0] if len(outputs) == 1 else "state_value"
        inputs = getattr(network, "in_keys", ())
        # The network writes into this copy. An old value must not pass for its output.
        states = states.copy() if written in inputs else states.exclude(written).copy()
        try:
            result = calling.forward(network, states, self)
        except Exception as error:
            for key in inputs:
                if states.get(key, None) is None:
                    path = (*prefix, *as_key(key))
                    raise _missing(steps, path, "value_network reads it.") from error
            if not inputs:
                error.add_note(
                    "GAE calls value_network with a TensorDict. Wrap a network of tensors: "
                    'TensorDictModule(network, ["observation"], ["state_value"]).'
                )
            raise
        value = result.get(written, None) if isinstance(result, TensorDictBase) else result
        if not isinstance(value, Tensor):
            raise EntryError(
                f"value_network must return a tensor, or a TensorDict with {written!r}, but "
                f"returned {result!r:.300}"
            )
        return value


def _open(data: Any) -> tuple[TensorDictBase, Callable[[dict[str, Tensor]], object]]:
    """The steps as a TensorDict, and the way to write a dict of results, all or none."""
    if isinstance(data, TensorDictBase):
        if data.is_locked:
            raise StateError("GAE can't write into a locked TensorDict. Pass data.copy().")
        if -1 in data.batch_size:
            raise ShapeError(
                "GAE can't scan a lazy stack of episodes of unequal length. Call it on each "
                "episode, or give jagged entries with a row for each."
            )
        return data, data.update
    if not isinstance(data, Workspace):
        raise DtypeError(
            f"GAE takes a Workspace or a TensorDict, but got a {type(data).__name__}. "
            "For plain tensors, use rlstore.returns.generalized_advantage_estimate."
        )
    inputs = data
    if earlier := [key for key in _RESULTS if key in data]:
        # They are about to be replaced, so it is no fault if the workspace has outgrown them.
        inputs = data._over(derive(data._variables, lambda variable: variable.snapshot()))
        for key in earlier:
            inputs.remove_variable(key)
    inputs._require_complete("GAE")
    return inputs.to_tensordict(), partial(data._variables.write_whole, (), copy=True)


def _missing(steps: TensorDictBase, key: Key, fix: str) -> EntryError:
    keys = [(k,) if isinstance(k, str) else k for k in steps.keys(True, True)]
    return EntryError(f"GAE needs {show(key)}, but the keys are: {listed(keys) or 'none'}. {fix}")


def _entry(steps: TensorDictBase, key: Key, fix: str) -> Tensor:
    value = steps.get(key, None)
    if value is None:
        raise _missing(steps, key, fix)
    if not isinstance(value, Tensor):
        raise DtypeError(f"{show(key)} must be a tensor, but is a {type(value).__name__}.")
    return value


def _read(steps: TensorDictBase) -> dict[Key, Tensor]:
    """The reward, and those of the flags, the mask and the stream that are there."""
    following = steps.get("next", None)
    fix = 'What follows from an action belongs under "next".'
    if not isinstance(following, TensorDictBase):
        raise _missing(steps, REWARD, fix)
    if steps.get("steps_to_next_obs", None) is not None:
        raise ArgumentError(
            'GAE needs single steps, but "steps_to_next_obs" shows that these rewards are n-step '
            "sums. Sample from a buffer with n_step=1."
        )
    keys = [REWARD, *(key for key in (*_FLAGS, _STREAM) if steps.get(key, None) is not None)]
    entries: dict[Key, Tensor] = {key: _entry(steps, key, fix) for key in keys}
    if DONE not in entries and TERMINATED not in entries:
        raise _missing(steps, DONE, f"{show(TERMINATED)} would do too.")
    return entries


def _time_of(steps: TensorDictBase, time_dim: int | None) -> int:
    names = steps.names
    batch = f"The batch size is {tuple(steps.batch_size)}, with names {names}"
    if not names:
        raise ShapeError(f"{batch}, so there is no time dimension. Set data.batch_size = [T, B].")
    if time_dim is not None:
        dim = checks.as_dim(time_dim, len(names), f"the batch size {tuple(steps.batch_size)}")
        if "time" in names and names[dim] != "time":
            raise ArgumentError(f"{batch}, which contradicts time_dim={time_dim}. Leave it out.")
        return dim
    if "time" in names:
        return names.index("time")
    if names != [None]:
        raise ArgumentError(
            f'{batch}, so GAE can\'t tell which dimension is time. Name it "time", with '
            "data.names = [...], or pass GAE(..., time_dim=...)."
        )
    return 0


def _episodes_of(
    steps: TensorDictBase, entries: dict[Key, Tensor], time_dim: int | None
) -> Episodes:
    """The rows of a ragged reward. They are episodes unless a batch dimension is time."""
    if "time" in steps.names:
        raise ShapeError(
            f'{show(REWARD)} is ragged, but time is the batch dimension named "time". Its rows '
            "can't be matched from step to step. If they are agents', pass "
            "rlstore.per_agent(steps). For their total, take a segment sum."
        )
    if is_ragged(steps.get("agent_id", None)) and steps.get(("next", "agents"), None) is not None:
        raise ShapeError(
            f"{show(REWARD)} is ragged, and GAE would take the agents of a step for an episode.\n"
            "Pass rlstore.per_agent(steps)."
        )
    episodes = Episodes(entries[REWARD])
    episodes.check_time(time_dim)
    if _STREAM in entries and not is_ragged(entries[_STREAM]):
        del entries[_STREAM]  # one for each episode, so it can't change within one
    return episodes


def _ended_at_cuts(steps: TensorDictBase, entries: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """The flags of one line of steps, with a truncation at each cut that its sequel doesn't follow.

    `per_agent` lays lives end to end, and marks as cut those that go on in a later batch.
    """
    cut = steps.get(_CUT, None)
    if not isinstance(cut, Tensor) or cut.numel() != len(steps):
        return {}
    flags = {key: checks.as_flags(show(key), x) for key, x in entries.items() if key in _FLAGS}
    if any(is_ragged(x) or x.numel() != len(steps) for x in flags.values()):
        return {}
    ends = checks.as_flags(show(_CUT), cut).flatten().clone()
    stream, count = entries.get(_STREAM), steps.get(_COUNT, None)
    if stream is not None and count is not None:
        ends[:-1] &= (stream.flatten().diff() != 0) | (count.flatten().diff() != 1)
    flags = {key: x.flatten() for key, x in flags.items()}
    done = flags[DONE] if DONE in flags else flags[TERMINATED]
    done, terminated = merge_flags(done, flags.get(TERMINATED), flags.get(TRUNCATED), None, 0)
    return {DONE: done | ends, TERMINATED: terminated}


def _aligned(entries: dict[Key, Tensor], batch_dims: int) -> dict[Key, Tensor]:
    """Give every entry the reward's shape. Only a flag may be shared, by the features of a step."""
    shape = entries[REWARD].shape
    aligned = {}
    for key, x in entries.items():
        if x.shape == shape:
            aligned[key] = x
        elif x.shape == (*shape, 1) or (shape == (*x.shape, 1) and x.ndim >= batch_dims):
            aligned[key] = x.reshape(shape)
        elif key not in _VALUES and x.shape in (shape[:batch_dims], (*shape[:batch_dims], 1)):
            ones = [1] * (len(shape) - batch_dims)
            aligned[key] = x.reshape(*shape[:batch_dims], *ones).expand(shape)
        else:
            shapes = ", ".join(f"{show(name)} {tuple(y.shape)}" for name, y in entries.items())
            per_step = key in _VALUES and x.shape in (shape[:batch_dims], (*shape[:batch_dims], 1))
            raise ShapeError(
                f"{show(key)} must have the reward's shape, give or take a last dimension of 1, "
                f"but the shapes are: {shapes}. Nothing was written."
                + "\nFor a vector of rewards, give a value for each, or first sum them."
                * per_step
            )
    return aligned


def _on_card(rates: Rates, entries: dict[Key, Tensor], dim: int) -> list[Tensor] | None:
    """What `_advantages` gives, in one launch, or None if no kernel can give it."""
    if not is_on_card(entries[REWARD]):
        return None
    named = {key[-1]: x for key, x in entries.items() if key != _VALUES[1]}
    named["next_state_value"] = entries[_VALUES[1]]
    named["done"] = entries[DONE if DONE in entries else TERMINATED]
    dtype = checks.result_dtype({name: named[name] for name in GAE_METHOD.numbers})
    return in_one_launch(GAE_METHOD, rates | named, dim, dtype)


def _advantages(
    rates: Rates, entries: dict[Key, Tensor], dim: int, episodes: Episodes | None
) -> tuple[Tensor, Tensor]:
    """The advantage and the value target, which are zero at padded steps."""
    flags = {key: checks.as_flags(show(key), x) for key, x in entries.items() if key in _FLAGS}
    reward, mask = entries[REWARD], flags.get(_MASK)
    done = flags[DONE] if DONE in flags else flags[TERMINATED]
    done, terminated = merge_flags(done, flags.get(TERMINATED), flags.get(TRUNCATED), mask, dim)
    if episodes is not None:
        done = done | episodes.last_steps(reward)
    if _STREAM in entries:
        _check_streams(entries[_STREAM], done | terminated, dim)
    value, next_value = (entries[key] for key in _VALUES)
    advantage, target = generalized_advantage_estimate(
        rates["gamma"], rates["lmbda"], value, next_value, reward, done, terminated, time_dim=dim
    )
    if mask is None:
        return advantage, target
    return torch.where(mask, advantage, 0), torch.where(mask, target, 0)


def _check_streams(stream: Tensor, ends: Tensor, dim: int) -> None:
    stream, ends = stream.movedim(dim, 0), ends.movedim(dim, 0)
    fault = '"stream" changes along time within an episode, so GAE would join two environments'
    if not checks.holds((stream[1:] == stream[:-1]) | ends[:-1], fault):
        raise ArgumentError(
            f"{fault}. Check time_dim, and compute advantages before flattening or shuffling "
            "steps. If agents take turns in them, pass rlstore.per_agent(steps)."
        )


def _standardised(advantage: Tensor, mask: Tensor | None) -> Tensor:
    """Zero mean and unit variance over the real steps. A single step gives zero, not NaN."""
    x = advantage.to(torch.promote_types(advantage.dtype, torch.float32))
    real = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
    count = real.sum()
    centred = torch.where(real, x - torch.where(real, x, 0).sum() / count.clamp_min(1), 0)
    variance = centred.square().sum() / (count - 1).clamp_min(1)
    return (centred / variance.clamp_min(1e-8).sqrt()).to(advantage.dtype)

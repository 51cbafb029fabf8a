"""From an estimator's arguments to its results: check them, then run a loop, a kernel or a twin."""

import math
from typing import Any

import torch
from torch import Tensor

from rlstore.errors import DtypeError
from rlstore.kernels import scan_card, scan_torch
from rlstore.kernels.scan_launch import is_watched, launch, plain
from rlstore.returns import checks
from rlstore.returns.episodes import Episodes, is_ragged, mismatch, warn_of_agents

Named = dict[str, Any]


class Method:
    """An estimator: its loop in `kernels.scan`, and the user's names for that loop's inputs."""

    def __init__(
        self, loop: str, rates: tuple[str, ...], numbers: tuple[str, ...], results: int = 1
    ) -> None:
        self.loop, self.rates, self.numbers, self.results = loop, rates, numbers, results
        self.names = (*rates, "done", "terminated", *numbers)
        self.reward_at = self.names.index("reward")
        self.scans = loop != "td0"
        self.outputs = 2 if self.scans else 1  # a scan with one result needs as much scratch
        self.clips = loop == "vtrace"
        self.zeros = (0.0,) * (3 - len(numbers))  # for the values that this estimator doesn't take
        self.kinds = "n" * (1 if self.clips else len(rates)) + "ff" + "t" * len(numbers)
        self.kinds += "n" * len(self.zeros)


def evaluate(method: Method, inputs: tuple[Any, ...], time_dim: Any = None) -> list[Tensor]:
    """The results of `method`, perhaps followed by scratch. `inputs` follows `method.names`."""
    # Most calls need no conversion. `launch` declines all others, and those that are in error.
    if not method.clips and (type(time_dim) is int or not method.scans):
        reward = inputs[method.reward_at]
        arguments = inputs + method.zeros
        results = launch(method.loop, arguments, method.kinds, reward, time_dim, method.outputs)
        if results is not None:
            return results

    named = dict(zip(method.names, inputs, strict=True))
    episodes = _episodes_of(named, method.rates)
    if episodes is not None:
        if method.scans:
            episodes.check_time(time_dim)
            if time_dim is None:
                warn_of_agents(named)
        named, time_dim = episodes.flatten(named), 0
    checks.check_alike({name: named[name] for name in method.names[len(method.rates) :]})
    dim = checks.find_time(time_dim, named["reward"].shape) if method.scans else None
    dtype = checks.result_dtype({name: named[name] for name in method.numbers})
    if episodes is not None and method.scans:
        last = episodes.last_steps(named["reward"])
        named["done"] = checks.as_flags("done", named["done"]) | last

    results = in_one_launch(method, named, dim, dtype) or _converted(method, named, dim, dtype)
    return results if episodes is None else [episodes.restore(x) for x in results]


def in_one_launch(
    method: Method, named: Named, dim: int | None, dtype: torch.dtype
) -> list[Tensor] | None:
    """The results from the Triton kernel, which converts and checks the values of tensors itself.

    They are None if it doesn't run here or can't take these inputs.
    """
    reward = named["reward"]
    if not scan_card.is_on_card(reward):
        return None
    rates = {
        name: checks.shaped_rate(name, named[name], reward, _highest(name)) for name in method.rates
    }
    return scan_card.estimate(method.loop, named | rates, dim, dtype)


def _converted(method: Method, named: Named, dim: int | None, dtype: torch.dtype) -> list[Tensor]:
    """The results from a loop or its twin, which take inputs of one float type."""
    _convert(method, named, dtype if dtype is torch.float64 else torch.float32)
    if method.clips:
        given = [named.pop(name) for name in ("log_pi", "log_mu", "rho_thresh", "c_thresh")]
        named["rho"], named["trace"] = scan_torch.clip_ratios(*given)
    results = _run(method, (*named.values(), *method.zeros), dim)[: method.results]
    return [x if x.dtype is dtype else checks.narrowed(x, dtype) for x in results]


def _highest(rate: str) -> float:
    return math.inf if rate.endswith("_thresh") else 1.0


def _episodes_of(named: Named, rates: tuple[str, ...]) -> Episodes | None:
    """Refuse what is no tensor. Return the rows if the inputs are ragged, and None if dense."""
    ragged = []
    for name, value in named.items():
        if isinstance(value, Tensor):
            if is_ragged(value):
                ragged.append(True)
            elif name not in rates or value.numel() != 1:
                ragged.append(False)
        elif name not in rates:
            raise DtypeError(
                f"{name} must be a tensor, but is a {type(value).__name__}. "
                "Check the order of the arguments, or convert it with torch.as_tensor."
            )
    if not any(ragged):
        return None
    if not all(ragged):
        raise mismatch(named)
    return Episodes(named["reward"])


def _convert(method: Method, named: Named, dtype: torch.dtype) -> None:
    """Replace the inputs by checked ones: booleans for the flags, and `dtype` for the others."""
    for name in method.numbers:
        if named[name].dtype is not dtype:
            named[name] = named[name].to(dtype)
    same = named["done"] is named["terminated"]
    named["done"] = checks.as_flags("done", named["done"])
    named["terminated"] = (
        named["done"] if same else checks.as_flags("terminated", named["terminated"])
    )
    for name in method.rates:
        named[name] = checks.as_rate(name, named[name], named["reward"], _highest(name))


def _run(method: Method, inputs: tuple[Any, ...], dim: int | None) -> list[Tensor]:
    at = method.kinds.index("t")
    needs_graph = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in inputs
    )
    if inputs[at].is_cpu and not (needs_graph or is_watched()):
        values = tuple(plain(x) if isinstance(x, Tensor) else x for x in inputs)
        results = launch(method.loop, values, method.kinds, values[at], dim, method.outputs)
        if results is not None:
            return results
    return getattr(scan_torch, method.loop)(*inputs, dim)

"""Value estimators on [B, T, 1] float32 steps, a tenth of which end an episode."""

import importlib
from functools import partial
from types import ModuleType

import torch

from asv_bench.workloads import Operation

SHAPES = ["300x500", "1x512", "32x512"]
GAMMAS = ["scalar", "tensor"]

_STEP = ("next_state_value", "reward", "done", "terminated")
_VALUED = ("state_value", *_STEP)
ESTIMATORS = {
    "gae": ("generalized_advantage_estimate", ("gamma", "lmbda", *_VALUED)),
    "td0": ("td0_return_estimate", ("gamma", "next_state_value", "reward", "terminated")),
    "td1": ("td1_return_estimate", ("gamma", *_STEP)),
    "td_lambda": ("td_lambda_return_estimate", ("gamma", "lmbda", *_STEP)),
    "vtrace": ("vtrace_advantage_estimate", ("gamma", "log_pi", "log_mu", *_VALUED)),
    "reward2go": ("reward2go", ("reward", "done", "gamma")),
}


def inputs(shape: str, gamma: str, device: str = "cpu") -> dict[str, torch.Tensor | float]:
    size = (*map(int, shape.split("x")), 1)
    generator = torch.Generator().manual_seed(0)
    numbers = ("state_value", "next_state_value", "reward", "log_pi", "log_mu")
    steps = {name: torch.randn(size, generator=generator).to(device) for name in numbers}
    draw = torch.rand(size, generator=generator).to(device)
    return {
        **steps,
        "done": draw < 0.1,
        "terminated": draw < 0.05,
        "gamma": 0.99 if gamma == "scalar" else torch.full(size, 0.99, device=device),
        "lmbda": 0.95,
    }


def estimate(
    estimator: str,
    shape: str,
    gamma: str,
    device: str = "cpu",
    library: ModuleType | None = None,
    prefix: str = "",
) -> Operation:
    """One call of `estimator` from `library`, which is rlstore's unless given."""
    name, takes = ESTIMATORS[estimator]
    function = getattr(library or importlib.import_module("rlstore.returns"), prefix + name)
    values = inputs(shape, gamma, device)
    options = {} if estimator == "td0" else {"time_dim": -2}
    return partial(function, *(values[name] for name in takes), **options)

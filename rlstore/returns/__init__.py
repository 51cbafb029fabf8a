"""Returns and advantages. The functions need only torch; `GAE` and `step_mdp` load on first use."""

import importlib
from typing import TYPE_CHECKING

from rlstore.returns.estimators import (
    generalized_advantage_estimate,
    reward2go,
    td0_advantage_estimate,
    td0_return_estimate,
    td1_advantage_estimate,
    td1_return_estimate,
    td_lambda_advantage_estimate,
    td_lambda_return_estimate,
    vtrace_advantage_estimate,
)

if TYPE_CHECKING:
    from rlstore.returns.gae import GAE
    from rlstore.returns.step import step_mdp

# TorchRL has a loop and a vectorised form of these. Here both names are the one implementation.
vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_advantage_estimate = td1_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td_lambda_advantage_estimate = td_lambda_advantage_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate

_HOMES = {"GAE": "gae", "step_mdp": "step"}

__all__ = [
    "GAE",
    "generalized_advantage_estimate",
    "reward2go",
    "step_mdp",
    "td0_advantage_estimate",
    "td0_return_estimate",
    "td1_advantage_estimate",
    "td1_return_estimate",
    "td_lambda_advantage_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_advantage_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)

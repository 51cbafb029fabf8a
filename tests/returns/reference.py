"""Random steps, and every estimator as a float64 loop over time."""

import inspect

import torch

from rlstore import returns

NAMES = [
    "generalized_advantage_estimate",
    "td0_return_estimate",
    "td0_advantage_estimate",
    "td1_return_estimate",
    "td1_advantage_estimate",
    "td_lambda_return_estimate",
    "td_lambda_advantage_estimate",
    "vtrace_advantage_estimate",
    "reward2go",
]
SCANS = [name for name in NAMES if not name.startswith("td0")]
NUMBERS = ("state_value", "next_state_value", "reward", "log_pi", "log_mu")


def random_steps(*shape, dtype=torch.float32, ends=0.2):
    steps = {name: torch.randn(shape).to(dtype) for name in NUMBERS}
    draw = torch.rand(shape)
    flags = {"done": draw < ends, "terminated": draw < ends / 2}
    return {**steps, **flags, "gamma": 0.9, "lmbda": 0.8, "rho_thresh": 1.5, "c_thresh": 1.1}


def mapped(function, steps):
    return {k: function(x) if isinstance(x, torch.Tensor) else x for k, x in steps.items()}


def bound(name, library=returns):
    """The function `name`, taking a dict of steps and returning a tuple."""
    function = getattr(library, name)
    takes = tuple(inspect.signature(function).parameters)

    def run(steps, time_dim=None):
        given = {**steps, "time_dim": time_dim}
        results = function(**{key: given[key] for key in takes if key in given})
        return results if isinstance(results, tuple) else (results,)

    return run


def call(name, steps, time_dim=None, library=returns):
    return bound(name, library)(steps, time_dim)


def expected(name, steps, time_dim):
    shape = steps["reward"].shape
    full = {
        key: torch.as_tensor(x, dtype=torch.float64).expand(shape).movedim(time_dim, 0)
        for key, x in steps.items()
    }
    gamma, reward, value = full["gamma"], full["reward"], full["state_value"]
    lmbda = {"td0": 0, "td1": 1, "rew": 1}.get(name[:3], full["lmbda"]) + torch.zeros_like(gamma)
    stop = full["done" if name == "reward2go" else "terminated"].bool()
    end = full["done"].bool() | stop
    end[-1] = True
    next_value = torch.where(stop | (name == "reward2go"), 0, full["next_state_value"])
    ratio = (full["log_pi"] - full["log_mu"]).exp()
    rho, c = ratio.minimum(full["rho_thresh"]), ratio.minimum(full["c_thresh"])

    advantages, targets = [], []
    advantage = target = later_value = torch.zeros_like(reward[0])
    for t in reversed(range(len(reward))):
        error = reward[t] + gamma[t] * next_value[t] - value[t]
        if name.startswith("generalized"):
            advantage = error + torch.where(end[t], 0, gamma[t] * lmbda[t] * advantage)
            target = advantage + value[t]
        elif name.startswith("vtrace"):
            following = torch.where(end[t], next_value[t], target)
            advantage = rho[t] * (reward[t] + gamma[t] * following - value[t])
            trace = torch.where(end[t], 0, gamma[t] * c[t] * (target - later_value))
            target, later_value = value[t] + rho[t] * error + trace, value[t]
        else:
            mixed = (1 - lmbda[t]) * next_value[t] + lmbda[t] * target
            target = reward[t] + gamma[t] * torch.where(end[t], next_value[t], mixed)
            advantage = target - value[t]
        advantages.insert(0, advantage)
        targets.insert(0, target)
    both = tuple(torch.stack(x).movedim(0, time_dim) for x in (advantages, targets))
    if name.startswith(("generalized", "vtrace")):
        return both
    return both[:1] if "advantage" in name else both[1:]


def assert_close(results, wanted, tolerance=2e-5):
    for result, want in zip(results, wanted, strict=True):
        torch.testing.assert_close(
            result.cpu().double(), want.double(), rtol=tolerance, atol=tolerance
        )

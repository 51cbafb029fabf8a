"""Holds a variant of the estimators' Triton kernel against torch operations, on one device."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.kernels import scan_card, scan_torch

_FLAGS = ("done", "terminated", "truncated", "step_mask")
_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-10}


def agrees(variant: scan_card.Variant, device: torch.device) -> bool:
    """Whether both give the same, on steps that fill more than one tile and one span."""
    loop, columns, dtype, types = variant
    shape = (2, 5 * scan_card.TILE // columns + 3, columns // 2 + 1)
    dim = None if loop == "td0" else 1
    rng = np.random.default_rng(0)
    inputs = {
        name: 0.95 if kind is None else _drawn(name, kind, shape, rng).to(device)
        for name, kind in types
    }
    strides = tuple(x.stride() for x in inputs.values() if isinstance(x, Tensor))
    plan = scan_card.plan_for(shape, dim, strides, columns)
    assert plan is not None
    ours = scan_card.run(loop, inputs, plan, shape, dtype, device)
    theirs = _twin(loop, inputs, dim, torch.promote_types(dtype, torch.float32))
    close = partial(torch.allclose, rtol=_TOLERANCES[dtype], atol=_TOLERANCES[dtype])
    return all(close(a.to(b.dtype), b) for a, b in zip(ours, theirs, strict=True))


def _drawn(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], rng: np.random.Generator
) -> Tensor:
    values: np.ndarray = rng.random(shape)
    if name == "stream":
        values = np.arange(shape[-1]) % 2 + np.zeros(shape)
    elif name in _FLAGS:
        values = (values < 0.02) ^ (name == "step_mask")
    elif not dtype.is_floating_point:
        values = values < 0.9
    elif name in ("gamma", "lmbda"):
        values = (1 - values / 10) * (values > 0.01)
    return torch.from_numpy(values).to(dtype)


def _twin(loop: str, inputs: scan_card.Inputs, dim: int | None, dtype: torch.dtype) -> list[Tensor]:
    given: dict[str, Any] = {
        name: x.to(torch.bool if name in _FLAGS else dtype) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }
    gamma, reward = given["gamma"], given["reward"]
    next_value, value = given.get("next_state_value", 0.0), given.get("state_value", 0.0)
    if dim is None:
        flags = given["done"], given["terminated"]
        return scan_torch.td0(gamma, *flags, reward, next_value, value, dim)
    scan = scan_torch.scan_by_doubling  # any other scan may be the kernel
    if loop == "scan":
        return [scan(reward, gamma, dim)]
    terminated, truncated, mask = map(given.get, _FLAGS[1:])
    flags = scan_torch.merge_flags(given["done"], terminated, truncated, mask, dim)
    step = (*flags, reward, next_value, value)
    if loop == "vtrace":
        names = ("log_pi", "log_mu", "rho_thresh", "c_thresh")
        rho, trace = scan_torch.clip_ratios(*(given[name] for name in names))
        return scan_torch.vtrace(gamma, *step, rho, trace, dim, scan)
    results = getattr(scan_torch, loop)(gamma, given["lmbda"], *step, dim, scan)
    return results if mask is None else [x * mask for x in results]

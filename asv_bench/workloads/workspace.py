"""A rollout that sets a [16, 17] value at each step and then reads the whole variable."""

import torch

import rlstore
from asv_bench.workloads import Operation

LENGTHS = [200, 2_000]


def value(device: str = "cpu") -> torch.Tensor:
    return torch.randn(16, 17, generator=torch.Generator().manual_seed(0)).to(device)


def rollout(length: int, device: str = "cpu") -> Operation:
    """One call is `length` steps, from an empty workspace, so its growth is paid for."""
    observation, make = value(device), rlstore.Workspace

    def run() -> None:
        workspace = make()
        for t in range(length):
            workspace.set("obs", t, observation)
            workspace["obs"]

    return run

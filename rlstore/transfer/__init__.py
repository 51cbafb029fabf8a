"""Moves the rows of a chosen set of columns in one call. Every read and write of items does."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from rlstore.columns.column import Readable
from rlstore.kernels import fused
from rlstore.memory.base import Memory
from rlstore.transfer.base import Transfer
from rlstore.transfer.host import HostTransfer

C = TypeVar("C", bound=Readable)


def transfer_for(memory: Memory, columns: Sequence[C]) -> Transfer[C]:
    """The fastest transfer for these columns of `memory`."""
    if memory.device is None:
        if memory.in_ram or not memory.is_mapped:
            return HostTransfer(memory, columns)
        from rlstore.transfer.paged import PagedTransfer

        return PagedTransfer(memory, columns)
    if not has_kernels(memory.device):
        from rlstore.transfer.operations import TorchTransfer

        return TorchTransfer(memory, columns)
    from rlstore.transfer.card import CardTransfer

    return CardTransfer(memory, columns)


def has_kernels(device: torch.device | None) -> bool:
    """Whether rows on `device` are moved by a Triton kernel."""
    return device is not None and fused.usable(_check, device)


def _check(device: torch.device) -> bool:
    from rlstore.transfer.twins import agree

    return agree(device)

"""Holds each way in which the Triton kernel moves rows against torch operations, on one device."""

import numpy as np
import torch

from rlstore.columns.pool import Pool
from rlstore.columns.table import Table
from rlstore.kernels.fused import moves
from rlstore.kernels.fused.uniform import expected_slots
from rlstore.memory.base import DeviceMemory
from rlstore.schema.parts import Part, Payload, Rows, same_rows, uploaded
from rlstore.transfer.base import StagedRows, Undrawn
from rlstore.transfer.card import CardTransfer
from rlstore.transfer.operations import TorchTransfer

_CAPACITY, _COUNT = 300, 200  # so that a column takes several programs
_PARTS = [Part((width,), torch.uint8) for width in (160, 24, 28, 6, 7)]  # one for each word
_POOLED = Part((3,), torch.uint8, 1)


def agree(device: torch.device) -> bool:
    """Whether the same writes, reads and draws give the same rows."""
    ours, theirs = (_script(kind, device) for kind in (CardTransfer, TorchTransfer))
    full = (_fills_a_launch(size, device) for size in moves.SIZES)
    return _equal(ours, theirs) and _draws(device) and _transposes(device) and all(full)


def _script(kind: type, device: torch.device) -> Payload:
    memory, rng = DeviceMemory(device), np.random.default_rng(0)
    memory.create("pool.values", (3 * _COUNT, 3), torch.uint8, on_host=False)
    pool = memory.change(lambda: Pool(memory, "pool", _CAPACITY, _POOLED))
    tables = memory.change(lambda: [Table(memory, f"{p.shape}", _CAPACITY, p) for p in _PARTS])
    transfer = kind(memory, [*tables, pool])

    def rows() -> StagedRows:
        extents = rng.integers(0, 5, (_COUNT, 1))
        payload: Payload = [rng.integers(256, size=(_COUNT, *p.shape), dtype="u1") for p in _PARTS]
        payload.append(Rows(rng.integers(256, size=(extents.sum(), 3), dtype="u1"), extents))
        *fixed, pooled = uploaded(payload, [*_PARTS, _POOLED], device)
        assert isinstance(pooled, Rows)
        return [*fixed, pool.stage(pooled)]

    transfer.write(_COUNT, rows(), _COUNT)
    transfer.scatter(slots := rng.permutation(_CAPACITY)[:_COUNT], rows())
    everything = transfer.gather(np.arange(_CAPACITY))[:-1]
    return everything + transfer.gather(slots[::-1].copy(), rng.random(_COUNT) < 0.1)


def _draws(device: torch.device) -> bool:
    memory, bounds = DeviceMemory(device), torch.zeros(3, dtype=torch.int64, device=device)
    table = memory.change(lambda: Table(memory, "numbers", _CAPACITY, Part((), torch.int64)))
    transfer, numbers = CardTransfer(memory, [table]), torch.arange(_CAPACITY, device=device)
    transfer.write(0, [numbers], _CAPACITY, (bounds.data_ptr(), 2**40, 2**40 + _COUNT))
    bounds[2] = 5
    lottery = (bounds.data_ptr(), _CAPACITY, -7, 1, bounds[2:].data_ptr())
    index = numbers.new_empty(2000)
    (found,) = transfer.gather(Undrawn(index, lottery))
    expected = expected_slots(2**40, 2**40 + _COUNT, _CAPACITY, -7, -4, len(index))
    return isinstance(found, torch.Tensor) and found.tolist() == index.tolist() == expected


def _transposes(device: torch.device) -> bool:
    source = torch.arange(6000, device=device).view(1000, 3, 2)
    target, plan = source.new_empty(3, 1000, 2), moves.Moves()
    plan.add(moves.TRANSPOSE, source.data_ptr(), target.data_ptr(), 3000, 16, 3)
    plan.run(device)
    return torch.equal(target, source.transpose(0, 1))


def _fills_a_launch(size: int, device: torch.device) -> bool:
    """Each size of launch is a kernel of its own, which takes that many moves."""
    source = torch.arange(1, size * size + 1, device=device).view(size, size)
    target, plan = torch.zeros_like(source), moves.Moves()
    for i in range(size):
        plan.add(moves.COPY, source[i].data_ptr(), target[i].data_ptr(), i + 1, 8)
    plan.run(device)
    return torch.equal(target, source.tril())


def _equal(ours: Payload, theirs: Payload) -> bool:
    return all(same_rows(a, b).all() for a, b in zip(ours, theirs, strict=True))

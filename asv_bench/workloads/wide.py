"""Large batches: steps of 4,096 streams with 100 observations, and whole Atari frame stacks."""

from functools import cache
from itertools import cycle
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation

STREAMS, PERIOD = 4_096, 8
SIZE, ATARI_SIZE = 1_000_000, 20_000
BATCHES = {"wide": 32_768, "Atari": 256}


@cache
def steps(device: str = "cpu") -> TensorDict:
    """`[PERIOD, STREAMS]` steps that come round to their start, so they can be written again."""
    torch.manual_seed(0)
    observation = torch.rand(PERIOD, STREAMS, 100)
    following = {
        "observation": observation.roll(-1, 0),
        "reward": torch.rand(PERIOD, STREAMS, 1),
        "done": torch.rand(PERIOD, STREAMS, 1) < 0.005,
    }
    data = {"observation": observation, "action": torch.rand(PERIOD, STREAMS, 29)}
    return TensorDict({**data, "next": following}, [PERIOD, STREAMS]).to(device)


def screens(device: str = "cpu") -> TensorDict:
    stacks = torch.randint(256, (2, 500, 4, 84, 84), dtype=torch.uint8)
    following = {"observation": stacks[1], "reward": torch.rand(500, 1)}
    return TensorDict({"observation": stacks[0], "next": following}, [500]).to(device)


def writes(data: str, device: str, timed: bool) -> list[TensorDict]:
    """What to write in turn. With `timed`, a step has a time dimension, and columns are streams."""
    if data == "Atari":
        return [screens(device)]
    if timed:
        return [step.refine_names("time", None) for step in steps(device).split(1)]
    return list(steps(device))


def full(
    data: str,
    n_step: int,
    device: str,
    size: int,
    library: ModuleType = rlstore,
    front: str = "ReplayBuffer",
) -> tuple[Any, Any]:
    """A full buffer, and the writes that follow."""
    options = {"n_step": n_step, "gamma": 0.99} if n_step > 1 else {}
    buffer = getattr(library, front)(
        storage=library.LazyTensorStorage(size, device=device), batch_size=BATCHES[data], **options
    )
    following = cycle(writes(data, device, library is rlstore))
    while len(buffer) < size:
        buffer.extend(next(following))
    return buffer, following


def columns(data: str, device: str, size: int) -> list[torch.Tensor]:
    """The same items as bare tensors."""
    rows = writes(data, device, False)[0]
    return [leaf[torch.arange(size) % len(rows)] for leaf in rows.values(True, True)]


def on_threads(threads: int, operation: Operation) -> Operation:
    def run() -> object:
        torch.set_num_threads(threads)
        try:
            return operation()
        finally:
            torch.set_num_threads(1)

    return run


def sample(data: str, n_step: int, device: str, size: int, **peer: Any) -> Operation:
    return full(data, n_step, device, size, **peer)[0].sample


def write(n_step: int, device: str, size: int, **peer: Any) -> Operation:
    buffer, following = full("wide", n_step, device, size, **peer)
    return lambda: buffer.extend(next(following))


def write_and_sample(device: str, size: int) -> Operation:
    buffer, following = full("wide", 3, device, size)
    return lambda: (buffer.extend(next(following)), buffer.sample())

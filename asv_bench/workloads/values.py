"""Steps as people have them: with a tuple, a None, a record, a chat, or a batch of agents."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict

import rlstore
from asv_bench.workloads import Operation, buffers

SIZE = 2000


@dataclass
class Step:
    observation: np.ndarray
    reward: float


_VECTOR = np.zeros(17, np.float32)
_CHAT = [{"role": role, "content": "word " * 100} for role in ("user", "assistant") * 2]
ITEMS: dict[str, Callable[[], object]] = {
    "plain": lambda: {"observation": _VECTOR, "reward": 1.0},
    "tuple": lambda: {"observation": (_VECTOR, np.zeros((8, 8), np.uint8)), "reward": 1.0},
    "none": lambda: {"observation": _VECTOR, "reward": 1.0, "hidden": None},
    "dataclass": lambda: Step(_VECTOR, 1.0),
    "string": lambda: {"prompt": "word " * 400, "reward": 1.0},
    "chat": lambda: {"messages": _CHAT, "reward": 1.0},
    "agents": lambda: TensorDict(agents=TensorDict(x=torch.zeros(3, 17), batch_size=[3])),
}


def _filled(kind: str) -> rlstore.ReplayBuffer:
    options = {"keep_batch_dims": True} if kind == "agents" else {}
    storage = rlstore.LazyTensorStorage(SIZE, **options)
    buffer = rlstore.ReplayBuffer(storage=storage, batch_size=buffers.BATCH)
    buffer.extend([ITEMS[kind]()] * SIZE)
    return buffer


def add(kind: str) -> Operation:
    buffer, item = _filled(kind), ITEMS[kind]()
    return lambda: buffer.add(item)


def sample(kind: str) -> Operation:
    return _filled(kind).sample


def anneal(size: int) -> Operation:
    """Give `alpha` a new value, in a full prioritized buffer."""
    sampler = rlstore.PrioritizedSampler()
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(size), sampler=sampler)
    buffer.extend({"td_error": torch.rand(size)})

    def run() -> None:
        buffer.sampler.alpha = 1.1 - sampler.alpha

    return run

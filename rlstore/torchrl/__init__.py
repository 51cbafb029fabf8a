"""Buffers, storages, samplers and writers with TorchRL's names, arguments and meanings.

A script moves by importing them from here. This doesn't import TorchRL.
"""

from rlstore.errors import UnsupportedError
from rlstore.samplers.slot_passes import SamplerWithoutReplacement
from rlstore.samplers.trajectory_slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rlstore.samplers.uniform import RandomSampler
from rlstore.torchrl.advice import CLASSES
from rlstore.torchrl.buffers import (
    PrioritizedReplayBuffer,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlstore.torchrl.parts import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
)

__all__ = [
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
]


def __getattr__(name: str) -> object:
    if name in CLASSES:  # an import would replace the words of an AttributeError with its own
        raise UnsupportedError(f"rlstore has no {name}. {CLASSES[name]}")
    raise AttributeError(f"module 'rlstore.torchrl' has no attribute {name!r}")

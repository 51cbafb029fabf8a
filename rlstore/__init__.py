"""Workspaces and replay buffers for PyTorch reinforcement learning.

Names resolve on first use, so importing this module loads neither torch nor Numba.
"""

import importlib

__version__ = "0.1.0.dev0"

TYPE_CHECKING = False  # type checkers take this as True; `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from rlstore import errors, ragged
    from rlstore.buffer.presets import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
    from rlstore.buffer.replay import ReplayBuffer
    from rlstore.errors import Error
    from rlstore.ragged.tensor import Ragged
    from rlstore.samplers.passes import SamplerWithoutReplacement
    from rlstore.samplers.prioritized import PrioritizedSampler
    from rlstore.samplers.uniform import RandomSampler
    from rlstore.storage.presets import LazyMemmapStorage, LazyTensorStorage, ListStorage
    from rlstore.workspace.core import Workspace

_SUBMODULES = ("errors", "ragged")
_HOMES = {
    "Error": "errors",
    "LazyMemmapStorage": "storage.presets",
    "LazyTensorStorage": "storage.presets",
    "ListStorage": "storage.presets",
    "PrioritizedSampler": "samplers.prioritized",
    "Ragged": "ragged.tensor",
    "RandomSampler": "samplers.uniform",
    "ReplayBuffer": "buffer.replay",
    "SamplerWithoutReplacement": "samplers.passes",
    "TensorDictPrioritizedReplayBuffer": "buffer.presets",
    "TensorDictReplayBuffer": "buffer.presets",
    "Workspace": "workspace.core",
}

__all__ = [
    "Error",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedSampler",
    "Ragged",
    "RandomSampler",
    "ReplayBuffer",
    "SamplerWithoutReplacement",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "Workspace",
    "errors",
    "ragged",
]


def __getattr__(name: str) -> "Any":
    if name in _SUBMODULES:
        return importlib.import_module(f"rlstore.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rlstore' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"rlstore.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)

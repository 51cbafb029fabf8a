"""Workspaces and replay buffers for PyTorch reinforcement learning.

Names resolve on first use, so importing this module loads neither torch nor Numba.
"""

import importlib

__version__ = "0.2.0"

TYPE_CHECKING = False  # type checkers take this as True; `typing` is slow to import
if TYPE_CHECKING:
    from rlstore import datasets, distributed, errors, losses, ragged, returns, tokens
    from rlstore import sb3 as sb3
    from rlstore import torchrl as torchrl
    from rlstore.buffer.hindsight import Hindsight
    from rlstore.buffer.mixture import Mixture
    from rlstore.buffer.presets import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
    from rlstore.buffer.replay import ReplayBuffer
    from rlstore.collect.collector import Collector, rollout
    from rlstore.errors import Error
    from rlstore.loading import load
    from rlstore.ragged.tensor import Ragged
    from rlstore.returns.gae import GAE
    from rlstore.returns.lives import per_agent
    from rlstore.returns.step import step_mdp
    from rlstore.samplers.custom import Sampler
    from rlstore.samplers.episodes import EpisodeSampler
    from rlstore.samplers.fifo import FifoSampler
    from rlstore.samplers.groups import GroupSampler
    from rlstore.samplers.passes import SamplerWithoutReplacement
    from rlstore.samplers.prioritized import PrioritizedSampler
    from rlstore.samplers.slices import PrioritizedSliceSampler, SliceSampler
    from rlstore.samplers.uniform import RandomSampler
    from rlstore.storage.presets import LazyMemmapStorage, LazyTensorStorage, ListStorage
    from rlstore.workspace.core import Workspace

_SUBMODULES = ("datasets", "distributed", "errors", "losses", "ragged", "returns", "tokens")
# These aren't in `__all__`: one needs an extra, and the other would hide TorchRL itself.
_ADAPTERS = ("sb3", "torchrl")
_HOMES = {
    "Collector": "collect.collector",
    "EpisodeSampler": "samplers.episodes",
    "Error": "errors",
    "FifoSampler": "samplers.fifo",
    "GAE": "returns.gae",
    "GroupSampler": "samplers.groups",
    "Hindsight": "buffer.hindsight",
    "LazyMemmapStorage": "storage.presets",
    "LazyTensorStorage": "storage.presets",
    "ListStorage": "storage.presets",
    "Mixture": "buffer.mixture",
    "PrioritizedSampler": "samplers.prioritized",
    "PrioritizedSliceSampler": "samplers.slices",
    "Ragged": "ragged.tensor",
    "RandomSampler": "samplers.uniform",
    "ReplayBuffer": "buffer.replay",
    "Sampler": "samplers.custom",
    "SamplerWithoutReplacement": "samplers.passes",
    "SliceSampler": "samplers.slices",
    "TensorDictPrioritizedReplayBuffer": "buffer.presets",
    "TensorDictReplayBuffer": "buffer.presets",
    "Workspace": "workspace.core",
    "load": "loading",
    "per_agent": "returns.lives",
    "rollout": "collect.collector",
    "step_mdp": "returns.step",
}

__all__ = [
    "GAE",
    "Collector",
    "EpisodeSampler",
    "Error",
    "FifoSampler",
    "GroupSampler",
    "Hindsight",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "Mixture",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "Ragged",
    "RandomSampler",
    "ReplayBuffer",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "Workspace",
    "datasets",
    "distributed",
    "errors",
    "load",
    "losses",
    "per_agent",
    "ragged",
    "returns",
    "rollout",
    "step_mdp",
    "tokens",
]


def __getattr__(name: str) -> object:
    if name in _SUBMODULES + _ADAPTERS:
        return importlib.import_module(f"rlstore.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rlstore' has no attribute {name!r}")
    from rlstore.lazy import Deferred

    value = getattr(Deferred(f"rlstore.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)

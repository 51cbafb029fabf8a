"""Buffers and collectors across the machines of a Ray cluster. Ray is imported at first use."""

from rlstore.distributed.buffer import RayReplayBuffer
from rlstore.distributed.collector import RayCollector
from rlstore.distributed.fleet import LostShardError
from rlstore.distributed.local import init_local

__all__ = ["LostShardError", "RayCollector", "RayReplayBuffer", "init_local"]

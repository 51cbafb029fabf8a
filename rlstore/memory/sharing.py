"""Memory that processes can share."""

from rlstore.memory.arena import Arena
from rlstore.memory.base import Memory
from rlstore.memory.mapped import MappedMemory
from rlstore.system import require_posix


def shared_memory(like: Memory | None = None) -> Memory:
    """`like` itself if it is made of files, and otherwise a new and empty file in RAM."""
    require_posix("A shared buffer", "Leave shared=True out, and use threads or Ray.")
    return (like if isinstance(like, MappedMemory) else Arena(on_disk=False)).shared()

"""Stops a storage from filling past the memory limit of its container or job."""

import math
from collections.abc import Iterable

from rlstore.arguments import warn
from rlstore.memory.base import Memory
from rlstore.schema.parts import Rows
from rlstore.system.limits import memory_limit

_MOST_UNSEEN = 4096  # ragged items between two looks, since their sizes can only be guessed


class Filling:
    """Claims memory for slots before they are first written, many slots at a time.

    Columns take their memory only as they fill. A write must call `admit` first if it uses a slot
    at or above `claimed`. Without a limit, and once the storage has been full, no write does.
    """

    def __init__(self, memory: Memory, capacity: int, item_bytes: int) -> None:
        """`item_bytes` is the size of an item without its ragged rows."""
        self._memory, self._capacity, self._item_bytes = memory, capacity, item_bytes
        self.claimed = 0  # slots, which stay in memory when the storage is emptied
        self._is_first = True

    def admit(self, rows: Iterable[object], count: int, filled: int, stop: int) -> None:
        """Refuse `count` items if they would pass the limit. `rows` are their parts.

        The slots below `filled` are in use now, and those below `stop` will be.
        """
        self.claimed = max(self.claimed, filled)
        if stop > self.claimed:
            ragged = [part.values.nbytes for part in rows if isinstance(part, Rows)]
            each = max(self._item_bytes + sum(ragged) // count, 1)
            held = self.claimed * self._item_bytes
            spare = self._memory.claim((stop - self.claimed) * each, held)
            if self._is_first and spare < math.inf:
                self._is_first = False
                self._warn_if_too_large(each)
            guessed = ragged and spare < math.inf
            most = min(stop, _MOST_UNSEEN) if guessed else self._capacity
            self.claimed = min(stop + int(min(spare / each, most)), self._capacity)

    def _warn_if_too_large(self, item_bytes: int) -> None:
        capacity = self._capacity
        if self._memory.fits((capacity - self.claimed) * item_bytes):
            return
        warn(
            f"{capacity:,} such items take about {capacity * item_bytes:,} bytes, which is more "
            f"than is left of this process's memory limit (cgroup) of {memory_limit():,}. The "
            "write that would pass the limit will be refused.\n"
            "Raise the limit, lower max_size, or use a LazyMemmapStorage on a disk."
        )

"""A value as several byte strings of one size, with one copy of its arrays on each side.

Ray puts any argument or answer over 100 kB in its object store, whose fixed cost is most of the
time of a batch. So one of middling size goes as several small ones, which travel in one message.
"""

import math
import pickle
from collections.abc import Sequence
from typing import Any

CHUNK_BYTES, MAX_CHUNKS = 90_000, 20
_ALIGN = 16


def chunks_for(nbytes: float) -> int:
    """How many chunks a value of about this size is best sent in. With 1 it is sent as it is."""
    count = math.ceil(nbytes / CHUNK_BYTES)
    return count if 1 < count <= MAX_CHUNKS else 1


def cut(value: object, count: int) -> list[bytes]:
    """The arrays end to end, then the pickle that refers to them, then the length of that."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(value, 5, buffer_callback=arrays.append)
    views = [array.raw() for array in arrays]
    tail = pickle.dumps((rest, [len(view) for view in views]))
    views = [each for view in views for each in (view, memoryview(bytes(-len(view) % _ALIGN)))]
    views.append(memoryview(tail + len(tail).to_bytes(8, "little")))
    size = -(-sum(map(len, views)) // count)
    chunks: list[list[memoryview]] = [[] for _ in range(count)]
    position = 0
    for view in views:
        while view:
            room = size - position % size
            chunks[position // size].append(view[:room])
            position, view = position + min(room, len(view)), view[room:]
    return [b"".join(chunk) for chunk in chunks]


def joined(chunks: Sequence[bytes], room: memoryview | None = None) -> Any:
    """Undo `cut`. The arrays are views of `room` if they fit there, else of one new block."""
    if room is None or sum(map(len, chunks)) > len(room):
        data = memoryview(bytearray().join(chunks))
    else:
        end = 0
        for chunk in chunks:
            room[end : (end := end + len(chunk))] = chunk
        data = room[:end]
    rest, sizes = pickle.loads(data[-8 - int.from_bytes(data[-8:], "little") : -8])
    views, position = [], 0
    for size in sizes:
        views.append(data[position : position + size])
        position += size + -size % _ALIGN
    return pickle.loads(rest, buffers=views)

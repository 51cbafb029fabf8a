"""A value as several byte strings of one size, with one copy of its arrays on each side."""

import pickle
from typing import Any

_ALIGN = 16


def cut(value: Any, count: int) -> list[bytes]:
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


def joined(chunks: list[bytes]) -> Any:
    """Undo `cut`. The arrays are views of one new block of memory."""
    data = memoryview(bytearray().join(chunks))
    rest, sizes = pickle.loads(data[-8 - int.from_bytes(data[-8:], "little") : -8])
    views, position = [], 0
    for size in sizes:
        views.append(data[position : position + size])
        position += size + -size % _ALIGN
    return pickle.loads(rest, buffers=views)

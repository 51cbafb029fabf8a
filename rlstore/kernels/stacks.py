"""The compiled loops that interleave the frames of stacks, and take them apart again.

A stack is `[runs, frames, words]`, and its frames apart are `[frames, runs, words]`. Both arrays
are flat, and hold any number of stacks. `frames` and `words` come as the lengths of two tuples:
a tuple's length is part of its type, so each layout gets its own unrolled, vectorised loop.
"""

import numpy as np

from rlstore.kernels.jit import compiled


@compiled
def join(
    apart: np.ndarray, runs: int, frames: tuple[int, ...], words: tuple[int, ...], out: np.ndarray
) -> None:
    """Interleave the frames of `apart` into the stacks of `out`."""
    depth, width, count = np.uint64(len(frames)), np.uint64(len(words)), np.uint64(runs)
    size = runs * len(frames) * len(words)
    for start in range(0, len(out), size):
        source, stack = apart[start : start + size], out[start : start + size]
        for run in range(count):
            for frame in range(depth):
                for word in range(width):
                    value = source[(frame * count + run) * width + word]
                    stack[(run * depth + frame) * width + word] = value


@compiled
def part(
    stacks: np.ndarray, runs: int, frames: tuple[int, ...], words: tuple[int, ...], out: np.ndarray
) -> None:
    """Undo `join`."""
    depth, width, count = np.uint64(len(frames)), np.uint64(len(words)), np.uint64(runs)
    size = runs * len(frames) * len(words)
    for start in range(0, len(out), size):
        stack, apart = stacks[start : start + size], out[start : start + size]
        for run in range(count):
            for frame in range(depth):
                for word in range(width):
                    value = stack[(run * depth + frame) * width + word]
                    apart[(frame * count + run) * width + word] = value

"""The compiled loops of `sb3.planes`: storing one step of every environment, and transposing."""

import numpy as np

from rlstore.kernels.intrinsics import copy_bytes, same_bytes
from rlstore.kernels.jit import compiled

USED, FREE, SHIFT = range(3)  # the counters of a pool


@compiled
def store(
    pool: np.ndarray,
    uses: np.ndarray,
    free: np.ndarray,
    counters: np.ndarray,
    table: np.ndarray,
    row: int,
    observation: np.ndarray,
    following: np.ndarray,
) -> None:
    """Make `table[row]` name the planes of two observations, each the bytes of `[envs, depth]`.

    A plane is compared with the one that it would be in an unbroken episode, and then with the
    others of its step. Only if all differ does it take a place in `pool`. Plane 0 is all zeros and
    is never freed. A second run leaves the same contents.
    """
    envs, depth = table.shape[1], table.shape[2] // 2
    width, before = len(pool) // len(uses), table[row - 1]
    for plane in table[row].ravel():
        if plane:
            uses[plane] -= 1
            if not uses[plane]:
                free[counters[FREE]] = plane
                counters[FREE] += 1
    table[row] = 0
    for env in range(envs):
        own = table[row, env]
        for place in range(2 * depth):
            given = observation if place < depth else following
            start = (env * depth + place % depth) * width
            likely = place - depth + counters[SHIFT]
            if place < depth:
                plane = before[env, depth + place]
            else:
                plane = own[likely] if likely < depth else 0
            if not same_bytes(pool, plane * width, given, start, width):
                plane = -1
                for other in range(place):
                    if same_bytes(pool, own[other] * width, given, start, width):
                        plane = own[other]
                        if place == depth:
                            counters[SHIFT] = other
                        break
            if plane < 0:
                if counters[FREE]:
                    counters[FREE] -= 1
                    plane = free[counters[FREE]]
                elif counters[USED] < len(uses):
                    plane = counters[USED]
                    counters[USED] += 1
                else:
                    raise IndexError("the pool of planes is full")
                copy_bytes(pool, plane * width, given, start, width)
            own[place] = plane
            if plane:
                uses[plane] += 1


@compiled
def split_fours(pixels: np.ndarray, out: np.ndarray) -> None:
    """Transpose rows of bytes from `[n, 4]` to `[4, n]`.

    Each pixel is read as a little-endian word, since the loop is then compiled to vectors.
    """
    size = pixels.shape[1] // 4
    for row in range(len(pixels)):
        words = pixels[row].view(np.uint32)
        for channel in range(4):
            plane, shift = out[row, channel * size : (channel + 1) * size], np.uint32(8 * channel)
            for at in range(size):
                plane[at] = np.uint32(words[at] >> shift)


@compiled
def join_fours(pool: np.ndarray, planes: np.ndarray, out: np.ndarray) -> None:
    """Undo `split_fours`, for the `[n, 4]` `planes` of a pool whose rows are planes."""
    for row in range(len(planes)):
        a, b = pool[planes[row, 0]], pool[planes[row, 1]]
        c, d = pool[planes[row, 2]], pool[planes[row, 3]]
        words = out[row].view(np.uint32)
        for at in range(len(a)):
            low, high = np.uint32(a[at]) | b[at] << 8, np.uint32(c[at]) | d[at] << 8
            words[at] = np.uint32(low | high << 16)

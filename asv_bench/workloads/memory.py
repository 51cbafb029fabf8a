"""Bytes that a buffer holds, beside the bytes of the data in it."""

import numpy as np

from asv_bench.workloads import control, graphs


def dense(sampler: str) -> tuple[int, int]:
    """Bytes held and payload of the full control buffer."""
    payload = control.steps().bytes() * (control.SIZE // control.CHUNK)
    return control.full(sampler).nbytes, payload


def ragged(storage: str, size: int = graphs.SIZE) -> tuple[int, int]:
    """Bytes held after ten laps of a ring of graphs, and the largest live payload so far."""
    buffer, pool, rng = graphs.empty(storage, size=size), graphs.items(), np.random.default_rng(0)
    sizes = np.array([sum(leaf.nbytes for leaf in graph.values()) for graph in pool])
    order = rng.integers(len(pool), size=10 * size)
    for chosen in order.reshape(-1, 250):
        buffer.extend([pool[i] for i in chosen.tolist()])
    written = np.concatenate([[0], sizes[order].cumsum()])[::250]  # after each write
    lap = size // 250
    return buffer.nbytes, int((written[lap:] - written[:-lap]).max())

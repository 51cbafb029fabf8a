"""Buffers for tests of values, and every way in which a buffer's items are carried elsewhere."""

import pickle

import rlstore
from tests.buffer.support import storage


def buffer(kind="tensor", size=10, sampler=None, **options):
    return rlstore.ReplayBuffer(storage=storage(kind, size, **options), sampler=sampler)


def copies(write, folder, **options):
    """A buffer that `write` has filled, and what a checkpoint, a pickle and a live folder keep."""
    rb = buffer(**options)
    write(rb)
    rb.save(folder / "saved")
    with buffer("memmap", scratch_dir=folder / "live", **options) as live:
        write(live)
    return [
        rb,
        rlstore.load(folder / "saved"),
        rlstore.load(folder / "saved", max_size=20),
        pickle.loads(pickle.dumps(rb)),
        buffer("memmap", scratch_dir=folder / "live", resume=True),
    ]

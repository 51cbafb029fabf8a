"""Fills and samples a memmap buffer several times larger than the memory allowed to its process.

python -m tests.disk.large --megabytes 8000 --allowed 200

The limit is Linux's RLIMIT_DATA, on all of the process's private memory. The page cache isn't
under it, so the buffer's files are dropped from that before the samples are drawn.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import rlstore

WRITE, ITEM_BYTES = 128, 16_384  # on average


def items(first):
    numbers = np.arange(first, first + WRITE)
    rows = [torch.full((number % 129, 16), number) for number in numbers.tolist()]
    return {"number": numbers, "dense": numbers[:, None].repeat(1024, 1), "rows": rows}


def check(batch):
    numbers, rows = batch["number"], batch["rows"]
    assert torch.equal(batch["dense"], numbers[:, None].expand(-1, 1024))
    assert torch.equal(rows.offsets().diff(), numbers % 129)
    assert (rows.values() == numbers.repeat_interleave(numbers % 129)[:, None]).all()


def open_buffer(folder, size):
    storage = rlstore.LazyMemmapStorage(size, scratch_dir=folder, resume=True)
    return rlstore.ReplayBuffer(storage=storage, sampler=rlstore.PrioritizedSampler())


def private_bytes():
    return int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024


def run(folder, nbytes, allowed):
    with open_buffer(folder / "warm", WRITE) as rb:
        rb.extend(items(0))
        check(rb.sample(8))
    limit = private_bytes() + allowed
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        np.ones(2 * allowed, np.uint8)
    except MemoryError:
        pass
    else:
        raise AssertionError("this system doesn't enforce the limit")

    size, start = nbytes // ITEM_BYTES, time.perf_counter()
    with open_buffer(folder / "large", size) as rb:
        for first in range(0, size, WRITE):
            rb.extend(items(first))
        held = rb.nbytes
    for path in (folder / "large").iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    filled = time.perf_counter()
    with open_buffer(folder / "large", size) as rb:
        assert len(rb) == size
        for _ in range(20):
            check(rb.sample(256))
    print(
        f"{size:,} items in {held / 1e6:,.0f} MB, with {limit / 1e6:,.0f} MB allowed, of which "
        f"{allowed / 1e6:,.0f} MB were free: filled in {filled - start:.0f} s, then 20 batches of "
        f"256 from disk in {time.perf_counter() - filled:.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=8000, help="of items")
    parser.add_argument("--allowed", type=int, default=200, help="megabytes beyond the imports")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), flags.megabytes * 10**6, flags.allowed * 10**6)

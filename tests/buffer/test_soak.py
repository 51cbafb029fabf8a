"""A shared, prioritized, ragged memmap buffer under two writers and a learner, for ten minutes."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.buffer.support import buffer
from tests.support import started

SECONDS, READINGS, SIZE = 600, 20, 20_000

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def write(rb, seed):
    rng = np.random.default_rng(seed)
    while True:
        sizes = rng.integers(0, 60, rng.integers(1, 9))
        rb.extend({"size": sizes, "nodes": [torch.full((n, 16), n) for n in sizes.tolist()]})


def usage(pid):
    """Bytes of heap, open files and mappings."""
    folder = Path("/proc", str(pid))
    heap = int((folder / "status").read_text().split("RssAnon:")[1].split()[0]) * 1024
    return heap, len(os.listdir(folder / "fd")), (folder / "maps").read_text().count("\n")


def test_memory_and_open_files_stay_flat(tmp_path):
    options = {"scratch_dir": tmp_path, "ragged": ["nodes"], "shared": True, "batch_size": 64}
    readings, batches = [], 0
    with buffer("memmap", "prioritized", SIZE, samples_per_insert=4, **options) as rb:
        writers = [started(write, rb, seed) for seed in range(2)]
        try:
            for _ in range(READINGS):
                deadline = time.monotonic() + SECONDS / READINGS
                while time.monotonic() < deadline:
                    batch = rb.sample(timeout=60)
                    sizes = batch["size"]
                    assert torch.equal(
                        batch["nodes"].values()[:, 0], sizes.repeat_interleave(sizes)
                    )
                    rb.update_tensordict_priority(batch.set("td_error", torch.rand(64)))
                    batches += 1
                on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
                used = np.sum([usage(pid) for pid in (os.getpid(), *(w.pid for w in writers))], 0)
                readings.append([*used.tolist(), on_disk])
        finally:
            for writer in writers:
                writer.kill()
    early, late = readings[READINGS // 4], np.max(readings[READINGS // 4 :], 0).tolist()
    print(f"{batches:,} batches; heap, files, mappings and disk: {early}, then at most {late}")
    assert batches * 16 > 10 * SIZE, "the ring didn't turn ten times"
    assert late[0] < early[0] + 10e6 and late[1] <= early[1] and late[2] <= early[2] + 10
    assert late[3] <= 1.5 * early[3]

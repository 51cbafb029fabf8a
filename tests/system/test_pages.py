"""A memmap that isn't in the page cache is read in large pieces, not a fault for each page."""

import mmap
import os
import resource
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import rlstore
from tests.buffer.support import buffer, snapshot, step

pytestmark = pytest.mark.linux
SIZE, WIDTH = 256, 32_768
PAGES = SIZE * WIDTH // mmap.PAGESIZE
LAYOUTS = {"dense": {}, "ragged": {"ragged": ["pixels"]}, "dedupe": {"dedupe": ["pixels"]}}


def picture(number, width=WIDTH):
    one = step(number, pixels=torch.full((width,), number % 256, dtype=torch.uint8))
    one["next"]["pixels"] = one["pixels"] + 1
    return one


@contextmanager
def counted():
    """How often the body waited for one page, and how many pages it read."""
    count, before = SimpleNamespace(), resource.getrusage(resource.RUSAGE_SELF)
    yield count
    after = resource.getrusage(resource.RUSAGE_SELF)
    count.waits = after.ru_majflt - before.ru_majflt
    count.pages = (after.ru_inblock - before.ru_inblock) * 512 // mmap.PAGESIZE


def evict(rb, folder):
    for array in rb._core.storage.memory.blocks.values():
        array.base.madvise(mmap.MADV_DONTNEED)
    for path in folder.glob("*.npy"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def cold(tmp_path):
    def make(layout):
        rb = buffer("memmap", size=SIZE, scratch_dir=tmp_path / "live", **LAYOUTS[layout])
        for first in range(0, 3 * SIZE, 64):  # so that pools have wrapped
            rb.extend([picture(n) for n in range(first, first + 64)])
        rb.save(tmp_path / "warm")
        evict(rb, tmp_path / "live")
        with counted() as count:
            rb[0]
        if not count.pages:
            pytest.skip("the temporary folder isn't on a disk")
        return rb

    return make


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_reads_ahead_and_later_reads_dont(cold, tmp_path, layout):
    rb = cold(layout)
    with counted() as count:
        rb.save(tmp_path / "saved")
    assert count.pages > PAGES * 0.9 and count.waits < count.pages / 8
    assert snapshot(rlstore.load(tmp_path / "saved")) == snapshot(rlstore.load(tmp_path / "warm"))
    evict(rb, tmp_path / "live")
    with counted() as count:
        rb[100]
    assert count.pages < 2 * WIDTH / mmap.PAGESIZE + 20


def test_a_pool_that_grows_reads_ahead(cold):
    rb = cold("ragged")
    with counted() as count:
        rb.add(picture(0, SIZE * WIDTH))
    assert count.pages > 1.8 * PAGES and count.waits < count.pages / 8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_write_reads_ahead(cold, layout):
    rb, items = cold(layout), [picture(n) for n in range(3 * SIZE, 3 * SIZE + 64)]
    with counted() as count:
        slots = rb.extend(items)
    assert count.pages > PAGES / 8 and count.waits < count.pages / 8
    assert rb[int(slots[-1])]["pixels"].equal(items[-1]["pixels"])

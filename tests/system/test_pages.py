"""A memmap that isn't in the page cache is read in large pieces, not a fault for each page."""

import mmap
import os
import resource
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlstore
from rlstore.system import pages
from rlstore.transfer import paged
from tests.buffer.support import buffer, items_of, numbers, snapshot, step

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
def requests(monkeypatch):
    """The stretches that the disk was asked for."""
    made, request = [], pages.request
    monkeypatch.setattr(pages, "request", lambda *these: (made.append(these), request(*these)))
    return made


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setattr(paged, "TRUST", 0)

    def make(layout, **options):
        options |= LAYOUTS[layout]
        rb = buffer("memmap", size=SIZE, scratch_dir=tmp_path / "live", **options)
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


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "gamma": 0.5}], ids=["plain", "n_step"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_asks_for_its_rows_at_once_and_for_no_others(
    cold, tmp_path, requests, layout, options
):
    rb = cold(layout, **options)
    warm = rlstore.load(tmp_path / "warm")
    rb.sample(32), warm.sample(32)  # the code that this needs may be on disk too
    rb[:], rb[:]  # then it is known to be in memory
    requests.clear()
    evict(rb, tmp_path / "live")
    with counted() as count:
        batch = rb.sample(32)
    wanted = 32 * 2 * WIDTH / mmap.PAGESIZE
    assert requests and wanted / 2 < count.pages < 1.3 * wanted
    assert count.waits < count.pages / 4
    assert items_of(batch) == items_of(warm.sample(32))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_in_memory_arent_asked_for(cold, requests, layout):
    rb = cold(layout)
    rb[:], rb[:]
    requests.clear()
    assert len(rb[:]) == SIZE and not len(rb[:0])
    assert not requests


def test_a_buffer_that_is_partly_in_memory_keeps_asking(cold, tmp_path):
    """The one row that is tried says that all is in memory, but the last gather said otherwise."""
    rb = cold("dense")
    rb[:], rb[:]
    evict(rb, tmp_path / "live")
    rb[:16]
    with counted() as count:
        rb[[*range(100, 164), 8]]
    assert count.pages > PAGES / 4 and count.waits < count.pages / 4


@pytest.mark.parametrize("together", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_writes_ask_for_the_rows_that_come_next(cold, monkeypatch, layout, together):
    monkeypatch.setattr(paged, "AHEAD", 1 << 20)
    rb, items = cold(layout), [picture(n) for n in range(3 * SIZE, 4 * SIZE + 44)]
    write = rb.extend if together > 1 else lambda some: rb.add(*some)
    with counted() as count:
        for first in range(0, len(items), together):
            write(items[first : first + together])
    assert count.pages > PAGES * 0.9 and count.waits < count.pages / 4
    assert sorted(numbers(rb[:])) == list(range(3 * SIZE + 44, 4 * SIZE + 44))


@pytest.mark.parametrize("width", [1, 100, 4096, 200_000])
@pytest.mark.parametrize("offset", [0, 128, 3 * 4096 + 64])
def test_the_pages_asked_for_are_those_of_the_stretches(tmp_path, monkeypatch, offset, width):
    asked = []

    class Recording(mmap.mmap):
        def madvise(self, advice, start=0, length=0):
            assert start % mmap.PAGESIZE == 0 and start < len(self) and length <= 128 << 10
            asked.extend(range(start // mmap.PAGESIZE, -(-(start + length) // mmap.PAGESIZE)))

    monkeypatch.setattr(mmap, "mmap", Recording)
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(offset + 50 * width)
        array = pages.map_array(file.fileno(), offset, (50, width), np.dtype(np.uint8))
    draw, header = partial(np.random.default_rng(0).integers, 0), offset % mmap.PAGESIZE
    for count, longest in [(0, 1), (1, 1), (3, 2), (9, 3), (4, 20), (2, 200)] * 5:
        starts, counts = draw(1000, size=count), draw(longest, size=count)
        asked.clear()
        pages.request(array, starts, counts)
        pages.touch(array, starts, counts)
        rows = {(start + i) % 50 for start, n in zip(starts, counts, strict=True) for i in range(n)}
        ends = [(header + row * width, header + (row + 1) * width - 1) for row in rows]
        spans = [range(first // mmap.PAGESIZE, last // mmap.PAGESIZE + 1) for first, last in ends]
        assert asked == sorted({page for span in spans for page in span})

"""The compiled loops, against slow and obvious code."""

import threading

import numpy as np
import pytest
import torch

import rlstore
from rlstore import jobs, kernels
from rlstore.memory.base import Memory
from rlstore.samplers.tree import MassTree
from rlstore.transfer import host
from tests.buffer.support import RAGGED, assert_whole, buffer, item


@pytest.mark.parametrize("capacity", [1, 15, 16, 255, 256, 5000])
def test_the_tree_draws_what_a_running_sum_does(capacity):
    memory, rng = Memory(), np.random.default_rng(capacity)
    tree = memory.change(lambda: MassTree(memory, capacity))
    masses = np.zeros(capacity)
    for count in (capacity, 3, 40):
        slots = rng.permutation(capacity)[:count]
        masses[slots] = rng.integers(0, 4, len(slots)) * 2.0 ** rng.integers(-9, 9, len(slots))
        masses[slots[0]] = 1
        tree.assign(slots, masses[slots])
        assert (tree.total, tree.most) == (masses.sum(), masses.max())
        assert tree.least == masses[masses > 0].min()
        uniforms = np.append(rng.random(500), [0, 1 - 2**-53])
        expected = masses.cumsum().searchsorted(uniforms * masses.sum(), "right")
        assert tree.draw(uniforms).tolist() == expected.tolist()
        assert masses[tree.draw(np.ones(1))] > 0


@pytest.mark.parametrize("width", [1, 63, 192, 193, 2049])
@pytest.mark.parametrize("offset", [0, 1, 40])
def test_streamed_rows_of_any_width_and_alignment(width, offset):
    rng = np.random.default_rng(0)
    table, slots = rng.integers(1, 256, (9, width), np.uint8), rng.integers(9, size=20)
    out = np.zeros(offset + 20 * width + 64, np.uint8)
    kernels.gather.stream_rows(table.ravel(), slots, width, out[offset:-64])
    assert np.array_equal(out[offset:-64], table[slots].ravel())
    assert not (out[:offset].any() or out[-64:].any())
    with pytest.raises(IndexError):
        kernels.gather.stream_rows(table.ravel(), np.array([9]), width, out)


@pytest.fixture
def small_jobs(monkeypatch):
    """Every copy counts as huge, and is cut into many jobs."""
    monkeypatch.setattr(kernels.gather, "STREAMING_PAYS", True)
    for name, value in {"_SMALL": 1, "LARGE": 1, "HUGE": 1, "JOB": 200, "_LONG_ROW": 8}.items():
        monkeypatch.setattr(host, name, value)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("kind", ["tensor", "memmap"])
def test_copies_on_threads_move_the_same_rows(small_jobs, kind):
    torch.set_num_threads(3)
    rb = buffer(kind, size=25, ragged=RAGGED)
    for start in range(0, 100, 20):
        rb.extend([item(n) for n in range(start, start + 20)])
        assert_whole(rb.sample(30))
    assert sorted(rb[:]["id"].tolist()) == list(range(75, 100))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_no_more_threads_than_torch_may_use(small_jobs, count):
    torch.set_num_threads(count)
    together, seen = threading.Barrier(count), set()

    def job():
        seen.add(threading.get_ident())
        together.wait(30)

    jobs.spread([job] * 3 * count)
    assert len(seen) == count and threading.get_ident() in seen


def test_an_error_on_a_thread_reaches_the_caller(small_jobs):
    torch.set_num_threads(2)
    caller, together = threading.get_ident(), threading.Barrier(2)

    def job():
        together.wait(30)
        if threading.get_ident() != caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        jobs.spread([job] * 2)


@pytest.mark.parametrize("length", [1, 2, 7, 40])
def test_the_windows_of_uneven_streams(length):
    rng, steps, times = np.random.default_rng(length), [], [0, 0, 0]
    rb = buffer("tensor", rlstore.SliceSampler(slice_len=length), 90)
    for count in rng.integers(1, 60, 30):
        streams = rng.choice(3, count, p=[0.7, 0.25, 0.05])
        for stream in streams:
            steps.append((stream, times[stream]))
            times[stream] += 1
        now = np.array(steps[-count:])
        following = {"observation": now + np.array([0, 1]), "done": np.zeros(count, bool)}
        rb.extend({"observation": now, "stream": streams, "next": following})
        starts = {(s, t) for s, t in steps[-90:] if t + length <= times[s]}
        assert rb.can_sample() == bool(starts)
        if starts:
            assert set(map(tuple, rb.sample(3000)["observation"][:, 0].tolist())) == starts


@pytest.mark.parametrize("capacity", [1, 2, 6, 23, 1500])
def test_the_heap_evicts_what_a_search_does_while_rows_go_stale(capacity):
    rng, loops = np.random.default_rng(capacity), kernels.heap
    heap, current = np.zeros((3 * capacity, 3), np.int64), np.zeros((capacity, 2), np.int64)
    slots, numbers = np.arange(capacity), np.arange(capacity)
    size, number = 0, capacity
    for top in (50, 50, 60):  # each round leaves the rows of the one before out of date
        scores = rng.integers(top, size=capacity)
        size = loops.put(heap, current, size, slots, scores, numbers)
        for new in rng.integers(20, 90, (5, 1 + capacity // 5)):
            offered, first = np.empty_like(new), number
            size = loops.offer(heap, current, size, slots[:0], new, number, offered)
            for score in new:
                lowest = (scores * 10**6 + numbers).argmin()
                if score >= scores[lowest]:
                    scores[lowest], numbers[lowest] = score, number
                number += 1
            assert np.array_equal(current, np.stack([scores, numbers], 1))
            assert np.array_equal(
                numbers[offered[offered >= 0]] - first, np.flatnonzero(offered >= 0)
            )

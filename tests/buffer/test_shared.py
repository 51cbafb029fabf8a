"""One buffer among processes, and the pacing of its writers and readers."""

import gc
import multiprocessing
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, buffer, episodes, item, numbers, step
from tests.support import in_fork, started, succeed

FORK = multiprocessing.get_context("fork")


def write_and_raise_a_priority(buffers):
    for rb in buffers:
        for n in range(30):
            slot = rb.add(item(n))
        rb.update_priority(slot, 1e30)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_all_processes_see_one_buffer(method, tmp_path):
    places = [("tensor", {}), ("memmap", {}), ("memmap", {"scratch_dir": tmp_path})]
    buffers = [buffer(k, "prioritized", 20, ragged=RAGGED, shared=True, **o) for k, o in places]
    buffers[1].add(item(99))
    child = started(write_and_raise_a_priority, buffers, method=method)
    while child.is_alive():
        assert_whole(buffers[0].sample(4, timeout=100))
        child.join(0.02)
    succeed(child)
    for rb in buffers:
        assert sorted(rb[:]["id"].tolist()) == list(range(10, 30))
        assert rb.sample(5)["id"].tolist() == [29] * 5
        assert_whole(rb[:])


def handed_over(rb):
    """A second handle, as another process would get it."""
    return pickle.loads(ForkingPickler.dumps(rb))


def test_the_items_never_go_through_pickle():
    rb = buffer(size=100, shared=True)
    rb.extend(torch.rand(100, 10_000))
    sent = ForkingPickler.dumps(rb)
    assert len(sent) < 5000
    assert torch.equal(pickle.loads(sent)[:], rb[:])
    with pytest.raises(errors.StateError, match="multiprocessing"):
        pickle.dumps(rb)


def test_no_two_processes_draw_the_same_numbers(draws):
    rb, results = buffer("tensor", draws, 1000, shared=True), FORK.SimpleQueue()
    rb.extend(torch.arange(1000))
    rb.sample(1)
    succeed(*(started(lambda: results.put(rb.sample(20).tolist())) for _ in range(2)))
    drawn = [
        results.get(),
        results.get(),
        rb.sample(20).tolist(),
        handed_over(rb).sample(20).tolist(),
    ]
    assert len(set(map(tuple, drawn))) == 4


def test_streams_written_by_several_processes_stay_linked():
    rb = buffer("tensor", "slices", 400, shared=True, dedupe=["observation"])

    def act(stream):
        for t in range(100):
            rb.add(step(1000 * stream + t, stream=stream))

    succeed(*(started(act, stream) for stream in range(3)))
    starts = {1000 * stream + t for stream in range(3) for t in range(98)}
    assert set(map(tuple, numbers(rb.sample(9000)))) == {(n, n + 1, n + 2) for n in starts}


def test_empty_and_loads_reach_every_handle(draws, tmp_path):
    rb = buffer("tensor", draws, batch_size=2, prefetch=2, shared=True)
    other = handed_over(rb)
    rb.extend(torch.full((9,), 1))
    other.save(tmp_path)
    other.sample()
    rb.empty()
    rb.extend(torch.full((3,), 2))
    assert other.sample().tolist() == [2, 2]
    rb.loads(tmp_path)
    assert (len(other), other.sample().tolist()) == (9, [1, 1])
    loaded = rlstore.load(tmp_path)
    in_fork(lambda: loaded.add(3))
    assert len(loaded) == 10


def test_a_process_that_dies_holding_the_lock_blocks_no_one(draws):
    rb = buffer("tensor", draws, 4, shared=True)
    rb.extend({"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]})

    def die():
        if not os.fork():  # a grandchild that lives on mustn't keep the lock
            time.sleep(3)
            os._exit(0)
        type(rb.storage.slots).fill = lambda *_: os._exit(0)  # after the rows, before the count
        rb.extend({"a": [9], "b": [9]})

    pid = started(die).pid
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    start = time.monotonic()
    assert set(rb.sample(100)["a"].tolist()) == {1, 2, 3}
    assert time.monotonic() - start < 2.5


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_nothing_stays_in_shared_memory():
    def held():
        gc.collect()
        mapped = Path("/proc/self/maps").read_text().count("memfd:rlstore")
        return mapped, len(os.listdir("/proc/self/fd"))

    before = held()
    rb = buffer("tensor", "prioritized", ragged=RAGGED, shared=True)
    rb.extend([item(n) for n in range(9)])
    assert held()[0] > before[0]
    rb.close()
    assert held() == before


def test_what_cannot_be_shared():
    for kind, words in [("list", "ListStorage"), ("device", "can't be shared")]:
        with pytest.raises(ValueError, match=words):
            buffer(kind, shared=True)


def test_a_forked_child_can_use_its_copy_of_a_prefetching_buffer():
    rb = buffer(batch_size=2, prefetch=2)
    rb.extend(torch.arange(5))
    rb.sample()
    in_fork(lambda: [rb.sample() for _ in range(5)])


@pytest.mark.parametrize("shared", [False, True])
def test_sample_waits_for_enough_data(shared):
    rb = buffer("tensor", "slices", shared=shared)
    rb.extend(episodes(2))
    start = time.monotonic()
    with pytest.raises(TimeoutError, match="longest has 2"):
        rb.sample(1, timeout=0.05)
    assert time.monotonic() - start >= 0.05
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(rb.sample, 1, timeout=60)
        rb.extend(episodes(3))
        assert numbers(waiting.result()) == [[0, 1, 2]]
    with pytest.raises(ValueError, match="timeout"):
        rb.sample(1, timeout=-1)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("slow", ["actor", "learner"])
def test_samples_per_insert_holds_both_sides(slow, prefetch):
    rb = buffer(size=1000, batch_size=8, samples_per_insert=2, shared=True, prefetch=prefetch)

    def act():
        with pytest.raises(errors.StateError, match="closed"):
            while True:
                rb.add(1.0)
                time.sleep(0.001 * (slow == "actor"))

    actors = [started(act) for _ in range(2)]
    for sampled, _ in zip(range(8, 400, 8), rb, strict=False):
        time.sleep(0.002 * (slow == "learner"))
        assert sampled - 8 < 2 * len(rb) <= sampled + 4 * 8 + 2
    rb.close()
    succeed(*actors)


def test_a_writer_goes_on_while_nothing_can_be_sampled():
    rb = buffer("tensor", "episodes", 100, batch_size=1, samples_per_insert=1)
    for one in episodes(50):
        rb.add(one)
    assert len(rb.sample()) == 50


def test_close_wakes_a_waiting_reader():
    rb = buffer(batch_size=2, samples_per_insert=1)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(rb.sample), pool.submit(rb.sample, timeout=100)]
        time.sleep(0.05)
        rb.close()
        assert all(isinstance(future.exception(30), errors.StateError) for future in waiting)


def test_only_its_maker_closes_a_shared_buffer_for_all():
    rb = buffer(shared=True)
    in_fork(rb.close)
    assert rb.add(1) == 0


def test_a_lone_thread_is_told_that_it_would_wait_forever():
    def alone():
        rb = buffer(size=100, batch_size=2, samples_per_insert=1)
        with pytest.raises(errors.StateError, match="no other thread"):
            rb.sample()
        rb.extend(torch.arange(10))
        with pytest.raises(errors.StateError, match="no other thread"):
            rb.add(1)
        assert len([rb.sample() for _ in iter(rb.can_sample, False)]) == 5
        with pytest.raises(TimeoutError, match="samples_per_insert"):
            rb.sample(timeout=0)

    in_fork(alone)


def test_a_writer_goes_on_for_a_reader_that_waits_for_a_larger_batch():
    sampler = rlstore.SamplerWithoutReplacement(drop_last=True)
    rb = buffer("tensor", sampler, 100, batch_size=8, samples_per_insert=4)
    with ThreadPoolExecutor(1) as threads, rb:
        threads.submit(lambda: [rb.add({"n": n}) for n in range(32)])
        assert len(rb.sample(32, timeout=30)) == 32

"""However a buffer gets into another process, it works there and its draws are its own."""

import copy
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, buffer, episodes, item
from tests.support import in_fork, started, succeed

DRAWS = ["random", "passes", "prioritized", "slices", "prioritized slices", "episodes"]
PLACES = [("list", False), ("tensor", False), ("memmap", False), ("device", False)]
PLACES += [("tensor", True), ("memmap", True)]
STEPS = episodes(*[4] * 25)
FORK = multiprocessing.get_context("fork")
SLOW = [pytest.param(method, marks=pytest.mark.slow) for method in ("spawn", "forkserver")]


def filled(kind="tensor", draws="random", seed=5, **options):
    rb = buffer(kind, draws, 100, generator=torch.Generator().manual_seed(seed), **options)
    rb.extend(STEPS)
    rb.sample(3)  # so a pass is under way
    return rb


def of_every_kind():
    return [filled(kind, draws, shared=shared) for kind, shared in PLACES for draws in DRAWS]


def drawn(rb):
    batch = rb.sample(8)
    assert torch.equal(batch["observation"][..., 0].long(), batch["index"])
    return tuple(batch["index"].flatten().tolist())


def report(buffers, results):
    results.put([drawn(rb) for rb in buffers])


def in_children(buffers, method, count):
    results, found = multiprocessing.get_context(method).Queue(), []
    for _ in range(count):
        child = started(report, buffers, results, method=method)
        found.append(results.get(timeout=120))
        succeed(child)
    return found


def assert_all_differ(rounds):
    """Each round has a batch of each buffer."""
    assert all(len(set(batches)) == len(rounds) for batches in zip(*rounds, strict=True))


def test_children_draw_their_own_batches_and_the_same_ones_in_each_run():
    buffers = of_every_kind()
    children = in_children(buffers, "fork", 2)
    assert_all_differ([*children, parent := [drawn(rb) for rb in buffers]])
    assert parent == [drawn(rb) for rb in of_every_kind()]
    assert in_children(of_every_kind(), "fork", 2) == children


@pytest.mark.parametrize("method", ["spawn", SLOW[1]])
def test_the_start_method_makes_no_difference(method):
    def made():
        return of_every_kind()[::5]

    assert in_children(made(), method, 1) == in_children(made(), "fork", 1)


def test_a_buffer_that_comes_through_a_queue_is_a_copy_with_its_own_draws(kind):
    rb = filled(kind, "passes")
    copies = [pickle.loads(ForkingPickler.dumps(rb)) for _ in range(2)]
    assert_all_differ([[drawn(each)] for each in (rb, *copies)])
    copies[0].empty()
    assert len(rb) == 100


def test_a_child_begins_a_whole_pass():
    rb = filled(draws="passes")
    in_fork(lambda: len(set(rb.sample(100)["index"].tolist())) == 100 or os._exit(1))


def test_grandchildren_differ_though_their_parents_never_drew():
    rb, results = filled(), FORK.SimpleQueue()

    def child():
        for _ in range(2):
            if not (pid := os.fork()):
                results.put(drawn(rb))
                os._exit(0)
            os.waitpid(pid, 0)
        results.put(drawn(rb))

    succeed(started(child), started(child))
    assert len({results.get() for _ in range(6)} | {drawn(rb)}) == 7


@pytest.mark.parametrize("draws", DRAWS)
def test_pickles_copies_and_checkpoints_keep_the_stream_also_in_a_child(draws, tmp_path):
    rb = filled(draws=draws)
    rb.save(tmp_path)
    data, twin = pickle.dumps(rb), copy.deepcopy(rb)
    expected = drawn(rb)
    assert drawn(twin) == expected

    def child():
        rb.loads(tmp_path)
        for each in (pickle.loads(data), rlstore.load(tmp_path), rb):
            assert drawn(each) == expected

    in_fork(child)


class Batches(IterableDataset):
    def __init__(self, buffers):
        self.buffers = buffers

    def __iter__(self):
        yield [drawn(rb) for rb in self.buffers]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", ["fork", *SLOW])
def test_dataloader_workers_differ_in_each_epoch_and_follow_the_seed(method, persistent):
    buffers = [*of_every_kind(), filled(batch_size=8, prefetch=2)]

    def two_epochs(seed):
        torch.manual_seed(seed)
        options = {"multiprocessing_context": method, "persistent_workers": persistent}
        loader = DataLoader(Batches(buffers), None, num_workers=2, collate_fn=list, **options)
        return [*loader, *loader]

    first = two_epochs(1)
    assert two_epochs(1) == first
    assert_all_differ(first + two_epochs(2))


@pytest.mark.parametrize("live", [False, True])
def test_a_forked_child_reads_a_memmap_until_its_parent_changes_it(live, tmp_path):
    options = {"scratch_dir": tmp_path / "live"} if live else {}
    rb = buffer("memmap", "prioritized", ragged=RAGGED, **options)
    rb.extend([item(n) for n in range(14)])
    rb.save(tmp_path / "saved")
    changes = [
        lambda: rb.add(item(0)),
        lambda: rb.extend([item(5)] * 9),
        lambda: rb.__setitem__(0, item(1)),
        lambda: rb.empty(),
        lambda: rb.loads(tmp_path / "saved"),
    ]

    def child(read, changed):
        for change in changes:
            with pytest.raises(errors.StateError, match="only read"):
                change()
        rb.update_priority(3, 1e30)
        assert copy.deepcopy(rb).sample(2)["index"].tolist() == [3, 3]
        assert_whole(rb[:])
        read.set()
        assert changed.wait(100)
        with pytest.raises(errors.StateError, match="has changed"):
            rb.sample(1)

    for change in changes + [rb.close] * live:
        if not len(rb):
            rb.extend([item(n) for n in range(10)])
        read, changed = FORK.Event(), FORK.Event()
        process = started(child, read, changed)
        assert_whole(rb.sample(3))
        assert read.wait(100)
        change()
        changed.set()
        succeed(process)


def assert_times_out(rb):
    for timeout in (0, 0.15):
        start = time.monotonic()
        with pytest.raises(TimeoutError, match="still inside"):
            rb.sample(timeout=timeout)
        assert timeout <= time.monotonic() - start < 30


WAYS = [{}, {"prefetch": 2}, {"samples_per_insert": 9}, {"prefetch": 2, "samples_per_insert": 9}]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_timeout_covers_the_wait_for_a_long_save(options, shared, monkeypatch, tmp_path):
    rb = filled(batch_size=3, shared=shared, **options)
    saving, done = threading.Event(), threading.Event()
    monkeypatch.setattr("rlstore.disk.checkpoint.write", lambda *_: saving.set() or done.wait(100))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rb.save, tmp_path)
        assert saving.wait(100)
        try:
            assert_times_out(rb)
        finally:
            done.set()
    assert len(rb.sample(timeout=100)) == 3


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_timeout_covers_the_wait_for_a_stopped_process(options):
    rb, twin = (filled(draws="passes", batch_size=3, shared=True, **options) for _ in range(2))
    inside, done = FORK.Event(), FORK.Event()
    child = started(rb._guard.run, lambda: inside.set() or done.wait(100))
    assert inside.wait(100)
    os.kill(child.pid, signal.SIGSTOP)
    got = []
    try:
        with pytest.raises(TimeoutError):
            for _ in range(3):  # what was drawn ahead can still be had
                got.append(rb.sample(timeout=0)["index"].tolist())
        assert_times_out(rb)
    finally:
        os.kill(child.pid, signal.SIGCONT)
        done.set()
    got += [rb.sample(timeout=100)["index"].tolist() for _ in range(4)]
    assert got == [twin.sample()["index"].tolist() for _ in got]
    succeed(child)


def test_a_timeout_doesnt_cover_a_slow_transform():
    rb = filled(batch_size=3, prefetch=1, transform=lambda batch: time.sleep(0.3) or batch)
    time.sleep(0.1)
    assert len(rb.sample(timeout=0.1)) == 3


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_a_pickle_of_unsigned_integers_loads(dtype):
    depth, rb = torch.tensor([[1, 65_535], [2, 3]], dtype=dtype), buffer(ragged=["rows"])
    rb.extend({"depth": depth, "rows": [depth[0], depth[1, :1]]})
    for copied in (pickle.loads(pickle.dumps(rb)), copy.copy(rb)):
        found = copied[:]
        assert found["depth"].dtype is dtype and found["depth"].tolist() == depth.tolist()
        assert found["rows"].values().tolist() == [1, 65_535, 2]

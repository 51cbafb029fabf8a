"""Uniform draws, passes, prefetching, threads, indexing and the arguments of a buffer."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlstore
from rlstore import SamplerWithoutReplacement, errors
from tests.buffer.support import RAGGED, assert_frequencies, assert_whole, buffer, item


def counting(kind="tensor", draws="passes", count=10, **options):
    rb = buffer(kind, draws, count, **options)
    rb.extend(torch.arange(count))
    return rb


def joined(batches):
    return [number for batch in batches for number in batch.tolist()]


def test_uniform_draws(kind):
    rb = buffer(kind, size=100)
    rb.extend(torch.arange(37))
    assert_frequencies(rb.sample(50_000).bincount().cpu(), [1] * 37)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_each_pass_has_every_item_once(kind, prefetch):
    rb = counting(kind, batch_size=3, prefetch=prefetch)
    passes = [list(rb), list(rb)]
    for batches in passes:
        assert [len(batch) for batch in batches] == [3, 3, 3, 1]
        assert sorted(joined(batches)) == list(range(10))
    assert joined(passes[0]) != joined(passes[1])
    next(iter(rb))
    assert sorted(joined(rb)) == list(range(10))
    for _ in range(2):  # sample() goes on into the next
        assert sorted(joined(rb.sample(n) for n in (3, 3, 2, 9))) == list(range(10))


def test_a_pass_skips_what_was_overwritten_and_what_is_new():
    rb = counting(draws=SamplerWithoutReplacement(shuffle=False), batch_size=2)
    batches = iter(rb)
    assert next(batches).tolist() == [0, 1]
    rb.extend(torch.arange(10, 15))
    assert [batch.tolist() for batch in batches] == [[5, 6], [7, 8], [9]]
    assert joined(rb) == list(range(5, 15))


def test_a_new_pass_ends_the_old_iterator():
    rb = counting(batch_size=2)
    old, new = iter(rb), iter(rb)
    assert (list(old), len(list(new))) == ([], 5)


def test_drop_last():
    rb = counting(draws=SamplerWithoutReplacement(drop_last=True), batch_size=3)
    assert [len(batch) for batch in rb] == [3, 3, 3]
    assert [len(rb.sample()) for _ in range(7)] == [3] * 7
    assert not rb.can_sample(11)
    with pytest.raises(errors.EmptyError, match="drop_last"):
        rb.sample(11)


def test_prefetching_gives_the_batches_that_plain_sampling_does(kind, draws):
    def run(prefetch):
        torch.manual_seed(3)
        rb = counting(kind, draws, batch_size=4, prefetch=prefetch)
        return joined(rb.sample(n) for n in (4, 4, 4, 4, 2, 2, 4, 4, 4))

    assert run(3) == run(None)


def test_no_prefetched_batch_survives_empty(kind, draws):
    rb = counting(kind, draws, batch_size=2, prefetch=3)
    batches = iter(rb)
    next(batches)
    rb.empty()
    with pytest.raises(errors.EmptyError):
        rb.sample()
    rb.extend(torch.tensor([77, 77]))
    assert joined(rb.sample() for _ in range(4)) == [77] * 8


def test_prefetching_runs_the_transform_ahead_and_reports_its_errors():
    threads = []

    def transform(batch):
        threads.append(threading.current_thread())
        if len(threads) == 2:
            raise ZeroDivisionError
        return batch + 100

    rb = counting(batch_size=2, prefetch=2, transform=transform)
    assert rb.sample().min() >= 100
    with pytest.raises(ZeroDivisionError):
        rb.sample()
    assert rb.sample().min() >= 100
    assert threads[1] is not threading.current_thread()
    assert rb[0] == 0
    rb.close()
    assert not threads[1].is_alive()


def test_a_dropped_buffer_is_freed_without_the_collector(draws):
    rb = counting("memmap", draws, batch_size=2, prefetch=2)
    rb.sample()
    storage, deadline = weakref.ref(rb.storage), time.monotonic() + 20
    gc.disable()
    try:
        del rb
        while storage() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        gc.enable()
    assert storage() is None


def test_a_seed_reproduces_a_run(kind, draws):
    def run(**options):
        rb = counting(kind, draws, **options)
        torch.rand(int(np.random.default_rng().integers(1, 9)))
        return rb.sample(10).tolist()

    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert run() == first != second
    own = [run(generator=torch.Generator().manual_seed(5)) for _ in range(2)]
    assert own[0] == own[1]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_threads_never_see_a_torn_item(kind, draws, prefetch):
    rb, items = buffer(kind, draws, 8, ragged=RAGGED, prefetch=prefetch), list(map(item, range(30)))
    rb.add(items[0])

    def write():
        for n in range(28):
            rb.add(items[n])
            rb.extend(items[n : n + 2])

    def read():
        for _ in range(12):
            batch = rb.sample(3)
            rb.update_tensordict_priority(
                batch.clone(False).set("td_error", torch.rand(len(batch)))
            )
            assert_whole(batch)

    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(job) for job in (write, read, write, read)]:
            future.result()


def test_a_call_from_inside_a_call_is_refused():
    rb = counting(batch_size=2, prefetch=1)
    for call in (rb.state_dict, rb.close, rb.empty, lambda: len(rb)):
        with pytest.raises(errors.StateError, match="signal handler"):
            rb._guard.run(call)
    assert len(rb) == 10


def test_an_index_is_a_slot(kind):
    rb = buffer(kind, size=4)
    rb.extend(torch.arange(3))
    rb.extend(torch.arange(3, 6))
    assert rb[:].tolist() == [4, 5, 2, 3]
    assert [rb[i].item() for i in (1, np.int8(1), torch.tensor(1))] == [5] * 3
    assert rb[np.array([[3, 0]])].tolist() == [[3, 4]]
    assert rb[::-2].tolist() == [3, 5]
    rb[[1, 2, 1]] = [10, 20, 30]
    rb[:1] = torch.tensor([9])
    assert rb[:].tolist() == [9, 30, 20, 3]


@pytest.mark.parametrize(
    "index",
    [-1, 3, 10, 2**70, [0, 3], slice(-2, None), slice(0, 2, 0), 1.0, True, None, "x", (0, 1), ...],
)
def test_a_bad_index(kind, index):
    rb = buffer(kind)
    rb.extend(torch.arange(3))
    with pytest.raises(rlstore.Error):
        rb[index]
    with pytest.raises(rlstore.Error):
        rb[index] = torch.zeros(2).long()
    assert rb[:].tolist() == [0, 1, 2]


def test_assignment_broadcasts_nothing():
    rb = counting()
    for data in (torch.tensor(1), torch.tensor([1]), torch.tensor([0.5, 1])):
        with pytest.raises(rlstore.Error):
            rb[[0, 1]] = data
    assert rb[:2].tolist() == [0, 1]


def test_an_empty_buffer_and_a_missing_batch_size(kind, draws):
    rb = buffer(kind, draws)
    assert not rb.can_sample(1)
    with pytest.raises(errors.EmptyError, match="empty"):
        rb.sample(1)
    with pytest.raises(errors.EmptyError, match="empty"):
        next(iter(buffer(kind, draws, batch_size=1)))
    rb.add(1.0)
    assert rb.can_sample()
    for call in (rb.sample, lambda: iter(rb)):
        with pytest.raises(ValueError, match="batch_size="):
            call()
    for size in (0, -1, 2.5, True, 2**40):
        with pytest.raises(ValueError, match="batch_size"):
            rb.sample(size)


def test_a_closed_buffer_says_so(kind):
    with counting(kind, batch_size=2, prefetch=1) as rb:
        batch = rb.sample()
        kept = batch.tolist()
    for call in (rb.sample, rb.empty, rb.state_dict, lambda: rb.add(1), lambda: len(rb)):
        with pytest.raises(errors.StateError, match="closed"):
            call()
    rb.close()
    assert "closed" in repr(rb)
    assert batch.tolist() == kept


@pytest.mark.parametrize(
    "options",
    [
        {"storage": None},
        {"storage": rlstore.ListStorage},
        {"sampler": "random"},
        {"sampler": rlstore.PrioritizedSampler(2)},
        {"batch_size": 0},
        {"transform": 3},
        {"device": "nowhere"},
        {"pin_memory": 1},
        {"prefetch": -1},
        {"generator": 7},
        {"priority_key": 3},
        {"n_step": 0},
        {"n_step": 3},
        {"gamma": 1.5},
        {"shared": "yes"},
        {"samples_per_insert": 0},
        {"samples_per_insert": float("inf")},
        {"samples_per_insert": 2},
    ],
    ids=str,
)
def test_nonsense_arguments_are_refused_and_leave_the_storage_free(options):
    storage = rlstore.LazyTensorStorage(4)
    with pytest.raises(
        errors.ArgumentError, match=next(iter(options)).replace("sampler", "sampler|max_cap")
    ):
        rlstore.ReplayBuffer(**{"storage": storage, **options})
    assert rlstore.ReplayBuffer(storage=storage).add(1) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: rlstore.ListStorage(0),
        lambda: rlstore.LazyTensorStorage(1.5),
        lambda: rlstore.LazyTensorStorage(4, ragged="nodes"),
        lambda: rlstore.LazyTensorStorage(4, ragged={"nodes": -1}),
        lambda: rlstore.LazyTensorStorage(4, dtypes={"x": "big"}),
        lambda: rlstore.LazyTensorStorage(4, frame_stack=["x"]),
        lambda: rlstore.LazyMemmapStorage(4, resume=True),
        lambda: rlstore.PrioritizedSampler(alpha=-1),
        lambda: rlstore.PrioritizedSampler(beta=float("nan")),
        lambda: rlstore.PrioritizedSampler(reduction="sum"),
        lambda: rlstore.SliceSampler(slice_len=0),
    ],
)
def test_nonsense_arguments_of_the_parts(make):
    with pytest.raises(errors.ArgumentError):
        make()


def test_a_part_serves_one_buffer():
    rb = counting()
    with pytest.raises(ValueError, match="another buffer"):
        rlstore.ReplayBuffer(storage=rb.storage)
    with pytest.raises(ValueError, match="another buffer"):
        rlstore.ReplayBuffer(storage=rlstore.ListStorage(3), sampler=rb.sampler)

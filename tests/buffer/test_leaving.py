"""Items that leave out of turn: by `remove`, by an eviction rule, or by being used up."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import assert_frequencies, buffer, snapshot
from tests.support import in_fork


def ids(start, stop):
    return {"id": torch.arange(start, stop)}


def held(rb):
    return rb.get(["id"])["id"].tolist()


def queue(kind="tensor", size=8, batch_size=2, **options):
    options = {"max_uses": 1, "eviction": "wait", "batch_size": batch_size, **options}
    return buffer(kind, rlstore.FifoSampler(), size, **options)


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


def test_removed_items_are_never_drawn_and_the_rest_evenly(kind, draws):
    rb = buffer(kind, draws, 200)
    rb.extend(ids(0, 150))
    rb.extend(ids(150, 260))
    rb.update_priority(torch.arange(200), torch.arange(200) % 3 + 1.0)
    rb.sample(3)
    gone = torch.arange(200) % 7 < 3
    assert rb.remove(gone.nonzero()[:, 0]).all()
    slots = torch.cat([rb.sample(1000)["index"].cpu() for _ in range(20)])
    masses = (torch.arange(200) % 3 + 1) ** (0.6 if draws == "prioritized" else 0)
    assert_frequencies(slots.bincount(minlength=200), masses * ~gone)
    assert rb.extend(ids(0, 4)).tolist() == [0, 1, 2, 7]


def test_a_large_roster_keeps_its_order_through_many_laps():
    rng, rb, model = np.random.default_rng(0), buffer(size=3000), {}
    for start in range(0, 40_000, 800):
        for number, slot in enumerate(rb.extend(ids(start, start + 800)).tolist(), start):
            model.pop(slot, None)
            model[slot] = number
        gone = rng.choice(list(model), rng.integers(1, 600), replace=False)
        rb.remove(gone)
        model = {slot: n for slot, n in model.items() if slot not in set(gone.tolist())}
        assert held(rb) == list(model.values())


def test_a_freed_slot_gives_its_ragged_rows_back(kind):
    rb, rng = buffer(kind, size=100, ragged=["x"]), np.random.default_rng(0)
    rb.add({"x": torch.ones(1000)})  # it stays, and mustn't hold the space behind it
    for turn in range(150 if kind != "interpreted" else 30):
        slots = rb.extend([{"x": torch.full((n,), 1.0 * turn)} for n in rng.integers(1, 1000, 8)])
        rb.remove(slots)
    assert rb.storage.nbytes < 4 * 4 * 9000 and rb[0]["x"].sum() == 1000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_lowest_keeps_the_best_and_of_equals_the_newest(dtype):
    rng, rb = np.random.default_rng(0), buffer(size=300, eviction="lowest", priority_key="score")
    scores = torch.from_numpy(rng.integers(-40 * dtype.is_signed, 60, 5000)).to(dtype)
    for part in torch.arange(5000).split([1, 700, 1, 1, 297, *[100] * 40]):
        rb.extend({"id": part, "score": scores[part, None]})
        assert held(rb) == sorted(scores[: part[-1] + 1].argsort(stable=True)[-300:].tolist())


def test_lowest_follows_many_updates_and_removals():
    rng, rb = np.random.default_rng(0), buffer(size=40, eviction="lowest", priority_key="score")
    model, number = {}, 0
    for turn in range(300):
        for score in rng.integers(0, 9, rng.integers(1, 9)):
            model[number], number = score, number + 1
            rb.add({"id": number - 1, "score": score})
            if len(model) > 40:
                del model[min(model, key=lambda n: (model[n], n))]
        assert held(rb) == list(model)
        some = rb.get(["id"], rng.choice(rb.slots(), 7))
        if turn % 5:
            rb.update(some["index"], {"score": (scores := rng.integers(0, 9, 7))})
            model |= zip(some["id"].tolist(), scores, strict=True)
        else:
            rb.remove(some["index"])
            model = {n: score for n, score in model.items() if n not in some["id"]}


def test_lowest_goes_by_the_stored_entry_and_not_by_the_priority(kind):
    rb = buffer(kind, "prioritized", 3, eviction="lowest")
    rb.extend({"id": [0, 1, 2, 3], "td_error": [5.0, 6, 7, 1]})
    rb.update_priority([0, 1, 2], [100.0, 1, 1])
    assert rb.add({"id": 4, "td_error": 4.5}) == -1 and rb.add({"id": 5, "td_error": 5}) == 0
    rb.update([2], {"td_error": [0.0]})
    rb[1] = {"id": 1, "td_error": 1}
    assert rb.extend({"id": [6, 7], "td_error": [2.0, 0.5]}).tolist() == [2, -1]
    assert held(rb) == [1, 5, 6]


def test_lowest_refuses_what_it_cannot_rank():
    rb = buffer(size=2, eviction="lowest")
    with pytest.raises(errors.EntryError, match='goes by "td_error"'):
        rb.add({"id": 0})
    with pytest.raises(errors.ShapeError, match="one real number"):
        rb.add({"td_error": [1.0, 2.0]})
    rb.extend({"td_error": [-np.inf, 1.0]})
    before, nan = snapshot(rb), {"td_error": np.nan}
    for call in (lambda: rb.add(nan), lambda: rb.update(0, nan), lambda: rb.__setitem__(0, nan)):
        with pytest.raises(errors.ArgumentError, match="NaN"):
            call()
    assert snapshot(rb) == before


@pytest.mark.parametrize("writes", [[1] * 40, [40], [3, 9, 28]])
def test_a_reservoir_is_a_uniform_sample_of_all_that_was_written(writes):
    singles, pairs, runs = np.zeros(40), Counter(), 150 if len(writes) > 9 else 600
    for _ in range(runs):
        with buffer(size=8, eviction="reservoir") as rb:
            for part in torch.arange(40).split(writes):
                rb.extend({"id": part})
            singles[kept := held(rb)] += 1
        pairs[sum(number < 20 for number in kept)] += 1
    assert_frequencies(singles, np.ones(40))
    halves = [
        pairs[0] + pairs[1] + pairs[2],
        pairs[3],
        pairs[4],
        pairs[5],
        pairs[6] + pairs[7] + pairs[8],
    ]
    assert_frequencies(halves, [0.1176, 0.2298, 0.3052, 0.2298, 0.1176])  # hypergeometric


def test_a_reservoir_counts_on_after_a_load(tmp_path):
    rb = buffer(size=50, eviction="reservoir")
    rb.extend(ids(0, 5000))
    rb.save(tmp_path)
    same, smaller = rlstore.load(tmp_path), rlstore.load(tmp_path, max_size=30)
    assert same.extend(ids(0, 500)).tolist() == rb.extend(ids(0, 500)).tolist()
    assert len(smaller) == 30 and (smaller.extend(ids(0, 500)) >= 0).sum() < 12


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize("uses", [1, 3])
def test_each_item_is_received_exactly_so_often(kind, draws, uses, prefetch):
    with buffer(kind, draws, 30, max_uses=uses, batch_size=4, prefetch=prefetch) as rb:
        rb.extend(ids(0, 24))
        rb.sample(keys=["id"]), rb[:], rb.get(["id"])
        received = []
        while rb.can_sample():
            received += [batch["id"].tolist() for batch in rb]
        while len(rb):
            received.append(rb.sample(1)["id"].tolist())
    assert all(len(set(batch)) == len(batch) for batch in received)
    assert Counter(n for batch in received for n in batch) == dict.fromkeys(range(24), uses)


def test_priorities_order_a_batch_without_replacement():
    rb = buffer("tensor", rlstore.PrioritizedSampler(alpha=1, eps=0), max_uses=10**6)
    rb.update_priority(rb.extend(ids(0, 4)), [1.0, 2, 1e-30, 0])
    assert all(rb.sample(3)["id"][2] == 2 for _ in range(5))
    assert_frequencies(np.bincount([rb.sample(2)["id"][0] for _ in range(600)]), [1, 2])
    with pytest.raises(errors.EmptyError, match="fewer have a priority above 0"):
        rb.sample(4)


def test_prefetched_items_keep_their_slots_and_are_given_back(tmp_path):
    rb = queue("memmap", prefetch=3, scratch_dir=tmp_path / "live")
    rb.extend(ids(0, 8))
    assert rb.sample()["id"].tolist() == [0, 1]
    for job in rb._prefetcher._jobs:
        job.task.wait()
    assert [job.task.result().data["id"].tolist() for job in rb._prefetcher._jobs] == [
        [2, 3],
        [4, 5],
        [6, 7],
    ]
    assert len(rb) == 6 and rb.sample()["id"].tolist() == [2, 3]
    rb.save(tmp_path / "saved")
    assert rb.sample()["id"].tolist() == rlstore.load(tmp_path / "saved").sample()["id"].tolist()
    rb.close()
    assert held(rlstore.load(tmp_path / "live")) == [6, 7]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_transform_that_raises_loses_no_item(prefetch):
    fails = [True, False, True]

    def transform(batch):
        if fails and fails.pop(0):
            raise OSError
        return batch["id"].tolist()

    with queue(transform=transform, prefetch=prefetch) as rb:
        rb.extend(ids(0, 8))
        received = []
        while len(rb):
            try:
                received += rb.sample()
            except OSError:
                continue
    assert received == list(range(8)) and not fails


def _consume(rb, results):
    received = []
    try:
        while True:
            received += rb.sample()["id"].tolist()
            results.put(received[-2:])
    except errors.StateError:
        pass


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_queue_between_processes_delivers_each_item_once(prefetch):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with queue(shared=True, prefetch=prefetch) as rb:
        readers = [context.Process(target=_consume, args=(rb, results)) for _ in range(3)]
        for reader in readers:
            reader.start()
        for start in range(0, 300, 5):
            rb.extend(ids(start, start + 5), timeout=60)
        received = [results.get(timeout=60) for _ in range(150)]
    for reader in readers:
        reader.join(60)
    assert sorted(received) == [[n, n + 1] for n in range(0, 300, 2)]
    assert [reader.exitcode for reader in readers] == [0] * 3


def test_a_removal_by_another_process_is_seen(draws):
    with buffer("tensor", draws, 6, shared=True) as rb:
        rb.extend(ids(0, 8))
        rb.sample(1)
        in_fork(lambda: rb.remove([0, 1, 2, 3]).tolist() and rb.add({"id": 9}))
        assert held(rb) == [6, 7, 9]
        assert {n for _ in range(3) for n in rb.sample(50)["id"].tolist()} == {6, 7, 9}


def test_a_writer_waits_until_the_whole_write_fits(thread):
    rb = queue()
    rb.extend(ids(0, 7))
    with pytest.raises(errors.WaitError, match="4 more don't fit"):
        rb.extend(ids(7, 11), timeout=0.01)
    writing = thread(rb.extend, ids(7, 11))
    rb.sample()
    time.sleep(0.05)
    assert not writing.done() and len(rb) == 5
    rb.sample()
    assert writing.result(60).tolist() == [0, 1, 2, 3] and held(rb) == list(range(4, 11))


def test_a_reader_waits_for_its_whole_batch(thread):
    rb = queue()
    reading = thread(rb.sample, 3)
    rb.extend(ids(0, 2))
    time.sleep(0.05)
    assert not reading.done()
    rb.add({"id": 2})
    assert reading.result(60)["id"].tolist() == [0, 1, 2]


def test_writer_and_reader_never_both_wait(thread):
    rb = queue(batch_size=6)
    rb.extend(ids(0, 5))
    with pytest.raises(errors.StateError, match="Raise max_size to 9"):
        rb.extend(ids(5, 9))
    with pytest.raises(errors.CapacityError, match="can never fit"):
        rb.extend(ids(0, 9))
    with pytest.raises(errors.ArgumentError, match="never fills one of 9"):
        rb.sample(9)
    rb = queue(batch_size=None)
    rb.extend(ids(0, 5))
    reading = thread(rb.sample, 6)
    with pytest.raises(errors.StateError, match="while the reader waits"):
        rb.extend(ids(5, 9))
    rb.add({"id": 5})
    assert len(reading.result(60)) == 6


@pytest.mark.parametrize("call", [lambda rb: rb.extend(ids(0, 7)), lambda rb: rb.sample(5)])
def test_a_close_wakes_whoever_waits(thread, call):
    rb = queue()
    rb.extend(ids(0, 4))
    waiting = thread(call, rb)
    time.sleep(0.05)
    rb.close()
    with pytest.raises(errors.StateError, match="closed"):
        waiting.result(60)


def test_nobody_waits_alone():
    rb = queue()
    with pytest.raises(errors.EmptyError):
        rb.sample()
    rb.extend(ids(0, 7))
    with pytest.raises(errors.StateError, match="no other thread or process"):
        rb.extend(ids(0, 2))
    assert [batch["id"].tolist() for batch in rb] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("draws", "options", "text"),
    [
        ("random", {"eviction": "newest"}, '"oldest", "lowest", "reservoir", "wait"'),
        ("random", {"max_uses": 0}, "max_uses"),
        ("random", {"max_uses": 1, "batch_size": 11}, "never fills"),
        ("slices", {"max_uses": 1}, "middle of their episodes"),
        ("random", {"eviction": "wait", "n_step": 2, "gamma": 1}, "middle of their episodes"),
        ("random", {"eviction": "reservoir", "dedupe": ["x"]}, "middle of their episodes"),
        ("random", {"eviction": "wait", "samples_per_insert": 1, "batch_size": 1}, "Leave one out"),
        (rlstore.FifoSampler(), {}, "max_uses=1"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(draws, options, text):
    with pytest.raises(errors.ArgumentError, match=text):
        buffer("tensor", draws, **options)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
def test_iteration_over_items_that_are_used_up_is_empty(draws, prefetch):
    rb = buffer(draws=draws, max_uses=1, batch_size=2, prefetch=prefetch)
    assert not list(rb)
    rb.extend(ids(0, 4))
    assert len(list(rb)) == 2 and not list(rb)


@pytest.mark.parametrize("spared", [0, 1])  # the first batch is made by the caller, the rest ahead
def test_a_transform_that_removes_under_prefetch_is_refused(spared):
    seen = []

    def removing(batch):
        seen.append(batch)
        if len(seen) > spared:
            rb.remove(batch["index"])
        return batch

    rb = buffer(batch_size=1, prefetch=1, transform=removing)
    rb.extend(ids(0, 4))
    with pytest.raises(errors.StateError, match="a transform"):
        rb.sample(), rb.sample()
    assert len(rb) == 4

"""Single keys, items that leave and users' samplers, over shards."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, episodes, item
from tests.buffer.test_own_samplers import Recent, Rotating
from tests.distributed.stand_ins import shards_of


def ids(start, stop):
    return {"id": torch.arange(start, stop), "td_error": torch.arange(start, stop) % 5 + 1.0}


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
@pytest.mark.parametrize("sizes", [(12,), (4, 4, 4)])
def test_keys_and_removal(sharded, sizes, draws):
    rb = sharded(sizes, draws, ragged=RAGGED)
    index, generation = rb.extend([item(n) for n in range(12)], return_generation=True)
    found = rb.get(["id", "nodes"])
    assert found["id"].tolist() == list(range(12)) and torch.equal(rb.slots(), index)
    assert torch.equal(found["index_generation"], generation) and len(found.keys()) == 4
    batch, info = rb.sample(5, return_info=True, keys=["id"])
    assert torch.equal(info["index_generation"], generation[batch["id"]]) and "text" not in batch

    assert rb.remove(index[[1, 2, 6]]).all() and len(rb) == 9
    slot, newer = rb.add(item(20), return_generation=True)
    mask = rb.update(index[:4], [item(n) for n in range(30, 34)], generation[:4])
    assert mask.tolist() == [True, False, False, True]
    assert rb.update(slot, item(21), newer)
    left = {30, 33, 4, 5, 7, 8, 9, 10, 11, 21}
    assert_whole(rb[:])
    assert set(rb[:]["id"].tolist()) == left
    assert {n for _ in range(3) for n in rb.sample(100)["id"].tolist()} == left
    free = list(set(index.tolist()) - set(rb.slots().tolist()))
    for call in (rb.remove, rb.__getitem__, lambda i: rb.update(i, {"id": [0, 0]})):
        with pytest.raises(errors.RangeError, match="holds no item"):
            call(free)
    with pytest.raises(errors.EntryError, match='no key "x"'):
        rb.update(index[:1], {"x": [0]})


def test_some_keys_of_an_n_step_sample(sharded):
    rb = sharded((20,), n_step=2, gamma=0.5)
    rb.extend(episodes(4, 4))
    batch = rb.sample(30, keys=[("next", "reward")])
    assert torch.equal(batch["next", "reward"], 0.5 + batch["steps_to_next_obs"] / 2)
    with pytest.raises(errors.ArgumentError, match="middle of their episodes"):
        rb.remove([0])


@pytest.mark.parametrize("eviction", ["lowest", "reservoir"])
def test_one_shard_evicts_as_a_local_buffer_does(sharded, eviction, tmp_path):
    rb = sharded((6,), eviction=eviction)
    index = torch.cat([rb.extend(ids(start, start + 10)) for start in (0, 10, 20)])
    kept = rb.get(["id"])
    assert (index == -1).any() and torch.equal(index[kept["id"]], kept["index"])
    assert eviction != "lowest" or kept["id"].tolist() == [4, 9, 14, 19, 24, 29]
    rb.save(tmp_path)
    rb.empty()
    rb.loads(tmp_path)
    assert torch.equal(rb.get(["id"])["id"], kept["id"])


def test_a_queue(sharded):
    rb = sharded((6,), rlstore.FifoSampler(), eviction="wait", max_uses=1, batch_size=2)
    rb.extend(ids(0, 5))
    with pytest.raises(errors.WaitError, match="don't fit"):
        rb.extend(ids(5, 8), timeout=0)
    assert rb.sample(keys=["id"])["id"].tolist() == rb.sample()["id"].tolist() == [0, 1]
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(rb.sample, 4)
        rb.add({"id": 5, "td_error": 1})
        assert reading.result(60)["id"].tolist() == [2, 3, 4, 5]
    with pytest.raises(errors.WaitError):
        rb.sample(timeout=0)


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
def test_each_item_is_received_so_often(sharded, draws):
    rb = sharded((9,), draws, max_uses=2)
    rb.extend(ids(0, 6))
    received = [rb.sample(1)["id"].item() for _ in range(12)]
    assert sorted(received) == sorted([*range(6)] * 2) and not len(rb)


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
def test_iteration_hands_over_every_batch_that_it_uses(sharded, draws):
    rb = sharded((9,), draws, max_uses=2, batch_size=1)
    rb.extend(ids(0, 5))
    iter(rb)
    passes = [[batch["id"].item() for batch in rb] for _ in range(3)]
    assert sorted(passes[0] + passes[1]) == sorted([*range(5)] * 2) and not passes[2]
    assert len(passes[0]) == (5 if draws == "passes" else 10)


@pytest.mark.parametrize("call", [lambda rb: rb.extend(ids(0, 4)), lambda rb: rb.sample(5)])
def test_a_close_wakes_whoever_waits(sharded, call):
    rb = sharded((6,), rlstore.FifoSampler(), eviction="wait", max_uses=1, batch_size=2)
    rb.extend(ids(0, 4))
    (shard,) = shards_of(rb)
    with ThreadPoolExecutor(1) as pool, rb:
        calls, waiting = len(shard.calls), pool.submit(call, rb)
        while len(shard.calls) < calls + 2 and not waiting.done():
            time.sleep(0.001)
        with rb._front._writing, rb._receiver._drawing:  # an actor takes one call at a time
            rb.close()
        with pytest.raises(errors.StateError, match="closed"):
            waiting.result(60)


def test_a_users_sampler(sharded):
    rb = sharded((9,), Recent())
    rb.extend(ids(0, 20))
    assert type(rb.sampler) is Recent and set(rb.sample(50)["id"].tolist()) == {17, 18, 19}


def test_a_sample_is_written_back_without_what_the_sampler_added(sharded):
    rb = sharded((9,), Rotating())
    rb.extend(ids(0, 5))
    batch, info = rb.sample(2, return_info=True)
    batch["id"] = torch.tensor([70, 71])
    assert "noise" in batch and rb.update(batch["index"], batch, info["index_generation"]).all()
    assert rb[batch["index"]]["id"].tolist() == [70, 71]


@pytest.mark.parametrize(
    ("sizes", "options", "text"),
    [
        ((4, 4), {"max_uses": 1}, "max_uses=1.*num_shards=1"),
        ((4, 4), {"eviction": "lowest"}, 'eviction="lowest".*num_shards=1'),
        ((4, 4), {"draws": Recent()}, "Sampler of your own.*num_shards=1"),
        ((4,), {"max_uses": 1, "own": {"prefetch": 1}}, "Leave prefetch out"),
        ((4,), {"max_uses": 1, "own": {"batch_size": 5}}, "never fills one of 5"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(sharded, sizes, options, text):
    with pytest.raises(errors.ArgumentError, match=text):
        sharded(sizes, **options)

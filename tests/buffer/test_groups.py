"""`GroupSampler`: groups form in order of arrival, and are drawn and leave whole."""

import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import assert_frequencies, buffer


def queue(kind="tensor", size=12, members=3, **options):
    sampler = rlstore.GroupSampler(size=members, oldest_first=options.pop("oldest_first", True))
    return buffer(kind, sampler, size, **{"max_uses": 1, "ragged": ["tokens"], **options})


def members(groups, start=0):
    ids = range(start, start + len(groups))
    return {"group": groups, "id": list(ids), "tokens": [torch.full((1 + n % 4,), n) for n in ids]}


def ids(rb):
    return rb.get(["id"])["id"].tolist()


@pytest.mark.parametrize("name", [int, lambda n: n - 2**62 if n else 2**62, lambda n: "é" * n])
def test_groups_form_in_order_of_arrival(kind, name):
    rb = queue(kind)
    rb.extend(members([name(n) for n in (1, 0, 0, 0, 0, 2, 1, 0, 0, 1)]))
    batch = rb.sample(2)
    assert batch.batch_size == (2, 3) and batch["id"].tolist() == [[0, 6, 9], [1, 2, 3]]
    assert [row.tolist() for row in batch["tokens"].rows()[:2]] == [[0], [6, 6, 6]]
    assert batch["index"].tolist() == batch["id"].tolist()
    assert rb.sample(1)["id"].tolist() == [[4, 7, 8]] and ids(rb) == [5]


def test_names_that_are_stored_as_objects():
    rb = queue(members=2, dtypes={"group": str})
    rb.extend(members(["a", "b", "a"]))
    assert rb.sample(1)["id"].tolist() == [[0, 2]]
    with pytest.raises(errors.EmptyError, match="group 'b' has 1"):
        rb.sample(1)


def test_a_timeout_names_what_is_missing():
    rb = queue(late=["reward"])
    rb.extend(members(["a", "b", "a", "c", "c", "c"]))
    rb.update([3], {"reward": [1.0]})
    missing = (
        "group 'a' has 2 of its 3 members; group 'b' has 1 of its 3 members; group 'c' lacks "
        '"reward" for 2 of its members'
    )
    with pytest.raises(errors.WaitError, match=missing):
        rb.sample(1, timeout=0.01)
    with pytest.raises(errors.EmptyError, match=missing):
        rb.sample(1)
    assert rb.sample(1, keys=["id"])["id"].tolist() == [[3, 4, 5]] and len(rb) == 6
    rb.remove([0])
    rb.update([4, 5], {"reward": [2.0, 3.0]})
    assert rb.sample(1)["reward"].tolist() == [[1, 2, 3]] and ids(rb) == [1]


def test_more_sets_of_late_keys_than_the_index_keeps():
    late = list("abcde")
    rb = queue(size=15, late=late)
    index = rb.extend(members([n // 3 for n in range(15)])).view(5, 3)
    for slots, key in zip(index, late, strict=True):
        rb.update(slots, {key: torch.ones(3)})
    for _ in range(2):
        assert [rb.sample(1, keys=[key, "group"])["group"][0, 0] for key in late] == [*range(5)]


def test_a_group_that_loses_a_member_leaves_whole(kind):
    rb = queue(kind, size=8)
    rb.extend(members([0, 1, 0, 1, 0, 2, 2, 1]))
    rb.extend(members([3, 3], 8))  # as few groups as make room
    assert ids(rb) == [1, 3, 5, 6, 7, 8, 9]
    assert rb.remove([5]).all() and ids(rb) == [1, 3, 7, 8, 9]
    rb.extend(members([2, 3], 10))  # a straggler
    assert rb.sample(2)["id"].tolist() == [[1, 3, 7], [8, 9, 11]] and ids(rb) == [10]
    index = rb.extend(members([n // 3 for n in range(12)], 20))
    assert (index >= 0).tolist() == [False] * 6 + [True] * 6 and ids(rb) == list(range(26, 32))


@pytest.mark.parametrize("uses", [None, 10**6])
def test_uniform_draws_have_no_group_twice(uses):
    rb = queue(size=40, oldest_first=False, max_uses=uses, generator=torch.Generator())
    rb.extend(members([n % 11 for n in range(31)]))  # 9 and 10 aren't whole
    drawn = torch.stack([rb.sample(4)["group"] for _ in range(300)])
    assert (drawn == drawn[..., :1]).all() and drawn[..., 0].sort().values.diff().all()
    assert_frequencies(drawn[:, 0, 0].bincount(minlength=11), [1] * 9 + [0, 0])
    assert rb.can_sample(9) and not rb.can_sample(10)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_each_group_is_used_so_often(prefetch):
    with queue(max_uses=2, batch_size=2, prefetch=prefetch) as rb:
        rb.extend(members([n // 3 for n in range(12)]))
        assert [batch["group"][:, 0].tolist() for batch in rb] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_write_that_could_only_wait_on_incomplete_groups():
    rb = queue(size=6, eviction="wait", late=["reward"])
    rb.extend(members([0, 0, 1, 1, 2]))
    with pytest.raises(errors.StateError, match="group 0 has 2 of its 3 members; group 1 has 2"):
        rb.extend(members([3, 3]), timeout=60)
    rb.extend(members([1]))
    with pytest.raises(errors.WaitError, match='group 1 lacks "reward"'):  # which may yet come
        rb.extend(members([3, 3]), timeout=0)
    rb.remove([0])
    assert len(rb.extend(members([3, 3]), timeout=0)) == 2


def test_the_key_may_be_written_back_but_not_changed():
    rb = queue(max_uses=2)
    rb.extend(members([7, 7, 7]))
    batch, info = rb.sample(1, return_info=True)
    batch["id"] += 10
    assert rb.update(batch["index"], batch, info["index_generation"]).all()
    with pytest.raises(errors.UnsupportedError, match='"group" can\'t be changed'):
        rb.update([1], {"group": [8], "id": [0]})
    assert rb.sample(1)["id"].tolist() == [[10, 11, 12]]


@pytest.mark.parametrize("size", [None, 7, 30])
def test_a_checkpoint_keeps_groups_under_way(size, tmp_path):
    sampler = rlstore.GroupSampler(("prompt", "id"), size=2)
    rb = buffer(draws=sampler, max_uses=1)
    rb.extend({"prompt": {"id": torch.tensor([[5], [6], [6], [5], [5], [7]])}, "id": np.arange(6)})
    rb.sample(1)
    rb.save(tmp_path)
    loaded = rlstore.load(tmp_path, max_size=size)
    loaded.add({"prompt": {"id": torch.tensor([5])}, "id": 6})
    assert loaded.sample(2)["id"].tolist() == [[1, 2], [4, 6]]


def test_items_that_were_written_without_groups(tmp_path):
    with buffer("memmap", scratch_dir=tmp_path, ragged=["tokens"]) as rb:
        rb.extend(members([0, 1, 0, 1, 0]))
    with queue("memmap", 10, scratch_dir=tmp_path, resume=True) as rb:
        assert rb.sample(1)["id"].tolist() == [[0, 2, 4]] and ids(rb) == [1, 3]


def _generate(rb, member, groups):
    for group in range(groups):
        rb.extend(members([group], 100 * group + member))
    if member == 3:
        rb.extend(members([-1]))
        os._exit(1)


def _score(rb, count):
    while count:
        found = rb.get(["id"], rb.slots(lacks=["reward"])) if len(rb) else {"id": []}
        if len(found["id"]):
            rewards = {"reward": found["id"] / 2}
            count -= int(rb.update(found["index"], rewards, found["index_generation"]).sum())
        threading.Event().wait(0.002)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_generators_a_scorer_and_a_trainer(method):
    context = multiprocessing.get_context(method)
    with queue(size=100, late=["reward"], shared=True, eviction="wait") as rb:
        jobs = [(_generate, (rb, member, 20 * (member < 3))) for member in (3, 0, 1, 2)]
        jobs.append((_score, (rb, 61)))
        processes = [context.Process(target=target, args=args) for target, args in jobs]
        for process in processes:
            process.start()
        batches = [rb.sample(4, timeout=120) for _ in range(5)]
        for process in processes:
            process.join()
        found = torch.cat([batch["id"] for batch in batches])
        assert sorted(found.sort().values.tolist()) == [
            [100 * group + member for member in range(3)] for group in range(20)
        ]
        assert torch.equal(torch.cat([batch["reward"] for batch in batches]), found / 2)
        assert rb.get(["group"])["group"].tolist() == [-1]  # the dead writer's


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_uses": None}, "same oldest groups for ever"),
        ({"batch_size": 5}, "never holds 5 groups of 3"),
        ({"members": 0}, "size"),
        ({"eviction": "lowest"}, "stays or leaves whole"),
        ({"eviction": "reservoir"}, "stays or leaves whole"),
        ({"late": ["group"]}, '"group" can\'t be late'),
        ({"n_step": 2, "gamma": 0.5}, "middle of their episodes"),
    ],
)
def test_refused_at_construction(options, message):
    with pytest.raises(errors.ArgumentError, match=message):
        queue(**options)


def test_refused_writes():
    rb = queue(ragged=None)
    with pytest.raises(errors.EntryError, match='groups items by "group", and the item has only'):
        rb.add({"prompt": 1})
    for value in (0.5, torch.tensor([1, 2])):
        with pytest.raises(errors.DtypeError, match="one integer or string"):
            rb.add({"group": value})
    with pytest.raises(errors.ArgumentError, match="never holds 5 groups"):
        rb.sample(5)

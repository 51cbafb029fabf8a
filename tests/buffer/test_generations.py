"""A batch's priorities land on the items that it holds, and on no others."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import rlstore
from rlstore.samplers import generations
from tests.buffer.support import buffer, step
from tests.distributed import stand_ins
from tests.support import in_fork

SIZE, HIGH = 8, 1e20


@pytest.fixture(params=["prioritized", "prioritized slices"])
def draws(request):
    return request.param


def write(rb, start, count=SIZE):
    for number in range(start, start + count):
        rb.add(step(number))
    return rb


def made(draws, start=0, kind="tensor", **options):
    return write(buffer(kind, draws, SIZE, **options), start)


def firsts(batch):
    return {int(row.flatten()[0]) for row in batch["observation"]}


def raised_by(rb, batch):
    """The observations of the items of `rb` whose priority `batch` changes."""
    rb.update_tensordict_priority(batch.set("td_error", torch.full(batch.shape, HIGH)))
    after = rb.sample(500)
    return firsts(after[after["priority_weight"].reshape(500, -1)[:, 0] < 0.01])


def assert_lands_on(rb, batch, expected):
    """`expected` must not be all the items, or their weights would be equal."""
    assert raised_by(rb, batch) == expected


def some(rb, *numbers):
    batch = rb.sample(500)
    first = batch["observation"].reshape(500, -1)[:, 0]
    found = batch[torch.isin(first, first.new_tensor(numbers))]
    assert firsts(found) == set(numbers)
    return found


@pytest.mark.parametrize("same_seed", [False, True])
def test_joined_batches_of_two_buffers(kind, draws, same_seed):
    seeds = [torch.Generator().manual_seed(0 if same_seed else n) for n in range(2)]
    a, b = (made(draws, 100 * n, kind, generator=seed) for n, seed in enumerate(seeds))
    joined = torch.cat([some(a, 0, 1), some(b, 102, 103)])
    assert_lands_on(a, joined, {0, 1})
    assert_lands_on(b, joined, {102, 103})


def test_two_buffers_with_equal_items(draws):
    assert_lands_on(made(draws), some(made(draws), 1), set())


def loaded(rb, path):
    rb.save(path)
    return rlstore.load(path)


COPIES = {
    "deepcopy": lambda rb, path: copy.deepcopy(rb),
    "load": loaded,
    "another process": lambda rb, path: pickle.loads(ForkingPickler.dumps(rb)),
}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_copies_agree_only_on_the_items_that_they_share(draws, copied, tmp_path):
    rb = made(draws)
    other = copied(rb, tmp_path)
    write(rb, 100, 4), write(other, 200, 4)
    ours, theirs = some(rb, 4, 100), some(other, 5, 201)
    assert_lands_on(rb, theirs, {5})
    assert_lands_on(other, ours, {4})


def test_a_forked_copy(draws):
    rb = made(draws)
    rb.state_dict()
    write(rb, 50, 4)
    reader, writer = torch.multiprocessing.Pipe()
    in_fork(lambda: writer.send_bytes(pickle.dumps(some(write(rb, 200, 4), 50, 200))))
    assert_lands_on(write(rb, 200, 4), pickle.loads(reader.recv_bytes()), {50})


@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_from_before_loads(draws, shared, tmp_path):
    rb = made(draws, shared=shared)
    rb.save(tmp_path)
    batches = []
    for _ in range(3):  # even equal items are other items
        batches.append(some(write(rb, 100, 4), 4, 100))
        rb.loads(tmp_path)
    assert_lands_on(write(rb, 100, 4), torch.cat(batches), {4})


def test_a_batch_from_before_loading_another_buffer(draws, tmp_path):
    with made(draws, 100, "memmap", scratch_dir=tmp_path):
        pass
    for load, saved in (("loads", tmp_path), ("load_state_dict", made(draws).state_dict())):
        rb = made(draws)
        batch = some(rb, 1)
        getattr(rb, load)(saved)
        assert_lands_on(rb, batch, set())


def test_a_batch_from_before_empty(draws):
    rb = made(draws)
    batch = some(rb, 1)
    rb.empty()
    assert_lands_on(write(rb, 0), batch, set())


def test_no_number_of_saves_loses_an_update(draws, monkeypatch):
    monkeypatch.setattr(generations, "MOST_ERAS", 3)
    rb = made(draws)
    for number in range(SIZE, SIZE + 4):
        rb.state_dict()
        batch = some(write(rb, number, 1), number - 2)
    rb.state_dict()
    assert_lands_on(copy.deepcopy(write(rb, SIZE + 4, 1)), batch, {SIZE + 1})


def test_a_generation_survives_int32(draws):
    rb = made(draws)
    batch = some(rb, 2)
    assert_lands_on(rb, batch.set("index_generation", batch["index_generation"].int()), {2})


def test_impossible_eras_are_refused(draws):
    rb = made(draws)
    state = rb.state_dict()
    for eras in ([[0, -1]], [[5, 1], [4, 1]], [[SIZE + 1, 0]], torch.zeros(0, 2, dtype=torch.long)):
        state["arrays"]["eras"] = torch.as_tensor(eras)
        with pytest.raises(rlstore.Error, match="eras"):
            rb.load_state_dict(state)


def test_two_sharded_buffers_and_one_that_loads(draws, monkeypatch, tmp_path):
    pytest.importorskip("ray")
    stand_ins.install(monkeypatch)
    Sharded = rlstore.distributed.RayReplayBuffer
    a, b = (Sharded(lambda: buffer("tensor", draws, SIZE)) for _ in range(2))
    with write(a, 0), write(b, 100):
        a.save(tmp_path)
        batches = [some(write(a, 50, 4), 4, 50), some(b, 105)]
        a.loads(tmp_path)
        assert_lands_on(write(a, 50, 4), torch.cat(batches), {4})

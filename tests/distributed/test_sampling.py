import copy
import threading

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_frequencies, buffer, item, items_of, numbers, step
from tests.distributed.stand_ins import shards_of

pytestmark = pytest.mark.filterwarnings("error")


def uneven(counts, **more):
    """Items numbered from 0, of which shard i gets `counts[i]`."""
    streams = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return {"id": torch.arange(len(streams)), "stream": streams, **more}


def counted(batches, size):
    return torch.cat([batch["id"] for batch in batches]).bincount(minlength=size)


def test_uniform_draws_ignore_how_items_are_divided(sharded):
    rb = sharded((50, 3, 50, 50))
    rb.extend(uneven([30, 3, 0, 7]))
    batches = [rb.sample(100) for _ in range(200)]
    assert_frequencies(counted(batches, 40), np.ones(40))
    assert_frequencies(counted([batch[:10] for batch in batches], 40), np.ones(40))


def test_chances_and_weights_are_those_of_one_buffer(sharded):
    priorities = torch.tensor([1.0] * 12 + [400.0, 0.0, 90.0] + [0.25, 4.0])
    rb = sharded((20, 3, 5), rlstore.PrioritizedSampler(alpha=0.5, beta=0.7, eps=0))
    rb.extend(uneven([12, 3, 2], td_error=priorities))
    batches = [rb.sample(100) for _ in range(200)]
    assert_frequencies(counted(batches, 17), priorities**0.5)
    for beta in (0.7, 1.0):
        rb.sampler.beta = beta
        for size in (2, 100):  # the least priority counts even when its shard isn't drawn from
            batch = rb.sample(size)
            expected = (priorities[batch["id"]] ** 0.5 / 0.5) ** -beta
            torch.testing.assert_close(batch["priority_weight"], expected)


def test_masses_that_another_process_has_just_changed_count(sharded):
    rb = sharded((4, 4), rlstore.PrioritizedSampler(alpha=1, eps=0))
    index, other = rb.extend(uneven([2, 2])), copy.deepcopy(rb)
    settings, batches = [[9.0, 3.0, 1.0, 1.0], [0.0, 1.0, 2.0, 11.0]], [[], []]
    for turn in range(200):
        other.update_priority(index, settings[turn % 2])
        batches[turn % 2].append(rb.sample(50))
    for priorities, drawn in zip(settings, batches, strict=True):
        assert_frequencies(counted(drawn, 4), priorities)


def test_a_learner_usually_needs_one_call_to_each_shard(sharded):
    rb = sharded((500, 500), "prioritized")
    rb.extend(uneven([500, 300], td_error=torch.rand(800)))
    for _ in range(100):
        rb.update_priority(rb.sample(64)["index"], torch.rand(64))
    assert all(100 <= shard.calls.count("draw") <= 120 for shard in shards_of(rb))


def test_a_new_item_takes_the_largest_priority_of_any_shard(sharded):
    rb = sharded(draws=rlstore.PrioritizedSampler(alpha=0.5, beta=1, eps=0))
    index = rb.extend(uneven([1, 1]))
    rb.update_priority(index[:1], 100.0)
    rb.add({"id": 2, "stream": 1})
    batch = rb.sample(200)
    weights = dict(zip(batch["id"].tolist(), batch["priority_weight"].tolist(), strict=True))
    assert weights == pytest.approx({0: 0.1, 1: 1, 2: 0.1})


def test_updates_skip_overwritten_items_and_the_last_duplicate_wins(sharded):
    rb = sharded((2, 2), rlstore.PrioritizedSampler(alpha=1, eps=0))
    rb.extend(uneven([2, 2]))
    batch = rb.sample(100)
    rb.add({"id": 4, "stream": 1})
    rb.update_tensordict_priority(batch.set("td_error", torch.zeros(100)))
    assert set(rb.sample(50)["id"].tolist()) == {4}
    rb.update_priority([0, -1, 2, 0, 2], [0.0, 5.0, 1.0, 1.0, 0.0])
    assert set(rb.sample(50)["id"].tolist()) == {0}
    rb.update_priority([0], 0.0)
    with pytest.raises(errors.EmptyError, match="Every stored priority is 0"):
        rb.sample(1)


@pytest.mark.parametrize(
    ("index", "priority", "error"),
    [
        ([0, 10], [0.0, float("nan")], errors.ArgumentError),
        ([0, 10], [0.0, -1.0], errors.ArgumentError),
        ([0, 11], [0.0, 1.0], errors.RangeError),
        ([0, 20], [0.0, 1.0], errors.RangeError),
        ([0, -2], [0.0, 1.0], errors.RangeError),
        ([0, 10], [0.0, 1.0, 1.0], errors.ShapeError),
    ],
)
def test_a_bad_update_changes_no_shard(sharded, index, priority, error):
    rb = sharded(draws="prioritized")
    rb.extend(uneven([1, 1]))
    with pytest.raises(error):
        rb.update_priority(index, priority)
    assert (rb.sample(50)["priority_weight"] == 1).all()


def test_an_item_that_another_process_wrote_can_be_updated(sharded):
    rb = sharded(draws=rlstore.PrioritizedSampler(eps=0))
    index = copy.deepcopy(rb).extend(uneven([1, 1]))
    rb.update_priority(index[:1], 0.0)
    assert set(rb.sample(50)["id"].tolist()) == {1}


def steps():
    """Three interleaved streams, with episodes of 1 to 7 steps and entries of every kind."""
    ends = [{1, 8, 11}, {0, 5}, {3, 11}]
    return [
        step(100 * stream + t, done=t in ends[stream], stream=stream, **item(100 * stream + t))
        for t in range(12)
        for stream in range(3)
    ]


def draws_of(batch):
    """Each item, slice or episode of a batch, with all that came with it but its slots."""
    found = items_of(batch, {"index", "episode", "index_generation"})
    if "episode" in batch:
        lengths = batch["episode"].bincount().tolist()
    else:
        lengths = [batch.batch_size[1:].numel()] * len(batch)
    ends = np.cumsum(lengths).tolist()
    rows = [frozenset(row.items()) for row in found]
    return [tuple(rows[end - length : end]) for end, length in zip(ends, lengths, strict=True)]


@pytest.mark.parametrize(
    ("draws", "options"),
    [
        ("random", {"n_step": 3, "gamma": 0.5}),
        ("random", {"gamma": 0.5}),
        ("passes", {"n_step": 3, "gamma": 0.5}),
        ("slices", {"dedupe": ["observation"]}),
        ("padded", {"n_step": 2, "gamma": 0.5}),
        ("prioritized slices", {}),
        ("episodes", {}),
    ],
)
def test_slices_episodes_and_n_step_are_the_local_buffers(sharded, draws, options):
    local = buffer("tensor", draws, 50, ragged=RAGGED, **options)
    rb = sharded((30, 20), draws, ragged=RAGGED, **options)
    local.extend(steps())
    for start in range(0, 36, 5):
        rb.extend(steps()[start : start + 5])
    theirs, ours = local.sample(300), rb.sample(300)
    assert (ours.names, ours.keys()) == (theirs.names, theirs.keys())
    assert set(draws_of(ours)) == set(draws_of(theirs))
    found = draws_of(ours)
    counts = [found.count(draw) for draw in set(found)]
    assert_frequencies(counts, np.ones(len(counts)))
    real = ours["index"] >= 0
    assert torch.equal(real, ours.get("step_mask", torch.ones_like(real)))
    assert torch.equal(rb[ours["index"][real]]["id"], ours["id"][real])


def test_windows_are_drawn_by_priority_across_shards(sharded):
    sampler = rlstore.PrioritizedSliceSampler(slice_len=2, alpha=1, beta=1, eps=0)
    rb = sharded(draws=sampler)
    rb.extend([step(n, stream=n // 10) for n in (0, 1, 2, 3, 10, 11)])
    batch = rb.sample(100)
    rb.update_tensordict_priority(batch.set("td_error", batch["observation"][..., 0]))
    batch = rb.sample(5000)
    most = batch["observation"][:, 1, 0]
    assert_frequencies([(most == n).sum() for n in (1, 2, 3, 11)], [1, 2, 3, 11])
    torch.testing.assert_close(batch["priority_weight"], (1 / most)[:, None].expand(-1, 2))


def test_links_that_fail_are_reported(sharded):
    rb = sharded((200, 200), n_step=2, gamma=1)
    rb.extend([step(7 * n) for n in range(150)])
    with pytest.raises(errors.StateError, match='"stream"'):
        rb.sample(4)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_each_pass_has_every_item_once(sharded, prefetch):
    rb = sharded((8, 8), "passes", batch_size=3, own={"prefetch": prefetch})
    rb.extend(uneven([7, 3]))
    orders = [torch.cat([batch["id"] for batch in rb]).tolist() for _ in range(2)]
    orders.append(torch.cat([rb.sample()["id"] for _ in range(4)]).tolist())
    assert [sorted(order) for order in orders] == [list(range(10))] * 3
    assert len(set(map(tuple, orders))) == 3


def test_a_pass_skips_what_was_evicted_and_can_drop_a_short_batch(sharded):
    rb = sharded((4, 4), rlstore.SamplerWithoutReplacement(True, False), batch_size=2)
    rb.add(torch.tensor(0))
    assert not rb.can_sample()
    with pytest.raises(errors.EmptyError, match="has 1 items, and drop_last"):
        rb.sample()
    rb.extend(torch.arange(1, 8))
    batches = iter(rb)
    assert next(batches).tolist() == [0, 1]
    rb.extend(torch.arange(8, 11))
    assert [batch.tolist() for batch in batches] == [[3, 4], [5, 6]]


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized", "slices", "episodes"])
def test_an_empty_buffer_says_so_or_waits(sharded, draws):
    rb = sharded(draws=draws, batch_size=2, own={"prefetch": 2})
    assert not rb.can_sample()
    with pytest.raises(errors.EmptyError, match="empty"):
        rb.sample()
    with pytest.raises(errors.WaitError, match="0.01 s. The buffer is empty"):
        rb.sample(timeout=0.01)
    writer = threading.Timer(0.03, rb.extend, [[step(n, done=n == 2, stream=1) for n in range(3)]])
    writer.start()
    assert set(np.ravel(numbers(rb.sample(timeout=60)))) <= {0, 1, 2}
    writer.join()
    assert rb.can_sample()
    rb.empty()
    with pytest.raises(errors.EmptyError):
        rb.sample()


def test_a_seed_reproduces_the_draws_and_the_transform_runs_here(sharded):
    def drawn(seed):
        own = {"generator": torch.Generator().manual_seed(seed), "transform": torch.Tensor.tolist}
        rb = sharded((50, 50), own={**own, "batch_size": 20})
        rb.extend(torch.arange(100))
        return next(iter(rb))

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize("how", ["loads", "empty"])
def test_another_process_does_not_bring_an_old_largest_priority_back(sharded, tmp_path, how):
    rb = sharded((5, 5), rlstore.PrioritizedSampler(alpha=1))
    slots = rb.extend(uneven([1, 1]))
    rb.save(tmp_path)
    rb.update_priority(slots[0], 1000)
    writer = copy.deepcopy(rb)
    assert len(rb) == len(writer) == 2
    if how == "loads":
        rb.loads(tmp_path)
    else:
        rb.empty()
        rb.extend(uneven([1, 1]))
        assert len(rb) == 2
    writer.add({"id": 2, "stream": 0})
    assert_frequencies(counted([rb.sample(3000)], 3), np.ones(3))


def test_an_argument_with_a_default_does_not_get_the_shards_number(sharded):
    def make(alpha=0.7):
        return buffer(draws=rlstore.PrioritizedSampler(alpha=alpha))

    with rlstore.distributed.RayReplayBuffer(make, 2) as rb:
        assert rb.sampler.alpha == 0.7

"""`Mixture`: its shares, the joining of samples, and priorities."""

import copy
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import rlstore
from rlstore import Mixture, errors
from rlstore.buffer import shares
from tests.buffer.support import ADDED, RAGGED, buffer, episodes, flat, item, items_of
from tests.distributed.conftest import sharded  # noqa: F401
from tests.interrupts import sweep


def counting(start, size=10, draws="random", **options):
    rb = buffer("tensor", draws, size, **options)
    rb.extend({"id": torch.arange(start, start + size)})
    return rb


def two(first="random", second="random", **options):
    return Mixture({"a": counting(0, draws=first), "b": counting(100, 20, second)}, **options)


def test_every_prefix_is_within_one_item_and_remainders_are_made_up():
    rng = random.Random(0)
    for _ in range(30):
        weights = [
            rng.choice([0, 1, 1, 2, 0.1, 30, rng.random()]) for _ in range(rng.randint(1, 7))
        ]
        parts = shares.as_quotas([*weights, 1.0])
        exact = [Fraction(part, sum(parts)) for part in parts]
        owed, totals = [0.0] * len(parts), np.zeros(len(parts), int)
        size = rng.choice([1, 2, 3, 5, 8, 13, 32])
        for batches in range(1, 40):
            counts, owed = shares.divided(parts, size, owed)
            seen = [0] * len(parts)
            for length, source in enumerate(shares.order(parts, tuple(counts)), 1):
                seen[source] += 1
                assert all(
                    abs(n - length * share) < 1 for n, share in zip(seen, exact, strict=True)
                )
            assert seen == counts and sum(seen) == size
            totals += counts
            behind = [size * batches * share - n for n, share in zip(totals, exact, strict=True)]
            assert np.allclose(np.array(behind, float), owed) and max(map(abs, behind)) < 1.5


def test_rows_come_from_their_source_in_its_share():
    mixture = two(weights={"b": 0.7, "a": 0.3}, batch_size=5)
    batches = [batch for batch, _ in zip(mixture, range(10), strict=False)]
    for batch in batches:
        assert (
            set(batch.keys()) == {"id", "index", "source"} and batch["source"].dtype is torch.int64
        )
        assert torch.equal(batch["id"], batch["index"] + 100 * batch["source"])
    assert torch.cat(batches)["source"].bincount().tolist() == [15, 35]
    assert two().sample(6)["source"].tolist() == [0, 1] * 3 and len(mixture) == 30


def test_every_kind_of_entry_is_joined_as_the_buffers_gave_it(kind):
    buffers = {"a": buffer(kind, ragged=RAGGED), "b": buffer(kind, "prioritized", ragged=RAGGED)}
    for start, rb in zip((0, 50), buffers.values(), strict=True):
        rb.extend([item(n) for n in range(start, start + 8)])
    batch = Mixture(buffers, [1, 2]).sample(9)
    ids = (batch["index"] + 50 * batch["source"]).tolist()
    assert items_of(batch, {*ADDED, "source"}) == [flat(item(n)) for n in ids]
    assert {k: type(v) for k, v in batch.exclude("source").items()} == {
        k: type(v) for k, v in buffers["b"].sample(9).items()
    }


def test_objects_and_the_batch_dimensions_of_an_item_are_kept():
    buffers = {}
    for n, sampler in enumerate([None, rlstore.PrioritizedSampler()]):
        storage = rlstore.LazyTensorStorage(4, keep_batch_dims=True)
        buffers[str(n)] = rb = rlstore.ReplayBuffer(storage=storage, sampler=sampler)
        agents = (TensorDict(seen=torch.full((size,), n)) for size in (3, 5))
        rb.add({"agents": LazyStackedTensorDict(*agents), "said": ["a", str(n)]})
    batch = Mixture(buffers).sample(4)
    assert batch["agents"].batch_size == (4, 2)
    assert batch["agents"][:, 1]["seen"].tolist() == [[0] * 5, [1] * 5] * 2
    assert batch.get("said").tolist() == [["a", "0"], ["a", "1"]] * 2


def test_jagged_entries_of_equal_lengths_can_be_added():
    rb = buffer(ragged=["x", "y"])
    rb.extend([{"x": torch.ones(n), "y": torch.ones(n)} for n in range(1, 6)])
    batch = Mixture({"a": rb, "b": rb}).sample(7)
    assert [row.sum() for row in (batch["x"] + batch["y"]).unbind()] == (
        2 * batch["index"] + 2
    ).tolist()


def test_a_short_batch_at_the_end_of_a_pass_is_filled_from_the_next():
    mixture = two("passes", "passes")
    ids = torch.cat([mixture.sample(8)["id"] for _ in range(5)])
    assert ids[ids < 100].bincount().tolist() == [2] * 10 and len(set(ids.tolist())) == 30


def test_bare_items_and_info():
    buffers = {"a": buffer(), "b": buffer("list", "prioritized")}
    for value, rb in enumerate(buffers.values()):
        rb.extend(torch.full((4, 3), value))
    batch, info = Mixture(buffers).sample(5, return_info=True)
    assert torch.equal(batch, info["source"][:, None].expand(5, 3))
    assert info.keys() == {"index", "index_generation", "priority_weight", "source"}
    assert Mixture(buffers).sample(5).shape == (5, 3)


def test_weights_can_change_and_a_buffer_without_weight_may_be_empty():
    mixture = Mixture({"online": buffer(), "offline": counting(0)})
    assert not mixture.can_sample() and not mixture.can_sample(4)
    with pytest.raises(errors.EmptyError, match="'online'"):
        mixture.sample(4)
    with pytest.raises(errors.WaitError, match="'online'"):
        mixture.sample(4, timeout=0.01)
    mixture.weights = np.array([0, 1])
    assert mixture.can_sample() and mixture.sample(4)["source"].tolist() == [1] * 4
    with pytest.raises(TypeError):
        mixture.weights["online"] = 1


def test_a_queue_loses_nothing_when_another_buffer_is_empty():
    queue, other = counting(0, draws=rlstore.FifoSampler(), max_uses=1), buffer()
    mixture = Mixture({"queue": queue, "replay": other})
    with pytest.raises(errors.EmptyError):
        mixture.sample(4)
    other.add({"id": 7})
    assert mixture.sample(4)["id"].tolist() == [0, 7, 1, 7]


def test_copies_and_state_dicts_go_on_with_the_remainders():
    mixture, fresh = two(weights=[1, 2]), two()
    mixture.sample(1)
    fresh.load_state_dict(mixture.state_dict())
    copies = [fresh, pickle.loads(pickle.dumps(mixture)), copy.deepcopy(mixture)]
    for each in [mixture, *copies]:
        assert [each.sample(1)["source"].item() for _ in range(3)] == [0, 1, 1]


@pytest.mark.parametrize("on_shards", [False, True])
def test_priorities_go_to_the_buffer_of_each_item(on_shards, request):
    exact = [rlstore.PrioritizedSampler(alpha=1, eps=0) for _ in range(2)]
    buffers = {"a": counting(0, 2, exact[0]), "uniform": counting(50, 30)}
    if on_shards:
        buffers["b"] = request.getfixturevalue("sharded")((3,), exact[1])
        buffers["b"].extend({"id": torch.arange(100, 103)})
    else:
        buffers["b"] = counting(100, 3, exact[1])
    mixture = Mixture(buffers)

    def drawn():
        return set(mixture.sample(300)["id"].tolist()) - set(range(50, 80))

    batch, info = mixture.sample(300, return_info=True)
    assert (batch["priority_weight"] == 1).all()
    assert torch.equal(batch["index_generation"], info["index_generation"])
    batch["td_error"] = ((batch["id"] == 0) | (batch["id"] == 102)).float()
    broken = batch.clone()
    broken["td_error"][-1] = torch.nan
    with pytest.raises(errors.ArgumentError, match="Nothing was changed"):
        mixture.update_tensordict_priority(broken)
    assert drawn() == {0, 1, 100, 101, 102}
    mixture.update_tensordict_priority(batch)
    assert drawn() == {0, 102}
    mixture.update_priority([1, 29, 1], [4.0, 0.0, 1.0], source=[0, 1, 2])
    assert drawn() == {0, 1, 101, 102}
    batch = mixture.sample(300)
    assert torch.equal(batch["priority_weight"] < 1, batch["id"] == 1)
    with pytest.raises(errors.RangeError, match="no source 3"):
        mixture.update_priority([0], [1.0], source=3)


def test_an_interrupted_update_reaches_every_buffer_or_none():
    def make():
        torch.manual_seed(0)
        return two("prioritized", "prioritized")

    def look(mixture):
        return [rb.sample(50)["priority_weight"].tolist() for rb in mixture.buffers.values()]

    sweep(
        make, lambda mixture: mixture.update_priority([1, 2], [5.0, 7.0], source=[0, 1]), look, 20
    )


def test_buffers_with_the_conventions_of_torchrl():
    ported = rlstore.torchrl
    storage = ported.LazyTensorStorage
    buffers = {
        "a": ported.ReplayBuffer(storage=storage(5)),
        "b": ported.PrioritizedReplayBuffer(alpha=1, beta=1, storage=storage(5)),
    }
    for value, rb in enumerate(buffers.values()):
        rb.extend(TensorDict(id=torch.full((5,), value), batch_size=[5]))
    batch = Mixture(buffers).sample(4)
    assert batch["id"].tolist() == batch["source"].tolist() == [0, 1, 0, 1]
    assert batch["priority_weight"].tolist() == [1] * 4
    slices = ported.ReplayBuffer(storage=storage(5), sampler=ported.SliceSampler(slice_len=2))
    with pytest.raises(errors.ArgumentError, match="counts steps"):
        Mixture({"a": slices})


@pytest.mark.parametrize("burn_in", [0, 1])
def test_priorities_of_slices(burn_in):
    buffers = {}
    for name in "ab":
        buffers[name] = buffer(
            draws=rlstore.PrioritizedSliceSampler(slice_len=3, burn_in=burn_in, alpha=1, eps=0)
        )
        buffers[name].extend(episodes(5))
    mixture = Mixture(buffers)
    batch = mixture.sample(100)
    assert batch.names == [None, "time"] and batch["source"].shape == (100, 3)
    batch["td_error"] = (batch["index"] == 4 * batch["source"]).float()
    mixture.update_tensordict_priority(batch)
    first = [-1, 0, 1] if burn_in else [0, 1, 2]
    assert mixture.sample(4)["index"].tolist() == [first, [2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("other", "error", "words"),
    [
        ({"id": 1, "more": {"x": 1}}, errors.EntryError, "'b' have \"more\".*'a' don't"),
        ({"id": 1.0}, errors.DtypeError, "int64.*'a'.*float32.*'b'"),
        ({"id": [1]}, errors.ShapeError, r"\"id\" is .*\(1,\)"),
        ({"id": "one"}, errors.ShapeError, "text"),
    ],
)
def test_samples_that_differ_are_refused(other, error, words):
    (rb := buffer()).add(other)
    mixture = Mixture({"a": counting(0), "b": rb})
    with pytest.raises(error, match=words):
        mixture.sample(4)
    if "more" in other:
        assert mixture.sample(4, keys=["id"]).batch_size == (4,)


def test_the_advice_on_n_step_works():
    def with_(**options):
        (rb := buffer(**options)).extend(episodes(9))
        return rb

    with pytest.raises(errors.EntryError, match="both buffers a gamma"):
        Mixture({"a": with_(n_step=3, gamma=1), "b": with_()}).sample(4)
    batch = Mixture({"a": with_(n_step=3, gamma=1), "b": with_(gamma=1)}).sample(40)
    assert torch.equal(batch["steps_to_next_obs"].float(), batch["next", "reward"])


def test_a_stored_source_is_not_overwritten():
    (rb := buffer()).add({"source": 5})
    with pytest.raises(errors.EntryError, match='"source"'):
        Mixture({"a": rb}).sample(1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Mixture({}), "dict of buffers"),
        (lambda: Mixture([buffer()]), "dict of buffers"),
        (lambda: Mixture({"a": two()}), "must be a ReplayBuffer"),
        (lambda: Mixture({"a": buffer(), "b": buffer(draws="slices")}), "slices of 3"),
        (lambda: two(weights=[1]), "for each of"),
        (lambda: two(weights={"a": 1, "c": 1}), "for each of"),
        (lambda: two(weights=[1, -1]), "weight of 'b'"),
        (lambda: two(weights=[0, 0]), "Every weight is 0"),
        (lambda: two().sample(), "batch size is missing"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(errors.ArgumentError, match=words):
        make()

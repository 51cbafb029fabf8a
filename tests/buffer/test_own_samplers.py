"""Users' own samplers."""

import copy
import pickle

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, buffer, item


class Recent(rlstore.Sampler):
    def draw(self, items, n, rng):
        return rng.integers(max(len(items) - 3, 0), len(items), n)


class Rotating(rlstore.Sampler):
    def __init__(self):
        self.state = {"turn": np.int64(0), "seen": np.zeros(2, np.float32), "more": [torch.ones(1)]}

    def draw(self, items, n, rng):
        self.state["turn"] += n
        positions = (self.state["turn"] + np.arange(n)) % len(items)
        return positions, {"noise": rng.random((n, 2))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Given(rlstore.Sampler):
    def __init__(self, function):
        self.function = function

    def draw(self, items, n, rng):
        return self.function(items, n, rng)


def filled(sampler, kind="tensor", **options):
    rb = buffer(kind, sampler, 8, ragged=RAGGED, **options)
    for start in (0, 6):
        rb.extend([item(n) for n in range(start, start + 6)])
    return rb


def test_position_0_is_the_oldest(kind):
    rb = filled(sampler := Recent(), kind)
    assert rb.sampler is sampler and "Recent" in repr(rb)
    assert_whole(batch := rb.sample(40))
    assert set(batch["id"].tolist()) == {9, 10, 11}
    rb.remove(rb.slots()[-2:])
    assert set(rb.sample(40)["id"].tolist()) == {7, 8, 9}


def test_a_sampler_reads_entries_and_adds_to_the_sample(kind):
    def best(items, n, rng):
        assert items.get("id").tolist() == list(range(4, 12)) and items.get("id", 2) == 6
        assert items.get("text", [0, 2]).tolist() == [item(4)["text"], item(6)["text"]]
        half = items.get(("inner", "half"))[:, 0]
        return (positions := half.argsort()[-n:]), {"half": half[positions]}

    batch, info = filled(Given(best), kind).sample(2, return_info=True)
    assert batch["id"].tolist() == [10, 11] and info["half"] is batch["half"]
    assert torch.equal(batch["half"], batch["inner", "half"][:, 0].float())


def test_none_means_not_yet():
    rb = buffer("tensor", Given(lambda items, n, rng: [0] * n if len(items) > 1 else None))
    rb.add(1.0)
    assert not rb.can_sample()
    with pytest.raises(errors.EmptyError, match="The draw of Given returned None"):
        rb.sample(2)
    rb.add(2.0)
    assert rb.can_sample() and rb.sample(2).tolist() == [1, 1]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_its_state_and_its_numbers_survive_a_checkpoint(prefetch, tmp_path):
    def drawn(rb):
        return [(batch := rb.sample(3))["id"].tolist(), batch["noise"].tolist()]

    torch.manual_seed(0)
    plain = filled(Rotating())
    expected = [drawn(plain) for _ in range(2)]
    torch.manual_seed(0)
    rb = filled(Rotating(), prefetch=prefetch)
    assert rb.can_sample(3) and drawn(rb) == expected[0]
    rb.save(tmp_path)
    copies = [rlstore.load(tmp_path, sampler=Rotating()), pickle.loads(pickle.dumps(rb))]
    assert [drawn(each) for each in (*copies, copy.deepcopy(rb), rb)] == [expected[1]] * 4

    with pytest.raises(errors.ArgumentError, match=r"Rotating, which is code.*sampler=\.\.\."):
        rlstore.load(tmp_path)
    with pytest.raises(errors.ArgumentError, match="has Rotating, but this one has Recent"):
        filled(Recent()).loads(tmp_path)
    assert_whole(rlstore.load(tmp_path, sampler=rlstore.RandomSampler()).sample(9))


def test_a_state_that_is_code_is_refused_when_it_is_saved(tmp_path):
    rb = filled(Rotating())
    rb.sampler.state["code"] = Recent()
    with pytest.raises(errors.DtypeError, match="state_dict"):
        rb.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        (lambda items: [0, 8], errors.RangeError, "Position 8 holds no item"),
        (lambda items: [0, -1], errors.RangeError, "Position -1"),
        (lambda items: [0.0, 1.0], errors.DtypeError, "integers"),
        (lambda items: [True, False], errors.DtypeError, "integers"),
        (lambda items: [0], errors.ShapeError, "must return 2 positions"),
        (lambda items: [1, 1], errors.ArgumentError, "twice"),
        (lambda items: ([0, 1], {"id": [1, 2]}), errors.EntryError, "'id'"),
        (lambda items: ([0, 1], {"w": [1.0]}), errors.ShapeError, '"w"'),
        (lambda items: ([0, 1], {"w": ["a", "b"]}), errors.ShapeError, '"w"'),
        (lambda items: ([0, 1], {"w": [[1], [2, 3]]}), errors.ShapeError, '"w" in its info'),
        (lambda items: ([0, 1], None), errors.ShapeError, "a tuple of those and a dict"),
        (lambda items: [[0, 1], {"w": [1, 2]}], errors.ShapeError, "a tuple of those and a dict"),
        (lambda items: items.get("reward"), errors.EntryError, 'no key "reward"'),
        (lambda items: items.get("nodes"), errors.DtypeError, '"nodes"'),
        (lambda items: 1 / 0, ZeroDivisionError, "the draw of Given"),
    ],
)
def test_a_bad_draw_is_refused_and_changes_nothing(result, error, text):
    rb = filled(Given(lambda items, n, rng: (rng.random(), result(items))[1]), max_uses=1)
    before = rb.state_dict()["content"]
    with pytest.raises(error, match=text):
        rb.sample(2)
    assert len(rb) == 8 and rb.state_dict()["content"] == before


def test_a_sampler_cannot_call_its_buffer_or_keep_its_items():
    kept = []
    rb = filled(Given(lambda items, n, rng: kept.append(items) or [len(rb)]))
    with pytest.raises(errors.StateError, match="in the middle of one of its own calls"):
        rb.sample(1)
    with pytest.raises(errors.StateError, match="an earlier draw"):
        len(kept[0])


def test_a_sample_is_written_back_without_what_the_sampler_added():
    rb = filled(Given(lambda items, n, rng: ([0, 1], {"w": torch.tensor([1.5, 2]).bfloat16()})))
    batch, info = rb.sample(2, return_info=True)
    assert batch["w"].tolist() == [1.5, 2]
    batch["id"] = torch.tensor([70, 71])
    assert rb.update(batch["index"], batch, info["index_generation"]).all()
    assert rb.sample(2)["id"].tolist() == [70, 71]
    rb[batch["index"].flip(0)] = batch
    assert rb.sample(2)["id"].tolist() == [71, 70]


def test_its_state_survives_a_load_into_another_size(tmp_path):
    rb = filled(Rotating())
    rb.sample(3)
    rb.save(tmp_path)
    grown = rlstore.load(tmp_path, max_size=50, sampler=Rotating())
    assert grown.sample(2)["id"].tolist() == rb.sample(2)["id"].tolist()

"""Reading and changing single keys, and generations."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from tests.buffer.support import buffer, episodes, snapshot


def steps(start, stop):
    n = torch.arange(start, stop)
    following = {"pixels": n[:, None].expand(-1, 9), "reward": n.float()}
    return TensorDict(pixels=n[:, None].expand(-1, 9), next=following, batch_size=[len(n)])


@pytest.fixture
def rb(kind):
    made = buffer(kind, size=6)
    made.extend(steps(0, 8))
    return made


def test_get_gives_only_its_keys_oldest_first(rb):
    assert rb.slots().tolist() == [0, 1, 2, 3, 4, 5]
    found = rb.get([("next", "reward")])
    assert set(found.keys(True, True)) == {("next", "reward"), "index", "index_generation"}
    assert found["next", "reward"].tolist() == [2, 3, 4, 5, 6, 7]
    assert set(rb.get("next").keys(True, True)) > {("next", "reward"), ("next", "pixels")}
    assert "next" not in rb.get(["pixels"]).keys()  # noqa: SIM118
    assert rb.get(("next", "reward"), 1)["next", "reward"].shape == ()
    assert rb.get(["pixels"], [[0, 1], [1, 5]])["pixels"].shape == (2, 2, 9)
    assert rb.get(["pixels"], slice(2, 4))["index"].tolist() == [2, 3]
    assert rb.get(["pixels"], [])["pixels"].shape == (0, 9)


def test_a_sample_of_some_keys_is_that_of_all(kind, draws):
    found = []
    for keys in (None, [("next", "reward")]):
        rb = buffer(kind, draws, n_step=2, gamma=0.5, generator=torch.Generator().manual_seed(0))
        rb.extend(episodes(4, 5))
        found.append(rb.sample(5, keys=keys).cpu())
    whole, part = found
    assert "observation" not in part.keys() and list(part["next"].keys()) == ["reward"]  # noqa: SIM118
    assert (whole.select(*part.keys(True, True)) == part).all()
    assert set(rb.sample(5, keys=["observation"]).keys()) >= {"observation", "steps_to_next_obs"}


def test_an_update_changes_only_its_keys(rb):
    before = rb[:]
    mask = rb.update([4, -1, 0, 4], {"next": {"reward": np.array([1.5, 0, 2.5, 3.5])}})
    assert mask.tolist() == [True, False, True, True]
    before["next", "reward"][[0, 4]] = torch.tensor([2.5, 3.5], device=before.device)
    assert (rb[:] == before).all()
    assert rb.update(2, {"next": {"reward": 9}}).item() and rb[2]["next", "reward"] == 9


def test_an_update_takes_the_keys_that_get_takes(rb):
    key, pixels = ("next", "reward"), torch.full((2, 9), 70)
    rb.update([0, 1], {key: rb.get(key, [0, 1])[key] * 10})
    assert rb.get(key)[key].tolist() == [20, 30, 4, 5, 6, 7]
    rb.update([4, 5], {"next": {"pixels": pixels}, key: [0.5, 1.5], ("pixels",): pixels + 1})
    found = rb[4:6].cpu()
    assert found[key].tolist() == [0.5, 1.5] and torch.equal(found["next", "pixels"], pixels)
    assert torch.equal(found["pixels"], pixels + 1)


def test_a_guarded_update_leaves_newer_items_alone(kind, draws):
    rb = buffer(kind, draws, 6)
    rb.extend(steps(0, 6))
    batch, info = rb.sample(6, return_info=True)
    saved = rb.state_dict()
    rb.extend(steps(6, 9))
    batch["next", "reward"] = -1 - batch["next", "reward"]
    assert torch.equal(
        rb.update(batch["index"], batch, info["index_generation"]), batch["index"].cpu() > 2
    )
    assert rb[:3]["next", "reward"].tolist() == [6, 7, 8]
    assert (rb[batch["index"][batch["index"] > 2]]["next", "reward"] < 0).all()

    index, generation = rb.extend(steps(9, 11), return_generation=True)
    rb.load_state_dict(saved)
    rb.extend(steps(6, 11))  # the very same items, in the same slots
    assert not rb.update(index, {"next": {"reward": torch.zeros(2)}}, generation).any()


def test_a_stored_key_called_index_generation_keeps_its_meaning():
    rb = buffer()
    slot, generation = rb.add({"index_generation": 77}, return_generation=True)
    batch, info = rb.sample(1, return_info=True)
    assert (batch["index_generation"], info["index_generation"]) == (77, generation)
    assert rb.get(["index_generation"])["index_generation"] == 77
    rb.update(slot, {"index_generation": 5}, generation)
    assert rb[slot]["index_generation"] == 5


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda rb: rb.get(["reward"]), errors.EntryError, 'no key "reward"'),
        (lambda rb: rb.sample(2, keys=["pixels", "x"]), errors.EntryError, 'no key "x"'),
        (lambda rb: rb.get(3), errors.ArgumentError, "list of keys"),
        (lambda rb: rb.get(["pixels"], [6]), errors.RangeError, "Slot 6"),
        (lambda rb: rb.update([0], {"x": [1]}), errors.EntryError, 'no key "x"'),
        (lambda rb: rb.update([0], {"pixels": torch.ones(1, 8)}), errors.ShapeError, "pixels"),
        (lambda rb: rb.update([0], {"pixels": torch.rand(1, 9)}), errors.DtypeError, "pixels"),
        (lambda rb: rb.update([0, 1], steps(0, 1)), errors.ShapeError, "one for each"),
        (lambda rb: rb.update([0, 6], steps(0, 2), [0, 0]), errors.RangeError, "Slot 6"),
        (lambda rb: rb.update([0, -2], steps(0, 2)), errors.RangeError, "Slot -2"),
        (lambda rb: rb.update([0, 1], steps(0, 2), [0]), errors.ShapeError, "generation"),
        (lambda rb: rb.update([0], {}), errors.EntryError, "no entries"),
        (lambda rb: rb.update([0], torch.ones(1, 9)), errors.EntryError, "in a dict"),
        (lambda rb: rb.update([0], {("next", "x"): [1]}), errors.EntryError, "no key"),
        (lambda rb: rb.update([0], {("next", 3): [1]}), errors.EntryError, "tuple of strings"),
        (
            lambda rb: rb.update([0], {("next", "reward"): [1], "next": {"reward": [2]}}),
            errors.EntryError,
            "twice",
        ),
        (lambda rb: rb.remove([0, 9]), errors.RangeError, "Slot 9"),
        (lambda rb: rb.remove(torch.ones(6, dtype=torch.bool)), errors.ArgumentError, "integer"),
    ],
)
def test_bad_input_changes_nothing(call, error, text):
    rb = buffer(size=6)
    rb.extend(steps(0, 8))
    before = snapshot(rb)
    with pytest.raises(error, match=text):
        call(rb)
    assert snapshot(rb) == before and rb.state_dict()["version"] == 1


def test_linked_steps_keep_what_links_them(kind):
    rb = buffer(kind, n_step=2, gamma=0.5)
    rb.extend(episodes(4, 4))
    with pytest.raises(errors.UnsupportedError, match='"observation" can\'t be changed'):
        rb.update([1], {"observation": torch.zeros(1, 1), "next": {"reward": torch.zeros(1, 1)}})
    batch = rb.sample(3)
    with pytest.raises(errors.ArgumentError, match="its reward is a sum"):
        rb.update(batch["index"], batch)
    with pytest.raises(errors.ArgumentError, match="store each whole episode as one item"):
        rb.remove([0])
    rb.update([1], {"next": {"reward": torch.tensor([[4.0]])}})
    batch = rb.sample(200)
    assert set(batch["next", "reward"][batch["index"] == 0].ravel().tolist()) == {3}


def test_bare_items_have_no_keys():
    rb = buffer()
    rb.extend(torch.arange(3))
    with pytest.raises(errors.EntryError, match="bare values"):
        rb.get(["x"])
    assert rb.update([1], torch.tensor([7])).all() and rb.remove([0]).all()
    assert rb[:].tolist() == [7, 2]


def test_a_small_key_reads_and_writes_no_other_column(monkeypatch):
    rb = buffer(size=6)
    rb.extend(steps(0, 6))
    rb.get([])  # which hashes some items for their generations
    rb.storage.contents.parts[0].array.flags.writeable = False
    monkeypatch.setattr(rb.storage.contents, "_reader", None)
    rb.update([1], {"next": {"reward": [0.5]}})
    assert rb.get([("next", "reward")], [1])["next", "reward"] == 0.5
    assert len(rb.sample(2, keys=[("next", "reward")])) == 2


@pytest.mark.parametrize("old", ["random", "prioritized"])
@pytest.mark.parametrize("size", [3, 6, 20])
def test_a_load_into_another_size_keeps_the_newest_and_their_priorities(kind, old, size, tmp_path):
    rb = buffer(kind, rlstore.PrioritizedSampler(alpha=0.5, eps=0) if old != "random" else old, 6)
    for start in (0, 4):
        rb.update_priority(rb.extend(steps(start, start + 4)), torch.arange(start, start + 4) + 1.0)
    rb.save(tmp_path)
    for sampler in (None, rlstore.PrioritizedSampler(alpha=1, beta=1, eps=0)):
        loaded = rlstore.load(tmp_path, max_size=size, sampler=sampler)
        kept = list(range(8))[2:][-size:]
        assert loaded.storage.max_size == size and type(loaded.storage) is type(rb.storage)
        assert loaded.get("next")["next", "reward"].tolist() == kept
        if old == "prioritized":
            loaded.extend(steps(7, 8))  # it takes the largest priority so far, which is 8
            batch = loaded.sample(50)
            ratios = (batch["next", "reward"] + 1) / (loaded[:]["next", "reward"].min() + 1)
            torch.testing.assert_close(
                batch["priority_weight"], ratios ** (-1 if sampler else -0.2)
            )


@pytest.mark.parametrize("old", ["random", "slices"])
def test_a_load_knows_no_more_of_where_episodes_begin_than_was_known(old, tmp_path):
    rb = buffer("tensor", old, 9)
    rb.extend(episodes(2, 3))
    rb.extend(episodes(2, 3, 4, 3)[5:])
    rb.save(tmp_path)
    for size, lengths in [(30, {3, 4}), (9, {3, 4}), (6, {3})]:
        loaded = rlstore.load(tmp_path, max_size=size, sampler=rlstore.EpisodeSampler())
        assert set(loaded.sample(40)["episode"].bincount().tolist()) == lengths


def test_a_load_refuses_what_cannot_work(tmp_path):
    rb = buffer(size=6, eviction="wait")
    rb.extend(episodes(5))
    rb.save(tmp_path / "buffer")
    rlstore.Workspace().save(tmp_path / "workspace")
    for name, changes, text in [
        ("buffer", {"max_size": 4}, "drops none"),
        ("buffer", {"max_size": 0}, "max_size"),
        ("buffer", {"sampler": rlstore.SliceSampler(slice_len=2)}, "middle of their episodes"),
        ("buffer", {"sampler": "random"}, "sampler must be"),
        ("workspace", {"max_size": 4}, "takes no max_size"),
    ]:
        with pytest.raises(errors.ArgumentError, match=text):
            rlstore.load(tmp_path / name, **changes)


def test_a_load_into_another_size_keeps_the_samples_that_are_owed(tmp_path):
    rb = buffer(batch_size=2, samples_per_insert=1)
    rb.extend(steps(0, 6))
    rb.sample()
    rb.save(tmp_path)
    grown = rlstore.load(tmp_path, max_size=50)
    grown.sample(), grown.sample()
    assert not grown.can_sample()


def test_a_load_into_another_size_goes_by_the_priorities_and_not_by_the_stored_errors(tmp_path):
    rb = buffer(draws=rlstore.PrioritizedSampler(alpha=1, beta=1, eps=0))
    rb.extend({"td_error": [1.0, 2.0]})
    rb.update([0, 1], {"td_error": [-3.0, 100.0]})
    rb.save(tmp_path)
    grown = rlstore.load(tmp_path, max_size=50)
    grown.add({"td_error": 4.0})
    batch = grown.sample(200)
    weights = dict(zip(batch["td_error"].tolist(), batch["priority_weight"].tolist(), strict=True))
    assert weights == {-3: 1, 100: 0.5, 4: 0.25}

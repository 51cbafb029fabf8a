"""Late keys: values that come after their items."""

import json
import multiprocessing
import pickle
import re

import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import cli, errors
from tests.buffer.support import RAGGED, assert_frequencies, assert_whole, buffer, item

LATE = {"late": ["reward", "log_prob"], "ragged": ["tokens", "log_prob"]}


def rollouts(start, stop):
    ids = range(start, stop)
    return {"id": torch.arange(start, stop), "tokens": [torch.full((1 + n % 4,), n) for n in ids]}


def rewards(ids):
    return {"reward": torch.as_tensor(ids) / 2}


def log_probs(ids):
    return {"log_prob": [torch.full((1 + n % 4,), -n / 4) for n in ids]}


def finish(rb, slots):
    ids = rb.get(["id"], slots)["id"].tolist()
    assert rb.update(slots, rewards(ids) | log_probs(ids)).all()


def assert_right(batch):
    batch = batch.reshape(-1) if batch.ndim > 1 else batch
    ids = batch["id"].tolist()
    assert batch["reward"].tolist() == [n / 2 for n in ids]
    rows = [row.tolist() for row in batch["log_prob"].unbind()]
    assert rows == [row.tolist() for row in log_probs(ids)["log_prob"]]


def test_stages_find_their_work_and_read_what_has_come(kind):
    rb = buffer(kind, size=8, **LATE)
    assert rb.get(["tokens"], rb.slots(lacks=["reward"]))["index"].tolist() == []
    index = rb.extend(rollouts(0, 6))
    assert not rb.can_sample() and len(rb.sample(9, keys=["tokens"])) == 9
    assert not len(rb.get(["reward"], rb.slots(has=["reward"])))
    rb.update(index[:3], log_probs([0, 1, 2]))
    rb.update(index[2:5], rewards([2, 3, 4]))
    assert rb.slots(lacks=["reward"]).tolist() == [0, 1, 5]
    assert rb.slots(has="log_prob", lacks="reward").tolist() == [0, 1]
    assert rb.slots(lacks=["log_prob", "reward"]).tolist() == [5]
    assert set(rb.sample(200, keys=["reward", "id"])["id"].tolist()) == {2, 3, 4}
    assert rb.sample(20)["id"].tolist() == [2] * 20
    assert_right(rb[[2]])
    assert set(rb[2].keys()) == {"id", "tokens", "reward", "log_prob"}


def test_a_missing_value_is_never_read(kind):
    rb = buffer(kind, size=4, **LATE)
    finish(rb, rb.extend(rollouts(0, 4)))
    slot = rb.add({"id": 4, "tokens": torch.tensor([4])})  # over an item that had both
    for read in (lambda: rb[slot], lambda: rb[:], lambda: rb.get(["reward"])):
        with pytest.raises(errors.EntryError, match=r'slot 0 has no .*"reward" yet'):
            read()
    assert_right(rb[rb.slots(has=["log_prob", "reward"])])
    rb[1] = {"id": 5, "tokens": torch.tensor([5, 5]), "reward": 2.5}
    assert rb.slots(lacks=["log_prob"]).tolist() == [1, 0]
    assert rb.get(["reward"], 1)["reward"] == 2.5


@pytest.mark.parametrize("form", [dict, lambda data: TensorDict(data, [])])
def test_a_write_may_bring_any_of_them(kind, form):
    rb = buffer(kind, size=8, **LATE)
    rb.extend(rollouts(0, 2) | log_probs([0, 1]))
    rb.add(form({"id": 2, "tokens": torch.full((3,), 2), "reward": 1.0}))
    rb.add(form({"id": 3, "tokens": torch.full((4,), 3), "reward": 1.5}))
    rb.extend(rollouts(4, 6) | rewards([4, 5]) | log_probs([4, 5]))
    rb.add(form({"id": 6, "tokens": torch.full((3,), 6)}))
    assert rb.slots(has=["reward"]).tolist() == [2, 3, 4, 5]
    assert rb.slots(has=["log_prob"]).tolist() == [0, 1, 4, 5]
    rb.update([0, 1], rewards([0, 1]))
    rb.update([2, 3], log_probs([2, 3]))
    assert_right(rb[:6])


def test_every_kind_of_entry_can_be_late(kind):
    late = [key for key in item(0) if key != "id"]
    rb = buffer(kind, size=6, ragged=RAGGED, late=late)
    rb.extend({"id": torch.arange(4)})
    for key in reversed(late):
        rb.update([3, 1], [{key: item(n)[key]} for n in (3, 1)])
    rb.extend([{"id": 4}, {"id": 5}, {"id": 6}])
    rb.add(item(7))
    other = pickle.loads(pickle.dumps(rb))
    for each in (rb, other):
        assert_whole(batch := each.sample(40))
        assert set(batch["id"].tolist()) == {3, 7}


def test_the_first_value_that_is_taken_fixes_the_key():
    rb = buffer(late=["reward", "score"], dtypes={"score": torch.float16})
    index = rb.extend({"id": [0, 1]})
    with pytest.raises(errors.ShapeError):
        rb.update(index, {"reward": torch.zeros(2, 5), "id": torch.zeros(2, 3, dtype=int)})
    assert not rb.update([-1], {"reward": torch.zeros(1, 7)}).any()
    rb.update(index, {"reward": [1, 0], "score": [0.5, 2.0]})
    assert (rb[0]["reward"].dtype, rb[0]["score"].dtype) == (torch.float32, torch.float16)
    with pytest.raises(errors.ShapeError, match='"reward" has shape'):
        rb.update(index, {"reward": torch.zeros(2, 1)})
    with pytest.raises(errors.EntryError, match='no key "rewrd"'):
        rb.update(index, {"rewrd": [0.0, 0.0]})


def test_none_is_not_a_value_and_objects_can_be_late():
    rb = buffer(late=["reward", "critique"], dtypes={"critique": object})
    for number, reward in enumerate([None, 1.0, None]):
        rb.add({"id": number, "reward": reward})
    assert rb.slots(lacks=["reward"]).tolist() == [0, 2]
    rb.update([1], {"critique": [critique := {"fine": True, "notes": ["short"]}]})
    assert rb.sample(1)["critique"] == [critique]


def test_the_items_of_a_list_may_have_different_ones(kind):
    rb = buffer(kind, late=["reward", ("next", "value")], ragged=[("next", "value")])
    items = [{"id": 0}, {"id": 1, "reward": 0.5}, {"id": 2, "reward": None}, {"id": 3}]
    items[2]["next"] = {"value": torch.ones(3)}
    rb.extend(items)
    assert rb.slots(has=["reward"]).tolist() == [1] and items[0] == {"id": 0}
    assert rb.slots(has=[("next", "value")]).tolist() == [2]
    assert rb.get(["reward"], 1)["reward"] == 0.5 and not rb.can_sample()


def test_so_may_the_tensordicts_of_a_list():
    rb = buffer(late=["verdict", ("next", "value")])
    late = [{"next": {"o": 0}}, {"verdict": "good", "next": {"o": 1}}]
    late.append({"next": {"o": 2, "value": torch.ones(3)}})
    items = [TensorDict({"text": "a" * i, **each}) for i, each in enumerate(late)]
    rb.extend(items)
    assert list(rb.get(["text"])["text"]) == ["", "a", "aa"] and "verdict" not in items[0]
    assert list(rb.get(["verdict"], rb.slots(has=["verdict"]))["verdict"]) == ["good"]
    assert rb.slots(has=[("next", "value")]).tolist() == [2]


def test_columns_keep_their_names_as_a_key_comes_before_them(tmp_path, capsys):
    pytest.importorskip("lz4")
    storage = rlstore.LazyMemmapStorage(4, late=[("a", "late")], compress=["pixels"])
    rb = rlstore.ReplayBuffer(storage=storage)
    pixels = torch.arange(128, dtype=torch.uint8).view(2, 64)
    rb.extend({"a": {"first": [1, 2]}, "pixels": pixels})
    rb.update([0, 1], {("a", "late"): torch.ones(2, 100)})
    rb.save(tmp_path)
    assert torch.equal(rlstore.load(tmp_path)[:]["pixels"], pixels)
    cli.main(["info", str(tmp_path)])
    assert re.search(r'"late"\) .* 800\n', capsys.readouterr().out)


def test_nested_keys_and_no_twin():
    rb = buffer(late=["reward", ("next", "value"), "scores"], ragged=[("scores", "steps")])
    index = rb.extend({"next": {"reward": [1.0, 2.0]}, "id": [0, 1]})
    with pytest.raises(errors.EntryError, match=r'lacks \("next", "reward"\)'):
        rb.extend({"id": [2]})
    scores = {"style": [3.0], "steps": [torch.ones(2)]}
    rb.update(index[1:], {("next", "value"): [5.0], "scores": scores})
    assert rb.sample(3, keys=["next", "id"])["next"].to_dict().keys() == {"reward", "value"}
    assert rb.sample(3, keys=[("scores", "style"), "id"])["id"].tolist() == [1, 1, 1]
    with pytest.raises(errors.EntryError, match=r'\("scores", "steps"\) isn\'t given'):
        rb.update(index[:1], {"scores": {"style": [1.0]}})
    assert rb.slots(lacks=["scores"]).tolist() == [0]


def test_a_value_lands_on_its_own_item_or_on_none(kind):
    rb = buffer(kind, size=4, **LATE)
    index, generation = rb.extend(rollouts(0, 4), return_generation=True)
    rb.extend(rollouts(4, 6))
    written = rb.update(index, rewards(range(4)) | log_probs(range(4)), generation)
    assert written.tolist() == [False, False, True, True]
    assert rb.slots(lacks=["reward"]).tolist() == [0, 1]
    assert_right(rb[2:])


@pytest.mark.parametrize("scored", [[5, 170, 199], list(range(0, 200, 2))])
@pytest.mark.parametrize("draws", ["random", "prioritized"])
def test_the_chances_are_those_of_a_buffer_of_the_finished_items(draws, scored):
    sampler = rlstore.PrioritizedSampler(alpha=1) if draws == "prioritized" else draws
    rb = buffer(draws=sampler, size=200, late=["reward"], generator=torch.Generator())
    rb.extend({"id": torch.arange(200), "td_error": torch.arange(200.0) % 7 + 1})
    rb.update(scored, rewards(scored))
    counts = torch.cat([rb.sample(40)["id"] for _ in range(100)]).bincount(minlength=200)
    masses = [(n in scored) * (n % 7 + 1 if draws == "prioritized" else 1) for n in range(200)]
    assert_frequencies(counts, masses)


class Newest(rlstore.Sampler):
    def draw(self, items, n, rng):
        return None if len(items) < n else items.get("reward").argsort()[-n:]


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("draws", ["random", "passes", "prioritized", rlstore.FifoSampler, Newest])
def test_each_sampler_uses_up_only_finished_items(draws, prefetch):
    draws = draws if isinstance(draws, str) else draws()
    rb = buffer(draws=draws, size=300, max_uses=1, batch_size=2, prefetch=prefetch, **LATE)
    rb.extend(rollouts(0, 300))
    with pytest.raises(TimeoutError, match=r'0 of the 300 .*\n.*lack "log_prob", "reward"'):
        rb.sample(timeout=0)
    finish(rb, scored := [3, 100, 101, 250, 298, 299])
    batches = [rb.sample(timeout=0) for _ in range(3)]
    for batch in batches:
        assert_right(batch)
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == scored
    assert len(rb) == 294 and not rb.can_sample()
    rb.close()


def test_a_pass_covers_the_finished_items():
    rb = buffer(draws="passes", size=20, batch_size=4, **LATE)
    rb.extend(rollouts(0, 20))
    finish(rb, list(range(5, 15)))
    assert sorted(n for batch in rb for n in batch["id"].tolist()) == list(range(5, 15))


def test_a_sampler_cannot_read_a_missing_value():
    rb = buffer(draws=Newest(), **LATE)
    rb.extend(rollouts(0, 3))
    with pytest.raises(errors.EntryError, match='has no "reward" yet'):
        rb.sample(2, keys=["id"])


def test_a_writer_waits_for_the_scorer():
    options = {"max_uses": 1, "eviction": "wait", "batch_size": 2}
    rb = buffer(draws=rlstore.FifoSampler(), size=4, **options, **LATE)
    rb.extend(rollouts(0, 4))
    with pytest.raises(TimeoutError, match=r'(?s)2 more don\'t fit.*lack "log_prob", "reward"'):
        rb.extend(rollouts(4, 6), timeout=0)
    finish(rb, [1, 3])
    assert rb.sample()["id"].tolist() == [1, 3]
    rb.extend(rollouts(4, 6), timeout=0)


@pytest.mark.parametrize("size", [None, 5, 20])
def test_a_checkpoint_keeps_what_has_come(kind, size, tmp_path):
    rb = buffer(kind, size=8, **LATE)
    rb.extend(rollouts(0, 11))
    rb.update(rb.slots()[-4::2], rewards([7, 9]))
    rb.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    loaded = rlstore.load(tmp_path, max_size=size)
    found = loaded.get(["id", "reward"], loaded.slots(has=["reward"]))
    assert found["id"].tolist() == [7, 9] and found["reward"].tolist() == [3.5, 4.5]
    finish(loaded, loaded.slots())
    assert_right(loaded[:])
    with pytest.raises(errors.ArgumentError, match=r'has late=\["log_prob", "reward"\]'):
        buffer(size=8, late=["reward"]).loads(tmp_path)


def test_a_live_folder_keeps_what_has_come(tmp_path):
    with buffer("memmap", scratch_dir=tmp_path, **LATE) as rb:
        rb.extend(rollouts(0, 4))
        rb.update([1, 2], log_probs([1, 2]))
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    with buffer("memmap", scratch_dir=tmp_path, resume=True) as rb:
        assert rb.slots(has=["log_prob"]).tolist() == [1, 2]
        rb.update([1, 2], rewards([1, 2]))
        assert_right(rb[1:3])


def _score(rb):
    finish(rb, rb.slots(lacks=["reward"]))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["tensor", "memmap"])
def test_another_process_brings_the_first_values(kind, method):
    with buffer(kind, shared=True, **LATE) as rb:
        rb.extend(rollouts(0, 5))
        scorer = multiprocessing.get_context(method).Process(target=_score, args=(rb,))
        scorer.start()
        assert_right(rb.sample(8, timeout=60))
        scorer.join()
        rb.extend(rollouts(5, 7))
        assert rb.slots(lacks=["reward"]).tolist() == [5, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"late": "reward"}, "must be a list of keys"),
        ({"late": ["a", ("a", "b")]}, "beneath it"),
        ({"late": list(map(str, range(63)))}, "the limit is 62"),
        ({"late": ["index"]}, '"index" can\'t be late'),
        ({"late": ["td_error"], "draws": "prioritized"}, '"td_error" can\'t be late'),
        ({"late": ["td_error"], "eviction": "lowest"}, '"td_error" can\'t be late'),
        ({"late": ["a"], "draws": "slices"}, "reads whole steps"),
        ({"late": ["a"], "n_step": 3, "gamma": 0.9}, "reads whole steps"),
        ({"late": ["a"], "dedupe": ["observation"]}, "reads whole steps"),
    ],
)
def test_refused_at_construction(options, message):
    with pytest.raises(errors.ArgumentError, match=message):
        buffer(**options)


@pytest.mark.parametrize("name", ["SliceSampler", "PrioritizedSliceSampler"])
def test_slices_under_torchrls_names_are_refused(name):
    given = {"max_capacity": 10, "alpha": 1, "beta": 1} if name[0] == "P" else {}
    sampler = getattr(rlstore.torchrl, name)(**given, slice_len=2, traj_key="episode")
    with pytest.raises(errors.ArgumentError, match="reads whole steps"):
        buffer(draws=sampler, late=["reward"])


def test_refused_calls():
    rb = buffer(late=["reward", ("a", "b")])
    for data, message in [
        ({"reward": 1.0}, "only late keys"),
        ({"a": 1.0}, r'names \("a", "b"\), but the write has "a"'),
        (torch.zeros(2), "has a bare tensor"),
    ]:
        with pytest.raises(errors.EntryError, match=message):
            rb.add(data)
    with pytest.raises(errors.EntryError, match='lacks= takes late keys, and "id" isn\'t one'):
        rb.slots(lacks=["id"])
    assert not len(rb)


@pytest.mark.parametrize("value", [1.0, torch.ones(2), "good"])
def test_the_advice_for_a_none_among_late_values_works(value):
    rb = buffer(late=["reward"])
    with pytest.raises(errors.DtypeError, match=r"key is late.* give extend\(\) a list of dicts"):
        rb.extend({"id": [0, 1], "reward": [value, None]})
    rb.extend([{"id": 0, "reward": value}, {"id": 1, "reward": None}, {"id": 2}])
    with pytest.raises(errors.DtypeError, match=r"key is late.* leave the items .* out of update"):
        rb.update([1, 2], {"reward": [value, None]})
    rb.update([1, 2], {"reward": [None, None]})
    rb.update(1, {"reward": None})
    assert rb.slots(lacks=["reward"]).tolist() == [1, 2]
    rb.update([1], {"reward": [value]})
    assert rb.slots(lacks=["reward"]).tolist() == [2]

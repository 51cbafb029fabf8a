import copy
import shutil

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.distributed import LostShardError, ledger
from rlstore.distributed.shard import Shard
from rlstore.slots.ring import Ring
from tests.buffer.support import RAGGED, assert_whole, item, numbers, snapshot, step
from tests.distributed.stand_ins import Killed, shards_of


def die_once(monkeypatch, owner, name, after):
    method = getattr(owner, name)

    def dying(*arguments):
        monkeypatch.setattr(owner, name, method)
        if after:
            method(*arguments)
        raise Killed

    monkeypatch.setattr(owner, name, dying)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "point", [(ledger.Ledger, "enter"), (Ring, "evict"), (Ring, "fill"), (Shard, "write")]
)
@pytest.mark.parametrize("count", [2, 7])
def test_a_write_is_applied_once_wherever_the_shard_dies(
    sharded, tmp_path, monkeypatch, point, after, count
):
    rb = sharded((5,), folder=tmp_path, ragged=RAGGED)
    rb.extend([item(n) for n in range(4)])
    die_once(monkeypatch, *point, after)
    with monkeypatch.context() as patch:  # a dead process tidies nothing up
        patch.setattr(shards_of(rb)[0].shard._ledger, "drop_unfinished", lambda: None)
        index = rb.extend([item(n) for n in range(4, 4 + count)])
    assert shards_of(rb)[0].restarts == 1
    assert rb[index[-5:]]["id"].tolist() == list(range(4, 4 + count))[-5:]
    assert sorted(rb[:]["id"].tolist()) == list(range(count - 1, count + 4))
    assert_whole(rb[:])


def test_a_repeated_write_is_known_after_other_writers(sharded, tmp_path, monkeypatch):
    rb = sharded((20,), folder=tmp_path)
    other, (actor,) = copy.deepcopy(rb), shards_of(rb)
    sent, call = [], actor.call.remote
    monkeypatch.setattr(actor.call, "remote", lambda *each: sent.append(each) or call(*each))
    rb.extend(torch.arange(3))
    write = sent[-1]
    other.extend(torch.arange(3, 5))
    actor.kill()
    assert np.frombuffer(call(*write)[1][0], np.int64).tolist() == [0, 1, 2]
    assert rb[:].tolist() == [0, 1, 2, 3, 4]


def test_the_writer_that_has_been_idle_longest_is_forgotten_first(sharded, monkeypatch):
    monkeypatch.setattr(ledger, "WRITERS", 3)
    rb = sharded((20,))
    writers = [copy.deepcopy(rb) for _ in range(4)]
    for number in (0, 1, 2, 0, 3):
        writers[number].add(torch.tensor(number))
    known = shards_of(rb)[0].shard._ledger
    assert [known.end_of(each._front._writer, 1) for each in writers] == [4, None, 3, 5]


def test_links_and_sampling_go_on_after_a_restart(sharded, tmp_path):
    rb = sharded(draws="prioritized slices", folder=tmp_path)
    rb.extend([step(0, stream=1), step(1, stream=1)])
    shards_of(rb)[1].kill()
    rb.add(step(2, stream=1))
    assert numbers(rb.sample(2)) == [[0, 1, 2]] * 2


def test_a_new_buffer_resumes_the_folders(sharded, tmp_path):
    with sharded(folder=tmp_path) as rb:
        rb.extend(torch.arange(5))
    rb = sharded(folder=tmp_path)
    rb.extend(torch.arange(5, 7))
    assert sorted(rb[:].tolist()) == list(range(7))
    rb.close()
    assert sorted(rlstore.load(tmp_path / "1")[:].tolist()) == [1, 3, 6]


@pytest.mark.parametrize("notices", [len, lambda rb: rb.sample(4), lambda rb: rb[:], iter])
def test_each_process_hears_of_a_loss_once(sharded, notices):
    rb = sharded(batch_size=4)
    rb.extend(torch.arange(6))
    other = copy.deepcopy(rb)
    shards_of(rb)[1].kill()
    for each in (other, rb):
        with pytest.raises(LostShardError, match="Shard 1 restarted without its items: it had 3"):
            notices(each)
        assert set(each.sample(50).tolist()) == {0, 2, 4}


def test_a_write_that_meets_a_loss_is_stored_and_the_next_call_reports_it(sharded):
    rb = sharded()
    rb.extend(torch.arange(4))
    shards_of(rb)[0].dies_before_answering = True
    rb.extend(torch.arange(4, 6))
    with pytest.raises(LostShardError):
        rb.extend(torch.arange(6, 8))
    assert sorted(rb[:].tolist()) == [1, 3, 4, 5]
    shards_of(rb)[0].kill()
    rb.extend(torch.arange(2))
    with pytest.warns(UserWarning, match="Shard 0 restarted without its items"):
        rb.close()


def test_a_restart_on_a_machine_without_the_folder_is_a_loss(sharded, tmp_path):
    rb = sharded(folder=tmp_path)
    rb.extend(torch.arange(4))
    shards_of(rb)[0].kill()
    shutil.rmtree(tmp_path / "0")
    with pytest.raises(LostShardError, match="Shard 0"):
        len(rb)


def test_a_sample_from_before_a_loss_updates_no_new_item(sharded):
    rb = sharded((4,), rlstore.PrioritizedSampler(eps=0))
    rb.extend({"id": torch.arange(4)})
    batch = rb.sample(50).set("td_error", torch.zeros(50))
    shards_of(rb)[0].kill()
    with pytest.raises(LostShardError):
        len(rb)
    rb.extend({"id": torch.arange(4, 8)})
    rb.update_tensordict_priority(batch)
    assert set(rb.sample(100)["id"].tolist()) == {4, 5, 6, 7}


# Checkpoints.


@pytest.mark.parametrize("durable", [False, True])
def test_a_loaded_buffer_goes_on_as_the_saved_one(sharded, tmp_path, durable):
    saved = sharded((6, 9), "prioritized", ragged=RAGGED)
    saved.update_priority(saved.extend([item(n) for n in range(13)])[1:], torch.rand(12))
    saved.sampler.beta = 0.9
    for _ in range(2):
        saved.save(tmp_path / "saved")
    assert len(list((tmp_path / "saved").iterdir())) == 2
    folder = tmp_path / "live" if durable else None
    loaded = sharded((6, 9), "prioritized", folder=folder, ragged=RAGGED)
    loaded.extend([item(n) for n in range(50, 70)])
    loaded.loads(tmp_path / "saved")
    batches = []
    for rb in (saved, loaded):
        rb.extend([item(20), item(21), item(22)])
        batches.append(rb.sample(40).select("id", "index", "priority_weight"))
    assert (batches[0] == batches[1]).all()
    if durable:
        shards_of(loaded)[0].dies_before_answering = True
    for rb in (saved, loaded):
        rb.extend([item(23), item(24)])
    assert snapshot(loaded) == snapshot(saved)


def test_a_save_that_fails_on_one_shard_keeps_the_old_checkpoint(sharded, tmp_path, monkeypatch):
    def full(*_):
        raise errors.DiskError("The disk is full.")

    rb = sharded()
    rb.extend(torch.arange(4))
    rb.save(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    rb.extend(torch.arange(4))
    monkeypatch.setattr(shards_of(rb)[1].shard, "save", full)
    with pytest.raises(errors.DiskError, match="full"):
        rb.save(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    rb.loads(tmp_path)
    assert len(rb) == 4


def test_a_shard_that_cannot_see_the_folder_is_named(sharded, tmp_path, monkeypatch):
    rb = sharded()
    shard = shards_of(rb)[1].shard
    elsewhere = str(tmp_path / "other machine" / "1")
    monkeypatch.setattr(shard, "save", lambda core, *_: Shard.save(shard, core, elsewhere, None))
    with pytest.raises(errors.DiskError, match="file system that all nodes share"):
        rb.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_other_folders_are_never_replaced(sharded, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for action in (sharded().save, sharded().loads):
        with pytest.raises(errors.DiskError, match="isn't the checkpoint of a RayReplayBuffer"):
            action(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"sizes": (10,)}, "2 shards"),
        ({"sizes": (10, 9)}, "max_size"),
        ({"draws": "prioritized"}, "sampler"),
        ({"n_step": 2, "gamma": 1}, "linked"),
        ({"more": {"extra": 1}}, "other keys"),
        ({"damage": True}, "checksum"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_no_shard(sharded, tmp_path, options, match):
    saved, options = sharded(), dict(options)
    saved.extend([step(n) for n in range(4)])
    saved.save(tmp_path)
    more, damage = options.pop("more", {}), options.pop("damage", False)
    if damage:
        file = max(tmp_path.glob("*/1/*.npy"))
        file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    rb = sharded(**options)
    rb.extend([step(n, **more) for n in (7, 8)])
    before = snapshot(rb)
    with pytest.raises(errors.Error, match=match):
        rb.loads(tmp_path)
    assert snapshot(rb) == before

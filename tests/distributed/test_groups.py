"""Late keys and groups, over shards."""

import copy
import time

import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.buffer.core import Want
from rlstore.distributed import RayReplayBuffer, offers
from tests.buffer.support import assert_frequencies, buffer
from tests.buffer.test_groups import members
from tests.buffer.test_late import LATE, assert_right, finish, log_probs, rewards, rollouts
from tests.distributed.stand_ins import shards_of


@pytest.fixture
def grouped(sharded):
    """`grouped(shards, ...)` is a queue of groups of 2. `sharded` installs the stand-ins."""
    made = []

    def grouped(shards=3, size=20, oldest_first=True, folder=None, **options):
        def make(number):
            sampler = rlstore.GroupSampler(size=2, oldest_first=oldest_first)
            place = {"scratch_dir": folder / str(number), "resume": True} if folder else {}
            given = {"max_uses": 1, "ragged": ["tokens"], **place, **options}
            return buffer("memmap" if folder else "tensor", sampler, size, **given)

        made.append(RayReplayBuffer(make, shards))
        return made[-1]

    yield grouped
    for rb in made:
        rb.close()


def elsewhere(rb):
    """The buffer as another process has it."""
    return copy.deepcopy(rb)


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
@pytest.mark.parametrize("sizes", [(12,), (4, 4, 4)])
def test_late_keys_from_other_processes(sharded, sizes, draws):
    rb = sharded(sizes, draws, **LATE)
    assert rb.get(["tokens"], rb.slots(lacks=["reward"]))["index"].tolist() == []
    index = rb.extend(rollouts(0, 9))
    scorer, reference, reader = (elsewhere(rb) for _ in range(3))
    with pytest.raises(errors.WaitError, match='lack "log_prob", "reward"'):
        reader.sample(2, timeout=0)
    scorer.update(index[[0, 3, 4, 6]], rewards([0, 3, 4, 6]))
    reference.update(index[3:7], log_probs(range(3, 7)))
    rb.extend(rollouts(9, 12))  # by a writer that knows neither key yet
    assert sorted(rb.get(["id"], rb.slots(has="reward"))["id"].tolist()) == [0, 3, 4, 6]
    assert rb.slots(has="log_prob", lacks="reward").tolist() == [index[5]]
    with pytest.raises(errors.EntryError, match=f'slot {index[5]} has no "reward" yet'):
        reader.get(["reward"], index[4:6])
    batches = [reader.sample(30) for _ in range(10)]
    assert_right(batches[0])
    assert_frequencies(
        torch.cat([batch["id"] for batch in batches]).bincount(), [0, 0, 0, 1, 1, 0, 1]
    )
    with pytest.raises(errors.ShapeError, match='"reward" has shape'):
        reference.update(index[:1], {"reward": torch.zeros(1, 2)})


def test_two_processes_bring_different_first_values(sharded):
    rb = sharded(**LATE)
    index = rb.extend(rollouts(0, 4))
    other = elsewhere(rb)
    rb.update(index, rewards(range(4)))
    with pytest.raises(errors.ShapeError, match='"reward" has shape'):
        other.update(index, {"reward": torch.zeros(4, 1)}, torch.zeros(4, dtype=int))


def test_a_checkpoint_from_before_a_late_key(sharded, tmp_path):
    rb = sharded(**LATE)
    index = rb.extend(rollouts(0, 6))
    rb.update(index[:2], rewards([0, 1]))
    rb.save(tmp_path)
    finish(rb, index)
    for each in (rb, sharded(**LATE)):
        each.loads(tmp_path)
        assert torch.equal(each.slots(has="reward"), index[:2]) and not each.can_sample(1)
        finish(each, index[1:])
        assert_right(each.sample(8))


@pytest.mark.parametrize("name", [int, str])
@pytest.mark.parametrize("shards", [1, 3])
def test_members_from_several_writers_and_one_that_dies(grouped, shards, name):
    rb = grouped(shards, 40, late=["reward"])
    first, second = elsewhere(rb), elsewhere(rb)
    first.extend(members([name(n) for n in range(9)]))
    second.extend(members([name(n) for n in range(8, 0, -1)], 10))
    found = rb.get(["id"], rb.slots(lacks="reward"))
    rb.update(found["index"][found["id"] != 2], rewards(found["id"][found["id"] != 2]))
    batch, info = rb.sample(4, return_info=True)
    assert batch["id"].tolist() == [[1, 17], [3, 15], [4, 14], [5, 13]]
    assert torch.equal(batch["reward"], batch["id"] / 2) and info["index_generation"].shape == (
        4,
        2,
    )
    assert [row.tolist() for row in batch["tokens"].rows()[:2]] == [[1, 1], [17, 17]]
    with pytest.raises(errors.WaitError, match="has 3") as caught:
        rb.sample(4, timeout=0)
    assert f"group {name(0)!r} has 1 of its 2 members" in str(caught.value)
    assert f'group {name(2)!r} lacks "reward"' in str(caught.value)
    assert rb.sample(4, keys=["id"])["id"][:, 0].tolist() == [2, 6, 7, 8] and len(rb) == 9
    rb.remove(found["index"][found["id"] == 12])
    assert second.sample(2)["id"].tolist() == [[7, 11], [8, 10]] and len(rb) == 3


def test_uniform_draws_over_uneven_shards(grouped):
    rb = grouped(oldest_first=False, max_uses=None)
    rb.extend(members([n % 7 for n in range(14)]))
    assert len(set(rb.shard_lengths())) > 1
    drawn = torch.stack([rb.sample(3)["group"] for _ in range(150)])
    assert (drawn == drawn[..., :1]).all() and drawn[..., 0].sort().values.diff().all()
    assert_frequencies(drawn[:, 0, 0].bincount(minlength=7), [1] * 7)


def test_a_reader_that_dies_in_a_sample_loses_no_group(grouped, monkeypatch):
    rb = grouped(2)
    rb.extend(members([n // 2 for n in range(12)]))
    rb._front.fleet.ask_all("offer", 7, Want(1), 0)
    taken = rb.sample(4)["group"][:, 0].tolist()
    assert not rb.can_sample()
    later = time.monotonic() + offers.LEASE + 1
    monkeypatch.setattr(offers, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert sorted(taken + rb.sample(2)["group"][:, 0].tolist()) == list(range(6))


def test_a_write_waits_whole(grouped):
    rb = grouped(2, 4, eviction="wait")
    rb.extend(members([0, 0, 2, 2, 1, 1]))
    assert rb.shard_lengths() == [4, 2]
    with pytest.raises(errors.WaitError, match="don't fit"):
        rb.extend(members([3, 3, 4, 4]), timeout=0.01)
    assert len(rb) == 6
    with pytest.raises(errors.WaitError):
        rb.sample(4, timeout=0)
    with pytest.raises(errors.StateError, match=r"(?s)room in shard 0.*4 whole groups of 2"):
        rb.extend(members([3, 3, 4, 4]), timeout=60)
    rb.sample(3)
    rb.extend(members([0, 2, 4, 5]))
    with pytest.raises(errors.StateError, match="group 4 has 1 of its 2 members"):
        rb.extend(members([7]), timeout=60)


def test_groups_under_way_outlast_a_restart_and_a_checkpoint(grouped, tmp_path):
    rb = grouped(2, folder=tmp_path / "live", late=["reward"])
    index = rb.extend(members([0, 1, 2, 3, 0]))
    rb.update(index[:4], rewards(range(4)))
    for shard in shards_of(rb):
        shard.kill()
    rb.save(tmp_path / "saved")
    other = grouped(2, late=["reward"])
    other.loads(tmp_path / "saved")
    for each in (rb, other):
        each.extend(members([1, 2], 5) | rewards([5, 6]))
        assert sorted(each.sample(2)["id"].tolist()) == [[1, 5], [2, 6]] and not each.can_sample()

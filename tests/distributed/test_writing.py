import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from rlstore.distributed import RayReplayBuffer, chunks
from tests.buffer.support import RAGGED, assert_whole, buffer, item, snapshot, step
from tests.distributed.stand_ins import shards_of
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("kind", ["list", "tensor", "memmap"])
@pytest.mark.parametrize("draws", ["random", "passes", "prioritized"])
@pytest.mark.parametrize("sizes", [(12,), (4, 4, 4)])
def test_every_kind_of_entry_comes_back_exactly(sharded, kind, draws, sizes):
    rb = sharded(sizes, draws, kind, ragged=RAGGED)
    ids = {rb.add(item(0)): 0}
    ids |= zip(rb.extend([item(n) for n in range(1, 9)]).tolist(), range(1, 9), strict=True)
    ids |= zip(rb.extend([item(n) for n in range(9, 17)]).tolist(), range(9, 17), strict=True)
    assert len(rb) == 12
    assert sorted(rb[:]["id"].tolist()) == list(range(5, 17))
    for batch in (rb.sample(11), rb.sample(1)):
        assert_whole(batch)
        assert batch["id"].tolist() == [ids[index] for index in batch["index"].tolist()]
        assert batch["nodes"].is_nested
    for index in (3, [[11, 0], [5, 5]], slice(2, 7), []):
        assert_whole(rb[index])
    assert rb[[[11, 0], [5, 5]]]["id"].tolist() == [[ids[11], ids[0]], [ids[5], ids[5]]]


def test_samples_are_fresh_memory_and_bare_tensors_stay_bare(sharded):
    for sizes in ((4,), (2, 2)):
        rb = sharded(sizes)
        rb.extend(torch.arange(4.0))
        batch, info = rb.sample(8, return_info=True)
        assert torch.equal(batch, rb[info["index"]])
        batch.zero_()
        assert sorted(rb[:].tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize("draws", ["random", "passes"])
@pytest.mark.parametrize("sizes", [(12,), (6, 6)])
def test_a_batch_that_comes_in_chunks_is_exact(sharded, monkeypatch, draws, sizes):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    rb = sharded(sizes, draws, ragged=RAGGED)
    rb.extend([item(n) for n in range(6, 18)])
    for _ in range(3):
        assert_whole(rb.sample(12))
    assert "call_in_chunks" in shards_of(rb)[0].calls


@pytest.mark.parametrize("kind", ["list", "tensor"])
def test_writes_that_go_in_chunks_are_exact_and_outlast_the_next(sharded, monkeypatch, kind):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    rb = sharded((20, 20), kind=kind, ragged=RAGGED)
    for start in (6, 18, 32):
        rb.extend([item(n) for n in range(start, start + 12)])
    assert shards_of(rb)[0].calls.count("write_chunks") == 3 and len(rb) == 36
    assert_whole(rb[:])


def test_an_oversized_write_keeps_the_last_items(sharded):
    rb = sharded((3, 3))
    index = rb.extend(torch.arange(17))
    assert (index[:11] == -1).all()
    assert rb[index[11:]].tolist() == list(range(11, 17))
    assert rb.extend(torch.arange(0)).tolist() == []
    assert rb[rb.add(torch.tensor(17))] == 17


@pytest.mark.parametrize("draws", ["random", "slices"])
def test_a_stream_stays_on_one_shard(sharded, draws):
    rb = sharded((20, 20, 20), draws)
    for t in range(3):
        index = rb.extend([step(t, stream=stream) for stream in (-1, 0, 4, 3)])
        assert (index // 20).tolist() == [2, 0, 1, 0]
    assert rb.shard_lengths() == [6, 3, 3]


def test_the_columns_of_a_workspace_are_streams(sharded):
    rb, ws = sharded((20, 20), "slices"), rlstore.Workspace()
    for t in range(4):
        ws[t] = torch.stack([TensorDict(step(100 * column + t)) for column in range(3)])
    for data in (ws, ws.to_tensordict().permute(1, 0)):
        rb.empty()
        index = rb.extend(data)
        seen = data["observation"].reshape(-1)
        assert torch.equal(rb[index]["observation"][:, 0], seen)
        assert torch.equal(index // 20, seen.long() // 100 % 2)
        assert (rb.sample(20)["observation"].diff(dim=1) == 1).all()


def good(**changes):
    items = {"x": torch.zeros(4, 3), "n": torch.zeros(4, dtype=torch.uint8), "td_error": [1.0] * 4}
    return {name: value for name, value in (items | changes).items() if value is not None}


@pytest.mark.parametrize(
    "bad",
    [
        good(x=torch.zeros(4, 2)),
        TensorDict(good(x=torch.zeros(4, 2), td_error=torch.ones(4)), [4]),
        good(x=torch.zeros(3, 3)),
        good(n=[1, 2, 3, 300]),
        good(n=[1, 2, 3, 0.7]),
        good(n=None),
        good(more=torch.zeros(4)),
        good(index=torch.zeros(4)),
        good(td_error=[1.0, 1.0, 1.0, float("nan")]),
        good(x=[object()] * 4),
    ],
)
def test_a_refused_write_raises_the_local_error_and_changes_no_shard(sharded, bad):
    refusals = []
    for rb in (buffer("tensor", "prioritized", 20), sharded((10, 10), "prioritized")):
        rb.extend(good())
        before = snapshot(rb)
        with pytest.raises(errors.Error) as caught:
            rb.extend(bad)
        refusals.append((type(caught.value), str(caught.value)))
        assert snapshot(rb) == before
    assert refusals[0] == refusals[1]


@pytest.mark.parametrize(
    ("options", "bad"),
    [
        ({"draws": "slices"}, {"observation": 1.0}),
        ({"n_step": 2, "gamma": 0.5}, {"next": {"done": True}}),
        ({"dtypes": {"observation": torch.uint8}}, step(300)),
        ({"ragged": ["observation"]}, {"other": 1}),
        ({"draws": "slices"}, step(0, stream=0.5)),
        ({"draws": "prioritized"}, step(0, td_error=-1.0)),
    ],
)
def test_a_refused_first_write_fixes_nothing(sharded, options, bad):
    refusals = []
    for rb in (buffer(**options), sharded(**options)):
        with pytest.raises(errors.Error) as caught:
            rb.add(bad)
        refusals.append((type(caught.value), str(caught.value)))
        rb.add(step(1))
        assert len(rb) == 1
    assert refusals[0] == refusals[1]


def test_a_shard_that_cannot_allocate_refuses_before_any_other_writes(sharded):
    rb = sharded((10, 2**40))
    with pytest.raises(errors.CapacityError, match="Nothing was written"):
        rb.extend(torch.zeros(4, 100))
    assert len(rb) == 0


def test_a_write_that_only_some_shards_have_room_for_says_so(sharded, monkeypatch):
    def full(*_):
        raise errors.CapacityError("No room. Nothing was written.")

    rb = sharded()
    rb.extend(torch.arange(2))
    with monkeypatch.context() as patch:
        patch.setattr(shards_of(rb)[1].shard._buffer.storage, "write", full)
        with pytest.raises(errors.CapacityError, match=r"\[1\] refused.*\[0\] stored.*room.$"):
            rb.extend(torch.arange(2))
    rb.extend(torch.arange(2))
    assert rb.shard_lengths() == [3, 2]


def test_the_first_of_two_racing_writers_fixes_the_entries(sharded, monkeypatch):
    rb = sharded()
    late, wrong = copy.deepcopy(rb), copy.deepcopy(rb)
    rb.add({"x": 1.5})
    for other in (late, wrong):  # they looked just before that write
        monkeypatch.setattr(other._front, "schema", lambda front=other._front: front._schema)
    late.extend({"x": np.array([2, 3])})
    with pytest.raises(errors.EntryError, match='new key "y"'):
        wrong.add({"y": 1})
    assert sorted(rb[:]["x"].tolist()) == [1.5, 2, 3]


def test_copies_share_the_items_and_not_the_random_numbers(sharded):
    rb = sharded((50, 50))
    first, second = copy.deepcopy(rb), copy.deepcopy(rb)
    first.extend(torch.arange(100))
    assert len({tuple(each.sample(20).tolist()) for each in (rb, first, second)}) == 3
    first.close()
    assert len(rb) == 100
    with pytest.raises(errors.StateError, match="closed"):
        first.sample(1)


@pytest.mark.parametrize("index", [2, 12, 20, -1, slice(-1, None)])
def test_an_index_without_an_item_is_refused(sharded, index):
    rb = sharded()
    rb.extend(torch.arange(4))
    with pytest.raises(errors.RangeError):
        rb[index]


@pytest.mark.parametrize(
    ("make", "options", "match"),
    [
        (buffer(), {}, "make_buffer must be a function"),
        (lambda: [], {}, "returned a list"),
        (lambda: buffer(), {"num_shards": 0}, "num_shards"),
        (lambda: buffer(), {"batch_size": 0}, "batch_size"),
        (lambda: buffer(), {"timeout": -1}, "timeout"),
        (lambda: buffer(), {"options": {"max_concurrency": 2}}, "max_concurrency"),
        (lambda: buffer(transform=abs), {}, "transform=. Pass it to RayReplayBuffer"),
        (lambda: buffer(batch_size=1, samples_per_insert=1), {}, "samples_per_insert"),
        (lambda: buffer("device"), {}, "host memory"),
        (lambda: buffer("memmap", scratch_dir="items"), {}, "resume=True"),
        (lambda i: buffer(draws=["random", "passes"][i]), {"num_shards": 2}, "1 has sampler="),
        (lambda i: buffer(n_step=i + 1, gamma=1), {"num_shards": 2}, "1 has n_step=2"),
        (lambda i, numbers=(n for n in ()): buffer(), {}, "make_buffer can't be sent"),
        (lambda i, items=bytes(10**5): buffer(), {}, "the limit is 90,000"),
    ],
)
def test_bad_arguments_are_refused(sharded, make, options, match, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.ArgumentError, match=match):
        RayReplayBuffer(make, **options)


def test_shards_cannot_share_a_folder(sharded, tmp_path):
    with pytest.raises(errors.DiskError, match="scratch_dir of its own"):
        RayReplayBuffer(lambda: buffer("memmap", scratch_dir=tmp_path, resume=True), 2)


def test_ray_and_minari_are_imported_only_when_used_and_their_absence_names_the_extra():
    script = """
import sys
import rlstore
from rlstore.datasets import from_minari, to_minari
from rlstore.distributed import RayReplayBuffer, init_local
assert not {"ray", "minari", "h5py", "gymnasium"} & set(sys.modules)
sys.modules["ray"] = sys.modules["minari"] = None
rb = rlstore.ReplayBuffer(storage=rlstore.ListStorage(1))
calls = [(from_minari, "a-v0", rb), (to_minari, rb, "a-v0"), (RayReplayBuffer, list), (init_local,)]
for call, *arguments in calls:
    try:
        call(*arguments)
    except rlstore.errors.ExtraError as error:
        print(str(error).split()[-1])
"""
    assert python("-c", script).split() == ['".[minari]"'] * 2 + ['".[ray]"'] * 2


def test_a_minari_dataset_is_spread_by_episode(sharded, tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    local = buffer(size=200)
    local.extend(rlstore.rollout("CartPole-v1", 200, seed=0))
    dataset = rlstore.datasets.to_minari(local, "cartpole-v0")
    rb = rlstore.datasets.from_minari(dataset, sharded((200, 200), "episodes"))
    lengths = [len(episode) for episode in dataset]
    assert rb.shard_lengths() == [sum(lengths[1::2]), sum(lengths[::2])]
    assert set(rb.sample(300)["episode"].bincount().tolist()) == set(lengths)

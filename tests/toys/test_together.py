"""Each of the five other files here adds one part to the buffer, and they all work together."""

import pytest
import torch

import rlstore
from rlstore import cli
from rlstore.buffer import intake, saving
from rlstore.distributed import RayReplayBuffer
from rlstore.schema import gate
from rlstore.storage.eviction import RULES
from tests.buffer.support import storage
from tests.distributed import stand_ins
from tests.toys import entry, eviction, memory, sampler, stage

MASKS = torch.arange(7 * 20).view(7, 20) % 3 == 0


@pytest.fixture(autouse=True)
def _named(monkeypatch):
    monkeypatch.setitem(gate.KINDS, "bits", entry.Bits)
    monkeypatch.setitem(saving.SAMPLERS, "Newest", sampler.Newest)
    monkeypatch.setitem(RULES, "refuse", eviction.Refuse)
    monkeypatch.setattr(intake, "STAGES", [*intake.STAGES, lambda options: stage.Age()])


def new(kind):
    made = memory.AlignedStorage(5) if kind == "aligned" else storage(kind, 5)
    return rlstore.ReplayBuffer(storage=made, sampler=sampler.Newest(), eviction="refuse")


def use(rb):
    assert rb.extend({"id": torch.arange(10, 16), "mask": MASKS[:6]}).tolist() == [
        0,
        1,
        2,
        3,
        4,
        -1,
    ]
    rb.remove([0])
    assert rb.add({"id": 16, "mask": MASKS[6]}) == 0
    rb.update([4], {"mask": ~MASKS[4:5]})
    with pytest.raises(rlstore.Error, match='"age" is reserved'):
        rb.add({"id": 17, "mask": MASKS[0], "age": 1})


def check(rb):
    batch = rb.sample(3)
    assert batch["id"].tolist() == [16, 14, 13] and batch["age"].tolist() == [5, 3, 2]
    assert torch.equal(batch["mask"], torch.stack([MASKS[6], ~MASKS[4], MASKS[3]]))


@pytest.mark.parametrize("kind", ["aligned", "list", "memmap", "device"])
def test_in_one_process(kind, tmp_path):
    use(rb := new(kind))
    rb.save(tmp_path)
    for each in (rb, rlstore.load(tmp_path), rlstore.load(tmp_path, max_size=9)):
        check(each)
    assert '"mask"' in repr(rb) and cli.main(["info", "--verify", str(tmp_path)]) == 0
    if kind == "aligned":
        column = rb.storage.memory.blocks["1"]
        assert column.shape == (5, 3) and not column.ctypes.data % 4096


def test_on_a_shard(monkeypatch):
    pytest.importorskip("ray")
    stand_ins.install(monkeypatch)
    with RayReplayBuffer(lambda: new("aligned")) as rb:
        use(rb)
        check(rb)

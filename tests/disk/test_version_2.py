"""Every release opens the folders in version_2.zip, which is never rewritten.

It was made by `python -m tests.disk.test_version_2`.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import rlstore
from rlstore import cli
from tests.buffer.support import RAGGED, buffer, flat, items_of
from tests.disk.test_version_1 import item

ARCHIVE = Path(__file__).with_name("version_2.zip")
SIZE = 8


class Counting(rlstore.Sampler):
    turn = 0

    def draw(self, items, n, rng):
        self.turn += 1
        return (self.turn + rng.integers(2, size=n)) % len(items)

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


BUFFERS = {
    "removed": ("list", lambda: "passes", {}),
    "lowest": ("tensor", lambda: "prioritized", {"eviction": "lowest", "priority_key": "half"}),
    "reservoir": ("memmap", lambda: "random", {"eviction": "reservoir"}),
    "queue": ("tensor", rlstore.FifoSampler, {"eviction": "wait", "max_uses": 2}),
    "own": ("tensor", Counting, {}),
    "live": ("memmap", rlstore.FifoSampler, {"max_uses": 2, "resume": True}),
}


def new(name, folder):
    kind, sampler, options = BUFFERS[name]
    place = {"scratch_dir": folder / name} if name == "live" else {}
    return buffer(kind, sampler(), SIZE, ragged=RAGGED, batch_size=2, **options, **place)


def future(rb):
    """What a buffer holds, and goes on to keep and to draw."""
    found = [rb.get(["id"])["id"].tolist()]
    for n in range(20, 26):
        found += [rb.add(item(n)), rb.can_sample() and rb.sample()["index"].tolist()]
    return found


def make(folder):
    futures = {}
    for name in BUFFERS:
        torch.manual_seed(0)
        with new(name, folder) as rb:
            rb.remove(rb.extend([item(n) for n in range(6)])[1:5])
            rb.remove(rb.extend([item(n) for n in range(6, 12)])[2])
            rb.sample()
            if name == "live":
                shutil.copytree(folder / name, folder / "as it was")
            else:
                rb.save(folder / name)
            if name == "queue":
                (folder / "queue.pickle").write_bytes(pickle.dumps(rb))
            futures[name] = future(rb)
    shutil.rmtree(folder / "live")
    (folder / "as it was").rename(folder / "live")
    (folder / "futures.json").write_text(json.dumps(futures))


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", [*BUFFERS, "queue.pickle"])
def test_a_buffer(folder, name, capsys):
    if name.endswith(".pickle"):
        rb, name = pickle.loads((folder / name).read_bytes()), "queue"
    elif name == "live":
        rb = new(name, folder)
    else:
        rb = rlstore.load(folder / name, sampler=Counting() if name == "own" else None)
    with rb:
        assert items_of(rb[:]) == [flat(item(n)) for n in rb[:]["id"].tolist()]
        assert cli.main(["info", str(folder / name)]) == 0
        assert f"with {len(rb)} items" in capsys.readouterr().out
        assert future(rb) == json.loads((folder / "futures.json").read_text())[name]


def version(path):
    return json.loads((path / "manifest.json").read_text())["version"]


def test_a_folder_has_version_2_only_once_it_needs_it(tmp_path):
    live, saved = tmp_path / "live", tmp_path / "saved"
    rb = buffer("memmap", "prioritized", SIZE, scratch_dir=live, ragged=RAGGED)
    index, generation = rb.extend([item(n) for n in range(12)], return_generation=True)
    rb.update(index[-1], {"id": 3}, generation[-1])
    rb.remove(index[:4], generation[:4])  # which weren't kept
    rb.save(saved)
    assert (version(live), version(saved), rb.state_dict()["version"]) == (1, 1, 1)
    rb.remove(index[-2], generation[-2])
    rb.save(saved)
    assert (version(live), version(saved), rb.state_dict()["version"]) == (2, 2, 2)
    assert rb.update(index[-1], {"id": 4}, generation[-1])
    for other in (buffer(max_uses=1), buffer(eviction="wait"), buffer("list", Counting())):
        other.save(saved)
        assert version(saved) == 2


@pytest.mark.parametrize("numbers", [[1, 1, 0], [[1, 2, 3]], [1] * 99])
def test_impossible_numbers_are_refused(numbers):
    rb = buffer()
    rb.remove(rb.extend(torch.arange(4))[1:2])
    state = rb.state_dict()
    state["arrays"] |= {"numbers": (array := torch.tensor(numbers)), "uses": 0 * array}
    with pytest.raises(rlstore.errors.DiskError, match="damaged"):
        rb.load_state_dict(state)
    assert rb[:].tolist() == [0, 2, 3]


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", scratch)

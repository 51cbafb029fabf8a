"""Every release opens the folders in version_1.zip, which is never rewritten.

It was made by `python -m tests.disk.test_version_1`. A later format adds an archive of its own.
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
from rlstore.distributed import RayReplayBuffer
from tests.buffer.support import RAGGED, buffer, flat, items_of
from tests.distributed import stand_ins

ARCHIVE = Path(__file__).with_name("version_1.zip")
SIZE, WRITTEN = 8, 12
FRAMES = {"dedupe": ["observation"], "frame_stack": {"observation": 2}}
BUFFERS = {
    "random": ("list", "random", {}),
    "passes": ("memmap", "passes", {}),
    "prioritized": ("tensor", "prioritized", {}),
    "slices": ("tensor", "padded", FRAMES),
    "prioritized slices": ("memmap", "prioritized slices", {"dedupe": ["observation"]}),
    "episodes": ("list", "episodes", {}),
    "n-step": ("tensor", "random", {"n_step": 3, "gamma": 0.5}),
}


def item(n):
    """Every kind of entry, by arithmetic alone."""
    stack = (torch.arange(4, dtype=torch.uint8) + 2 * n).view(2, 2)
    indices = torch.tensor([[10**10 - 1, 1, 1], [n % 3, 2, 2]])[:, : n % 4]
    values = torch.arange(n % 4) + 0.5
    return {
        "id": torch.tensor(n),
        "half": torch.tensor([n / 8], dtype=torch.bfloat16),
        "nodes": torch.arange(n % 5 * 2.0).view(-1, 2) + n,
        "edge_index": torch.arange(n % 3 * 2).view(2, -1) + n,
        "map": torch.arange(n % 3 * (n % 4), dtype=torch.int16).view(n % 3, n % 4),
        "sparse": torch.sparse_coo_tensor(indices, values, (10**10, 3), check_invariants=True),
        "text": "é漢🙂"[: n % 4],
        "observation": stack,
        "next": {
            "observation": stack + 2,
            "reward": torch.tensor([n + 0.0]),
            "done": torch.tensor([n % 5 == 4]),
        },
    }


def future(rb):
    """What a buffer goes on to draw: from its pass, priorities and links."""
    rb.add(item(WRITTEN))
    keys = ["index", "priority_weight", ("next", "reward")]
    batches = [rb.sample().select(*keys, strict=False) for _ in range(3)]
    return [x for b in batches for key in keys if key in b for x in b[key].flatten().tolist()]


def sharded(monkeypatch):
    stand_ins.install(monkeypatch)
    options = {"ragged": RAGGED, "batch_size": 3}
    return RayReplayBuffer(lambda: buffer("tensor", "prioritized", SIZE, **options), 2)


def make(folder):
    torch.manual_seed(0)
    futures = {}
    for name, (kind, draws, options) in BUFFERS.items():
        rb = buffer(kind, draws, SIZE, ragged=RAGGED, batch_size=3, **options)
        for n in range(WRITTEN):
            rb.update_priority(rb.add(item(n)), n)
        rb.sample()
        rb.save(folder / name)
        if name == "prioritized":
            torch.save(rb.state_dict(), folder / "state.pt")
            (folder / "buffer.pickle").write_bytes(pickle.dumps(rb))
        futures[name] = future(rb)
    with pytest.MonkeyPatch.context() as monkeypatch, sharded(monkeypatch) as rb:
        for n in range(WRITTEN):
            rb.update_priority(rb.add(item(n)), n)
        rb.save(folder / "shards")
        futures["shards"] = future(rb)
    (folder / "futures.json").write_text(json.dumps(futures))
    with buffer("memmap", size=SIZE, scratch_dir=folder / "live", ragged=RAGGED, **FRAMES) as rb:
        slots = [rb.add(item(n)) for n in range(WRITTEN)]
        rb[slots[-1]] = item(WRITTEN - 1)
    ws = rlstore.Workspace(ragged=RAGGED)
    for t in range(3):
        ws[t] = [item(2 * t), item(2 * t + 1)]
    ws.save(folder / "workspace")
    (folder / "workspace.pickle").write_bytes(pickle.dumps(ws))
    torch.save(ws.to_tensordict()["map"], folder / "ragged.pt")


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


def assert_holds_the_items(rb):
    numbers = sorted(range(WRITTEN - SIZE, WRITTEN), key=lambda n: n % SIZE)
    assert items_of(rb[:]) == [flat(item(n)) for n in numbers]


def assert_goes_on(rb, folder, name):
    assert future(rb) == pytest.approx(json.loads((folder / "futures.json").read_text())[name])


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer(folder, name):
    rb = rlstore.load(folder / name)
    assert_holds_the_items(rb)
    assert_goes_on(rb, folder, name)
    assert cli.main(["info", "--verify", str(folder / name)]) == 0


def test_a_live_folder(folder):
    assert_holds_the_items(rlstore.load(folder / "live"))
    with buffer("memmap", "slices", SIZE, scratch_dir=folder / "live", resume=True) as rb:
        assert_holds_the_items(rb)
        rb.add(item(WRITTEN))
        assert set(rb.sample(200)["id"][:, 0].tolist()) == {5, 6, 7, 10}


def test_a_state_dict_and_a_pickled_buffer(folder):
    loaded = buffer("tensor", "prioritized", SIZE, batch_size=3)
    loaded.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
    for rb in (loaded, pickle.loads((folder / "buffer.pickle").read_bytes())):
        assert_holds_the_items(rb)
        assert_goes_on(rb, folder, "prioritized")


def test_shards(folder, monkeypatch):
    pytest.importorskip("ray")
    with pytest.raises(rlstore.errors.DiskError, match="RayReplayBuffer"):
        rlstore.load(folder / "shards")
    with sharded(monkeypatch) as rb:
        rb.loads(folder / "shards")
        numbers = [*range(0, WRITTEN, 2), *range(1, WRITTEN, 2)]
        assert items_of(rb[:]) == [flat(item(n)) for n in numbers]
        assert_goes_on(rb, folder, "shards")
        path = folder / "shards" / "shards.json"
        path.write_text(path.read_text().replace('"turn": 0', '"turn": 1'))
        with pytest.raises(rlstore.errors.DiskError, match="checksum"):
            rb.loads(path.parent)


def test_a_workspace(folder):
    pickled = pickle.loads((folder / "workspace.pickle").read_bytes())
    for ws in (rlstore.load(folder / "workspace"), pickled):
        assert items_of(ws.to_tensordict()) == [flat(item(n)) for n in range(6)]


def test_a_pickled_ragged(folder):
    rows = torch.load(folder / "ragged.pt", weights_only=True).rows()
    torch.testing.assert_close(rows, [item(n)["map"] for n in range(6)])


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", scratch)

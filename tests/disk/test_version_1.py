"""Every release opens the folders in version_1.zip, which is never rewritten.

It was made by `python -m tests.disk.test_version_1`. A later format adds an archive of its own.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import rlstore
from rlstore import cli
from tests.buffer.support import RAGGED, buffer, flat, items_of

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


def make(folder):
    torch.manual_seed(0)
    futures = {}
    for name, (kind, draws, options) in BUFFERS.items():
        rb = buffer(kind, draws, SIZE, ragged=RAGGED, batch_size=3, **options)
        for n in range(WRITTEN):
            rb.update_priority(rb.add(item(n)), n)
        rb.sample()
        rb.save(folder / name)
        futures[name] = future(rb)
    (folder / "futures.json").write_text(json.dumps(futures))
    with buffer("memmap", size=SIZE, scratch_dir=folder / "live", ragged=RAGGED, **FRAMES) as rb:
        slots = [rb.add(item(n)) for n in range(WRITTEN)]
        rb[slots[-1]] = item(WRITTEN - 1)
    ws = rlstore.Workspace(ragged=RAGGED)
    for t in range(3):
        ws[t] = [item(2 * t), item(2 * t + 1)]
    ws.save(folder / "workspace")


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


def assert_holds_the_items(rb):
    numbers = sorted(range(WRITTEN - SIZE, WRITTEN), key=lambda n: n % SIZE)
    assert items_of(rb[:]) == [flat(item(n)) for n in numbers]


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer(folder, name):
    rb = rlstore.load(folder / name)
    assert_holds_the_items(rb)
    assert future(rb) == pytest.approx(json.loads((folder / "futures.json").read_text())[name])
    assert cli.main(["info", "--verify", str(folder / name)]) == 0


def test_a_live_folder(folder):
    assert_holds_the_items(rlstore.load(folder / "live"))
    with buffer("memmap", "slices", SIZE, scratch_dir=folder / "live", resume=True) as rb:
        assert_holds_the_items(rb)
        rb.add(item(WRITTEN))
        assert set(rb.sample(200)["id"][:, 0].tolist()) == {5, 6, 7, 10}


def test_a_workspace(folder):
    steps = rlstore.load(folder / "workspace").to_tensordict()
    assert items_of(steps) == [flat(item(n)) for n in range(6)]


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", scratch)

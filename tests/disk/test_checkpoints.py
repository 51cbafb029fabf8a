"""A loaded buffer or workspace goes on exactly as the saved one would."""

import copy
import errno
import io
import json
import os
import pickle
import shutil
import tracemalloc
import zlib

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.disk import checkpoint, progress
from rlstore.disk.checksums import Checksums
from rlstore.disk.streams import CHUNK_BYTES
from tests.buffer.support import RAGGED, buffer, episodes, item, items_of, snapshot, step

DRAWS = ["random", "passes", "prioritized", "slices", "padded", "prioritized slices", "episodes"]


def rich(number):
    return {**item(number), **step(number, done=number % 5 == 4)}


def used(kind="tensor", draws="prioritized", **options):
    rb = buffer(kind, draws, 11, ragged=RAGGED, batch_size=3, **options)
    go_on(rb, 0, 17)
    return rb


def go_on(rb, start, count):
    """Write, sample and update, and return what was sampled."""
    rb.extend([rich(n) for n in range(start, start + count)])
    seen = []
    for _ in range(3):
        batch = rb.sample()
        seen.append(items_of(batch, skip=()))
        rb.update_priority(batch["index"], batch["id"] % 4)
    return seen


@pytest.mark.parametrize("draws", DRAWS)
def test_a_loaded_buffer_gives_the_very_same_samples(kind, draws, tmp_path):
    rb = used(kind, draws, n_step=2, gamma=0.9)
    rb.save(tmp_path)
    other = buffer(kind, draws, 11, batch_size=3, n_step=2, gamma=0.9)
    other.extend(episodes(3))
    other.loads(tmp_path)
    copies = [other] if kind == "device" else [other, rlstore.load(tmp_path)]
    for start, count in [(17, 0), (17, 2), (19, 9)]:
        expected = go_on(rb, start, count)
        assert all(go_on(each, start, count) == expected for each in copies)


@pytest.mark.parametrize("target", ["list", "tensor", "memmap", "device"])
def test_any_storage_loads_any_other(kind, target, tmp_path):
    rb, other = used(kind), buffer(target, "prioritized", 11)
    rb.dumps(tmp_path)
    other.loads(tmp_path)
    assert snapshot(other) == snapshot(rb)


def through_torch(rb):
    file, other = io.BytesIO(), buffer("memmap", "prioritized", 11, batch_size=3)
    torch.save(rb.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize(
    "copied", [through_torch, copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))]
)
def test_copies_in_memory(copied):
    rb = used("memmap")
    rb.sampler.beta = 0.75
    other = copied(rb)
    assert go_on(rb, 17, 4) == go_on(other, 17, 4)
    rb.empty()
    assert len(other) == 11


def test_prefetched_items_stay_in_their_pass(tmp_path):
    rb = buffer("tensor", "passes", batch_size=2, prefetch=3)
    rb.extend(torch.arange(10))
    first = rb.sample().tolist()
    rb.save(tmp_path)
    rests = [
        [n for _ in range(4) for n in each.sample().tolist()]
        for each in (rb, rlstore.load(tmp_path))
    ]
    assert rests[0] == rests[1]
    assert sorted(first + rests[0]) == list(range(10))


def test_an_empty_buffer_keeps_its_arguments(kind, tmp_path):
    buffer(kind, "prioritized", ragged=["x"], dtypes={"x": torch.half}).save(tmp_path)
    rb = rlstore.load(tmp_path)
    rb.extend([{"x": torch.ones(2)}])
    rb.add({"x": torch.ones(3)})
    assert rb.sample(1)["x"].dtype is torch.half


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_using_a_loaded_buffer_leaves_the_checkpoint_and_the_global_seed(kind, tmp_path):
    used(kind).save(tmp_path)
    before, seed = contents(tmp_path), torch.get_rng_state()
    go_on(rlstore.load(tmp_path), 17, 20)
    assert contents(tmp_path) == before
    assert torch.equal(seed, torch.get_rng_state())


def test_a_transform_is_passed_to_load(tmp_path):
    rb = buffer(transform=torch.neg)
    rb.add(1)
    rb.save(tmp_path)
    assert rlstore.load(tmp_path, transform=torch.neg).sample(1) == -1
    with pytest.warns(UserWarning, match="transform"):
        rlstore.load(tmp_path)


def test_only_filled_rows_are_written_and_numpy_reads_them(kind, tmp_path):
    rb = buffer(kind, "prioritized", 100_000, ragged=["rows"])
    rb.extend([{"x": torch.full((50,), n), "rows": torch.full((n,), n)} for n in range(3)])
    rb.save(tmp_path)
    assert sum(map(len, contents(tmp_path).values())) < 20_000
    arrays = json.loads((tmp_path / "manifest.json").read_text())["arrays"]
    assert np.load(tmp_path / arrays["0"]["file"])[:, 0].tolist() == [0, 1, 2]
    assert np.load(tmp_path / arrays["1.values"]["file"]).tolist() == [1, 2, 2]


def test_a_memmap_buffer_streams(tmp_path):
    rb = buffer("memmap", size=600, ragged=["rows"])
    for _ in range(600):
        rb.add({"x": np.ones(100_000, np.uint8), "rows": np.ones(100_000, np.uint8)})
    tracemalloc.start()
    try:
        rb.save(tmp_path)
        assert len(rlstore.load(tmp_path)) == 600
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


KEYS = ["../x", "a/b", "Key", "key", "", "é\n", "manifest.json"]


def test_odd_keys_and_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rb, ws = buffer(), rlstore.Workspace()
    rb.add({key: n for n, key in enumerate(KEYS)})
    ws[0] = rb[:]
    rb.save("~/new dir/été")
    ws.save("~/new dir/ws")
    shutil.copytree(tmp_path / "new dir", tmp_path / "copy")
    (tmp_path / "new dir").rename(tmp_path / "moved")
    for folder in ("copy", "moved"):
        assert snapshot(rlstore.load(tmp_path / folder / "été")) == snapshot(rb)
        assert items_of(rlstore.load(f"~/{folder}/ws")[0]) == items_of(ws[0])
    assert sorted(os.listdir(tmp_path / "moved")) == ["ws", "été"]


def test_a_workspace_of_every_kind(tmp_path):
    rb, ws = used(), rlstore.Workspace()
    for t in (0, 1, 3):
        ws[t] = rb[2 * t : 2 * t + 2]
        ws.set("grown", t, torch.ones(2, t + 1, requires_grad=True))
    ws.save(tmp_path)
    other = rlstore.load(tmp_path)
    assert items_of(other.to_tensordict()) == items_of(ws.to_tensordict())
    assert other.get("grown", 1).shape == (2, 2)
    with pytest.raises(RuntimeError, match="t=2"):
        buffer().extend(other)
    with pytest.raises(ValueError, match="not a buffer"):
        rb.loads(tmp_path)


def test_a_save_replaces_only_a_checkpoint(tmp_path):
    rb = used()
    rb.save(tmp_path / "ours")
    files = len(contents(tmp_path / "ours"))
    (tmp_path / "ours" / "notes.txt").write_text("mine")
    go_on(rb, 17, 3)
    rb.save(tmp_path / "ours")
    assert snapshot(rlstore.load(tmp_path / "ours")) == snapshot(rb)
    assert len(contents(tmp_path / "ours")) == files + 1
    for name in ("thesis.tex", "manifest.json"):
        (theirs := tmp_path / name[:4]).mkdir()
        (theirs / name).write_text("{}")
        for path in (theirs, theirs / name):
            with pytest.raises(errors.DiskError):
                rb.save(path)
        assert contents(theirs) == {name: b"{}"}


@pytest.mark.parametrize("first", [True, False])
def test_a_save_that_fails_leaves_what_was_there(tmp_path, monkeypatch, first):
    rb, path, calls = used(), tmp_path / "saved", []
    if not first:
        rb.save(path)
    before = None if first else contents(path)

    def write_all(file, data):
        calls.append(data)
        if len(calls) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        file.write(data)

    monkeypatch.setattr(checkpoint, "write_all", write_all)
    with pytest.raises(errors.DiskError, match="No space"):
        rb.save(path)
    assert os.listdir(tmp_path) == [] if first else contents(path) == before


@pytest.mark.linux
def test_files_reach_the_disk_before_the_manifest_that_names_them(tmp_path, monkeypatch):
    rb, events, (fsync, replace) = used(), [], (os.fsync, os.replace)
    rb.save(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *a, **k: (events.append("swap"), replace(*a, **k)))
    rb.save(tmp_path)
    folder, swap = tmp_path.stat().st_ino, events.index("swap")
    assert {file.stat().st_ino for file in tmp_path.iterdir()} | {folder} <= set(events[:swap])
    assert events[swap + 1 :] == [folder]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 12}, "max_size"),
        ({"draws": "random"}, "same sampler"),
        ({"draws": rlstore.PrioritizedSampler(alpha=0.1)}, "alpha=0.1"),
        ({"dtypes": {"dense": torch.half}}, "dtypes="),
        ({"n_step": 2, "gamma": 0.5}, "links"),
    ],
)
def test_loads_refuses_another_kind_of_buffer(tmp_path, options, words):
    used().save(tmp_path)
    rb = buffer(**{"draws": "prioritized", "size": 11, "ragged": RAGGED, **options})
    rb.add(rich(50))
    before = snapshot(rb)
    with pytest.raises(ValueError, match=words):
        rb.loads(tmp_path)
    assert snapshot(rb) == before


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_save_shows_progress_on_a_terminal(tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "DELAY", 0)
    used().save(tmp_path)
    assert ("Saving [" in screen.getvalue()) == terminal


def test_the_arguments_of_one_checkpoint_are_not_held_against_the_next():
    rb, deduped = buffer(), buffer(dedupe=["observation"])
    rb.extend(episodes(3))
    deduped.extend(episodes(5))
    own = rb.state_dict()
    rb.load_state_dict(deduped.state_dict())
    rb.load_state_dict(own)
    assert len(rb) == 3


def test_pieces_summed_apart_give_the_checksum_of_the_whole():
    rng = np.random.default_rng(0)
    sizes = [CHUNK_BYTES, CHUNK_BYTES // 2 + 1, 7, *[CHUNK_BYTES // 4] * 5, 0, CHUNK_BYTES - 3]
    pieces = [rng.bytes(size) for size in sizes]
    with Checksums("Saving", sum(sizes)) as checksums:
        checksums.start(b"header")
        for piece in pieces:
            checksums.add(memoryview(piece))
        checksums.add(memoryview(pieces[0]), last=True)
        assert checksums.result() == zlib.crc32(b"header" + b"".join([*pieces, pieces[0]]))

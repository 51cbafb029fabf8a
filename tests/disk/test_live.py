"""Memmap storages: a `scratch_dir` outlives its process, and no other file does."""

import errno
import os
import re
import shutil

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, buffer, episodes, item, snapshot
from tests.support import in_fork, python


def live(path, draws="random", size=10, **options):
    return buffer("memmap", draws, size, scratch_dir=path, **options)


def test_a_folder_resumes_after_wrapping_and_growing(tmp_path, draws):
    for start in range(0, 40, 8):
        with live(tmp_path, draws, resume=True, ragged=RAGGED) as rb:
            assert len(rb) == min(start, 10)
            rb.extend([item(n) for n in range(start, start + 8)])
            assert_whole(rb[:])
    with live(tmp_path, draws, resume=True) as rb:
        assert set(rb.sample(300)["id"].tolist()) == set(range(30, 40))
        rb.empty()
    assert len(live(tmp_path, resume=True)) == 0


def test_a_folder_is_refused_without_resume_or_with_other_arguments(tmp_path):
    with live(tmp_path / "ours") as rb:
        rb.add({"x": torch.ones(2)})
        rb.save(tmp_path / "checkpoint")
        with pytest.raises(errors.DiskError, match="scratch_dir"):
            rb.save(tmp_path / "ours")
    for path, options, words in [
        (tmp_path / "ours", {}, "resume=True"),
        (tmp_path / "ours", {"resume": True, "size": 11}, "max_size"),
        (tmp_path / "ours", {"resume": True, "ragged": ["x"]}, "ragged="),
        (tmp_path / "checkpoint", {"resume": True}, "checkpoint"),
        (tmp_path, {}, "isn't empty"),
        (tmp_path, {"resume": True}, "isn't an rlstore folder"),
    ]:
        with pytest.raises(rlstore.Error, match=words):
            live(path, **options)
    assert len(live(tmp_path / "ours", resume=True)) == 1


def test_a_second_writer_is_refused(tmp_path):
    def second():
        with pytest.raises(errors.DiskError, match="in use"):
            live(tmp_path, resume=True)

    def inherited():
        with pytest.raises(errors.StateError, match="shared=True"):
            rb.add(2)

    rb = live(tmp_path)
    rb.add(1)
    second()
    in_fork(second)
    in_fork(inherited)
    assert rb[:].tolist() == [1]


def test_load_copies_a_folder_and_can_fill_a_new_one(tmp_path):
    with live(tmp_path / "a", ragged=RAGGED) as rb:
        rb.extend([item(n) for n in range(13)])
        before = snapshot(rb)
    with rlstore.load(tmp_path / "a", scratch_dir=tmp_path / "b") as other:
        other.add(item(13))
        after = snapshot(other)
    shutil.move(tmp_path / "b", tmp_path / "moved é")
    assert snapshot(live(tmp_path / "a", resume=True)) == before
    assert snapshot(live(tmp_path / "moved é", resume=True)) == after != before


def test_without_a_folder_no_file_has_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rb = buffer("memmap", ragged=RAGGED)
    rb.extend([item(n) for n in range(5)])
    assert os.listdir(tmp_path) == []


def test_too_large_for_the_disk_gives_both_sizes(tmp_path):
    rb = live(tmp_path, size=10**9)
    with pytest.raises(errors.DiskError) as caught:
        rb.add(torch.zeros(10**6))
    assert re.search(r"4,000,000,000,000,000 bytes .* but [\d,]+ are free", str(caught.value))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1000


@pytest.mark.linux
def test_space_is_reserved_before_it_is_mapped(tmp_path):
    live(tmp_path, size=1000).add(torch.zeros(1000))
    assert sum(file.stat().st_blocks * 512 for file in tmp_path.iterdir()) >= 4_000_000


@pytest.mark.linux
@pytest.mark.parametrize("named", [True, False])
def test_a_disk_that_fills_while_a_pool_grows(tmp_path, monkeypatch, named):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    rb = live(tmp_path if named else None, size=4, ragged=["a", "b"])
    for n in range(6):
        rb.add({"a": torch.full((2,), n), "b": torch.full((2,), n)})
    before, large = snapshot(rb), {"a": torch.arange(2), "b": torch.arange(9999)}
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full, raising=False)
        with pytest.raises(errors.DiskError, match="No space"):
            rb.add(large)
    assert snapshot(rb) == before
    assert torch.equal(rb[rb.add(large)]["b"], large["b"])


def test_an_assignment_that_was_cut_short_is_finished(tmp_path):
    def die_half_way():
        rb = live(tmp_path, resume=True)
        rb.storage.contents.owners[4].scatter = lambda *_: os._exit(0)
        rb[1] = item(18)

    with live(tmp_path, ragged=RAGGED) as rb:
        rb.extend([item(n) for n in range(3)])
    in_fork(die_half_way)
    for rb in (rlstore.load(tmp_path), live(tmp_path, resume=True)):
        assert rb[:]["id"].tolist() == [0, 18, 2]
        assert_whole(rb[:])


def test_a_write_that_was_cut_short_leaves_a_gap_that_is_never_drawn(tmp_path, draws):
    def die_half_way():
        rb = live(tmp_path, size=5, resume=True)
        type(rb.storage.slots).fill = lambda *_: os._exit(0)  # after the rows, before the count
        rb.extend({"a": [-1, -1], "b": [-1, -1]})

    with live(tmp_path, size=5) as rb:
        for n in range(6):
            rb.add({"a": n, "b": n})
    in_fork(die_half_way)
    rb = live(tmp_path, draws, 5, resume=True)
    assert set(rb.sample(200)["a"].tolist()) == set(rb[:]["b"].tolist()) == {3, 4, 5}
    with pytest.raises(IndexError):
        rb[1]
    assert rb.add({"a": 6, "b": 6}) == 1


@pytest.mark.linux
@pytest.mark.slow
def test_a_buffer_larger_than_the_memory_allowed():
    assert "12,207 items" in python("-m", "tests.disk.large", "--megabytes=200", "--allowed=50")


def test_a_copy_of_a_barely_filled_folder_is_no_larger(tmp_path):
    with live(tmp_path, size=20_000, dedupe=["observation"]) as rb:
        rb.extend(episodes(20))
        held = rb.nbytes
    assert rlstore.load(tmp_path).nbytes == held


def empty_out(path):
    for file in path.iterdir():
        file.unlink()


REMOVALS = {
    "removed": shutil.rmtree,
    "with its parent": lambda path: shutil.rmtree(path.parent),
    "made anew": lambda path: (shutil.rmtree(path), path.mkdir()),
    "emptied": empty_out,
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("first", ["add", "extend", "load"])
@pytest.mark.parametrize("how", REMOVALS)
def test_a_folder_that_is_removed_before_the_first_write_is_made_again(
    tmp_path, how, first, shared
):
    path, other = tmp_path / "run" / "replay", buffer()
    other.add(1)
    with live(path, shared=shared) as rb:
        REMOVALS[how](path)
        if first == "load":
            rb.load_state_dict(other.state_dict())
        else:
            rb.add(1) if first == "add" else rb.extend([1])
        rb.add(2)
        with pytest.raises(errors.DiskError, match="in use"):
            live(path, resume=True)
    assert live(path, resume=True)[:].tolist() == [1, 2]


def test_a_removed_folder_that_another_storage_has_taken_is_left_alone(tmp_path):
    first = live(tmp_path / "replay")
    shutil.rmtree(tmp_path / "replay")
    with live(tmp_path / "replay") as second:
        second.add(2)
        with pytest.raises(errors.DiskError, match="in use"):
            first.add(1)
    with pytest.raises(errors.DiskError, match="holds a storage"):
        first.add(1)
    assert rlstore.load(tmp_path / "replay")[:].tolist() == [2]


def test_a_removed_folder_that_other_processes_have_is_refused(tmp_path):
    def write():
        with pytest.raises(errors.DiskError, match="was removed"):
            rb.add(1)

    rb = live(tmp_path / "replay", shared=True)
    shutil.rmtree(tmp_path / "replay")
    in_fork(write)
    write()


def test_the_items_of_a_folder_that_was_removed_later_can_be_saved(tmp_path):
    rb = live(tmp_path / "replay", ragged=RAGGED)
    rb.extend([item(n) for n in range(5)])
    before = snapshot(rb)
    shutil.rmtree(tmp_path / "replay")
    with pytest.raises(errors.DiskError, match="was removed"):
        rb.add({**item(0), "nodes": torch.ones(9999, 3)})
    rb.save(tmp_path / "saved")
    assert snapshot(rlstore.load(tmp_path / "saved")) == before

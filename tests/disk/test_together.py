"""Saves and loads while other threads and processes use the buffer or the folder."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rlstore
from rlstore import cli
from rlstore.disk.folder import Folder
from tests.buffer.support import RAGGED, assert_whole, buffer, episodes, item, numbers
from tests.support import in_fork, started, succeed

FORK = multiprocessing.get_context("fork")


def together(*jobs):
    """Run the jobs on threads of a process that is killed if they hang."""

    def run():
        with ThreadPoolExecutor(len(jobs)) as threads:
            for future in [threads.submit(job) for job in jobs]:
                future.result()

    in_fork(run)


@pytest.mark.parametrize("kind", ["tensor", "memmap"])
@pytest.mark.parametrize("loads", [1, 2, 3])
def test_an_idle_process_follows_any_number_of_loads(kind, loads):
    rb, loaded = buffer(kind, size=100, ragged=RAGGED, shared=True), FORK.Event()
    rb.extend([item(n) for n in range(5)])
    state = rb.state_dict()

    def actor():
        loaded.wait(60)
        assert rb[:]["id"].tolist() == [0, 1, 2, 3, 4]
        rb.add(item(5))

    process = started(actor)
    for _ in range(loads):
        rb.load_state_dict(state)
    loaded.set()
    succeed(process)
    assert len(rb) == 6
    assert_whole(rb[:])


def test_a_save_and_a_load_of_one_path_take_turns(tmp_path):
    rb = buffer()
    rb.extend(episodes(5))
    rb.save(tmp_path)
    together(*[lambda f=f: [f(tmp_path) for _ in range(10)] for f in (rb.save, rb.loads)])


def test_first_saves_to_one_path_all_succeed(tmp_path):
    buffers = [buffer() for _ in range(3)]
    for rb in buffers:
        rb.extend(episodes(5))
    paths = [tmp_path / str(n) for n in range(5)]
    together(*[lambda rb=rb: [rb.save(path) for path in paths] for rb in buffers])
    assert sorted(tmp_path.iterdir()) == paths
    assert [len(rlstore.load(path)) for path in paths] == [5] * 5


@pytest.mark.parametrize("draws", ["prioritized", "slices", "prioritized slices"])
@pytest.mark.parametrize("call", ["load", "empty"])
def test_a_kill_after_the_items_were_replaced_is_repaired(draws, call):
    rb = buffer("tensor", draws, 100, shared=True)
    rb.extend(episodes(9))
    state = rb.state_dict()
    rb.extend(episodes(80))
    rb.sample(1)

    def killed():
        rb._core.forget = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        rb.load_state_dict(state) if call == "load" else rb.empty()

    (process := started(killed)).join()
    assert process.exitcode == -signal.SIGKILL
    if call == "empty":
        rb.extend(episodes(9))
    assert set(rb.sample(500)["index"].flatten().tolist()) == set(range(9))


def test_loading_what_another_process_saved_keeps_the_streams_of_numbers_apart(tmp_path):
    rb, drawn = buffer(size=1000, shared=True), FORK.SimpleQueue()
    rb.extend(episodes(1000))
    in_fork(lambda: (rb.save(tmp_path), drawn.put(numbers(rb.sample(9)))))
    theirs = drawn.get()
    assert numbers(rlstore.load(tmp_path).sample(9)) == theirs
    rb.loads(tmp_path)
    assert numbers(rb.sample(9)) != theirs


def test_closing_frees_a_shared_folder_while_a_child_lives(tmp_path):
    with buffer("memmap", scratch_dir=tmp_path, shared=True) as rb:
        rb.extend(episodes(3))
        child = started(time.sleep, 60)
    try:
        assert len(buffer("memmap", scratch_dir=tmp_path, resume=True)) == 3
    finally:
        child.kill()


def test_info_follows_a_writer_that_replaces_files(tmp_path, monkeypatch, capsys):
    rb = buffer("memmap", scratch_dir=tmp_path, ragged=["nodes"])
    rb.add({"nodes": torch.ones(1)})
    open_array = Folder.open_array

    def grow_first(folder, record, **options):
        monkeypatch.setattr(Folder, "open_array", open_array)
        rb.add({"nodes": torch.ones(1000)})
        return open_array(folder, record, **options)

    monkeypatch.setattr(Folder, "open_array", grow_first)
    assert cli.main(["info", str(tmp_path)]) == 0
    assert "with 2 items" in capsys.readouterr().out

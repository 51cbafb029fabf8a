"""Workers that fail, and parents that go away."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from rlstore import Collector, errors
from tests.collect.support import Counting
from tests.support import ROOT

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_they_end(pids):
    deadline = time.monotonic() + 15
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    left = list(filter(running, pids))
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def pids_of(collector):
    return [worker.process.pid for worker in collector._workers.all]


def test_an_exception_arrives_with_its_traceback_while_another_worker_is_stuck(tmp_path):
    class Closing(Counting):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    def faulty_policy(data):
        if data["stream"] == 0:
            time.sleep(600)
        raise ValueError("the gears jammed")

    files = len(os.listdir("/proc/self/fd"))
    collector = Collector(Closing, faulty_policy, frames_per_batch=2, num_envs=2, workers=2)
    pids = pids_of(collector)
    message = r"Worker 1 \(pid \d+\) raised ValueError: the gears jammed[\s\S]*in faulty_policy"
    with pytest.raises(errors.StateError, match=message):
        next(collector)
    assert not any(map(running, pids))
    assert {int(path.name) for path in tmp_path.iterdir()} == set(pids)
    assert len(os.listdir("/proc/self/fd")) <= files
    with pytest.raises(errors.StateError, match="is closed"):
        next(collector)


@pytest.mark.parametrize("sync", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_killed_worker_is_an_error_even_if_its_child_keeps_the_connection_open(tmp_path, sync):
    def dying(data):
        if not (child := os.fork()):
            time.sleep(600)
            os._exit(0)
        (tmp_path / "child").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    collector = Collector(Counting, dying, frames_per_batch=1, workers=1, sync=sync)
    with pytest.raises(errors.StateError, match=r"Worker 0 \(pid \d+\) was killed by signal 9"):
        next(collector)
    assert_they_end([int((tmp_path / "child").read_text())])


@pytest.mark.slow
def test_a_worker_killed_between_batches_is_an_error():
    collector = Collector(Counting, frames_per_batch=2, num_envs=2, workers=2, sync=False)
    next(collector)
    pids = pids_of(collector)
    os.kill(pids[1], signal.SIGKILL)
    assert_they_end(pids[1:])
    with pytest.raises(errors.StateError, match="Worker 1 .* was killed"):
        next(collector)
    assert not running(pids[0])


@pytest.mark.slow
def test_errors_of_the_library_keep_their_class_and_a_factory_may_fail():
    wrong = lambda data: {"action": torch.zeros(1, 4)}  # noqa: E731
    with pytest.raises(errors.ShapeError, match=r"Worker 0 .* shape \(1, 4\)"):
        next(Collector(Counting, wrong, frames_per_batch=1, workers=1))
    with pytest.raises(errors.StateError, match="Worker 0 .* ZeroDivisionError"):
        Collector(lambda: 1 / 0, frames_per_batch=1, workers=1)


SCRIPT = """
import os, signal, subprocess, sys, time
import rlstore

def stuck(data):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print(os.getpid(), child.pid, flush=True)
    {stuck}

signal.signal(signal.SIGINT, signal.default_int_handler)
next(rlstore.Collector("CartPole-v1", stuck, frames_per_batch=1, workers=1))
"""


@pytest.mark.parametrize(
    ("number", "stuck"),
    [
        (signal.SIGINT, "time.sleep(600)"),
        (signal.SIGKILL, "sum(range(10**11))"),
    ],
    ids=["ctrl-c", "killed while a worker holds the GIL"],
)
@pytest.mark.slow
def test_no_process_outlives_the_parent(tmp_path, number, stuck):
    script = tmp_path / "unguarded.py"  # it has no `if __name__ == "__main__"`, and needs none
    script.write_text(SCRIPT.format(stuck=stuck))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, script], start_new_session=True, env=environment, **pipes
    ) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert len(pids) == 2, parent.stderr.read()
        os.killpg(parent.pid, number)  # as a terminal sends Ctrl-C
        assert_they_end([parent.pid, *pids])
        assert parent.stderr.read().count("Traceback") == (number == signal.SIGINT)


def test_a_large_policy_for_a_killed_worker_whose_child_has_the_connection_is_an_error():
    weights = torch.zeros(10**6)  # more than a socket holds

    def forking(data):
        if not (child := os.fork()):
            time.sleep(30)
            os._exit(0)
        return {"action": weights[:1], "child": [child]}

    with Collector(Counting, forking, frames_per_batch=1, workers=1) as collector:
        child = int(next(collector)["child"])
        os.kill(pids_of(collector)[0], signal.SIGKILL)
        assert_they_end([child])
        collector.update_policy_weights_()
        with pytest.raises(errors.StateError, match="Worker 0 .* was killed"):
            next(collector)

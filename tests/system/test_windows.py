"""Without POSIX, what lives in memory works, so does saving, and the rest says why not."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import python


def test_without_posix(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    script = "import tests.system.windows, tests.system.test_windows as t; t.main()"
    assert python("-c", script, tmp_path) == "done\n"


def main():
    exec("from rlstore import *", {})
    saving(Path(sys.argv[1]))
    refusals()
    if find_spec("minari") and find_spec("h5py"):
        datasets()
    print("done")


def saving(folder):
    import rlstore
    from tests.buffer.support import RAGGED, assert_whole, buffer, item

    buffers = [buffer(kind, "prioritized", ragged=RAGGED) for kind in ("list", "tensor")]
    for rb in buffers:
        rb.extend([item(n) for n in range(13)])
        assert_whole(rb.sample(20))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rb: rb.save(folder / "saved"), buffers * 3))
    assert [path.name for path in folder.iterdir()] == ["saved"]
    loaded = rlstore.load(folder / "saved")
    assert loaded.sample(9)["id"].tolist() in [rb.sample(9)["id"].tolist() for rb in buffers]
    assert_whole(loaded[:])


def refusals():
    import rlstore
    from tests.buffer.support import buffer

    calls = [lambda: buffer("memmap"), lambda: buffer(shared=True)]
    if find_spec("gymnasium"):
        calls.append(lambda: rlstore.Collector("CartPole-v1", frames_per_batch=2, workers=1))
    for call in calls:
        with pytest.raises(rlstore.errors.UnsupportedError, match="needs a POSIX system"):
            call()


def datasets():
    import rlstore
    from tests.buffer.support import buffer

    rb = buffer(size=100)
    rb.extend(rlstore.rollout("CartPole-v1", 100, seed=0))
    dataset = rlstore.datasets.to_minari(rb, "test/pole-v0", env="CartPole-v1")
    read = rlstore.datasets.from_minari("test/pole-v0", buffer(size=100))
    assert len(read) == dataset.total_steps > 0
    assert read[:]["observation"].equal(rb[: len(read)]["observation"])

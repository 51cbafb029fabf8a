import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytest.importorskip("matplotlib")


def quickstart(folder, flags):
    """The finished process, and the final return that it printed."""
    command = [sys.executable, "examples/quickstart.py", "--plot", folder / "curve.png"]
    done = subprocess.run([*command, *flags.split()], capture_output=True, text=True, cwd=ROOT)
    printed = re.search(r"new episodes: ([\d.]+)", done.stdout)
    assert printed, done.stderr
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    return done, float(printed[1])


def test_a_short_run_shows_its_progress_draws_its_curve_and_misses_the_goal(tmp_path):
    flags = "--steps 512 --updates-per-batch 2 --validate-every 2 --final-episodes 2"
    done, score = quickstart(tmp_path, flags)
    assert "512/512" in done.stderr
    assert score < 475
    assert done.returncode == 1
    assert "misses the goal of 475" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_solves_cartpole(tmp_path, seed):
    done, score = quickstart(tmp_path, f"--seed {seed}")
    assert score >= 475
    assert done.returncode == 0
